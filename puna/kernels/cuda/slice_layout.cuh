// Activations as mma.sync takes them.
//
// Every 32 columns of a token (a slice) are scaled by their own peak, to int8 for quantized weights and to
// f16 for floats, so nothing overflows. For each slice in turn, a tile of TOKENS tokens holds
//
//   [token][t][columns 4t..4t+3, then 16+4t..16+4t+3] [scale][token] [sum][token] [sum of a half][2][token]
//
// Defines: TOKENS; NEXT_SLICES, the form in which this kernel writes the next one's slices.
#pragma once
#include "formats.cuh"
#include "reductions.cuh"

enum SliceForm { NO_SLICES, INT8_SLICES, F16_SLICES };

constexpr float SMALLEST_PEAK = 1e-30f;  // keeps the reciprocal of an all-zero group finite

inline float peak(float so_far, float4 v) {
  return max_or_nan(max_or_nan(so_far, max_or_nan(fabsf(v.x), fabsf(v.y))),
                    max_or_nan(fabsf(v.z), fabsf(v.w)));
}

template <bool QUANTIZED>
struct SlicesOf {
  static constexpr int VALUE_BYTES = QUANTIZED ? 32 : 64, BYTES = TOKENS * (VALUE_BYTES + 16);
  enum Term { SCALE, SUM, HALF_SUM };

  u8* data;

  SlicesOf from(int slice) const { return {data + slice * BYTES}; }
  u8* values(int token) const { return data + token * VALUE_BYTES + lane_id() % 4 * (VALUE_BYTES / 4); }
  float* terms(int term) const { return (float*)(data + TOKENS * VALUE_BYTES) + term * TOKENS; }
};

inline u32 round_to_bytes(float4 v, float factor) {
  const auto rounded = [&](float x) { return __float_as_uint(fmaf(x, factor, WHOLE_NUMBERS)); };
  return __byte_perm(__byte_perm(rounded(v.x), rounded(v.y), 0x40),
                     __byte_perm(rounded(v.z), rounded(v.w), 0x40), 0x5410);
}

// Four neighbouring lanes write one slice.
template <bool QUANTIZED>
inline void write_slice(SlicesOf<QUANTIZED> slice, int token, float4 first, float4 second) {
  const float top = across_lanes<1, 4>(peak(peak(SMALLEST_PEAK, first), second), max_or_nan);
  const float scale = top * (1.f / 127), factor = __fdividef(127, top);
  const int t = lane_id() % 4;
  if constexpr (QUANTIZED) {
    const uint2 bytes = {round_to_bytes(first, factor), round_to_bytes(second, factor)};
    *(uint2*)slice.values(token) = bytes;
    const int both = lane_sum<1, 4>(sum_signed_bytes(bytes.x) + sum_signed_bytes(bytes.y) * 65536);
    const int low = short(both), high = both - low >> 16;
    slice.terms(t)[token] = scale * small_float(t == 0 ? 1 : t == 1 ? low + high : t == 2 ? low : high);
  } else {
    const uint2 low = pack_halves(first * factor), high = pack_halves(second * factor);
    *(uint4*)slice.values(token) = {low.x, low.y, high.x, high.y};
    slice.terms(t)[token] = scale;
  }
}

// Where a kernel leaves its result for the matmul that follows, which then needs no launch of `stage`.
struct Handover {
  u8* slices;
  float* squares;     // [token][slice], for the norm
  const float* norm;  // may be null

  auto slice(int index) const { return SlicesOf<NEXT_SLICES == INT8_SLICES>{slices}.from(index); }
};
