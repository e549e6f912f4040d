"""Elementary functions of f32 scalars and vectors."""

from math import e, log2, pi, sqrt

from puna.kernels.cpu.builder import F32, I32, Value
from puna.kernels.operands import Activation

LOG2_E = log2(e)
CLAMP = 7.0

_ROUNDER = 1.5 * 2**23
"""Added to a small float, it leaves the nearest integer in the lowest bits."""
_ROUNDER_BITS = 0x4B400000
_ROOT_HALF_BITS = 0x3F3504F3
_EXP2_SERIES = (1.3266971e-3, 9.6754597e-3, 5.5507426e-2, 2.4022122e-1, 6.9314695e-1, 1.0)
"""2**x between -0.5 and 0.5 to within 3e-7, highest power first."""


def _polynomial(x: Value, coefficients: tuple[float, ...]) -> Value:
    total = x.b.constant(x.type, coefficients[0])
    for coefficient in coefficients[1:]:
        total = total.fma(x, coefficient)
    return total


def nearest_integer(x: Value) -> Value:
    return (x + _ROUNDER).view(I32) - _ROUNDER_BITS


def exp2(x: Value) -> Value:
    """2**x for x up to 127. It is exactly 0 from -127 down, and NaN for NaN."""
    x = x.max(-127.0)
    rounded = x + _ROUNDER
    fraction = x - (rounded - _ROUNDER)
    return _polynomial(fraction, _EXP2_SERIES) * ((rounded.view(I32) + 127) << 23).view(F32)


def log(x: Value) -> Value:
    """For positive normal x, as exponent * log 2 + 2 atanh((m - 1) / (m + 1)) with m near 1."""
    exponent = ((x.view(I32) + (0x3F800000 - _ROOT_HALF_BITS)) >> 23) - 127
    mantissa = (x.view(I32) - (exponent << 23)).view(F32)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = _polynomial(ratio * ratio, (2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0))
    return series.fma(ratio, exponent.to(F32) * (1 / LOG2_E))


def tanh(x: Value) -> Value:
    """Near 0, where the exponential's form would cancel, it is the Taylor series."""
    square = x * x
    near = _polynomial(square, (62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0)) * x
    growth = exp2((x * (2 * LOG2_E)).min(64.0))
    return (square < 0.09).select(near, (growth - 1.0) / (growth + 1.0))


def exp(x: Value) -> Value:
    return exp2((x * LOG2_E).min(127.0))


def inverse_root(x: Value) -> Value:
    return x.b.constant(F32, 1.0) / x.b.call("llvm.sqrt.f32", F32, x)


def softplus(x: Value) -> Value:
    return x.max(0.0) + log(exp(x.min(-x)) + 1.0)


def activate(activation: Activation, x: Value) -> Value:
    """Each is a factor times a sigmoid. "clamped" gives its gate's share of the result."""
    factor = x.b.constant(x.type, 1.0) if activation == "sigmoid" else x
    if activation == "gelu":
        x = (x * x).fma(0.044715, 1.0) * x * sqrt(8 / pi)
    elif activation == "clamped":
        factor = x.min(CLAMP)
        x = factor * 1.702
    return factor / (exp2((x * -LOG2_E).min(127.0)) + 1.0)
