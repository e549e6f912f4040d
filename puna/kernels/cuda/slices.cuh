// Activations as mma.sync takes them.
//
// Every 32 columns of a token (a slice) are scaled by their own peak, to int8 for quantized weights and to
// f16 for floats, so nothing overflows. For each slice in turn, a tile of TOKENS tokens holds
//
//   [token][t][columns 4t..4t+3, then 16+4t..16+4t+3] [scale][token] [sum][token] [sum of a half][2][token]
//
// Defines: QUANTIZED_WEIGHTS; STAGE_BLOCKS, the blocks that stage a token, which is 1 with a norm.
#pragma once
#include "matmul.cuh"

struct Slices {
  static constexpr int VALUE_BYTES = QUANTIZED_WEIGHTS ? 32 : 64, BYTES = TOKENS * (VALUE_BYTES + 16);
  enum Term { SCALE, SUM, HALF_SUM };

  u8* data;

  Slices from(int slice) const { return {data + slice * BYTES}; }
  u8* values(int token) const { return data + token * VALUE_BYTES + lane_id() % 4 * (VALUE_BYTES / 4); }
  float* terms(int term) const { return (float*)(data + TOKENS * VALUE_BYTES) + term * TOKENS; }
};

inline u32 round_to_bytes(float4 v, float factor) {
  const auto rounded = [&](float x) { return __float_as_uint(fmaf(x, factor, WHOLE_NUMBERS)); };
  return __byte_perm(__byte_perm(rounded(v.x), rounded(v.y), 0x40),
                     __byte_perm(rounded(v.z), rounded(v.w), 0x40), 0x5410);
}

// Four neighbouring lanes write one slice.
inline void write_slice(Slices slice, int token, float4 first, float4 second) {
  const float top = across_lanes<1, 4>(peak(peak(SMALLEST_PEAK, first), second), max_or_nan);
  const float scale = top * (1.f / 127), factor = __fdividef(127, top);
  const int t = lane_id() % 4;
  if constexpr (QUANTIZED_WEIGHTS) {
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

// This warp's share of a token's slices, from a row of x, as one of WARPS_A_TOKEN. Returns the lane's sum of
// squares.
template <int WARPS_A_TOKEN, int MOST_IN_FLIGHT>
inline float write_slices(const Matmul& m, Slices slices, int token, int row, int warp) {
  constexpr int STRIDE = WARPS_A_TOKEN * 256, ROUNDS = ceil_div(K, STRIDE);
  constexpr int BATCHES = ceil_div(ROUNDS, MOST_IN_FLIGHT), IN_FLIGHT = ceil_div(ROUNDS, BATCHES);
  constexpr bool RAGGED = BATCHES * IN_FLIGHT * STRIDE != K;
  float squares = 0;
#pragma unroll 1
  for (int batch = 0; batch < BATCHES; batch++) {
    const auto start = [&](int i) { return (batch * IN_FLIGHT + i) * STRIDE + warp * 256; };
    const auto column = [&](int i, int half) {
      return start(i) + lane_id() / 4 * 32 + half * 16 + lane_id() % 4 * 4;
    };
    Input inputs[IN_FLIGHT][2];
#pragma unroll
    for (int i = 0; i < 2 * IN_FLIGHT; i++)
      inputs[i / 2][i % 2] = Input::load<RAGGED>(m, row, column(i / 2, i % 2));
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      if (RAGGED && start(i) >= K) break;
      write_slice(slices.from(start(i) / 32 + lane_id() / 4), token % TOKENS,
                  inputs[i][0].weighted(column(i, 0), squares), inputs[i][1].weighted(column(i, 1), squares));
    }
  }
  return squares;
}

inline Slices staged_tile(const Matmul& m, int tile) {
  return {m.staged + size_t(tile) * PADDED_K / 32 * Slices::BYTES};
}

// STAGE_BLOCKS blocks a token.
extern "C" __global__ void __launch_bounds__(256) stage(const __grid_constant__ Matmul m) {
  release_successor();
  await_predecessor();
  const int token = blockIdx.x / STAGE_BLOCKS, piece = blockIdx.x % STAGE_BLOCKS;
  const int row = source_row(m, token);
  if (row < 0) return;
  float squares =
      write_slices<8 * STAGE_BLOCKS, 2>(m, staged_tile(m, token / TOKENS), token, row, piece * 8 + warp_id());
  if (NORMALIZE) squares = block_sum(squares);
  if (threadIdx.x == 0 && piece == 0) m.token_factors[token] = norm_factor(m, squares);
}
