import json
import subprocess
import sys
from pathlib import Path

import pytest

from onnx2torch_bridge.cli import main
from onnx2torch_bridge.validation import verification
from tests.data_sets import A, B, subtraction


def test_a_match_exits_with_0_and_prints_plain_text_in_a_pipe(tmp_path, capsys):
    assert main(["verify", str(subtraction(tmp_path)), "--device", "cpu"]) == 0
    heading, row, summary = capsys.readouterr().out.splitlines()
    assert heading.startswith("Data set")
    assert row.split() == ["test_data_set_0", "y", "0", "ok"]
    assert summary.startswith("OK: 1 of 1")


@pytest.mark.parametrize(
    ("options", "code"), [([], 1), (["--rtol", "0.02"], 0), (["--atol", "0.02"], 0)]
)
def test_a_mismatch_exits_with_1(tmp_path, options, code):
    assert main(["verify", str(subtraction(tmp_path, outputs=[(A - B) * 1.01])), *options]) == code


def test_json_is_strict_even_when_the_error_is_infinite(tmp_path, capsys):
    assert main(["verify", str(subtraction(tmp_path, outputs=[A[0]])), "--json"]) == 1
    report = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert report["matches"] is False
    assert report["checks"][0]["problem"] == "shape [2, 3], expected [3]"


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "transmogrify",
        "verify",
        "verify {}/absent",
        "verify {}/broken",
        "verify {}/good --rtol much",
        "verify {}/good --rtol nan",
        "verify {}/good --device cuda:99",
        "verify {}/good --device meta",
    ],
)
def test_bad_input_is_one_line_and_exits_with_2(tmp_path, capsys, arguments):
    subtraction(tmp_path / "good")
    (subtraction(tmp_path / "broken") / "model.onnx").write_text("<html>Not found</html>")
    assert main([word.format(tmp_path) for word in arguments.split()]) == 2
    out, err = capsys.readouterr()
    assert not out
    assert err.startswith("error: ")
    assert err.count("\n") == 1


def test_a_fault_of_ours_is_not_taken_for_a_mismatch(monkeypatch, capsys):
    monkeypatch.setattr(verification, "verify", lambda *_, **__: 1 / 0)
    assert main(["verify", "anything"]) == 3
    assert "ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.parametrize("is_terminal", [False, True])
def test_text_from_a_file_stays_text(tmp_path, monkeypatch, capsys, is_terminal):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    assert main(["verify", str(subtraction(tmp_path, output="[red]:cat:[/x]\x1b[2J\n"))]) == 0
    out = capsys.readouterr().out
    assert r"[red]:cat:[/x]\x1b[2J\n" in out
    assert "\x1b[2J" not in out
    assert ("─" in out) == is_terminal


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "onnx2torch_bridge", "verify", "--help"],
        capture_output=True,
        text=True,
        check=True,
        cwd=Path(__file__).parents[2],
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--rtol" in result.stdout
    assert "typer" in imported
    assert not imported & {"torch", "onnx", "numpy", "rich"}
