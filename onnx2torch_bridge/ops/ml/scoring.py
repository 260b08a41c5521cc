"""Turns the raw scores of ai.onnx.ml's predictors into labels and final scores."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..base import check_choice
from .tables import Strings, Tabled, ints, pick, pick_strings

POST_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
"""In the order of TreeEnsemble's codes."""


def check_transform(name: str) -> None:
    check_choice("post_transform", name, *POST_TRANSFORMS)


def transform(scores: Tensor, name: str) -> Tensor:
    if name == "SOFTMAX":
        return scores.softmax(-1)
    if name == "LOGISTIC":
        return scores.sigmoid()
    if name == "SOFTMAX_ZERO":
        is_zero = scores.abs() <= 1e-7
        lowest = torch.finfo(scores.dtype).min
        return scores.masked_fill(is_zero, lowest).softmax(-1).masked_fill(is_zero, 0)
    return _probit(scores) if name == "PROBIT" else scores


def _probit(p: Tensor) -> Tensor:
    """Winitzki's approximation, as in the other runtimes. The exact one is up to 0.2% away."""
    x, a = 2 * p - 1, 0.147
    log = torch.log1p(-x * x)
    middle = 2 / (torch.pi * a) + log / 2
    root = (middle * middle - log / a).sqrt()
    # The same number in two forms, each used where it does not cancel.
    square = torch.where(middle > 0, -log / a / (root + middle), root - middle)
    return x.sign() * (2 * square).sqrt()


def both_sides(score: Tensor, post_transform: str, *, is_probability: bool) -> Tensor:
    """The two columns of a binary classifier that scores only its second class, as [N, 1]."""
    complement = post_transform == "PROBIT" or (is_probability and post_transform == "NONE")
    return torch.cat((1 - score if complement else -score, score), 1)


class Classifier(Tabled):
    """Gives a label and a row of scores for each row of its input."""

    def keep_labels(self, labels: Sequence[int] | Sequence[str], post_transform: str) -> None:
        check_transform(post_transform)
        if not labels:
            raise ValueError("there are no class labels")
        self.place()
        self.class_count = len(labels)
        self.final_transform = post_transform
        self.names = np.array(labels, object) if isinstance(labels[0], str) else None
        self.waits_for_device(self.names is not None)
        if self.names is None:
            self.keep(labels=ints(labels))  # type: ignore[arg-type]

    def verdict(self, winner: Tensor, scores: Tensor) -> tuple[Tensor | Strings, Tensor]:
        scores = transform(scores, self.final_transform).to(self.made_dtype)
        if self.names is None:
            return pick(self.table("labels"), winner.long()), scores
        return pick_strings(self.names, winner.long()), scores
