// The functions of Python's `Activation`.
#pragma once
#include "ptx.cuh"

enum Activation { IDENTITY, SILU, GELU, SIGMOID, CLAMPED };

inline float times_sigmoid(float x, float of) { return __fdividef(x, 1 + __expf(-of)); }

// KIND(gate) * up
template <Activation KIND>
inline float activate(float gate, float up = 1) {
  if (KIND == SILU) return times_sigmoid(gate, gate) * up;
  if (KIND == GELU) return times_sigmoid(gate, gate * (1.59576912f + 0.07135481f * gate * gate)) * up;
  if (KIND == SIGMOID) return times_sigmoid(up, gate);
  if (KIND == IDENTITY) return gate * up;
  const float held = gate > 7 ? 7 : gate;  // comparisons keep a NaN
  return times_sigmoid(held, 1.702f * held) * ((up > 7 ? 7 : up < -7 ? -7 : up) + 1);
}

template <Activation KIND>
inline float4 activate(float4 gate, float4 up = {1, 1, 1, 1}) {
  return {activate<KIND>(gate.x, up.x), activate<KIND>(gate.y, up.y), activate<KIND>(gate.z, up.z),
          activate<KIND>(gate.w, up.w)};
}
