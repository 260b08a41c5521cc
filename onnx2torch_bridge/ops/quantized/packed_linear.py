"""MatMulNBits as a layer that holds its weights, for tools that look for nn.Linear."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor, nn

from .block_quantization import MatMulNBits

PACKED_TENSORS = ("qweight", "scales", "zero_points", "g_idx", "bias")
"""In the order of the operator's inputs."""
_TYPES = {"qweight": torch.uint8, "zero_points": torch.uint8, "g_idx": torch.int32}


@dataclass(frozen=True)
class AbsentWeight:
    """Describes the matrix that packed weights stand for, and refuses to be used as it."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"The weight of a PackedLinear has no {name!r}: it is quantised, so it cannot be read "
            "or changed as floats, and an adapter cannot be merged into it. Leave it unmerged."
        )


class PackedLinear(nn.Linear):
    """A linear layer with weights of a few bits. `shapes` has those of its quantised tensors."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bits: int,
        block_size: int,
        accuracy_level: int,
        shapes: Mapping[str, tuple[int, ...]],
        bias: bool = False,
    ) -> None:
        nn.Module.__init__(self)  # nn.Linear's would make a matrix of floats.
        self.in_features, self.out_features, self.shapes = in_features, out_features, dict(shapes)
        self.product = MatMulNBits(
            K=in_features,
            N=out_features,
            bits=bits,
            block_size=block_size,
            accuracy_level=accuracy_level,
        )
        self.scales: Tensor
        for name in PACKED_TENSORS[:-1]:
            empty = torch.empty(shapes[name], dtype=_TYPES.get(name)) if name in shapes else None
            self.register_buffer(name, empty)
        self.register_parameter("bias", nn.Parameter(torch.zeros(out_features)) if bias else None)

    @property
    def weight(self) -> AbsentWeight:  # type: ignore[override]
        shape = torch.Size((self.out_features, self.in_features))
        return AbsentWeight(shape, self.scales.dtype, self.scales.device)

    @property
    def bits(self) -> int:
        return self.product.bits

    @property
    def block_size(self) -> int:
        return self.product.block_size

    @property
    def accuracy_level(self) -> int:
        return self.product.accuracy_level

    @accuracy_level.setter
    def accuracy_level(self, level: int) -> None:
        self.product.accuracy_level = level

    def forward(self, input: Tensor) -> Tensor:
        y: Tensor = self.product(input, *(getattr(self, name) for name in PACKED_TENSORS))
        return y
