"""Wrote flax-layers.onnx beside it, with Flax 0.12 and jax2onnx 0.20."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from flax import linen
from jax2onnx import to_onnx


class Layers(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.GroupNorm(2)(linen.LayerNorm(use_fast_variance=False)(x))
        x = linen.MultiHeadDotProductAttention(2)(x, mask=linen.make_causal_mask(x[..., 0]))
        return linen.Dense(3)(linen.LayerNorm(use_bias=False)(x))


random, shape = np.random.default_rng(0), (2, 5, 8)
state = jax.tree.map(
    lambda array: jnp.asarray(random.uniform(-0.5, 0.5, array.shape), array.dtype),
    Layers().init(jax.random.key(0), jnp.ones(shape)),
)
model = to_onnx(lambda x: Layers().apply(state, x), [shape])
onnx.save(model, Path(__file__).with_name("flax-layers.onnx"))
print(sum(array.size for array in jax.tree.leaves(state)))
