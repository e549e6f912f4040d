// What all matmul kernels share: their arguments, reading the activations, and writing the results.
//
// Defines: UNITS, the unit type of each part; K, the columns; NORMALIZE; TOKENS, the tokens in a tile;
// ENDING, BIAS_STEP, SCALED, ACTIVATION and CAPPED, for the epilogue. With experts, there is one part:
// EXPERT_STRIPS of each expert's, one after another. Of every SEGMENT columns of x, only the first FILLED
// count.
#pragma once
#include "activations.cuh"
#include "routing.cuh"
#include "slice_layout.cuh"
#include "unit.cuh"

// Rows of one format, and the blocks that work on them.
struct Part {
  const u8* units;
  float* out;  // at this part's first column
  int strips;  // of 16 rows
  int first_bias;
  int first_block, blocks;
  int split_tiles, split_blocks;  // see stream_k.cuh
};

struct Matmul {
  Part parts[3];
  Routing routing;
  Handover next;
  const float *x, *norm, *bias;
  u8* staged;  // x as the tensor cores take it
  // By which the products of `staged` are still to be multiplied; or a Handover's squares.
  float* token_factors;
  float* parked;
  u32* arrivals;
  int tokens, x_stride, out_stride, last_bias;
  float epsilon, scale, softcap;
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
    if (MAY_OVERHANG && column >= K || FILLED < SEGMENT && column % SEGMENT >= FILLED) return {};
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
    squares += dot(x, x);
    return x * weight;
  }
};

// The row of x that a staged row comes from, or a negative number. Experts stage a row for each pair: the
// token's for gate and up, and the pair's own for down.
inline int source_row(const Matmul& m, int staged_row) {
  if (!EXPERTS) return staged_row < m.tokens ? staged_row : -1;
  const int pair = staged_row < *m.routing.tiles * TOKENS ? m.routing.pairs[staged_row] : -1;
  return NORMALIZE && pair >= 0 ? pair / USED : pair;
}

// The norm's division is linear, so it waits until after the product.
inline float norm_factor(const Matmul& m, float squares) {
  return NORMALIZE ? rsqrtf(squares * (1.f / K) + m.epsilon) : 1.f;
}

enum Ending {
  STORE,
  ADD,
  GATE_PAIRS,  // even rows are the gate and odd rows are up
  GATE_STORED  // these rows are up, and the output already holds the gate
};

// Of an even row of the part and the next one.
inline float2 bias_pair(const Matmul& m, const Part& part, int row) {
  const auto at = [&](int i) { return __ldg(m.bias + min(part.first_bias + i * BIAS_STEP, m.last_bias)); };
  return BIAS_STEP ? float2{at(row), at(row + 1)} : float2{};
}

// Delivers one token's results for an even row and the next one. `weight` is on the result of a gate.
inline void finish_pair(const Matmul& m, const Part& part, int token, int row, float even, float odd,
                        float2 bias, float weight = 1) {
  if (BIAS_STEP) even += bias.x, odd += bias.y;
  if (SCALED) even *= m.scale, odd *= m.scale;
  const auto result = [&](float y, float up = 1) {
    y = activate<ACTIVATION>(y, up);
    return CAPPED ? m.softcap * tanhf(y / m.softcap) : ENDING == STORE ? y : y * weight;
  };
  float* at = part.out + size_t(token) * m.out_stride + (ENDING == GATE_PAIRS ? row / 2 : row);
  if (ENDING == STORE) *(float2*)at = {result(even), result(odd)};
  if (ENDING == ADD) add_in_memory(at, even, odd);
  if (ENDING == GATE_PAIRS) *at = result(even, odd);
  if (ENDING == GATE_STORED) *(float2*)at = {result(__ldcg(at), even), result(__ldcg(at + 1), odd)};
}
