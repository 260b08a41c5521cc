"""Matrix products, exact for integers on every device, and determinants."""

import re
from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor

from ..base import MICROSOFT, Op, check_choice, op
from ..nn import activations
from ..precision import widened, with_float64


def integer_matmul(a: Tensor, b: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """torch.matmul for any two integer types. It wraps as `dtype` does, by default that of `a`.

    Operands of up to 16 bits cost one float64 product, so pass the narrowest type that holds them.
    """
    return with_float64(_exact_product, a, b, torch.matmul, a.shape[-1], dtype or a.dtype)


def _exact_product(
    a: Tensor,
    b: Tensor,
    product: Callable[[Tensor, Tensor], Tensor],
    terms: int,
    dtype: torch.dtype,
) -> Tensor:
    """Long multiplication, for a bilinear function that adds up at most `terms` products.

    CUDA has no integer matmul. The digits are small enough that every sum is exact in float64.
    """
    width = 16 if terms <= 1 << 21 else 8
    left, right = _digits(a, width), _digits(b, width)
    parts = [
        product(x, y).long() << (i + j) if i + j else product(x, y).long()
        for i, x in left
        for j, y in right
        if i + j < 8 * dtype.itemsize
    ]
    total: Tensor = reduce(torch.add, parts)
    return total.to(dtype)


def _digits(x: Tensor, width: int) -> list[tuple[int, Tensor]]:
    """Each digit with the place of its lowest bit. The top one keeps the sign."""
    top = 8 * x.dtype.itemsize - width
    if top <= 0:
        return [(0, x.double())]
    x, mask = x.long(), (1 << width) - 1
    lower = [(place, ((x >> place) & mask).double()) for place in range(0, top, width)]
    return [*lower, (top, (x >> top).double())]


@op
class MatMul(Op):
    fresh = True

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.matmul(a, b) if a.is_floating_point() else integer_matmul(a, b)


def _transposed(x: Tensor, wanted: int) -> Tensor:
    return x.mT if wanted and x.ndim > 1 else x


def _scaled_matmul(a: Tensor, b: Tensor, alpha: float) -> Tensor:
    if alpha == 1:
        return torch.matmul(a, b)
    if a.dtype == torch.float16 and abs(alpha) < 1:
        return torch.matmul(a * alpha, b)  # The unscaled product may overflow.
    return torch.matmul(a, b) * alpha


@op
class Gemm(Op):
    alpha: float = 1.0
    beta: float = 1.0
    transA: int = 0
    transB: int = 0

    fresh = True

    def forward(self, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
        a, b = _transposed(a, self.transA), _transposed(b, self.transB)
        c = c if self.beta else None
        if not a.is_floating_point():
            return with_float64(self._on_integers, a, b, c)
        if c is None:
            return _scaled_matmul(a, b, self.alpha)
        if a.ndim == 2:
            return torch.addmm(c, a, b, beta=self.beta, alpha=self.alpha)
        return torch.add(_scaled_matmul(a, b, self.alpha), c, alpha=self.beta)

    def _on_integers(self, a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        """Exact for whole factors; fractions are applied in float64 and rounded toward zero."""
        product = integer_matmul(a, b)
        if self.alpha % 1 == 0 and self.beta % 1 == 0:
            result = product.long() * int(self.alpha)
            result = result if c is None else result + c.long() * int(self.beta)
        else:
            result = product.double() * self.alpha
            result = result if c is None else result + c.double() * self.beta
        return result.to(product.dtype)


_GEMM_ACTIVATIONS = (
    *("Elu", "HardSigmoid", "LeakyRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign"),
    *("Tanh", "ThresholdedRelu", "ScaledTanh", "ParametricSoftplus"),
)


@op(domain=MICROSOFT)
class FusedGemm(Gemm):
    activation: str
    activation_alpha: float | None = None
    activation_beta: float | None = None
    activation_gamma: float | None = None

    def __post_init__(self) -> None:
        check_choice("activation", self.activation, *_GEMM_ACTIVATIONS)
        given = {name: getattr(self, f"activation_{name}") for name in ("alpha", "beta", "gamma")}
        keywords = {name: value for name, value in given.items() if value is not None}
        # The method, so that the module stays a leaf.
        self._activate: Callable[[Tensor], Tensor]
        self._activate = getattr(activations, self.activation)(**keywords).forward

    def forward(self, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
        return self._activate(super().forward(a, b, c))


@op(domain=MICROSOFT)
class FusedMatMul(Op):
    """`transBatch` moves an operand's first axis behind its batch axes, ahead of `trans`."""

    alpha: float = 1.0
    transA: int = 0
    transB: int = 0
    transBatchA: int = 0
    transBatchB: int = 0

    fresh = True

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        a = a.movedim(0, -2) if self.transBatchA else a
        b = b.movedim(0, -2) if self.transBatchB else b
        return _scaled_matmul(_transposed(a, self.transA), _transposed(b, self.transB), self.alpha)


@op
class GroupedMatMul(Op):
    """Multiplies by every group's matrix and then selects, so that no shape depends on data."""

    transB: int = 0

    def forward(
        self, input: Tensor, weights: Tensor, group_indices: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        by_group = torch.matmul(input.unsqueeze(0), _transposed(weights, self.transB))
        if bias is not None:
            by_group = by_group + bias.unsqueeze(1)
        index = group_indices.long().unsqueeze(2).expand(-1, -1, by_group.shape[2])
        return by_group.transpose(0, 1).gather(1, index)


_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


@op
class Einsum(Op):
    equation: str

    def __post_init__(self) -> None:
        self._equation = self.equation.replace(" ", "")
        operands, arrow, result = self._equation.partition("->")
        self._terms = operands.split(",")
        if not all(re.fullmatch(_TERM, term) for term in (*self._terms, result)):
            raise ValueError(f"{self.equation!r} is not an Einsum equation")
        once = sorted(c for c in operands if c.isalpha() and operands.count(c) == 1)
        self._result = result if arrow else "..." + "".join(once)

    def forward(self, *inputs: Tensor) -> Tensor:
        if inputs[0].is_floating_point():
            return torch.einsum(self._equation, *inputs)
        return with_float64(self._on_integers, *inputs)

    def _on_integers(self, *inputs: Tensor) -> Tensor:
        """Multiplies from left to right, summing over each axis once nothing else has it."""
        dtype = inputs[0].dtype
        total, held = inputs[0].new_ones((), dtype=torch.int64), ""
        for index, (term, input) in enumerate(zip(self._terms, inputs, strict=True)):
            later = "".join(self._terms[index + 1 :]) + self._result
            own = _shared_axes(term, held + later)
            x = torch.einsum(f"{term}->{own}", input.long())
            kept = _shared_axes(held + own, later)
            product = partial(torch.einsum, f"{held},{own}->{kept}")
            total = _exact_product(total, x, product, x.numel(), torch.int64) if index else x
            held = kept
        return torch.einsum(f"{held}->{self._result}", total).to(dtype)


def _shared_axes(term: str, others: str) -> str:
    """A term of the ellipsis, and of the letters that both have, once each."""
    return "..." + "".join([c for c in dict.fromkeys(term) if c != "." and c in others])


@op
class Det(Op):
    def forward(self, input: Tensor) -> Tensor:
        determinant: Tensor = torch.linalg.det(widened(input))
        return determinant.to(input.dtype)
