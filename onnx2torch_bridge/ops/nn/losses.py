"""Classification losses."""

from typing import Any

import torch
from torch import Tensor

from ..base import Fixed, Op, check_choice, first, op
from ..precision import widened
from .activations import log_softmax


class _ClassLoss(Op):
    ignore_index: int | None = None
    reduction: str = "mean"

    def __post_init__(self) -> None:
        check_choice("reduction", self.reduction, "none", "sum", "mean")

    def loss(self, log_prob: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
        """Unlike torch's nll_loss, it ignores no class unasked, and the weight has a gradient."""
        target = target.long()
        if self.ignore_index is None:
            ignored = torch.zeros_like(target, dtype=torch.bool)
        else:
            ignored = target == self.ignore_index
        classes = target.masked_fill(ignored, 0)
        picked = widened(log_prob.gather(1, classes.unsqueeze(1)).squeeze(1))
        losses = (-picked).masked_fill(ignored, 0)
        shares = ~ignored
        if weight is not None:
            shares = widened(weight)[classes].masked_fill(ignored, 0)
            losses = losses * shares
        if self.reduction == "none":
            return losses
        return losses.sum() if self.reduction == "sum" else losses.sum() / shares.sum()


@op
class NegativeLogLikelihoodLoss(_ClassLoss):
    def forward(self, input: Tensor, target: Tensor, weight: Fixed | None = None) -> Tensor:
        return self.loss(input, target, weight).to(input.dtype)


@op
class SoftmaxCrossEntropyLoss(_ClassLoss):
    outputs: int = 1

    def forward(self, scores: Tensor, labels: Tensor, weights: Fixed | None = None) -> Any:
        log_prob = log_softmax(scores, 1)
        loss = self.loss(log_prob, labels, weights)
        return first(self.outputs, loss.to(scores.dtype), log_prob.to(scores.dtype))
