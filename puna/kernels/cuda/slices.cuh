// Staging rows of x as slices (slice_layout.cuh).
//
// Defines: QUANTIZED_WEIGHTS; STAGE_BLOCKS, the blocks that stage a token, which is 1 with a norm.
#pragma once
#include "matmul.cuh"

using Slices = SlicesOf<QUANTIZED_WEIGHTS>;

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
