"""The benchmark's bookkeeping and judging. Nothing here depends on how long anything takes."""

import os

import numpy as np
import pytest
import torch

pytest.importorskip("onnxruntime")

from benchmarks import graphs
from benchmarks.contestants import Subject, bind, load
from benchmarks.judging import Question
from benchmarks.records import Outcome, Record, Results
from benchmarks.speed import prepare_inference, race
from benchmarks.tables import tables
from benchmarks.workers import Settings, alone

linux = pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="needs Linux")


def speed(model, label, **times):
    return [
        Record("speed", model, label, name, *((None, time) if isinstance(time, str) else (time,)))
        for name, time in times.items()
    ]


def target_row(records, path, title="Targets"):
    (table,) = (each for each in tables(records, "cpu") if each.title == title)
    (row,) = (each for each in table.rows if each[0] == path)
    return dict(zip(table.headings, row, strict=True))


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
    Question({}, [expected], quantised=True).check("convert", near)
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
        *speed("magika", "batch 1", convert=1, onnx2torch=1.1),
    ]
    row = target_row(records, "convert")
    assert (row["Geometric mean"], row["Cases"], row["Result"]) == ("2.00x", "2", "met")
    assert target_row(records, "convert, on every model")["Result"] == "missed"
    row = target_row(records, "convert", "Targets on the held-out models")
    assert (row["Geometric mean"], row["Result"]) == ("1.10x", "missed")


@pytest.mark.parametrize("rival", [5, "failed"])
def test_a_wrong_answer_misses_the_target(rival):
    records = [
        *speed("resnet18", "batch 1", optimize=1, onnx2fx=100),
        *speed("minilm", "16 tokens", optimize="wrong", onnx2fx=rival),
    ]
    assert target_row(records, "optimize")["Result"] == "missed"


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
        write_page(Results(environment(Settings()), records), page)
    written = page.read_text()
    assert "| resnet18 | batch 1 | 456 | wrong | 9.00 |" in written
    assert "| 123 |" not in written
    assert written.endswith(original[original.index("<!-- end of cpu figures -->") :])
    assert (tmp_path / "performance-cpu.png").stat().st_size
