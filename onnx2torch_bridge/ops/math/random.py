"""Operators that draw anew at each call: from torch's own generator, unless they have a seed."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base import Op, Placed, check_choice, first, op
from ..dtypes import BOOL, FLOAT, INT32, INT64, STANDARD_FLOATS, torch_dtype
from ..precision import widened
from .elementwise import Scalar


class Generators:
    """The streams of one seed, a generator for each device. A copy goes on from where they are."""

    def __init__(self, seed: float) -> None:
        # Seeds are floats; their bits keep 0.25 and 0.5 apart.
        self._seed = int.from_bytes(struct.pack(">f", seed))
        self._live: dict[torch.device, torch.Generator] = {}
        self._saved: dict[str, bytes] = {}

    def on(self, device: torch.device) -> torch.Generator:
        if device not in self._live:
            generator = torch.Generator(device).manual_seed(self._seed)
            if state := self._saved.get(str(device)):
                generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
            # Threads that race here all use the first one's. Torch locks it for each draw.
            self._live.setdefault(device, generator)
        return self._live[device]

    def states(self) -> dict[str, bytes]:
        """By the device's name. As bytes, they also load where the device is absent."""
        live = self._live.copy().items()
        return self._saved | {str(device): g.get_state().numpy().tobytes() for device, g in live}

    def resume(self, states: dict[str, bytes]) -> None:
        self._live, self._saved = {}, dict(states)

    def __getstate__(self) -> dict[str, Any]:
        return {"_seed": self._seed, "_live": {}, "_saved": self.states()}


class Random(Op):
    random = True

    seed: float | None = None

    def __post_init__(self) -> None:
        self.generators = None if self.seed is None else Generators(self.seed)

    def source(self, device: torch.device) -> dict[str, Any]:
        """The keywords that make a torch function draw from this operator's stream."""
        return {} if self.generators is None else {"generator": self.generators.on(device)}

    def draw(
        self,
        function: Callable[..., Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> Tensor:
        """Draws at float32 or better: narrower floats would bend the distribution."""
        dtype = torch.float64 if dtype == torch.float64 else torch.float32
        return function(shape, dtype=dtype, device=device, **self.source(device))


class _Distribution(Random, Placed):
    dtype: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("dtype", self.dtype, None, *sorted(STANDARD_FLOATS))
        self.place(self.dtype or FLOAT)

    def sample(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        raise NotImplementedError


class _OfShape(_Distribution):
    shape: tuple[int, ...]
    dtype: int = FLOAT

    def forward(self) -> Tensor:
        return self.sample(self.shape, self.made_dtype, self.anchor.device)


class _Like(_Distribution):
    blocks_gradients = True

    def forward(self, input: Any) -> Tensor:
        is_tensor = isinstance(input, Tensor)
        if self.dtype is None and not (is_tensor and input.is_floating_point()):
            raise TypeError(f"the input is {input.dtype}, so dtype must name a float type")
        dtype = input.dtype if self.dtype is None else self.made_dtype
        return self.sample(input.shape, dtype, (input if is_tensor else self.anchor).device)


class _Normal(_Distribution):
    mean: float = 0.0
    scale: float = 1.0

    def sample(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return (self.draw(torch.randn, shape, dtype, device) * self.scale + self.mean).to(dtype)


class _Uniform(_Distribution):
    high: float = 1.0
    low: float = 0.0

    def sample(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        unit = self.draw(torch.rand, shape, dtype, device)
        values = (unit * (self.high - self.low) + self.low).to(dtype)
        return values.masked_fill(values == self.high, self.low)  # Rounding can reach `high`.


@op
class RandomNormal(_OfShape, _Normal):
    dtype: int = FLOAT


@op
class RandomNormalLike(_Like, _Normal):
    pass


@op
class RandomUniform(_OfShape, _Uniform):
    dtype: int = FLOAT


@op
class RandomUniformLike(_Like, _Uniform):
    pass


@op
class Bernoulli(Random, Placed):
    dtype: int | None = None

    blocks_gradients = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.place(self.dtype or BOOL)

    def forward(self, input: Tensor) -> Tensor:
        hits = self.draw(torch.rand, input.shape, input.dtype, input.device) < widened(input)
        return hits.to(self.made_dtype if self.dtype else input.dtype)


@op
class Multinomial(Random):
    """Draws classes with replacement. Each row holds unnormalised log-probabilities."""

    dtype: int = INT32
    sample_size: int = 1

    blocks_gradients = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("dtype", self.dtype, INT32, INT64)
        if self.sample_size < 1:
            raise ValueError(f"sample_size is {self.sample_size}, but must be positive")

    def forward(self, input: Tensor) -> Tensor:
        chances = widened(input).softmax(-1)
        classes = torch.multinomial(chances, self.sample_size, True, **self.source(input.device))
        return classes.to(torch_dtype(self.dtype))


@op
class Dropout(Random):
    """Drops when `training_mode` is true, and whenever the module is in train() mode."""

    seed: int | None = None
    outputs: int = 1

    def forward(
        self, data: Tensor, ratio: Scalar | None = None, training_mode: Scalar | None = None
    ) -> Any:
        drops = self.training or training_mode
        if not isinstance(drops, Tensor) and not drops:
            return data if self.outputs == 1 else (data, torch.ones_like(data, dtype=torch.bool))
        if ratio is None:
            ratio = 0.5
        elif isinstance(ratio, Tensor):
            ratio = widened(ratio).reshape(())
        elif not 0 <= ratio < 1 and not isinstance(drops, Tensor):
            raise ValueError(f"ratio is {ratio}, but must be at least 0 and below 1")
        x = widened(data)
        if isinstance(drops, Tensor):
            # A ratio of 0 drops nothing, so there is no need to read the flag.
            ratio = torch.where(drops.reshape(()), x.new_ones(()) * ratio, 0)
        mask = self.draw(torch.rand, x.shape, x.dtype, x.device) >= ratio
        return first(self.outputs, (x * mask / (1 - ratio)).to(data.dtype), mask)
