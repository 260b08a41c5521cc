"""Linear models and support vector machines."""

import torch
from torch import Tensor
from torch.nn import functional

from ..base import ML, check_choice, op
from .scoring import Classifier, both_sides, check_transform, transform
from .tables import Strings, Tabled, as_float, as_rows, check_length, floats, only_one


def _matrix(attribute: str, values: tuple[float, ...] | None, rows: int) -> Tensor:
    if not values or rows < 1 or len(values) % rows:
        raise ValueError(f"{attribute} has {len(values or ())} values, which are not {rows} rows")
    return floats(values).reshape(rows, -1)


def _affine(model: Tabled, x: Tensor) -> Tensor:
    x = as_float(as_rows(x))
    return functional.linear(x, model.table("weight").to(x.dtype), model.table("bias").to(x.dtype))


def _keep_affine(model: "LinearRegressor | LinearClassifier", rows: int) -> None:
    weight = _matrix("coefficients", model.coefficients, rows)
    check_length("intercepts", model.intercepts, 0, rows)
    model.keep(weight=weight, bias=floats(model.intercepts or (0,) * rows))


def _labels(model: "LinearClassifier | SVMClassifier") -> tuple[int, ...] | tuple[str, ...]:
    labels: tuple[int, ...] | tuple[str, ...] = only_one(
        classlabels_ints=model.classlabels_ints, classlabels_strings=model.classlabels_strings
    )
    return labels


@op(domain=ML)
class LinearRegressor(Tabled):
    coefficients: tuple[float, ...] | None = None
    intercepts: tuple[float, ...] | None = None
    post_transform: str = "NONE"
    targets: int = 1

    def __post_init__(self) -> None:
        check_transform(self.post_transform)
        self.place()
        _keep_affine(self, self.targets)

    def forward(self, X: Tensor) -> Tensor:
        return transform(_affine(self, X), self.post_transform).to(self.made_dtype)


@op(domain=ML)
class LinearClassifier(Classifier):
    """`multi_class` records how the model was fitted: only `post_transform` shapes the scores."""

    classlabels_ints: tuple[int, ...] | None = None
    classlabels_strings: tuple[str, ...] | None = None
    coefficients: tuple[float, ...]
    intercepts: tuple[float, ...] | None = None
    multi_class: int = 0
    post_transform: str = "NONE"

    def __post_init__(self) -> None:
        self.keep_labels(_labels(self), self.post_transform)
        self.has_one_column = self.class_count == 2 and len(self.intercepts or ()) == 1
        _keep_affine(self, 1 if self.has_one_column else self.class_count)

    def forward(self, X: Tensor) -> tuple[Tensor | Strings, Tensor]:
        scores = _affine(self, X)
        if self.has_one_column:
            both = both_sides(scores, self.post_transform, is_probability=True)
            return self.verdict(scores[:, 0] > 0, both)
        return self.verdict(scores.argmax(1), scores)


class _Machine(Tabled):
    """Without support vectors, the coefficients are those of a linear model."""

    coefficients: tuple[float, ...] | None = None
    kernel_params: tuple[float, ...] | None = None
    kernel_type: str = "LINEAR"
    post_transform: str = "NONE"
    rho: tuple[float, ...] | None = None
    support_vectors: tuple[float, ...] | None = None

    def keep_machine(self, vector_count: int, rows: int) -> None:
        check_choice("kernel_type", self.kernel_type, "LINEAR", "POLY", "RBF", "SIGMOID")
        check_length("kernel_params", self.kernel_params, 0, 3)
        if not self.rho:
            raise ValueError("rho is missing")
        self.has_vectors = vector_count != 0
        self.keep(weight=_matrix("coefficients", self.coefficients, rows))
        self.keep(bias=floats(self.rho[:1]))
        if self.has_vectors:
            check_length("coefficients", self.coefficients, rows * vector_count)
            self.keep(vectors=_matrix("support_vectors", self.support_vectors, vector_count))

    def kernel(self, x: Tensor) -> Tensor:
        """[N, vectors]; the input itself where there are none."""
        if not self.has_vectors:
            return x
        x = as_float(as_rows(x))
        vectors = self.table("vectors").to(x.dtype)
        gamma, coef0, degree = self.kernel_params or (0, 0, 0)
        if self.kernel_type == "RBF":
            # The form that uses a matrix product cancels for data far from the origin.
            distances = torch.cdist(x, vectors, compute_mode="donot_use_mm_for_euclid_dist")
            return (-gamma * distances.square()).exp()
        products = functional.linear(x, vectors)
        if self.kernel_type == "LINEAR":
            return products
        products = gamma * products + coef0
        return products.tanh() if self.kernel_type == "SIGMOID" else products**degree


@op(domain=ML)
class SVMRegressor(_Machine):
    n_supports: int = 0
    one_class: int = 0

    def __post_init__(self) -> None:
        check_transform(self.post_transform)
        self.place()
        self.keep_machine(self.n_supports, rows=1)

    def forward(self, X: Tensor) -> Tensor:
        scores = _affine(self, self.kernel(X))
        if self.one_class:
            scores = (scores > 0).to(scores.dtype) * 2 - 1
        return transform(scores, self.post_transform).to(self.made_dtype)


