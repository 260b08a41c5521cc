"""ONNX's element types, by their numbers, and the torch dtypes that hold them."""

import torch

FLOAT, UINT8, INT8, UINT16, INT16, INT32, INT64, STRING, BOOL, FLOAT16, DOUBLE = range(1, 12)
UINT32, UINT64, COMPLEX64, COMPLEX128, BFLOAT16 = range(12, 17)
FLOAT8E4M3FN, FLOAT8E4M3FNUZ, FLOAT8E5M2, FLOAT8E5M2FNUZ = range(17, 21)
UINT4, INT4, FLOAT4E2M1, FLOAT8E8M0, UINT2, INT2, FLOAT6E2M3, FLOAT6E3M2 = range(21, 29)

STANDARD_FLOATS = frozenset({FLOAT, DOUBLE, FLOAT16, BFLOAT16})

NATIVE = {
    FLOAT: torch.float32,
    UINT8: torch.uint8,
    INT8: torch.int8,
    UINT16: torch.uint16,
    INT16: torch.int16,
    INT32: torch.int32,
    INT64: torch.int64,
    BOOL: torch.bool,
    FLOAT16: torch.float16,
    DOUBLE: torch.float64,
    UINT32: torch.uint32,
    UINT64: torch.uint64,
    COMPLEX64: torch.complex64,
    COMPLEX128: torch.complex128,
    BFLOAT16: torch.bfloat16,
    FLOAT8E4M3FN: torch.float8_e4m3fn,
    FLOAT8E4M3FNUZ: torch.float8_e4m3fnuz,
    FLOAT8E5M2: torch.float8_e5m2,
    FLOAT8E5M2FNUZ: torch.float8_e5m2fnuz,
    FLOAT8E8M0: torch.float8_e8m0fnu,
}

# torch cannot compute with types narrower than a byte. Each rides, one element to a byte, in a
# dtype that holds all of its values exactly. Strings are numpy arrays of Python str objects.
CARRIERS = {
    UINT4: torch.uint8,
    INT4: torch.int8,
    UINT2: torch.uint8,
    INT2: torch.int8,
    FLOAT4E2M1: torch.float8_e4m3fn,
    FLOAT6E2M3: torch.float8_e4m3fn,
    FLOAT6E3M2: torch.float8_e4m3fn,
}

ELEMENT_TYPES = {dtype: element_type for element_type, dtype in NATIVE.items()}
NAMES = {kind: str(dtype).removeprefix("torch.") for kind, dtype in NATIVE.items()}


def torch_dtype(element_type: int) -> torch.dtype:
    dtype = NATIVE.get(element_type) or CARRIERS.get(element_type)
    if dtype is None:
        raise ValueError(f"element type {element_type} has no torch dtype")
    return dtype
