"""Norms and gates by themselves, for what a matmul cannot do on its way in or out."""

from collections.abc import Callable
from typing import NamedTuple

from puna.kernels.cpu.activations import token_block
from puna.kernels.cpu.builder import F32, Builder, FloatRows, Floats, Integers, Real, Value
from puna.kernels.cpu.elementary import activate, inverse_root
from puna.kernels.cpu.isa import Isa
from puna.kernels.operands import Activation

_WIDE, _NARROW = 16, 4


class Recipe(NamedTuple):
    epsilon: float | None
    """None if there is no norm."""
    centred: bool
    activation: Activation | None
    """Of the gate, if there is one."""
    one_gate: bool
    """For the whole row."""
    add: bool


def _sweep(b: Builder, width: Value, visit: Callable[[Value, int], None]) -> None:
    """Visit each (column, lanes). None passes the width, where another view's columns may lie."""
    whole = width // _WIDE * _WIDE
    for first, end, lanes in (b.index(0), whole, _WIDE), (whole, width, _NARROW):
        with b.loop(first, end, lanes) as column:
            visit(column, lanes)


def _mean(b: Builder, width: Value, term: Callable[[Value, int], Value]) -> Value:
    sums = {lanes: b.variable(b.constant(F32[lanes], 0.0)) for lanes in (_WIDE, _NARROW)}
    _sweep(b, width, lambda at, lanes: sums[lanes].store(sums[lanes].load() + term(at, lanes)))
    return (sums[_WIDE].load().sum() + sums[_NARROW].load().sum()) / width.to(F32)


def blend(
    b: Builder,
    isa: Isa,
    recipe: Recipe,
    *,
    item: Value,
    out: FloatRows,
    x: FloatRows,
    gates: FloatRows,
    weight: Floats,
    bias: Floats,
    width: Value,
    group: Value,
    scale: Real,
    tokens: Integers,
) -> None:
    """Each `group` columns are normalized by themselves."""
    with token_block(item, tokens) as token, b.loop(0, width, group) as first:
        source, target = x[token] + first, out[token] + first
        mean = _mean(b, group, lambda at, lanes: (source + at).load(lanes)) if recipe.centred else 0.0

        def centred(at: Value, lanes: int) -> Value:
            return (source + at).load(lanes) - mean

        if recipe.epsilon is not None:
            variance = _mean(b, group, lambda at, lanes: centred(at, lanes) * centred(at, lanes))
            factor = inverse_root(variance + recipe.epsilon)
        if recipe.activation and recipe.one_gate:
            gate = activate(recipe.activation, gates[token][0])

        def write(at: Value, lanes: int) -> None:
            y = centred(at, lanes)
            if recipe.epsilon is not None:
                y = y * factor * (weight + at).load(lanes)
            if recipe.centred:
                y += (bias + at).load(lanes)
            if recipe.activation and recipe.one_gate:
                y *= gate
            elif recipe.activation:
                y *= activate(recipe.activation, (gates[token] + first + at).load(lanes))
            target[at] = (y + (target + at).load(lanes) if recipe.add else y) * scale.to(F32)

        _sweep(b, group, write)
