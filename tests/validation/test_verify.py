import io
import tarfile
import tempfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnx2torch_bridge import BridgeError
from onnx2torch_bridge.validation import archives
from onnx2torch_bridge.validation.verification import verify
from tests.data_sets import A, B, pack, subtraction, write_data_set
from tests.helpers import make_model


def test_reports_each_output_of_each_data_set_in_numeric_order(tmp_path):
    subtraction(tmp_path)
    write_data_set(tmp_path, [B, A], [B - A + 0.5], 10)
    write_data_set(tmp_path, [B, A], [B - A], 2)
    report = verify(tmp_path)
    assert [(check.data_set[14:], check.matches) for check in report.checks] == [
        ("0", True),
        ("2", True),
        ("10", False),
    ]
    assert report.largest_error == pytest.approx(0.5)
    assert not report
    assert "6 of 6 values differ" in str(report)
    assert "MISMATCH: 2 of 3" in str(report)


@pytest.mark.parametrize(
    "inputs", [[("b", B), ("a", A)], [A, ("b", B)], [("stale", A), ("names", B)]]
)
def test_binds_by_name_else_by_position(tmp_path, inputs):
    assert verify(subtraction(tmp_path, inputs))


def test_binds_outputs_by_name_and_lists_those_it_could_not_check(tmp_path):
    nodes = [helper.make_node("Neg", ["a"], ["n"]), helper.make_node("Abs", ["a"], ["m"])]
    onnx.save(make_model(nodes, {"a": A}, ["n", "m"]), tmp_path / "model.onnx")
    write_data_set(tmp_path, [A], [("m", abs(A))])
    report = verify(tmp_path)
    assert report.matches
    assert report.unchecked == ("n",)
    assert "not checked" in str(report)


def test_an_output_listed_twice_may_be_stored_twice_but_not_with_two_values(tmp_path):
    onnx.save(
        make_model([helper.make_node("Neg", ["a"], ["n"])], {"a": A}, ["n", "n"]),
        tmp_path / "model.onnx",
    )
    write_data_set(tmp_path, [A], [-A, -A])
    assert verify(tmp_path)
    write_data_set(tmp_path, [A], [-A, A], 1)
    with pytest.raises(BridgeError, match="two files"):
        verify(tmp_path)


@pytest.mark.parametrize(
    ("expected", "problem"), [((A - B).ravel(), "shape"), ((A - B).astype(np.float64), "type")]
)
def test_shapes_and_types_must_be_equal(tmp_path, expected, problem):
    (check,) = verify(subtraction(tmp_path, outputs=[expected])).checks
    assert check.problem.startswith(problem)


def test_tolerances_can_be_set(tmp_path):
    subtraction(tmp_path, outputs=[(A - B) * 1.01])
    assert not verify(tmp_path)
    assert verify(tmp_path, rtol=0.02)
    assert verify(tmp_path, rtol=0, atol=0.02)


@pytest.mark.parametrize(
    "options", [{"rtol": np.nan}, {"atol": np.inf}, {"rtol": -1}, {"device": "abacus"}]
)
def test_refuses_options_under_which_anything_or_nothing_passes(tmp_path, options):
    with pytest.raises(BridgeError):
        verify(subtraction(tmp_path), **options)


def test_reads_sequences_and_optionals(tmp_path):
    tensor = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    types = [helper.make_sequence_type_proto(tensor), helper.make_optional_type_proto(tensor)]
    graph = helper.make_graph(
        [helper.make_node("Identity", [name], [name * 2]) for name in "so"],
        "test",
        list(map(helper.make_value_info, "so", types)),
        list(map(helper.make_value_info, ["ss", "oo"], types)),
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
    onnx.save(model, tmp_path / "model.onnx")
    sequence, optional = numpy_helper.from_list, numpy_helper.from_optional
    write_data_set(
        tmp_path, [optional(A, "o"), sequence([A, B], "s")], [sequence([A, B]), optional(A)]
    )
    write_data_set(tmp_path, [sequence([]), optional(None)], [sequence([]), optional(None)], 1)
    write_data_set(tmp_path, [sequence([A]), optional(A)], [sequence([B]), optional(None)], 2)
    assert [check.matches for check in verify(tmp_path).checks] == [True] * 4 + [False] * 2


def test_finds_a_model_of_any_name_in_a_folder_or_archive(tmp_path):
    folder = subtraction(tmp_path / "net", file="Net-7.ONNX")
    (folder / "._Net-7.onnx").write_bytes(b"macOS")
    assert verify(folder)
    assert verify(pack(folder, tmp_path / "net.tar.gz"))
    (folder / "other.onnx").touch()
    with pytest.raises(BridgeError, match="several models"):
        verify(folder)
    assert verify(folder / "Net-7.ONNX")


@pytest.mark.parametrize(
    ("removed", "message"),
    [
        ("*/output_0.pb", "no expected output"),
        ("*/input_1.pb", "'b'.*missing"),
        ("model.onnx", "no .onnx file"),
    ],
)
def test_an_incomplete_folder_is_an_error(tmp_path, removed, message):
    next(subtraction(tmp_path).glob(removed)).unlink()
    with pytest.raises(BridgeError, match=message):
        verify(tmp_path)


def test_a_folder_without_data_sets_is_an_error(tmp_path):
    (subtraction(tmp_path) / "test_data_set_0").rename(tmp_path / "elsewhere")
    with pytest.raises(BridgeError, match="nothing to compare"):
        verify(tmp_path)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([A, B, A], "none of the model's inputs"),
        ([A, ("a", B)], "two files"),
        ([A, B[0]], "does not fit"),
        ([A, TensorProto()], "no tensor"),
        ([A, TensorProto(data_type=1, dims=[2, 3], raw_data=b"1234")], "Cannot read"),
        ([A, TensorProto(data_type=1, data_location=TensorProto.EXTERNAL)], "another file"),
    ],
)
def test_a_data_set_that_does_not_fit_is_an_error(tmp_path, inputs, message):
    with pytest.raises(BridgeError, match=message):
        verify(subtraction(tmp_path, inputs))


