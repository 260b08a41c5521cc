"""The private torch names that optimize uses. Without one, it takes a slower way."""

import warnings
from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ...ops.torch_internals import find


def _all_or_none(**paths: str) -> Any:
    found = {name: find(path) for name, path in paths.items()}
    return None if any(each is None for each in found.values()) else SimpleNamespace(**found)


@cache
def onednn() -> Any:
    return _all_or_none(
        has_bfloat16="torch:ops.mkldnn._is_mkldnn_bf16_supported",
        has_float16="torch:ops.mkldnn._is_mkldnn_fp16_supported",
        layout_of="torch:ops.mkldnn._get_mkldnn_serialized_md",
        pack_linear="torch:ops.mkldnn._reorder_linear_weight",
        pack_convolution="torch:ops.mkldnn._reorder_convolution_weight",
        pack_transposed="torch:ops.mkldnn._reorder_convolution_transpose_weight",
        pack_lstm="torch:ops.mkldnn._reorder_mkldnn_rnn_layer_weight",
        linear="torch:ops.mkldnn._linear_pointwise.default",
        convolve="torch:ops.mkldnn._convolution_pointwise.default",
        convolve_add="torch:ops.mkldnn._convolution_pointwise.binary",
        convolve_add_="torch:ops.mkldnn._convolution_pointwise_.binary",
        convolve_transposed="torch:ops.mkldnn._convolution_transpose_pointwise.default",
        lstm="torch:ops.aten.mkldnn_rnn_layer",
    )


@cache
def int8() -> Any:
    return _all_or_none(
        pack_linear="torch:ops.onednn.qlinear_prepack",
        pack_convolution="torch:ops.onednn.qconv_prepack",
        linear="torch:ops.onednn.qlinear_pointwise.default",
        convolve="torch:ops.onednn.qconv_pointwise.default",
        convolve_add_="torch:ops.onednn.qconv2d_pointwise.binary",
        max_pool="torch:ops.quantized.max_pool2d.default",
    )


@cache
def blocks() -> Any:
    return _all_or_none(
        pack_int4="torch:ops.aten._convert_weight_to_int4pack_for_cpu",
        int4_linear="torch:_weight_int4pack_mm_for_cpu",
        sum_4bit_rows="torch:ops.quantized.embedding_bag_4bit_rowwise_offsets.default",
        sum_8bit_rows="torch:ops.quantized.embedding_bag_byte_rowwise_offsets.default",
    )


@cache
def half() -> Any:
    return _all_or_none(
        pack_linear="torch:ops.quantized.linear_prepack_fp16",
        linear="torch:ops.quantized.linear_dynamic_fp16.default._handle",
        # The usual way to call an operator takes 15 us to inspect the packed weights.
        call="torch:_C._dispatch_call_boxed",
    )


@cache
def small_int8() -> Any:
    return _all_or_none(
        quantized_tensor="torch:_make_per_channel_quantized_tensor",
        pack_linear="torch:ops.quantized.linear_prepack",
        linear="torch:ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default._handle",
        call="torch:_C._dispatch_call_boxed",
    )


@cache
def compiler() -> Any:
    found = _all_or_none(
        python_dispatcher="torch._dispatch.python:enable_python_dispatcher",
        TracingContext="torch._guards:TracingContext",
        tracing="torch._guards:tracing",
        config="torch._inductor.config:",
        compile_graph="torch._inductor.compile_fx:compile_fx_inner",
        decompositions="torch._inductor.decomposition:select_decomp_table",
        set_fake_mode="torch._inductor.virtualized:V.set_fake_mode",
        FakeTensorMode="torch._subclasses.fake_tensor:FakeTensorMode",
    )
    if found is None:
        warnings.warn("compile=True does nothing with this version of torch.", stacklevel=2)
    return found


@cache
def below_autograd() -> Any:
    """A context in which calls skip the tracking of views and writes, yet give ordinary tensors."""
    return find("torch:_C._AutoDispatchBelowADInplaceOrView") or nullcontext


def without_wrapper(function: Any) -> Any:
    """The C++ entry of an operator from `torch.ops`, which saves a Python call."""
    is_overload = type(function).__name__ == "OpOverload"
    return getattr(function, "_op", function) if is_overload else function


def forget_former_targets(graph: Any) -> None:
    """fx indexes nodes by target, and so keeps every target that a node ever had alive."""
    index = getattr(getattr(graph, "_find_nodes_lookup_table", None), "table", {})
    for key in [key for key, nodes in index.items() if not nodes]:
        del index[key]


def may_have_been_written(tensor: Tensor) -> bool:
    return bool(getattr(tensor, "_version", True))
