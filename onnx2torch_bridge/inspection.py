"""inspect(): what a model takes, gives and uses, found without reading its weights."""

import os
from collections import Counter
from dataclasses import dataclass

import torch

from .lowering.builder import lower
from .lowering.origin import ModelInfo
from .passes.editing import walk
from .passes.pipeline import expose, prepare
from .passes.support import UnsupportedOperator, unsupported_operators
from .passes.tidying import is_result
from .reading.signature import Signature
from .reading.sources import Source, read_model


@dataclass(frozen=True)
class Inspection:
    signature: Signature
    info: ModelInfo
    operators: dict[str, int]
    """How many nodes each operator has, commonest first."""
    unsupported: list[UnsupportedOperator]


def inspect(source: Source, *, base_dir: str | os.PathLike[str] | None = None) -> Inspection:
    model = read_model(source, base_dir=base_dir)
    signature = expose(model)
    operators = Counter(
        f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        for node in walk(model.graph)
        if not is_result(node)
    )
    unsupported = unsupported_operators(model.graph)
    if not unsupported:
        signature = prepare(model, signature, read_weights=False)
        signature = lower(model, signature, torch.device("meta")).signature
    return Inspection(signature, ModelInfo.of(model), dict(operators.most_common()), unsupported)
