"""The benchmark's bookkeeping and judging. Nothing here depends on how long anything takes."""

import os
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

pytest.importorskip("onnxruntime")

from benchmarks import graphs, inputs, serving
from benchmarks.contestants import Subject, bind, load
from benchmarks.judging import Question
from benchmarks.models import Model
from benchmarks.records import MB, MS, Outcome, Record, Results
from benchmarks.speed import prepare_inference, race
from benchmarks.tables import target_table
from benchmarks.workers import Settings, alone
from model_zoo.oracle import record_data_sets

linux = pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="needs Linux")


def speed(model, label, **times):
    return [
        Record("speed", model, label, name, *((None, time) if isinstance(time, str) else (time,)))
        for name, time in times.items()
    ]


def target_rows(records, work):
    table = target_table(records, "cpu")
    return [dict(zip(table.headings, row, strict=True)) for row in table.rows if row[0] == work]


def write_model(file, text):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}'), file)
    return Subject(file)


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Gives what a contestant's figures come to, when it has this subject for the model."""
    monkeypatch.setattr(serving, "default_cache", lambda: tmp_path)

    def run(model, subject, traffic, contestant):
        traffic = replace(traffic, count=6)
        records = serving.serve("requests", model, subject, traffic, [contestant], Settings())
        assert [record.unit for record in records] == [MS, MB]
        assert all((record.value is None) == (record.status != "ok") for record in records)
        return f"{records[0].status} {records[0].note}"

    return run


def test_requests_differ_in_size_and_are_the_same_each_time():
    recorded = {"x": np.random.default_rng(0).random((1, 3, 8, 50), np.float32)}
    first, second = (list(islice(inputs.text_lines(32).requests(recorded), 20)) for _ in range(2))
    np.testing.assert_equal(first, second)
    assert len({feeds["x"].shape for feeds in first}) > 15


@linux
def test_every_request_of_a_series_is_checked(tmp_path, serve):
    graph = "g (float[1, 3, 4, W] x) => (float[1, 3, 4, V] y) { %s }"
    right = write_model(tmp_path / "model.onnx", graph % "y = Identity(x)")
    record_data_sets(right.file, [{"x": np.ones((1, 3, 4, 5), np.float32)}])
    # Right on the first requests, which are 554, 431 and 358 wide, but not on the one of 219.
    other = write_model(
        tmp_path / "other.onnx",
        graph
        % """width = Shape <start = 3> (x)
        limit = Constant <value_ints = [300]> ()
        wide = Greater(width, limit)
        factor = CastLike(wide, x)
        y = Mul(x, factor)""",
    )
    model, lines = Model("m", partial(Path, tmp_path), {}), inputs.text_lines(4)
    assert serve(model, right, lines, "session") == "ok "
    assert serve(model, other, lines, "optimize").startswith("wrong request 4:")


@linux
def test_a_series_needs_its_cosine_on_average(tmp_path, serve):
    graph = """g (float[1, 3, 4, W] x) => (float[1, 3, 4, W] y) {
        factor = Constant <value_float = %s> ()
        y = Mul(x, factor)
    }"""
    right = write_model(tmp_path / "model.onnx", graph % 1.0)
    record_data_sets(right.file, [{"x": np.ones((1, 3, 4, 5), np.float32)}])
    model = Model("m", partial(Path, tmp_path), {}, least_cosine=0.99)
    for factor, outcome in [(1.1, "ok"), (1.2, "wrong mean cosine"), (1.3, "wrong request 1:")]:
        other = write_model(tmp_path / "other.onnx", graph % factor)
        assert serve(model, other, inputs.text_lines(4), "onnxruntime").startswith(outcome)


@linux
def test_a_decoder_gets_its_own_cache_back(tmp_path, serve):
    graph = """g (int64[1, S] input_ids, int64[1, T] attention_mask,
                  float[1, 1, P, 1] past_key_values)
              => (float[1, 1, 1] logits, float[1, 1, N, 1] present) {
        shape = Constant <value_ints = [1, 1, -1, 1]> ()
        number = CastLike(input_ids, past_key_values)
        token = Reshape(number, shape)
        cache = Concat <axis = 2> (past_key_values, token)
        axis = Constant <value_ints = [2]> ()
        logits = ReduceSum <keepdims = 0> (cache, axis)
        present = Identity(%s)
    }"""
    right = write_model(tmp_path / "model.onnx", graph % "cache")
    forgetful = write_model(tmp_path / "other.onnx", graph % "past_key_values")
    ids = np.array([[900]])
    cache = np.zeros((1, 1, 1, 1), np.float32)
    feeds = {"input_ids": ids, "attention_mask": ids, "past_key_values": cache}
    record_data_sets(right.file, [feeds])
    model, steps = Model("m", partial(Path, tmp_path), {}, decodes=True), inputs.DECODING[0]
    assert serve(model, right, steps, "convert") == "ok "
    assert serve(model, forgetful, steps, "onnxruntime").startswith("wrong request 2:")


@linux
def test_the_baseline_is_the_other_checkouts_code(tmp_path):
    (package := tmp_path / "onnx2torch_bridge").mkdir()
    (package / "__init__.py").write_text("from .conversion import convert")
    (package / "conversion.py").write_text("def convert(file, device): return file.name")
    subject = Subject(Path("model.onnx"), baseline=tmp_path)
    assert alone(Settings(), load, "baseline-convert", subject) == "model.onnx"


