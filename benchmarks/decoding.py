"""A decoder's steps. Each has a longer cache than the last, so no shape ever comes twice."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnxruntime
import torch

from model_zoo.oracle import Feeds

from .contestants import listed, tensors, wait_for


def decoding(
    loaded: Any, feeds: Feeds, carried: Mapping[str, int], device: str = "cpu"
) -> Callable[[], Any]:
    """`carried` gives, for each cache among the inputs, the output that replaces it."""
    is_session = isinstance(loaded, onnxruntime.InferenceSession)
    values = feeds.values() if is_session else tensors(feeds, device)
    state: Feeds = dict(zip(feeds, values, strict=True))

    def step() -> list[Any]:
        outputs = listed(loaded.run(None, state) if is_session else loaded(*state.values()))
        wait_for(device)
        state.update((name, outputs[index]) for name, index in carried.items())
        shape = (1, state["attention_mask"].shape[1] + 1)
        state["attention_mask"] = (
            np.ones(shape, np.int64)
            if is_session
            else torch.ones(shape, dtype=torch.int64, device=device)
        )
        return outputs

    return step
