"""The second half of a transposed convolution that runs as an ordinary one."""

from dataclasses import dataclass

from torch import Tensor

from .base import Kernel


@dataclass(frozen=True)
class SpreadChannels(Kernel):
    """Each position's channels hold a block of `stride` positions, which this lays side by side.

    On a signal with channels last, it copies nothing.
    """

    stride: tuple[int, ...]
    margins: tuple[tuple[int, int], ...]
    """What is cropped from the start and the end of each axis."""

    def __call__(self, x: Tensor) -> Tensor:
        axes = len(self.stride)
        blocks = x.movedim(1, -1).unflatten(-1, (*self.stride, -1))
        paired = [axis + side for axis in range(1, axes + 1) for side in (0, axes)]
        sizes = [size * step for size, step in zip(x.shape[2:], self.stride, strict=True)]
        y: Tensor = blocks.permute(0, *paired, -1).reshape(len(x), *sizes, blocks.shape[-1])
        for axis, (start, end) in enumerate(self.margins):
            if start + end >= sizes[axis]:
                raise ValueError("the padding leaves nothing of the result")
            y = y.narrow(axis + 1, start, sizes[axis] - start - end)
        return y.movedim(-1, 1)
