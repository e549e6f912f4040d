// A warp's product of units (unit.cuh) and slices (slices.cuh), with mma.sync.
//
// Codes and activations meet as integers. The scales are applied afterwards, in f32, group by group.
#pragma once
#include "mma.cuh"
#include "slices.cuh"

// An mma has eight columns. With fewer tokens, the spare columns keep the dot products of several groups
// apart: column `part * WIDTH + token` is given the token's activations for that group and zeros for the
// others. One accumulator then serves PARTS groups, and each lane scales a different one.
constexpr int WIDTH = lesser(TOKENS, 8), OCTETS = TOKENS / WIDTH;

template <class Unit>
constexpr int PARTS = lesser(8 / WIDTH, Unit::COLUMNS / Unit::GROUP);

template <class Unit>
inline int sum_term(u32 group) {
  return Unit::GROUP == 32 ? Slices::SUM : Slices::HALF_SUM + group % 2;
}

// What a lane needs of the slices, read as it is needed.
template <class Unit>
struct Operand {
  Slices slices;

  const u8* values(u32 slice, int octet) const {
    return slices.from(slice).values(octet * 8 + lane_id() / 4 % WIDTH);
  }

  // Of the tokens in the lane's two columns of the result.
  float2 terms(u32 slice, int which, int octet) const {
    const float* terms = slices.from(slice).terms(which);
    return WIDTH == 1 ? float2{*terms, *terms}
                      : *(const float2*)(terms + octet * 8 + lane_id() % 4 * 2 % WIDTH);
  }

  // The lane's one of four groups' sums.
  float sum(u32 first_group, int octet) const {
    const u32 group = first_group + lane_id() % 4;
    return slices.from(group * Unit::GROUP / 32).terms(sum_term<Unit>(group))[octet * 8 + lane_id() / 4];
  }
};

// The same for one octet and MINIMA_BY_MMA, read into registers beforehand.
template <class Unit>
struct HeldOperand {
  uint2 codes[8];
  float2 scales[8];
  float sums[Unit::COLUMNS / Unit::GROUP / 4];

  HeldOperand(Slices slices) {
    const Operand<Unit> operand{slices};
#pragma unroll
    for (int i = 0; i < sizeof(sums) / 4; i++) sums[i] = operand.sum(4 * i, 0);
#pragma unroll
    for (int i = 0; i < 8; i++) codes[i] = *(const uint2*)operand.values(i, 0);
#pragma unroll
    for (int i = 0; i < 8; i++) scales[i] = operand.terms(i, Slices::SCALE, 0);
  }

  const u8* values(u32 slice, int) const { return (const u8*)(codes + slice); }
  float2 terms(u32 slice, int, int) const { return scales[slice]; }
  float sum(u32 first_group, int) const { return sums[first_group / 4]; }
};

// For quantized weights, each result has WHOLE_NUMBERS added: that turns an integer into a float for free.
template <class Unit, class X>
inline float4 dot_products(Unit unit, const X& x, u32 first_group, int octet) {
  const u32 part = lane_id() / 4 / WIDTH, group = first_group + part % PARTS<Unit>;
  const u8* values = x.values(group * Unit::GROUP / 32, octet);
  const auto own = [&](int p, u32 word) { return WIDTH == 8 || part == p ? word : 0; };
  if constexpr (Unit::QUANTIZED) {
    // With two codes to a byte, side 1 need not be masked: side 0's product can be taken away afterwards.
    constexpr bool MIXED = Unit::BOOST == 4 && WIDTH < 8;
    const auto a = [&](u32 step) {
      return uint2{unit.codes(step, 0), MIXED ? unit.packed_word(0, step) : unit.codes(step, 1)};
    };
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

// The groups' minima times the sums of their activations is a small matmul of its own.
constexpr bool MINIMA_BY_MMA = QUANTIZED_WEIGHTS && WIDTH == 8 && ARCH >= 80;

template <class Unit, class X>
inline void subtract_minima(float* sums, Unit unit, const X& x, u32 first_group, int octet) {
  const u32 group = first_group + lane_id() % 4;
  const auto minimum = [&](int later, int side) { return -unit.line(group + later, side).minimum; };
  mma_floats(sums, {minimum(0, 0), minimum(0, 1), minimum(4, 0), minimum(4, 1)}, x.sum(first_group, octet),
             x.sum(first_group + 4, octet));
}

// Neighbouring groups that have the same scale of activations, and so can be added up before it is applied.
template <class Unit>
constexpr int SHARING = WIDTH == 8 ? 32 / Unit::GROUP : 1;

// Adds the dot products of some groups to `sums`, each times the scales of its weights and its activations.
template <class Unit, class X>
inline void add_groups(float* sums, Unit unit, const X& x, u32 first_group, int octet) {
  const int t = lane_id() % 4;
  float4 dots[SHARING<Unit>];
#pragma unroll
  for (int i = 0; i < SHARING<Unit>; i++) dots[i] = dot_products(unit, x, first_group + i, octet);
#pragma unroll
  for (int at = 0; at < 4; at++) {
    const int side = at / 2, column = at % 2;
    const u32 group = first_group + (WIDTH == 1 ? 2 * t | column : 2 * t / WIDTH) % PARTS<Unit>;
    const auto term = [&](int which) {
      const float2 pair = x.terms(group * Unit::GROUP / 32, which, octet);
      return column ? pair.y : pair.x;
    };
    float product = component(dots[0], at);
    if constexpr (Unit::QUANTIZED) {
      // A weight's scale has so few bits that its product with WHOLE_NUMBERS is exact.
      const auto line = [&](int i) { return unit.line(group + i, side); };
      product = -WHOLE_NUMBERS * (SHARING<Unit> == 1 ? line(0).scale : line(0).scale + line(1).scale);
#pragma unroll
      for (int i = 0; i < SHARING<Unit>; i++) {
        product = fmaf(component(dots[i], at), line(i).scale, product);
        if (!MINIMA_BY_MMA) sums[at] = fmaf(-line(i).minimum, term(sum_term<Unit>(group + i)), sums[at]);
      }
    }
    sums[at] = fmaf(product, term(Slices::SCALE), sums[at]);
  }
}

// Adds units x slices to `sums`, each laid out as the results of OCTETS mmas. The units share the loads.
template <class Unit, int COUNT, class X>
inline void multiply(float (&sums)[COUNT][4 * OCTETS], const Unit (&units)[COUNT], const X& x) {
  const auto for_each_mma = [](auto body) {
#pragma unroll
    for (int i = 0; i < OCTETS * COUNT; i++) body(i % COUNT, i / COUNT);
  };
  constexpr int GROUPS = Unit::COLUMNS / Unit::GROUP;
  if constexpr (MINIMA_BY_MMA) {
#pragma unroll
    for (int group = 0; group < GROUPS; group += 8)
      for_each_mma(
          [&](int i, int octet) { subtract_minima(sums[i] + 4 * octet, units[i], x, group, octet); });
  }
#pragma unroll
  for (int group = 0; group < GROUPS; group += PARTS<Unit> * SHARING<Unit>)
    for_each_mma([&](int i, int octet) { add_groups(sums[i] + 4 * octet, units[i], x, group, octet); });
}

// Asks L2 for a unit that this warp will read soon.
template <class Unit>
inline void prefetch_unit(const u8* unit) {
#pragma unroll
  for (int at = 0; at < Unit::BYTES; at += 32 * 64)
    if (at + lane_id() * 64 < Unit::BYTES) prefetch_to_l2(unit + at + lane_id() * 64);
}
