"""Wrote the keras-*.onnx files beside it, with Keras 3.16 and tf2onnx 1.17."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf2onnx
from keras import layers


def save(name, shapes, build, opset=17):
    keras.utils.clear_session()
    inputs = [keras.Input(batch_shape=shape) for shape in shapes]
    model, random = keras.Model(inputs, build(*inputs)), np.random.default_rng(0)
    for weight in model.weights:
        weight.assign(random.uniform(0.1 if "variance" in weight.path else -0.5, 0.5, weight.shape))
    tf2onnx.convert.from_function(
        tf.function(lambda *given: model(list(given))),
        [tf.TensorSpec(shape, name=f"x{index}") for index, shape in enumerate(shapes)],
        opset=opset,
        output_path=str(Path(__file__).with_name(f"keras-{name}.onnx")),
    )
    print(name, sum(int(np.prod(weight.shape)) for weight in model.trainable_weights))


class FusedLayerNorm(layers.Layer):
    """LayerNormalization through TensorFlow's fused kernel, which is how Keras 2 ran it."""

    def build(self, shape):
        self.gamma, self.beta = (self.add_weight(shape=shape[-1:]) for _ in range(2))

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        shape = tf.shape(x)
        rows = shape[0] * shape[1]
        y, _, _ = tf.compat.v1.nn.fused_batch_norm(
            tf.reshape(x, [1, rows, shape[2], 1]),
            tf.ones([rows]),
            tf.zeros([rows]),
            data_format="NCHW",
        )
        return tf.reshape(y, shape) * self.gamma + self.beta


def causal(x):
    x += layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)
    return layers.Dense(5)(layers.LayerNormalization()(x))


def cross(x, memory):
    return layers.MultiHeadAttention(2, 3, value_dim=5, use_bias=False)(x, memory)


def masked(x, mask):
    return layers.MultiHeadAttention(1, 4)(x, x, attention_mask=mask > 0.8)


def images(x):
    x = layers.LayerNormalization()(layers.DepthwiseConv2D(3)(layers.Conv2D(4, 1)(x)))
    x = layers.GroupNormalization(2)(layers.Conv2D(4, 1)(x))
    return layers.RMSNormalization()(layers.Dense(3)(x))


def sequences(x):
    x = layers.LSTM(3, return_sequences=True)(layers.Conv1D(4, 2)(x))
    return FusedLayerNorm(name="layer_normalization")(x)


def twice(x, y):
    dense, norm = layers.Dense(4), layers.GroupNormalization(2)
    return norm(dense(x)) + norm(dense(y))


save("causal", [(1, 5, 8)], causal, opset=13)
save("cross", [(None, None, 8), (None, None, 6)], cross)
save("masked", [(None, 5, 8), (None, 5, 5)], masked)
save("images", [(None, 6, 6, 3)], images)
save("sequences", [(None, 6, 4)], sequences)
save("twice", [(None, 5, 8)] * 2, twice)
