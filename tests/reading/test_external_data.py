"""Weights in files of their own: where they may lie, and who owns their memory."""

import gc
import io
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from onnx.helper import make_node

import onnx2torch_bridge as bridge
from onnx2torch_bridge.reading import storage
from onnx2torch_bridge.reading.hub import HubFile
from onnx2torch_bridge.reading.wire_format import refer_to
from tests.helpers import assert_same, floats, make_model

X, W = floats(2, 64), floats(64, 80, seed=1)


def external(model, places):
    for tensor, (location, offset) in zip(model.graph.initializer, places, strict=True):
        refer_to(tensor, location, offset, len(tensor.raw_data))
        tensor.ClearField("raw_data")
    return model


def product(location="data.bin", offset=0):
    model = make_model([make_node("MatMul", ["x", "w"], ["y"])], {"x": X}, ["y"], {"w": W})
    return external(model, [(location, offset)])


def save(folder, model=None, offset=0):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "data.bin").write_bytes(bytes(offset) + W.tobytes())
    (folder / "m.onnx").write_bytes((model or product(offset=offset)).SerializeToString())
    return folder / "m.onnx"


def check(module):
    assert_same(module(torch.from_numpy(X)).detach().numpy(), X @ W)


def overwrite(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


@pytest.mark.parametrize("mmap", [None, True, False])
@pytest.mark.parametrize("offset", [0, 3, 4100])
def test_by_bare_name_at_any_offset(offset, mmap, tmp_path, monkeypatch):
    save(tmp_path, offset=offset)
    monkeypatch.chdir(tmp_path)
    check(bridge.convert("m.onnx", mmap=mmap))


def test_hard_links(tmp_path):
    path = save(tmp_path)
    os.link(tmp_path / "data.bin", tmp_path / "other")
    check(bridge.convert(path))


def hub_cache(root):
    blobs, snapshot = root / "blobs", root / "snapshots" / "abc" / "onnx"
    save(blobs)
    snapshot.mkdir(parents=True)
    for name, blob in (("m.onnx", "1"), ("data.bin", "2")):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    return snapshot


def test_symlinks_as_in_the_hub_cache(tmp_path):
    check(bridge.convert(hub_cache(tmp_path) / "m.onnx"))


def shared_store(root):
    """A snapshot whose repository's blobs are links into the store that all repositories share."""
    repository = root / "models--org--repo"
    snapshot = hub_cache(repository)
    for blob in ("1", "2"):
        stored = root / "blobs" / (blob * 2) / (blob * 64)
        stored.parent.mkdir(parents=True)
        (repository / "blobs" / blob).rename(stored)
        (repository / "blobs" / blob).symlink_to(Path("../..", stored.relative_to(root)))
    return snapshot


def test_the_hubs_shared_store(tmp_path):
    snapshot = shared_store(tmp_path / "cache")
    (tmp_path / "link.onnx").symlink_to(snapshot / "m.onnx")
    check(bridge.convert(snapshot / "m.onnx"))
    check(bridge.convert(tmp_path / "link.onnx"))
    check(bridge.convert(product(), base_dir=snapshot))
    with pytest.raises(bridge.BridgeError, match="Hugging Face cache"):
        bridge.export(bridge.convert(snapshot / "m.onnx"), tmp_path / "link.onnx")


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("models--org--repo/blobs/2", "private"),
        ("models--org--repo/blobs/2", "blobs/private"),
        ("models--org--repo/snapshots/abc/onnx/data.bin", f"blobs/22/{'2' * 64}"),
        ("models--org--repo/snapshots/abc/onnx/data.bin", "models--org--other/blobs/2"),
    ],
)
def test_a_snapshot_leads_to_its_own_blobs_only(link, target, tmp_path):
    snapshot = shared_store(tmp_path)
    (tmp_path / target).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / target).write_bytes(W.tobytes())
    (tmp_path / link).unlink()
    (tmp_path / link).symlink_to(tmp_path / target)
    with pytest.raises(bridge.BridgeError, match="outside the model's folder"):
        bridge.convert(snapshot / "m.onnx")


