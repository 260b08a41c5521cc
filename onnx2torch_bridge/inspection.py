"""inspect(): what a model takes, gives and uses, found without reading its weights."""

import os
from collections import Counter
from dataclasses import dataclass

import torch
from torch import fx

from .conversion import converting
from .ir_tools.cleanup import is_result
from .ir_tools.editing import walk
from .lowering.builder import lower
from .module.device_syncs import waiting_modules
from .module.origin import ModelInfo
from .passes.pipeline import expose, prepare
from .passes.support import UnsupportedOperator, unsupported_operators
from .reading.signature import Signature
from .reading.sources import Source, opened_model


@dataclass(frozen=True)
class Inspection:
    signature: Signature
    info: ModelInfo
    operators: dict[str, int]
    """How many nodes each operator has, commonest first."""
    unsupported: list[UnsupportedOperator]
    parameters: int | None = None
    """How many numbers would train. None while operators are unsupported, as is `syncs`."""
    syncs: list[str] | None = None
    """The nodes at which a GPU has to be waited for, since a shape or branch depends on data."""


def inspect(source: Source, *, base_dir: str | os.PathLike[str] | None = None) -> Inspection:
    """Takes the same sources as `convert`."""
    with converting(), opened_model(source, base_dir=base_dir) as model:
        info, declared = ModelInfo.of(model), expose(model)
        counts = Counter(
            f"{node.domain}.{node.op_type}" if node.domain else node.op_type
            for node in walk(model.graph)
            if not is_result(node)
        )
        operators = dict(counts.most_common())
        if unsupported := unsupported_operators(model.graph):
            return Inspection(declared, info, operators, unsupported)
        module = lower(model, prepare(model, declared, read_weights=False), torch.device("meta"))
    parameters = sum(parameter.numel() for parameter in module.parameters())
    return Inspection(module.signature, info, operators, [], parameters, syncing_nodes(module))


def syncing_nodes(module: fx.GraphModule) -> list[str]:
    return list(dict.fromkeys(map(str, waiting_modules(module).values())))
