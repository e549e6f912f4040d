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
  const auto rounded = [&](float x) { return __float_as_uint(fmaf(x, factor, WHOLE_NUMBERS)); };
  return __byte_perm(__byte_perm(rounded(v.x), rounded(v.y), 0x40), __byte_perm(rounded(v.z), rounded(v.w), 0x40),
                     0x5410);
}

// Four neighbouring lanes write one slice.
inline void write_slice(Slices slice, int token, float4 first, float4 second) {
  const float top = across_lanes<1, 4>(peak(peak(SMALLEST_PEAK, first), second), max_or_nan);
  // With two bits to spare, WHOLE_NUMBERS * scale is exact.
  const float scale = __uint_as_float(__float_as_uint(top * (1.f / 127)) & ~3u), factor = __fdividef(127, top);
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

// STAGE_BLOCKS blocks a token.
extern "C" __global__ void __launch_bounds__(256) stage(const __grid_constant__ Matmul m) {
  release_successor();
  await_predecessor();
  const int token = blockIdx.x / STAGE_BLOCKS, piece = blockIdx.x % STAGE_BLOCKS;
  if (token >= m.tokens) return;
  float squares = write_slices<8 * STAGE_BLOCKS, 2>(m, staged_tile(m, token / TOKENS), token, piece * 8 + warp_id());
  if (NORMALIZE) squares = block_sum(squares);
  if (threadIdx.x == 0 && piece == 0) m.token_factors[token] = norm_factor(m, squares);
}

// An mma has eight columns. With fewer tokens, the spare columns keep the dot products of several groups
// apart: column `part * WIDTH + token` is given the token's activations for that group and zeros for the
// others. One accumulator then serves PARTS groups, and each lane scales a different one.
constexpr int WIDTH = lesser(TOKENS, 8), OCTETS = TOKENS / WIDTH;

template <class Unit>
constexpr int PARTS = lesser(8 / WIDTH, Unit::COLUMNS / Unit::GROUP);

// For quantized weights, each result has WHOLE_NUMBERS added: that turns an integer into a float for free.
template <class Unit>
inline float4 dot_products(Unit unit, Slices slices, int first_group, int octet) {
  const int part = lane_id() / 4 / WIDTH, group = first_group + part % PARTS<Unit>;
  const u8* values = slices.from(group * Unit::GROUP / 32).values(octet * 8 + lane_id() / 4 % WIDTH);
  const auto own = [&](int p, u32 word) { return WIDTH == 8 || part == p ? word : 0; };
  if constexpr (Unit::QUANTIZED) {
    // With two codes to a byte, side 1 need not be masked: side 0's product can be taken away afterwards.
    constexpr bool MIXED = Unit::BOOST == 4 && WIDTH < 8;
    const auto a = [&](int step) { return uint2{unit.codes(step, 0), MIXED ? unit.packed_word(0, step) : unit.codes(step, 1)}; };
    const int start = __float_as_int(WHOLE_NUMBERS);
    int c[4] = {start, start, int(u32(start) << MIXED), int(u32(start) << MIXED)};
#pragma unroll
    for (int p = 0; p < PARTS<Unit>; p++) {
      if constexpr (Unit::GROUP == 32) {
        const uint2 b = *(const uint2*)values;
        mma_bytes(c, a(2 * (first_group + p)), a(2 * (first_group + p) + 1), own(p, b.x), own(p, b.y));
      } else {
        mma_bytes(c, a(first_group + p), own(p, ((const u32*)values)[group % 2]));
      }
    }
    const auto result = [&](int i) { return __uint_as_float(u32(c[i]) - (MIXED && i >= 2 ? c[i - 2] : 0)); };
    return {result(0), result(1), result(2), result(3)};
  } else {
    const uint4 b = *(const uint4*)values;
    float c[4] = {};
#pragma unroll
    for (int p = 0; p < PARTS<Unit>; p++) {
      mma_halves(c, unit.halves(2 * (first_group + p)), own(p, b.x), own(p, b.y));
      mma_halves(c, unit.halves(2 * (first_group + p) + 1), own(p, b.z), own(p, b.w));
    }
    return {c[0], c[1], c[2], c[3]};
  }
}

template <class Unit>
inline int sum_term(int group) {
  return Unit::GROUP == 32 ? Slices::SUM : Slices::HALF_SUM + group % 2;
}

// The groups' minima times the sums of their activations is a small matmul of its own.
constexpr bool MINIMA_BY_MMA = QUANTIZED_WEIGHTS && WIDTH == 8 && ARCH >= 80;

template <class Unit>
inline void subtract_minima(float* sums, Unit unit, Slices slices, int first_group, int octet) {
  const int group = first_group + lane_id() % 4;
  const auto minimum = [&](int later, int side) { return -unit.line(group + later, side).minimum; };
  const auto total = [&](int later) {
    return slices.from((group + later) * Unit::GROUP / 32).terms(sum_term<Unit>(group))[octet * 8 + lane_id() / 4];
  };
  mma_floats(sums, {minimum(0, 0), minimum(0, 1), minimum(4, 0), minimum(4, 1)}, total(0), total(4));
}

// Adds one mma's worth of dot products to `sums`, each times the scales of its weights and its activations.
template <class Unit>
inline void add_scaled(float* sums, float4 dots, Unit unit, Slices slices, int first_group, int octet) {
  const int t = lane_id() % 4;
#pragma unroll
  for (int column = 0; column < 2; column++) {
    const int group = first_group + (WIDTH == 1 ? 2 * t | column : 2 * t / WIDTH) % PARTS<Unit>;
    const auto term = [&](int which) {
      const float* terms = slices.from(group * Unit::GROUP / 32).terms(which);
      if (WIDTH == 1) return *terms;
      const float2 pair = *(const float2*)(terms + octet * 8 + 2 * t % WIDTH);
      return column ? pair.y : pair.x;
    };
    const float scale = term(Slices::SCALE);
#pragma unroll
    for (int side = 0; side < 2; side++) {
      const float dot = side ? column ? dots.w : dots.z : column ? dots.y : dots.x;
      float& sum = sums[2 * side + column];
      if constexpr (Unit::QUANTIZED) {
        const Scale line = unit.line(group, side);
        if (!MINIMA_BY_MMA) sum = fmaf(-line.minimum, term(sum_term<Unit>(group)), sum);
        sum = fmaf(line.scale, fmaf(dot, scale, -WHOLE_NUMBERS * scale), sum);
      } else {
        sum = fmaf(dot, scale, sum);
      }
    }
  }
}

// Adds units x slices to `sums`, each laid out as the results of OCTETS mmas. The units share the loads.
template <class Unit, int COUNT>
inline void multiply(float (&sums)[COUNT][4 * OCTETS], const Unit (&units)[COUNT], Slices slices) {
#pragma unroll
  for (int group = 0; group < Unit::COLUMNS / Unit::GROUP; group += PARTS<Unit>) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
#pragma unroll
      for (int i = 0; i < COUNT; i++) {
        if constexpr (MINIMA_BY_MMA) {
          if (group % 8 == 0) subtract_minima(sums[i] + 4 * octet, units[i], slices, group, octet);
        }
        add_scaled(sums[i] + 4 * octet, dot_products(units[i], slices, group, octet), units[i], slices, group, octet);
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