def test_a_blobs_neighbours_in_the_store_are_not_read(tmp_path):
    snapshot = shared_store(tmp_path)
    (snapshot / "m.onnx").write_bytes(product("neighbour").SerializeToString())
    (tmp_path / "blobs/11/neighbour").write_bytes(W.tobytes())
    with pytest.raises(bridge.BridgeError, match="'neighbour' is missing"):
        bridge.convert(snapshot / "m.onnx")


@pytest.mark.parametrize(
    ("address", "kind", "revision"),
    [
        ("hf://org/repo@refs/pr/3/a/m.onnx", "model", "refs/pr/3"),
        ("hf://org/repo@refs%2Fpr%2F3/a/m.onnx", "model", "refs/pr/3"),
        ("hf://models/org/repo/a/m.onnx", "model", None),
        ("hf:/spaces/org/repo@v1/a/m.onnx", "space", "v1"),
    ],
)
def test_hub_addresses(address, kind, revision):
    assert HubFile.at(address) == HubFile("org/repo", kind, "a/m.onnx", revision)


def test_open_files(tmp_path):
    path = save(tmp_path)
    with path.open("rb") as file:
        check(bridge.convert(file))
    check(bridge.convert(io.BytesIO(path.read_bytes()), base_dir=tmp_path))
    with path.open() as file, pytest.raises(bridge.BridgeError, match="'rb'"):
        bridge.convert(file)
    named = io.BytesIO(path.read_bytes())
    named.name = str(path)
    with pytest.raises(bridge.BridgeError, match="base_dir="):
        bridge.convert(named)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of maps")
@pytest.mark.parametrize("single_file", [True, False])
@pytest.mark.parametrize("mmap", [None, False])
def test_no_file_stays_mapped_until_a_collection(single_file, mmap, tmp_path):
    path = save(tmp_path)
    if single_file:
        onnx.save(onnx.load(path), path)
    gc.disable()
    try:
        module = bridge.convert(path, mmap=mmap)
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()
        bridge.export(module, path, check=True)
        assert bridge.verify(path)
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    finally:
        gc.enable()
    check(module)


def test_data_beside_a_symlinks_target(tmp_path):
    (tmp_path / "link.onnx").symlink_to(save(tmp_path / "real"))
    check(bridge.convert(tmp_path / "link.onnx"))


def test_the_hub_is_asked_for_external_data_too(tmp_path, monkeypatch):
    snapshot, asked = hub_cache(tmp_path).parent, []

    def download(repository, path, repo_type, revision):
        asked.append((repository, path, revision))
        return snapshot / path

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    bridge.inspect("hf://org/repo@v1/onnx/m.onnx")
    assert asked == [("org/repo", "onnx/m.onnx", "v1")]
    check(bridge.convert("hf://org/repo/onnx/m.onnx"))
    assert asked[-1] == ("org/repo", "onnx/data.bin", None)


def test_thousands_of_files_keep_no_descriptors(tmp_path):
    count, one = 2000, np.ones(4096, np.float32)
    weights = {f"w{i}": one for i in range(count)}
    model = make_model([make_node("Sum", list(weights), ["y"])], {}, ["y"], weights)
    for name in weights:
        (tmp_path / name).write_bytes(one.tobytes())
    path = save(tmp_path, external(model, [(name, 0) for name in weights]))
    before = len(os.listdir("/dev/fd"))
    module = bridge.convert(path, mmap=True)
    assert len(os.listdir("/dev/fd")) < before + 10
    assert_same(module().detach().numpy(), one * count)


@pytest.mark.parametrize("single_file", [True, False])
def test_a_small_model_owns_its_weights(single_file, tmp_path):
    path = save(tmp_path)
    if single_file:
        onnx.save(onnx.load(path), path)
    module = bridge.convert(path)
    overwrite(path)
    overwrite(tmp_path / "data.bin")
    check(module)
    assert module.linear.weight.is_contiguous()


