// Rounding to bf16 on every generation: Turing has no instruction for it.
#pragma once
#include "ptx.cuh"

inline u32 pack_bf16(float low, float high) {
  if constexpr (ARCH >= 80) return pack_halves<true>(low, high);
  const auto rounded = [](float x) {
    const u32 bits = __float_as_uint(x);
    return x == x ? bits + 0x7fff + (bits >> 16 & 1) >> 16 : 0x7fff;
  };
  return rounded(low) | rounded(high) << 16;
}