@op(domain=ML)
class SVMClassifier(_Machine, Classifier):
    """One machine for each pair of classes, as in libsvm. The class with most wins is the label.

    The scores are those of the pairs, or with `prob_a` and `prob_b` each class's probability.
    """

    classlabels_ints: tuple[int, ...] | None = None
    classlabels_strings: tuple[str, ...] | None = None
    prob_a: tuple[float, ...] | None = None
    prob_b: tuple[float, ...] | None = None
    vectors_per_class: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        self.keep_labels(_labels(self), self.post_transform)
        classes, sizes = self.class_count, self.vectors_per_class or ()
        self.keep_machine(sum(sizes), rows=classes - 1 if sum(sizes) else classes)
        self.is_probability = min(self.coefficients or ()) >= 0
        if not self.has_vectors:
            return
        check_length("vectors_per_class", sizes, classes)
        if min(sizes) < 0:
            raise ValueError("vectors_per_class has a negative count")
        pairs = classes * (classes - 1) // 2
        check_length("rho", self.rho, pairs)
        check_length("prob_a", self.prob_a, 0, pairs)
        check_length("prob_b", self.prob_b, len(self.prob_a or ()))
        first, second = torch.triu_indices(classes, classes, 1)
        pair_of = torch.zeros(classes, classes, dtype=torch.int64)
        pair_of[first, second] = pair_of[second, first] = torch.arange(pairs)
        self.keep(first=first, second=second, pair_of=pair_of, bias=floats(self.rho))
        self.keep(slope=floats(self.prob_a), shift=floats(self.prob_b))
        self.waits_for_device(self.reads_data or bool(self.prob_a))

    def forward(self, X: Tensor) -> tuple[Tensor | Strings, Tensor]:
        if not self.has_vectors:
            return self._classify_linearly(_affine(self, X))
        scores = self._pair_scores(self.kernel(X))
        winners = torch.where(scores > 0, self.table("first"), self.table("second"))
        wins = winners.new_zeros(scores.shape[0], self.class_count)
        winner = wins.scatter_add(1, winners, torch.ones_like(winners)).argmax(1)
        if self.prob_a:
            scores = _couple(self._pair_probabilities(scores))
        elif self.class_count == 2:
            scores = both_sides(scores, self.post_transform, is_probability=False)
        return self.verdict(winner, scores)

    def _classify_linearly(self, scores: Tensor) -> tuple[Tensor | Strings, Tensor]:
        best, winner = scores.max(1)
        if self.class_count == 2 and len(self.rho or ()) == 1:
            # The runtimes give the second label for any confident score.
            winner = winner.masked_fill(best >= 0.5 if self.is_probability else best > 0, 1)
        return self.verdict(winner, scores)

    def _pair_scores(self, kernel: Tensor) -> Tensor:
        """A class's vectors have a row of coefficients against each of the other classes."""
        sizes, weight = list(self.vectors_per_class or ()), self.table("weight").to(kernel.dtype)
        blocks = map(functional.linear, kernel.split(sizes, 1), weight.split(sizes, 1))
        against = torch.stack(list(blocks), 1)
        first, second = self.table("first"), self.table("second")
        return against[:, first, second - 1] + against[:, second, first] + self.table("bias")

    def _pair_probabilities(self, scores: Tensor) -> Tensor:
        """[N, i, j]: the chance of class i, given that it is i or j."""
        logits = scores * self.table("slope") + self.table("shift")
        chances = (-logits).sigmoid().clamp(1e-7, 1 - 1e-7)[:, self.table("pair_of")]
        return chances.triu(1) + (1 - chances).tril(-1)


def _couple(pairwise: Tensor) -> Tensor:
    """Class probabilities by the second method of Wu, Lin and Weng (2004).

    libsvm stops each row at a loose tolerance, so an exact solve would not give its numbers.
    """
    classes = pairwise.shape[-1]
    q = torch.diag_embed(pairwise.square().sum(1)) - pairwise * pairwise.mT
    unit = torch.eye(classes, dtype=q.dtype, device=q.device)
    p = torch.full_like(q[:, 0], 1 / classes)
    for _ in range(100):
        qp, energy = _energy(q, p)
        is_open = (qp - energy).abs().amax(1, keepdim=True) >= 0.005 / classes
        if not is_open.any():
            break
        for c in range(classes):
            qp, energy = _energy(q, p)
            step = is_open * (energy - qp[:, c, None]) / q[:, c, c, None]
            p = (p + step * unit[c]) / (1 + step)
    return p + 0 * q.sum(1)  # A row of NaNs never opens, and must not pass for an even split.


def _energy(q: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
    qp = (q * p[:, None]).sum(2)
    return qp, (p * qp).sum(1, keepdim=True)
