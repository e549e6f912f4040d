// What all matmul kernels share: their arguments, reading the activations, and writing the results.
//
// Defines: UNITS, the unit type of each part; K, the columns; NORMALIZE; ENDING; TOKENS, the tokens in a
// tile.
#pragma once
#include "unit.cuh"

// Rows of one format, and the blocks that work on them.
struct Part {
  const u8* units;
  float* out;  // at this part's first column
  int strips;  // of 16 rows
  int first_block, blocks;
  int split_tiles, split_blocks;  // see stream_k.cuh
};

struct Matmul {
  Part parts[3];
  const float* x;
  const float* norm;
  u8* staged;            // x as the tensor cores take it
  float* token_factors;  // by which the products of `staged` are still to be multiplied
  float* parked;
  u32* arrivals;
  int tokens, x_stride, out_stride;
  float epsilon;
};

// Calls body(a unit of this block's type, its part).
template <class Unit, class... Others, class Body>
inline void with_own_part(const Part* parts, Body body) {
  if constexpr (sizeof...(Others) > 0) {
    if (blockIdx.x >= parts[1].first_block) return with_own_part<Others...>(parts + 1, body);
  }
  body(Unit{}, *parts);
}

// Staged rows are padded with zeros to whole units of any format.
constexpr int PADDED_K = ceil_div(K, 256) * 256;

// Four activations and their norm weights. Loading is apart from use, so that many loads can be in flight.
struct Input {
  float4 x, weight;

  template <bool MAY_OVERHANG = true>
  static Input load(const Matmul& m, int token, int column) {
    if (MAY_OVERHANG && column >= K) return {};
    Input input{__ldcg((const float4*)(m.x + size_t(token) * m.x_stride + column))};
    if (NORMALIZE) input.weight = __ldg((const float4*)(m.norm + column));
    return input;
  }

  float4 weighted(int column, float& squares) {
    if (K % 4 != 0) {
      if (column + 1 >= K) x.y = weight.y = 0;
      if (column + 2 >= K) x.z = weight.z = 0;
      if (column + 3 >= K) x.w = weight.w = 0;
    }
    if (!NORMALIZE) return x;
    squares += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
    return x * weight;
  }
};

constexpr float SMALLEST_PEAK = 1e-30f;  // keeps the reciprocal of an all-zero group finite

inline float peak(float so_far, float4 v) {
  return max_or_nan(max_or_nan(so_far, max_or_nan(fabsf(v.x), fabsf(v.y))),
                    max_or_nan(fabsf(v.z), fabsf(v.w)));
}

// The norm's division is linear, so it waits until after the product.
inline float norm_factor(const Matmul& m, float squares) {
  return NORMALIZE ? rsqrtf(squares * (1.f / K) + m.epsilon) : 1.f;
}

// Every thread of the block gets the result. A kernel calls this once for each kind of Combine.
template <class Combine>
inline float across_block(float value, Combine combine) {
  __shared__ float of_warp[32];
  value = across_lanes(value, combine);
  if (lane_id() == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return across_lanes(lane_id() < blockDim.x / 32 ? of_warp[lane_id()] : 0.f, combine);
}
inline float block_sum(float value) {
  return across_block(value, [](float a, float b) { return a + b; });
}

enum Ending {
  STORE,
  ADD,
  GATE_PAIRS,  // even rows are the gate and odd rows are up
  GATE_STORED  // these rows are up, and the output already holds the gate
};

inline float gated(float gate, float up) { return __fdividef(gate, 1 + __expf(-gate)) * up; }

// Delivers one token's results for an even row and the next one.
inline void finish_pair(const Matmul& m, const Part& part, int token, int row, float even, float odd) {
  float* at = part.out + size_t(token) * m.out_stride + (ENDING == GATE_PAIRS ? row / 2 : row);
  if (ENDING == STORE) *(float2*)at = {even, odd};
  if (ENDING == ADD) add_in_memory(at, even, odd);
  if (ENDING == GATE_PAIRS) *at = gated(even, odd);
  if (ENDING == GATE_STORED) *(float2*)at = {gated(__ldcg(at), even), gated(__ldcg(at + 1), odd)};
}
