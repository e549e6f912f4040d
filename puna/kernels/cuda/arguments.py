"""The structs that kernels take, field for field as the `.cu` sources declare them."""

from ctypes import Structure, c_float, c_int, c_void_p

from puna.kernels.step import StepLayout


def _fields(pointers: str = "", ints: str = "", floats: str = "") -> list[tuple[str, type]]:
    kinds = (pointers, c_void_p), (ints, c_int), (floats, c_float)
    return [(name, kind) for names, kind in kinds for name in names.split()]


class Step(Structure):
    _fields_ = _fields(" ".join(StepLayout._fields[:-1]))


class Part(Structure):
    _fields_ = _fields("units out", "strips first_bias first_block blocks split_tiles split_blocks")


class Routing(Structure):
    _fields_ = _fields("scores scales live choices pairs tile_experts tiles", "score_stride")


class Handover(Structure):
    _fields_ = _fields("slices squares norm")


class Matmul(Structure):
    _fields_ = (
        ("parts", Part * 3),
        ("routing", Routing),
        ("next", Handover),
        *_fields(
            "x norm bias staged token_factors parked arrivals",
            "tokens x_stride out_stride last_bias",
            "epsilon scale softcap",
        ),
    )


class Attention(Structure):
    _fields_ = (
        ("step", Step),
        ("next", Handover),
        *_fields(
            "qkv out cache turns slopes sinks query_norm key_norm parked arrivals",
            "tokens kv_heads qkv_stride out_stride row_tiles splits sharpening_period",
            "scale softcap amplitude sharpening query_epsilon key_epsilon",
        ),
        *_fields("upcoming", "upcoming_strips upcoming_strip_bytes"),
    )


class Blend(Structure):
    _fields_ = _fields("out x gate weight bias", "rows out_stride x_stride gate_stride", "epsilon scale")


class DeltaNet(Structure):
    _fields_ = (
        ("step", Step),
        *_fields(
            "qkv rates taps decay step_bias convolved out states",
            "qkv_stride rates_stride taps_stride out_stride",
        ),
    )