@pytest.fixture
def negation(tmp_path):
    model = make_model([helper.make_node("Neg", ["a"], ["y"])], {"a": A}, ["y"])
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path


def test_npz_sets_are_compared_by_value(negation):
    np.savez(negation / "test_data_0.npz", inputs=[A], outputs=[-A])
    np.savez(negation / "test_data_1.npz", inputs=[A], outputs=[-2 * A])
    assert [check.matches for check in verify(negation).checks] == [True, False]


def test_npz_sets_with_flat_pixels_and_labels_are_compared_by_top_class(negation):
    pixels, labels = np.int32([5, 4, 1, 3, 9, 7]), np.eye(6, dtype=np.int32)
    np.savez(negation / "test_data_0.npz", inputs=[pixels], outputs=[labels[2]])
    np.savez(negation / "test_data_1.npz", inputs=[pixels], outputs=[labels[4]])
    np.savez(negation / "test_data_2.npz", inputs=[pixels * 0], outputs=[labels[0]])
    assert [(check.matches, check.note) for check in verify(negation).checks] == [
        (True, "top class 2"),
        (False, "top class 2"),
        (False, "no top class"),
    ]


def test_npz_sets_are_never_unpickled(negation):
    class MakesFolder:
        def __reduce__(self):
            return (negation / "unpickled").mkdir, ()

    np.savez(negation / "test_data_0.npz", inputs=[MakesFolder()], outputs=[-A])
    with pytest.raises(BridgeError, match="Object arrays"):
        verify(negation)
    assert not (negation / "unpickled").exists()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("../escaped", tarfile.REGTYPE),
        ("{outside}/escaped", tarfile.REGTYPE),
        ("..\\escaped", tarfile.REGTYPE),
        ("link", tarfile.SYMTYPE),
        ("link", tarfile.LNKTYPE),
        ("pipe", tarfile.FIFOTYPE),
    ],
)
def test_archives_unpack_only_plain_files_inside_their_folder(tmp_path, monkeypatch, name, kind):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    member = tarfile.TarInfo(name.format(outside=tmp_path))
    member.type, member.linkname = kind, str(tmp_path)
    with tarfile.open(tmp_path / "bad.tar.gz", "w:gz") as members:
        members.addfile(member, io.BytesIO())
    with pytest.raises(BridgeError, match="not a plain file"):
        verify(tmp_path / "bad.tar.gz")
    assert [entry.name for entry in tmp_path.iterdir()] == ["bad.tar.gz"]


@pytest.mark.parametrize("limit", ["MAX_UNPACKED_BYTES", "MAX_MEMBERS"])
def test_archives_have_size_limits(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(archives, limit, 3)
    with pytest.raises(BridgeError, match="unpacks to over"):
        verify(pack(subtraction(tmp_path / "net"), tmp_path / "net.tar.gz"))


def test_npz_sets_have_the_size_limit_too(negation, monkeypatch):
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 100)
    np.savez_compressed(negation / "test_data_0.npz", inputs=[A], outputs=[-A])
    with pytest.raises(BridgeError, match="unpacks to over"):
        verify(negation)


@pytest.mark.parametrize("kept", [0, 0.1, 0.5, 0.8, 0.99])
def test_a_truncated_archive_is_an_error(tmp_path, kept):
    archive = pack(subtraction(tmp_path / "net"), tmp_path / "net.tar.gz")
    content = archive.read_bytes()
    archive.write_bytes(content[: int(kept * len(content))])
    with pytest.raises(BridgeError, match="Cannot unpack"):
        verify(archive)


def test_a_huge_header_is_not_read_into_memory(tmp_path):
    with tarfile.open(tmp_path / "bad.tar.gz", "w:gz", pax_headers={"comment": "a" * 2**21}):
        pass
    with pytest.raises(BridgeError, match="Cannot unpack"):
        verify(tmp_path / "bad.tar.gz")
