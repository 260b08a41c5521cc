"""Exported files appear whole or not at all."""

import io
import os
import shutil

import onnx
import pytest
import torch
from onnx.helper import make_node

import onnx2torch_bridge as bridge
from onnx2torch_bridge.errors import ExportError
from onnx2torch_bridge.onnx_export import files
from tests.helpers import assert_same, floats, make_model, run_onnxruntime

X, W = floats(2, 64), floats(64, 80)


@pytest.fixture(params=[False, True], ids=["one file", "external data"])
def names(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(files, "LARGEST_FILE", W.nbytes)
    return ["m.onnx", "m.onnx.data"] if request.param else ["m.onnx"]


def product(scale=1):
    nodes = [make_node("MatMul", ["x", "w"], ["y"])]
    return bridge.convert(make_model(nodes, {"x": X}, ["y"], {"w": W * scale}))


def answer(path):
    return run_onnxruntime(path, {"x": X})[0]


def test_a_file_is_the_model_that_would_be_returned(tmp_path):
    assert bridge.export(product(), tmp_path / "m.onnx") is None
    assert onnx.load(tmp_path / "m.onnx") == bridge.export(product())


def test_writing_again_leaves_the_same_files(names, tmp_path):
    path = tmp_path / "m.onnx"
    for scale in (1, 2):
        bridge.export(product(scale), path, check=True)
        assert sorted(os.listdir(tmp_path)) == names
        assert_same(answer(path), X @ W * scale)
        path.chmod(0o600)
    bridge.export(product(), path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_model_too_large_for_a_proto_needs_a_path(monkeypatch):
    monkeypatch.setattr(files, "LARGEST_FILE", W.nbytes)
    with pytest.raises(ExportError, match="Give a path"):
        bridge.export(product())


def test_at_every_step_the_file_is_the_old_model_or_the_new(names, tmp_path, monkeypatch):
    path, seen, replace = tmp_path / "m.onnx", [], os.replace
    # Their weights have different lengths, so a mixture of the two would not pass for either.
    wider = make_model(
        [make_node("MatMul", ["x", "w"], ["y"])], {"x": X}, ["y"], {"w": floats(64, 90)}
    )
    bridge.export(bridge.convert(wider), path)
    old = answer(path)

    def watched(source, target):
        seen.append(answer(path))
        replace(source, target)
        seen.append(answer(path))

    monkeypatch.setattr(os, "replace", watched)
    bridge.export(product(), path)
    assert_same(seen, [old] + [X @ W] * (len(seen) - 1))


def test_a_failure_leaves_the_old_file(names, tmp_path, monkeypatch):
    path = tmp_path / "m.onnx"
    bridge.export(product(), path)

    def full_disk(tensor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(files, "memory_of", full_disk)
    with pytest.raises(ExportError, match="No space left"):
        bridge.export(product(2), path)
    assert sorted(os.listdir(tmp_path)) == names
    assert_same(answer(path), X @ W)


def test_exporting_over_the_file_that_the_weights_are_mapped_from(names, tmp_path):
    path = tmp_path / "m.onnx"
    bridge.export(product(), path)
    untouched, tuned = bridge.convert(path, mmap=True), bridge.convert(path, mmap=True)
    with torch.no_grad():
        tuned.linear.weight.mul_(2)
        bridge.export(tuned, path)
        assert_same(untouched(torch.from_numpy(X)).numpy(), X @ W)
    assert_same(answer(path), X @ W * 2)


@pytest.mark.parametrize("location", ["m.onnx.data", "weights", "weights.onnx", "sub/w.bin"])
def test_a_data_file_is_not_written_over(location, tmp_path):
    path = tmp_path / "m.onnx"
    (tmp_path / "sub").mkdir()
    onnx.save(bridge.export(product()), path, save_as_external_data=True, location=location)
    with pytest.raises(ExportError, match="weights"):
        bridge.export(bridge.convert(path), tmp_path / location)
    assert_same(answer(path), X @ W)


@pytest.mark.parametrize("keep", [os.rename, shutil.copy, os.link])
def test_a_model_that_was_put_aside_keeps_its_weights(keep, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_FILE", W.nbytes)
    path, old = tmp_path / "m.onnx", tmp_path / "m.onnx.bak"
    bridge.export(product(), path)
    keep(path, old)
    for scale in (2, 3):
        bridge.export(product(scale), path, check=True)
        assert_same([answer(old), answer(path)], [X @ W, X @ W * scale])
    assert sorted(os.listdir(tmp_path)) == ["m.onnx", "m.onnx.1.data", old.name, "m.onnx.data"]


def test_a_symlink_is_written_through(names, tmp_path):
    real, link = tmp_path / "real" / "m.onnx", tmp_path / "latest.onnx"
    real.parent.mkdir()
    link.symlink_to(real)
    for scale in (1, 2):
        bridge.export(product(scale), link)
        assert link.is_symlink() and sorted(os.listdir(real.parent)) == names
        assert_same(answer(real), X @ W * scale)
        assert_same(bridge.convert(link).linear.weight.detach().numpy().T, W * scale)


@pytest.mark.parametrize("buffering", [-1, 0])
def test_open_files(buffering, tmp_path):
    path, memory = tmp_path / "m.onnx", io.BytesIO()
    with path.open("wb", buffering) as file:
        assert bridge.export(product(), file, check=True) is None
        assert_same(answer(path), X @ W)
    bridge.export(product(), memory)
    assert memory.getvalue() == path.read_bytes()
    with pytest.raises(ExportError, match="'wb'"):
        bridge.export(product(), io.StringIO())


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(ExportError, match="nowhere"):
        bridge.export(product(), tmp_path / "nowhere" / "m.onnx")
