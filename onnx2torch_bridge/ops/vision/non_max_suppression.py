"""NonMaxSuppression: the greedy algorithm's exact result, a block of boxes at a time."""

import torch
from torch import Tensor

from ..base import HostFloat, HostInt, Op, check_choice, op

_BLOCK = 128
_PAIRS = 1 << 19
"""How many pairs of boxes are compared at once."""


@op
class NonMaxSuppression(Op):
    """Of boxes with equal scores, the earlier one is taken first."""

    center_point_box: int = 0
    reads_data = True
    blocks_gradients = True

    def __post_init__(self) -> None:
        check_choice("center_point_box", self.center_point_box, 0, 1)

    def forward(
        self,
        boxes: Tensor,
        scores: Tensor,
        max_output_boxes_per_class: HostInt | None = None,
        iou_threshold: HostFloat | None = None,
        score_threshold: HostFloat | None = None,
    ) -> Tensor:
        limit, overlap = max_output_boxes_per_class or 0, iou_threshold or 0.0
        if not 0 <= overlap <= 1:
            raise ValueError(f"iou_threshold is {overlap}, but must be from 0 to 1")
        if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
            raise ValueError(f"boxes {list(boxes.shape)} do not fit scores {list(scores.shape)}")
        if limit <= 0 or scores.numel() == 0:
            return scores.new_empty(0, 3, dtype=torch.int64)
        _, classes, count = scores.shape
        limit = min(limit, count)
        corners, scores = self._corners(boxes.detach().float()), scores.detach()
        if score_threshold is None:
            candidates = torch.ones_like(scores, dtype=torch.bool).nonzero()
        else:
            candidates = (scores > score_threshold).nonzero()
        candidates = candidates[scores[candidates.unbind(1)].argsort(descending=True, stable=True)]
        batch, label, box = candidates.unbind(1)
        groups = batch * classes + label

        # A contest is the boxes that can suppress each other, best first.
        contests, order = (groups * count + _strips(corners)[batch, box]).sort(stable=True)
        sizes = contests.unique_consecutive(return_counts=True)[1]
        won = _winners(corners[batch[order], box[order]], sizes, overlap, limit)
        winners = order[won].sort().values

        groups, order = groups[winners].sort(stable=True)
        places = torch.arange(len(groups), device=box.device) - torch.searchsorted(groups, groups)
        return candidates[winners[order[places < limit]]]

    def _corners(self, boxes: Tensor) -> Tensor:
        """Each box as its low corner, its high corner and its area."""
        a, b = boxes.chunk(2, -1)
        if self.center_point_box:
            low, high = a - b / 2, a + b / 2
        else:
            low, high = torch.minimum(a, b), torch.maximum(a, b)
        return torch.cat([low, high, (high - low).prod(-1, keepdim=True)], -1)


def _strips(corners: Tensor) -> Tensor:
    """Numbers the boxes so that those of different numbers cannot meet.

    Detectors often pass all classes as one, each shifted to a region of its own.
    """
    lows, order = corners[..., 0].sort(1)
    reached = corners[..., 2].gather(1, order).cummax(1).values
    gaps = torch.nn.functional.pad(lows[:, 1:] >= reached[:, :-1], (1, 0))
    return order.scatter(1, order, gaps.cumsum(1))


def _winners(corners: Tensor, sizes: Tensor, overlap: float, limit: int) -> Tensor:
    """Marks at least the first `limit` survivors of each contest. Contests lie end to end."""
    won = torch.zeros(len(corners), dtype=torch.bool, device=corners.device)
    ends = sizes.cumsum(0)
    sizes, order = sizes.sort(descending=True)
    ends = ends[order]
    done = 0
    while done < len(sizes):
        width = min(_BLOCK, int(sizes[done]))
        batch = slice(done, done + _PAIRS // width**2)
        won[_decide(corners, ends[batch] - sizes[batch], ends[batch], width, overlap, limit)] = True
        done = batch.stop
    return won


def _decide(
    corners: Tensor, starts: Tensor, ends: Tensor, width: int, overlap: float, limit: int
) -> Tensor:
    """The survivors' positions, for several contests side by side."""
    offsets = torch.arange(width, device=corners.device)
    later = offsets[:, None] < offsets
    kept = corners.new_zeros(5, len(starts), 0)
    totals = torch.zeros_like(starts)
    survivors = []
    while len(starts):
        positions = starts[:, None] + offsets
        block = corners[positions.clamp(max=len(corners) - 1)].permute(2, 0, 1).contiguous()
        alive = positions < ends[:, None]
        if kept.shape[2]:
            for earlier in kept.split(_PAIRS // positions.numel(), 2):
                alive &= _conflicts(earlier, block, overlap).sum(1) == 0
        conflicts = _conflicts(block, block, overlap) * later
        # Each round settles at least one more box, and the only fixed point is the greedy result.
        keep, previous = alive, None
        while previous is None or not torch.equal(keep, previous):
            previous, keep = keep, alive & ((keep[:, None].float() @ conflicts)[:, 0] == 0)
        survivors.append(positions[keep])

        counts = keep.sum(1)
        packed = (~keep).argsort(dim=1)[:, : int(counts.max())]
        # Rows are padded with empty boxes, which suppress nothing.
        fresh = torch.where(keep, block, 0).gather(2, packed.expand(5, -1, -1))
        starts, totals = starts + width, totals + counts
        going = ((starts < ends) & (totals < limit)).nonzero()[:, 0]
        starts, ends, totals = starts[going], ends[going], totals[going]
        kept = torch.cat([kept[:, going], fresh[:, going]], 2)
    return torch.cat(survivors)


def _conflicts(rows: Tensor, columns: Tensor, overlap: float) -> Tensor:
    """1.0 for the pairs whose intersection over union exceeds `overlap`, else 0.0."""
    a, b = rows[..., None], columns[:, :, None]
    shared = torch.minimum(a[2], b[2]).sub_(torch.maximum(a[0], b[0])).clamp_(min=0)
    shared *= torch.minimum(a[3], b[3]).sub_(torch.maximum(a[1], b[1])).clamp_(min=0)
    return shared.div_((a[4] + b[4]).sub_(shared)).gt_(overlap)
