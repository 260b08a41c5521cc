"""Sums up a run's values, and saves them."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..atomic import check_target, drafting
from ..errors import ExportError, InputError
from ..validation.data_sets import encode
from ..validation.text import finite_or_none, type_text

HEADINGS = ("Output", "Type", "Min", "Mean", "Max", "Values")
_SHOWN = 3
_LONGEST_TEXT = 40


def summary(value: Any) -> dict[str, Any]:
    """The statistics are those of the finite values."""
    facts: dict[str, Any] = {"type": type_text(value)}
    if not isinstance(value, np.ndarray):
        return facts
    facts |= {"shape": value.shape}
    if value.dtype.kind in "OSUc":
        return facts | {"first": list(map(str, value.flat[:_SHOWN]))}
    is_float = "float" in value.dtype.name
    numbers = value if value.dtype.kind in "fiu" else value.astype(np.float32 if is_float else int)
    first = numbers.flat[:_SHOWN].tolist()
    finite = numbers[np.isfinite(numbers)]
    if finite.size:
        mean = finite_or_none(float(finite.mean(dtype=np.float64)))
        facts |= {"min": finite.min().item(), "mean": mean, "max": finite.max().item()}
    return facts | {"not_finite": value.size - finite.size, "first": [*map(finite_or_none, first)]}


def row(name: str, value: Any) -> list[str]:
    facts = summary(value)
    if facts.get("not_finite"):
        values = f"{facts['not_finite']} are NaN or infinite"
    elif "first" in facts:
        values = " ".join([*map(_text, facts["first"]), "..." * (value.size > _SHOWN)]).strip()
    else:
        values = "-"
    return [name, facts["type"], *(_text(facts.get(key)) for key in ("min", "mean", "max")), values]


def _text(item: float | str | None) -> str:
    if isinstance(item, str):
        return repr(item[:_LONGEST_TEXT])
    return "-" if item is None else f"{item:.3g}" if isinstance(item, float) else str(item)


def to_dict(inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> dict[str, Any]:
    groups = {"inputs": inputs, "outputs": outputs}
    return {key: {n: summary(v) for n, v in group.items()} for key, group in groups.items()}


def check_name(path: Path) -> None:
    if path.suffix.lower() not in (".npz", ".npy", ".pb"):
        raise InputError(f"Outputs are saved as .npz, .npy or .pb, not as {path.name!r}.")
    check_target(path)


def save(outputs: Mapping[str, Any], path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix != ".npz" and len(outputs) > 1:
        raise ExportError(f"A {suffix} file holds one output of {list(outputs)}. Use .npz.")
    with drafting(path) as draft:
        if suffix == ".npz":
            # numpy's own writer takes names as keywords, and so cannot take them all.
            with zipfile.ZipFile(draft, "w") as archive:
                for name, value in outputs.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        _write_array(member, name, value)
        elif suffix == ".pb":
            draft.write_bytes(encode(*next(iter(outputs.items()))))
        else:
            with draft.open("wb") as file:
                _write_array(file, *next(iter(outputs.items())))


def _write_array(file: IO[bytes], name: str, value: Any) -> None:
    if not isinstance(value, np.ndarray):
        raise ExportError(
            f"numpy's files cannot hold {name!r}, a {type_text(value)}. "
            "Pick an output with --value, and save it as .pb."
        )
    if value.dtype.kind == "O":
        value = value.astype(str)
    elif value.dtype.type.__module__ != "numpy":  # bfloat16 and narrower types, widened exactly.
        value = value.astype(np.float32 if "float" in value.dtype.name else np.int8)
    np.lib.format.write_array(file, value, allow_pickle=False)
