"""Element types by name, so that plans can count bytes without torch."""

from parakit.errors import ShardingError

_NAMES_BY_SIZE = {
    1: "bool uint8 int8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu "
    "float4_e2m1fn_x2 uint1 uint2 uint3 uint4 uint5 uint6 uint7 int1 int2 int3 int4 int5 int6 int7 "
    "bits8 bits1x8 bits2x4 bits4x2",
    2: "uint16 int16 float16 bfloat16 bits16",
    4: "uint32 int32 float32 complex32",
    8: "uint64 int64 float64 complex64",
    16: "complex128",
}
ITEMSIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}

# One step each. A change of kind (integer to float) is never taken for a widening: it is usually a mistake.
_WIDER = {
    "uint8": ("uint16", "int16"),
    "uint16": ("uint32", "int32"),
    "uint32": ("uint64", "int64"),
    "int8": ("int16",),
    "int16": ("int32",),
    "int32": ("int64",),
    "float8_e4m3fn": ("float16", "bfloat16"),
    "float8_e4m3fnuz": ("float16", "bfloat16"),
    "float8_e5m2": ("float16", "bfloat16"),
    "float8_e5m2fnuz": ("float16", "bfloat16"),
    "float8_e8m0fnu": ("float32",),
    "float16": ("float32",),
    "bfloat16": ("float32",),
    "float32": ("float64",),
    "complex32": ("complex64",),
    "complex64": ("complex128",),
}


def dtype_name(dtype: object) -> str:
    """The name, such as "float32", of a torch dtype, a numpy dtype or a name."""
    name = (dtype.__name__ if isinstance(dtype, type) else str(dtype)).removeprefix("torch.")
    if name not in ITEMSIZES:
        raise ShardingError(f"Unknown dtype {dtype!r}. Use one of: {', '.join(sorted(ITEMSIZES))}.")
    return name


def is_lossless(source: str, target: str) -> bool:
    """Whether `target` is `source`, or a wider type of its kind that holds all of its values."""
    return source == target or any(is_lossless(wider, target) for wider in _WIDER.get(source, ()))