def test_large_data_is_mapped_unless_told_otherwise(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "MAP_ABOVE", W.nbytes - 1)
    path = save(tmp_path)
    mapped, owned = bridge.convert(path), bridge.convert(path, mmap=False)
    check(mapped)
    overwrite(tmp_path / "data.bin")
    check(owned)
    assert not mapped.linear.weight.any()


def test_training_a_mapped_model_leaves_the_file_alone(tmp_path):
    module = bridge.convert(save(tmp_path), mmap=True)
    module(torch.from_numpy(X)).sum().backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    assert not np.allclose(module.linear.weight.detach().T, W)
    assert (tmp_path / "data.bin").read_bytes() == W.tobytes()


def test_mapped_weights_that_share_bytes_train_apart(tmp_path):
    model = make_model([make_node("Sub", ["a", "b"], ["y"])], {}, ["y"], {"a": W, "b": W})
    module = bridge.convert(save(tmp_path, external(model, [("data.bin", 0)] * 2)), mmap=True)
    with torch.no_grad():
        module.a.zero_()
        assert_same(module().numpy(), -W)


def test_inspect_reads_no_weights(tmp_path):
    path = save(tmp_path)
    (tmp_path / "data.bin").unlink()
    assert bridge.inspect(path).signature.bind({"x": X.shape}) == {"y": (2, 80)}


def test_missing_or_short_data_names_the_file(tmp_path):
    path = save(tmp_path)
    os.truncate(tmp_path / "data.bin", 100)
    with pytest.raises(bridge.BridgeError, match=r"'data\.bin' is too short"):
        bridge.convert(path)
    (tmp_path / "data.bin").unlink()
    with pytest.raises(bridge.BridgeError, match=r"'data\.bin' is missing"):
        bridge.convert(path)
    os.mkfifo(tmp_path / "data.bin")
    with pytest.raises(bridge.BridgeError, match="not a file"):
        bridge.convert(path)


@pytest.mark.parametrize("bare", [True, False])
@pytest.mark.parametrize(
    "location", ["../data.bin", "a/../../data.bin", "..\\data.bin", "link", None]
)
def test_data_outside_the_folder_is_refused(location, bare, tmp_path, monkeypatch):
    path = save(tmp_path / "model", product(location or str(tmp_path / "data.bin")))
    shutil.copy(path.parent / "data.bin", tmp_path)
    (path.parent / "link").symlink_to(tmp_path / "data.bin")
    monkeypatch.chdir(path.parent)
    with pytest.raises(bridge.BridgeError, match="outside the model's folder"):
        bridge.convert(path.name if bare else path)


@pytest.mark.parametrize("form", [lambda m: m, onnx.ModelProto.SerializeToString, ir.from_proto])
def test_a_model_in_memory_needs_base_dir(form, tmp_path, monkeypatch):
    save(tmp_path)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(bridge.BridgeError, match="base_dir="):
        bridge.convert(form(product()))
    check(bridge.convert(form(product()), base_dir=tmp_path))


def test_a_small_file_cannot_be_claimed_many_times_over(tmp_path):
    weights = {f"w{i}": W for i in range(40)}
    model = make_model([make_node("Sum", list(weights), ["y"])], {}, ["y"], weights)
    with pytest.raises(bridge.BridgeError, match="times the bytes"):
        bridge.convert(save(tmp_path, external(model, [("data.bin", 0)] * 40)))


def test_layers_that_share_mapped_statistics_update_them_apart(tmp_path):
    x, ones = floats(2, 4096), np.ones(4096, np.float32)
    nodes = [
        make_node("BatchNormalization", ["x", scale, "b", "mean", "var"], [f"by {scale}"])
        for scale in ("s", "t")
    ]
    weights = dict.fromkeys(["s", "t", "b", "mean", "var"], ones)
    model = make_model(nodes, {"x": x}, ["by s", "by t"], weights)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="data")
    module = bridge.convert(tmp_path / "m.onnx", mmap=True).train()
    module(torch.from_numpy(x))
    assert_same(module.batch_norm.running_mean.numpy(), 0.9 * ones + 0.1 * x.mean(0))