@linux
def test_only_right_answers_are_timed(tmp_path):
    right, other = tmp_path / "right.onnx", tmp_path / "other.onnx"
    question = graphs.chain(right, 10)
    graphs.chain(other, 15)
    entrants = {
        "ours": ("convert", Subject(right)),
        "runtime": ("onnxruntime", Subject(right)),
        "other model": ("convert", Subject(other)),
        "no file": ("convert", Subject(tmp_path / "absent.onnx")),
        "no network": ("torch", Subject(right)),
    }
    records = race("speed", "m", entrants, {"x": question}, prepare_inference, Settings(seconds=0))
    assert [r.status for r in records] == ["ok", "ok", "wrong", "failed", "not run"]
    assert [r.value is not None for r in records] == [True, True, False, False, False]
    with pytest.raises(Outcome, match="crashed with code 7"):
        alone(Settings(), os._exit, 7)


@pytest.mark.parametrize(
    "build",
    [
        lambda file: graphs.matmuls(file, 3, 16, external=True),
        lambda file: graphs.matmuls(file, 3, 16, external=False),
        lambda file: graphs.loop(file, 4),
    ],
)
@pytest.mark.parametrize("contestant", ["convert", "onnxruntime"])
def test_scale_files_have_the_answers_that_their_builders_give(tmp_path, build, contestant):
    question = build(tmp_path / "model.onnx")
    loaded = load(contestant, Subject(tmp_path / "model.onnx"))
    question.check(contestant, bind(loaded, question.feeds)())


def test_only_lower_precision_is_judged_by_cosine():
    expected = np.arange(1, 9, dtype=np.float32)
    near = torch.from_numpy(expected * 1.01)
    Question({}, [expected]).check("bfloat16", near)
    Question({}, [expected], least_cosine=0.99).check("convert", near)
    for contestant, answer in [
        ("convert", near),
        ("bfloat16", 2 * near),
        ("bfloat16", near.double()),
        ("bfloat16", near * np.nan),
        ("bfloat16", (near, near)),
    ]:
        with pytest.raises(Outcome, match="wrong"):
            Question({}, [expected]).check(contestant, answer)


def test_targets_are_geometric_means_over_the_fastest_right_rival():
    records = [
        *speed("resnet18", "batch 1", convert=1, onnx2torch=9, onnx2fx=8, onnx2pytorch="wrong"),
        *speed("minilm", "16 tokens", convert=2, onnx2torch=1),
        *speed("piper", "15 phonemes", convert=2, onnx2torch="failed"),
    ]
    on_average, on_each = target_rows(records, "Plain conversion")
    assert (on_average["Measured"], on_average["Result"]) == ("2.00x on 2 cases", "met")
    assert (on_each["Measured"], on_each["Result"]) == ("0.500x", "missed")


def test_held_out_targets_count_only_held_out_models():
    records = [
        *speed("resnet18", "batch 1", optimize=1, onnxruntime=9),
        *speed("magika", "batch 1", optimize=1, onnxruntime=1.1),
    ]
    onnxruntime, openvino = target_rows(records, "Repeated sizes, held out")
    assert (onnxruntime["Measured"], onnxruntime["Result"]) == ("1.10x", "missed")
    assert openvino["Result"] == "not measured"


@pytest.mark.parametrize(("most", "result"), [(119, "met"), (151, "missed")])
def test_memory_is_judged_by_its_largest_figure(most, result):
    records = [
        Record(section, model, "x", name, value, unit=MB)
        for section in ("requests", "decoding")
        for model, ours in (("minilm", 0), ("piper", most))
        for name, value in (("session", ours), ("onnxruntime", 100))
    ]
    for work in ("Memory gained on random sizes", "Peak memory in decoding"):
        (row,) = target_rows(records, work)
        assert (row["Worst case"], row["Result"]) == ("piper, x", result)


@pytest.mark.parametrize("rival", [5, "failed"])
def test_a_wrong_answer_misses_the_target(rival):
    records = [
        *speed("resnet18", "batch 1", optimize=1, onnx2fx=100),
        *speed("minilm", "16 tokens", optimize="wrong", onnx2fx=rival),
    ]
    assert [row["Result"] for row in target_rows(records, "Repeated sizes")] == ["missed"] * 2


def test_merging_replaces_whole_rows(tmp_path):
    kept, new = speed("lstm", "batch 16", convert=3), speed("lstm", "batch 1", convert=4)
    results = Results({"machine": "m"}, [*speed("lstm", "batch 1", convert=1, onnx2fx=2), *kept])
    results.replace(new)
    results.write(tmp_path / "results.json")
    assert Results.read(tmp_path / "results.json") == Results({"machine": "m"}, [*kept, *new])


@linux
def test_the_page_is_rewritten_between_its_markers(tmp_path):
    pytest.importorskip("matplotlib")
    from benchmarks.page import PAGE, environment, write_page

    page = tmp_path / "performance.md"
    page.write_text(original := PAGE.read_text())
    for time in (123.0, 456.0):
        records = speed("resnet18", "batch 1", convert=time, onnx2fx="wrong", onnxruntime=9)
        records += [replace(record, section="requests") for record in records]
        write_page(Results(environment(Settings()), records), page)
    written = page.read_text()
    assert "| resnet18 | batch 1 | 456 | wrong | 9.00 |" in written
    assert "| 123 |" not in written
    assert "<!-- decoding -->\nNot measured.\n<!-- end of decoding -->" in written
    assert written.endswith(original[original.index("<!-- standard -->") :])
    assert (tmp_path / "performance-cpu.png").stat().st_size
