import hashlib
import http.server
import json
import threading

import onnx
import pytest

from model_zoo import catalogue, criteria, devices, downloads, light, suite
from model_zoo.catalogue import Archive
from model_zoo.command import main
from model_zoo.downloads import Store, Unavailable
from model_zoo.oracle import record_data_sets
from onnx2torch_bridge.compare import compare
from onnx2torch_bridge.validation.verification import verify
from tests.data_sets import A, B, pack, subtraction
from tests.helpers import run_onnxruntime, shared

PATH = "validated/vision/toys/model/toy-1.tar.gz"


@pytest.fixture
def archive(tmp_path):
    """The only archive of a mirror in tmp_path/mirror."""
    content = pack(subtraction(tmp_path / "toy"), tmp_path / "mirror" / PATH).read_bytes()
    return Archive(PATH, len(content), hashlib.sha256(content).hexdigest())


@pytest.fixture
def hub(tmp_path, archive, monkeypatch):
    """A local server that answers as the hub does, with `content`, or else with `status`."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.requests.append(self.command)
            if server.status is None:
                return
            self.send_response(server.status)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", hashlib.sha256(server.content).hexdigest())
            self.send_header("Content-Length", str(len(server.content)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(server.content)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content = (tmp_path / "mirror" / PATH).read_bytes()
        server.status, server.requests = 200, []
        server.store = Store(tmp_path / "cache", endpoint=f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_catalogue_has_the_manifests_facts():
    manifest = json.loads(shared("zoo/ONNX_HUB_MANIFEST.json").read_text())
    assert set(catalogue.archives()) == {
        Archive(*(entry["metadata"][f"model_with_data_{k}"] for k in ("path", "bytes", "sha")))
        for entry in manifest
    }


def test_names_are_unique_and_select_one_model():
    cases = suite.all_cases()
    names = {case.name for case in cases}
    assert len(names) == len(cases)
    for name in names & {tag for case in cases for tag in case.tags}:
        assert len(suite.select([name])) == 1
    assert names >= {*catalogue.SMALL, *catalogue.CLASSIC}


def test_selects_by_name_tag_and_folder(tmp_path, archive):
    chosen = [case.name for case in suite.select(["MNIST-12", "mnist", "light", str(tmp_path)])]
    assert chosen[0] == "mnist-12"
    assert chosen[-2:] == [str(tmp_path / "mirror" / PATH), str(tmp_path / "toy")]
    assert len(chosen) == 5 + 9 + 2


def test_downloads_once_and_again_if_the_cache_is_damaged(hub, archive):
    file = hub.store.fetch(archive)
    assert verify(file)
    hub.requests.clear()
    assert hub.store.fetch(archive) == file
    assert not hub.requests
    file.write_bytes(bytes(archive.size))
    assert hub.store.fetch(archive).read_bytes() == hub.content


def test_a_local_copy_spares_the_download(hub, archive, tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "LOCAL_COPY", tmp_path / "zoo")
    unpacked = subtraction(tmp_path / "zoo" / archive.name)
    assert hub.store.fetch(archive) == unpacked
    assert not hub.requests


def test_a_download_with_a_wrong_checksum_is_discarded(hub, archive):
    hub.content = bytes(archive.size)
    with pytest.raises(Unavailable, match="checksum"):
        hub.store.fetch(archive)
    assert not list(hub.store.cache.rglob("*.tar.gz"))


@pytest.mark.parametrize(("status", "requests"), [(403, 1), (None, 1), (404, 3)])
def test_a_hub_that_refuses_or_hangs_up_is_asked_only_once(hub, archive, status, requests):
    hub.status = status
    for _ in range(3):
        with pytest.raises(Unavailable, match=str(status or "no download")):
            hub.store.fetch(archive)
    assert len(hub.requests) == requests


def offline(model):
    raise Unavailable("no download")


@pytest.fixture
def run(tmp_path, archive, monkeypatch, capsys):
    """Runs the command on a zoo of three: one good, one absent and one with a wrong checksum."""
    absent = Archive(PATH.replace("toy-1", "mnist-7"), 1, "0")
    damaged = Archive(PATH.replace("toy-1", "toy-2"), 1, "0")
    (tmp_path / "mirror" / damaged.path).write_bytes(b"x")
    monkeypatch.setattr(suite, "archives", lambda: [archive, absent, damaged])
    monkeypatch.setattr(light, "NAMES", ("squeezenet",))
    monkeypatch.setattr(suite, "RECIPES", {"toy": (offline, criteria.same_outputs, "pretrained")})

    def run(*words):
        code = main([*words, f"--mirror={tmp_path}/mirror", f"--cache={tmp_path}/cache"])
        return code, "".join(capsys.readouterr())

    return run


def test_passes_without_arguments_when_no_archive_can_be_had(run):
    code, text = run()
    assert code == 0
    assert "1 passed, 0 failed, 2 not run." in text
    assert "Not run: mnist-7 (no such file in the mirror); toy (no download).\n" in text


def test_a_model_that_was_asked_for_and_not_run_is_no_pass(run):
    assert run("toy-1")[0] == 0
    code, text = run("toys")
    assert code == 2
    assert "1 passed, 0 failed, 2 not run." in text
    assert "wrong checksum" in text


def test_mismatches_and_broken_models_fail(run, tmp_path):
    subtraction(tmp_path / "mine/wrong", outputs=[A + B])
    (subtraction(tmp_path / "mine/broken") / "model.onnx").write_bytes(b"\xff")
    code, text = run("toy-1", str(tmp_path / "mine"))
    assert code == 1
    assert "1 passed, 2 failed" in text


def test_an_unknown_name_gets_a_suggestion(run):
    code, text = run("ligth")
    assert code == 2
    assert "Did you mean light?" in text


def test_a_recipe_is_built_once_and_not_run_without_its_tools(run, tmp_path, monkeypatch):
    builds = []

    def recipe(model):
        model.write_bytes((tmp_path / "toy/model.onnx").read_bytes())
        builds.append(model)
        if len(builds) == 1:
            raise ModuleNotFoundError(name="timm")
        return [{"a": A, "b": B}]

    monkeypatch.setitem(suite.RECIPES, "made", (recipe, criteria.same_outputs, ""))
    assert "needs timm" in run("made")[1]
    assert [run("made")[0], run("made")[0]] == [0, 0]
    assert len(builds) == 2


@pytest.mark.parametrize("name", ["squeezenet", "shufflenet"])
def test_light_models_notice_their_input_and_a_wrong_padding(tmp_path, name):
    file = tmp_path / "model.onnx"
    (feeds,) = light.build(name, file)
    record_data_sets(file, [feeds])
    assert verify(tmp_path)
    mirrored = {name: image[..., ::-1].copy() for name, image in feeds.items()}
    assert not compare(run_onnxruntime(file, mirrored), run_onnxruntime(file, feeds)).matches

    model = onnx.load(file)
    convolutions = [node for node in model.graph.node if node.op_type == "Conv"]
    pads = [a for node in convolutions for a in node.attribute if a.ints == [1, 1, 1, 1]]
    pads[-1].ints[:] = [0, 0, 2, 2]
    onnx.save(model, file)
    assert not verify(tmp_path)


def test_device_checks_are_counted_from_a_log_that_was_cut_short():
    log = [
        "tests/devices/test_a.py::test_on_gpu[a b] PASSED [ 1%]",
        "[gw1] [ 2%] FAILED tests/devices/test_a.py::test_on_gpu[c]",
        "FAILED tests/devices/test_a.py::test_on_gpu[c] - AssertionError",
        "tests/conformance/test_on_gpu.py::test_case[d] XFAIL (a reason)",
        "tests/conformance/test_on_gpu.py::test_case[e] ",
    ]
    counts = [row[1:] for row in devices.tallies(log)]
    assert counts == [["1", "1", "0"], ["0", "0", "0"], ["0", "0", "1"]]
