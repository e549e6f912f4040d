// Activations for mma.sync, and a warp's product of them with one unit.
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
  const auto rounded = [&](float x) { return __float_as_uint(fmaf(x, factor, 12582912.f)); };
  return __byte_perm(__byte_perm(rounded(v.x), rounded(v.y), 0x40), __byte_perm(rounded(v.z), rounded(v.w), 0x40),
                     0x5410);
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

// This warp's share of a token's slices, as one of WARPS_A_TOKEN. Returns the lane's sum of squares.
template <int WARPS_A_TOKEN, int MOST_IN_FLIGHT>
inline float write_slices(const Matmul& m, Slices slices, int token, int warp) {
  constexpr int STRIDE = WARPS_A_TOKEN * 256, ROUNDS = ceil_div(K, STRIDE);
  constexpr int BATCHES = ceil_div(ROUNDS, MOST_IN_FLIGHT), IN_FLIGHT = ceil_div(ROUNDS, BATCHES);
  constexpr bool RAGGED = BATCHES * IN_FLIGHT * STRIDE != K;
  float squares = 0;
#pragma unroll 1
  for (int batch = 0; batch < BATCHES; batch++) {
    const auto start = [&](int i) { return (batch * IN_FLIGHT + i) * STRIDE + warp * 256; };
    const auto column = [&](int i, int half) { return start(i) + lane_id() / 4 * 32 + half * 16 + lane_id() % 4 * 4; };
    Input inputs[IN_FLIGHT][2];
#pragma unroll
    for (int i = 0; i < 2 * IN_FLIGHT; i++) inputs[i / 2][i % 2] = Input::load<RAGGED>(m, token, column(i / 2, i % 2));
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      if (RAGGED && start(i) >= K) break;
      write_slice(slices.from(start(i) / 32 + lane_id() / 4), token % TOKENS, inputs[i][0].weighted(column(i, 0), squares),
                  inputs[i][1].weighted(column(i, 1), squares));
    }
  }
  return squares;
}

inline Slices staged_tile(const Matmul& m, int tile) {
  return {m.staged + size_t(tile) * PADDED_K / 32 * Slices::BYTES};
}

// On a grid of (tokens, STAGE_BLOCKS), with blocks small enough to fit beside two matmuls.
extern "C" __global__ void __launch_bounds__(256, 4) stage(const __grid_constant__ Matmul m) {
  release_successor();
  await_predecessor();
  const int token = blockIdx.x;
  float squares = write_slices<8 * STAGE_BLOCKS, 2>(m, staged_tile(m, token / TOKENS), token, blockIdx.y * 8 + warp_id());
  if (NORMALIZE) squares = block_sum(squares);
  if (threadIdx.x == 0 && blockIdx.y == 0) m.token_factors[token] = norm_factor(m, squares);
}

// An mma has eight columns. With fewer tokens, the spare columns keep the dot products of several groups
// apart: column `part * WIDTH + token` is given the token's activations for that group and zeros for the
// others. One accumulator then serves PARTS groups, and each lane scales a different one.
constexpr int WIDTH = lesser(TOKENS, 8), OCTETS = TOKENS / WIDTH;

template <class Unit>
constexpr int PARTS = lesser(8 / WIDTH, Unit::COLUMNS / Unit::GROUP);

template <class Unit>
inline float4 dot_products(Unit unit, Slices slices, int first_group, int octet) {
  const int part = lane_id() / 4 / WIDTH, group = first_group + part % PARTS<Unit>;
  const u8* values = slices.from(group * Unit::GROUP / 32).values(octet * 8 + lane_id() / 4 % WIDTH);
  int whole[4] = {};
  float real[4] = {};
#pragma unroll
  for (int p = 0; p < PARTS<Unit>; p++) {
    const auto own = [&](u32 word) { return WIDTH == 8 || part == p ? word : 0; };
    const int step = (first_group + p) * Unit::GROUP / 16;
    if constexpr (!Unit::QUANTIZED) {
      const uint4 b = *(const uint4*)values;
      mma_halves(real, unit.halves(step), own(b.x), own(b.y));
      mma_halves(real, unit.halves(step + 1), own(b.z), own(b.w));
    } else if constexpr (Unit::GROUP == 32) {
      const uint2 b = *(const uint2*)values;
      mma_bytes(whole, unit.bytes(step), unit.bytes(step + 1), own(b.x), own(b.y));
    } else {
      mma_bytes(whole, unit.bytes(step), own(((const u32*)values)[group % 2]));
    }
  }
  if constexpr (Unit::QUANTIZED) {
    if (Unit::MIXED) whole[2] -= whole[0], whole[3] -= whole[1];
    return {float(whole[0]), float(whole[1]), float(whole[2]), float(whole[3])};
  } else {
    return {real[0], real[1], real[2], real[3]};
  }
}

// Adds unit x slices to `sums`, which is laid out as the results of OCTETS mmas.
template <class Unit>
inline void multiply(float (&sums)[4 * OCTETS], Unit unit, Slices slices) {
  const int t = lane_id() % 4;
#pragma unroll
  for (int first_group = 0; first_group < Unit::COLUMNS / Unit::GROUP; first_group += PARTS<Unit>) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
      const float4 dots = dot_products(unit, slices, first_group, octet);
#pragma unroll
      for (int column = 0; column < 2; column++) {
        const int group = first_group + (WIDTH == 1 ? 2 * t | column : 2 * t / WIDTH) % PARTS<Unit>;
        const auto term = [&](int which) {
          const float* terms = slices.from(group * Unit::GROUP / 32).terms(which);
          if (WIDTH == 1) return *terms;
          const float2 pair = *(const float2*)(terms + octet * 8 + 2 * t % WIDTH);
          return column ? pair.y : pair.x;
        };
#pragma unroll
        for (int side = 0; side < 2; side++) {
          const float dot = (side ? column ? dots.w : dots.z : column ? dots.y : dots.x) * term(Slices::SCALE);
          float& sum = sums[4 * octet + 2 * side + column];
          if constexpr (Unit::QUANTIZED) {
            const Scale line = unit.line(group, side);
            const float total = term(Unit::GROUP == 32 ? Slices::SUM : Slices::HALF_SUM + group % 2);
            sum = fmaf(line.scale, dot, fmaf(-line.minimum, total, sum));
          } else {
            sum += dot;
          }
        }
      }
    }
  }
}

// Asks L2 for a unit that this warp will read soon.
template <class Unit>
inline void prefetch_unit(const u8* unit) {
#pragma unroll
  for (int at = 0; at < Unit::BYTES; at += 32 * 64)
    if (at + lane_id() * 64 < Unit::BYTES) prefetch_to_l2(unit + at + lane_id() * 64);
}
