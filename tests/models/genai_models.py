"""Tiny random language models, made by transformers and written by onnxruntime-genai's builder."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch

WINDOW = 4
VOCABULARY = 96
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
LFM2 = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
THREE_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
QWEN3_VL = {"rope_parameters": THREE_AXES | {"mrope_interleaved": True}}
QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "head_dim": 32,
    "partial_rotary_factor": 0.5,
    "rope_parameters": QWEN3_VL["rope_parameters"] | {"partial_rotary_factor": 0.5},
}
LONG_ROPE = {
    "original_max_position_embeddings": 32,
    "rope_parameters": {
        "rope_type": "longrope",
        "type": "longrope",
        "rope_theta": 100.0,
        "short_factor": [1.0] * 8,
        "long_factor": [2.0] * 8,
    },
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
FAMILIES = {
    "LlamaForCausalLM": {},
    "MistralForCausalLM": {"sliding_window": None},
    "Gemma2ForCausalLM": SLIDING | {"query_pre_attn_scalar": 16},
    "Gemma3ForCausalLM": SLIDING | {"query_pre_attn_scalar": 16},
    "Gemma4ForConditionalGeneration": SLIDING
    | {
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "PhiForCausalLM": {
        "num_attention_heads": 2,
        "head_dim": 32,
        "partial_rotary_factor": 0.5,
        "layer_norm_eps": 1e-6,  # The builder writes this one, whatever the checkpoint has.
    },
    "Phi3ForCausalLM": LONG_ROPE,
    "Qwen2ForCausalLM": {},
    "Qwen3ForCausalLM": {},
    "Qwen2_5_VLForConditionalGeneration": {"rope_parameters": THREE_AXES},
    "Qwen3VLForConditionalGeneration": QWEN3_VL,
    "Qwen3_5ForConditionalGeneration": QWEN3_5,
    "Qwen3_5MoeForConditionalGeneration": QWEN3_5
    | ROUTED
    | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    "Lfm2ForCausalLM": LFM2,
    "Lfm2MoeForCausalLM": LFM2 | ROUTED | {"num_experts": 4, "num_dense_layers": 1},
    "GptOssForCausalLM": SLIDING
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
}


def import_builder():
    """The builder is a script: it imports its neighbours by their bare names."""
    found = importlib.util.find_spec("onnxruntime_genai")
    if found is None:
        pytest.skip("needs onnxruntime-genai")
    folder = str(Path(found.origin).parent / "models")
    if folder not in sys.path:
        sys.path.append(folder)
    return importlib.import_module("builder")


def save_checkpoint(family, folder):
    import tokenizers
    import transformers

    cls, settings = getattr(transformers, family), COMMON | FAMILIES[family]
    if family.startswith("Gemma4"):
        settings = {"text_config": settings}
    elif family.endswith("ConditionalGeneration"):
        settings = {"text_config": settings, "vision_config": VISION | {"out_hidden_size": 64}}
    torch.manual_seed(0)
    model = cls(cls.config_class(**settings)).eval()
    with torch.no_grad():  # Norms and biases start as ones and zeros, which would hide faults.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
        mxfp4 = _with_mxfp4_experts(model) if family.startswith("GptOss") else {}
    model.save_pretrained(folder, state_dict=model.state_dict() | mxfp4 if mxfp4 else None)
    words = tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)
    return model


def _with_mxfp4_experts(model):
    """The builder quantises GPT-OSS from the four-bit tensors that it is published with."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = {}
    for name, weight in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = weight.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.full(blocks.shape[:3], 122, dtype=torch.uint8)
            weight.copy_(convert_moe_packed_tensors(blocks, scales))
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return tensors


def build(checkpoint, folder, provider, precision, *options):
    builder = import_builder()
    arguments = (None, str(checkpoint), str(folder), precision, provider, str(folder / "cache"))
    extra = builder.parse_extra_options(*arguments, ["hf_token=false", *options])
    _with_older_keys(extra["hf_details"]["hf_config"])
    builder.create_model(*arguments, **extra)
    return folder / "model.onnx"


def _with_older_keys(config):
    """The builder reads some of Gemma's settings where transformers no longer keeps them."""
    if config.model_type == "gemma3_text":
        config.rope_local_base_freq = config.rope_parameters["sliding_attention"]["rope_theta"]
        config.rope_parameters = config.rope_parameters["full_attention"]
    if config.model_type == "gemma4":
        for each in (config, config.text_config):
            each.allow_global_per_layer_attribute_access = True
            each.global_head_dim, each.num_global_key_value_heads = 32, 1
