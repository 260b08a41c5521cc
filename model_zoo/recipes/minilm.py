"""MiniLM as published, and as onnxruntime's optimiser and quantiser leave it."""

from pathlib import Path

import numpy as np
import onnx

from ..oracle import Feeds
from .hub import copy_from_hub, hub_file

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The ferry left an hour late, and nobody on the quay seemed to mind.",
    "How do I reset my password?",
    "Glaciers carve wide valleys, while rivers, given the same rock and the same ten thousand "
    "years, cut narrow ones with steep sides.",
    "Yes.",
]


def published(model: Path) -> list[Feeds]:
    copy_from_hub(REPOSITORY, "onnx/model.onnx", model)
    return _tokens()


def int8(model: Path) -> list[Feeds]:
    copy_from_hub(REPOSITORY, "onnx/model_quantized.onnx", model)
    return _tokens()


def fused(model: Path, *, half: bool = False) -> list[Feeds]:
    from onnxruntime.transformers.optimizer import optimize_model

    source = str(hub_file(REPOSITORY, "onnx/model.onnx"))
    optimised = optimize_model(source, "bert", num_heads=12, hidden_size=384, opt_level=0)
    if half:
        optimised.convert_float_to_float16(keep_io_types=True)
    optimised.save_model_to_file(str(model))
    return _tokens()


def float16(model: Path) -> list[Feeds]:
    return fused(model, half=True)


def int4(model: Path) -> list[Feeds]:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    source = onnx.load_model_from_string(hub_file(REPOSITORY, "onnx/model.onnx").read_bytes())
    quantiser = MatMulNBitsQuantizer(source, block_size=32, is_symmetric=False)
    quantiser.process()
    quantiser.model.save_model_to_file(str(model))
    return _tokens()


def _tokens() -> list[Feeds]:
    """A padded batch, and one sentence."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(hub_file(REPOSITORY, "tokenizer.json")))
    tokenizer.enable_padding()
    return [
        {
            "input_ids": np.array([row.ids for row in rows], np.int64),
            "attention_mask": np.array([row.attention_mask for row in rows], np.int64),
            "token_type_ids": np.array([row.type_ids for row in rows], np.int64),
        }
        for rows in map(tokenizer.encode_batch, (SENTENCES, SENTENCES[:1]))
    ]
