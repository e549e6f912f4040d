// How the cache holds one head's keys, or its values. Python's `CacheType` has the rounding rules.
//
// Positions go in bands of eight. Sixteen-bit types store a band as 8 x 8 squares, [element / 8][8][8], which
// both ldmatrix and wgmma read without bank conflicts, transposed or not, so it goes to shared memory as it
// is. Scaled types store [element / 16][8][16 codes] and then [group][8] scales, and are widened to squares
// of f16 once they are there.
//
// Defines: HEAD, the size of a head; SCALE_GROUP; the PEAK of each scaled type.
#pragma once
#include "float8.cuh"
#include "reductions.cuh"

inline int square_offset(u32 row, u32 element) {
  return (row / 8 * HEAD + element / 8 * 8 + row % 8) * 16 + element % 8 * 2;
}

template <bool IS_BRAIN>
struct Wide {
  static constexpr bool SCALED = false, BRAIN = IS_BRAIN;
  static constexpr int BAND_BYTES = HEAD * 16;

  static void store(u8* bands, int row, int element, float4 values) {
    *(uint2*)(bands + square_offset(row, element)) = pack_halves<BRAIN>(values);
  }
};

template <class Codes, int BITS, int PEAK>
struct Scaled {
  static constexpr bool SCALED = true, BRAIN = false;
  static constexpr int SCALES_AT = HEAD * BITS, BAND_BYTES = SCALES_AT + HEAD / SCALE_GROUP * 16;

  static int codes_offset(u32 row, u32 element) {
    return row / 8 * BAND_BYTES + ((element / 16 * 8 + row % 8) * 16 + element % 16) * BITS / 8;
  }
  static int scale_offset(u32 row, u32 element) {
    return row / 8 * BAND_BYTES + SCALES_AT + (element / SCALE_GROUP * 8 + row % 8) * 2;
  }

  // The whole warp calls this, with a group's elements in neighbouring lanes; those with `bands` write.
  static void store(u8* bands, int row, int element, float4 v) {
    const auto highest = [](float4 x) {
      return across_lanes<1, SCALE_GROUP / 4>(max_or_nan(max_or_nan(x.x, x.y), max_or_nan(x.z, x.w)),
                                              max_or_nan);
    };
    const float above = highest(v), below = highest(v * -1),
                extreme = PEAK < 0 && below > above ? -below : max_or_nan(above, below);
    const u16 scale = pack_halves(extreme / PEAK, 0);
    const auto code = [&](float x) {
      return Codes::encode(half_to_float(scale) ? x / half_to_float(scale) : 0);
    };
    const u32 codes = code(v.x) | code(v.y) << BITS | code(v.z) << 2 * BITS | code(v.w) << 3 * BITS;
    if (!bands) return;
    if constexpr (BITS == 8)
      *(u32*)(bands + codes_offset(row, element)) = codes;
    else
      *(u16*)(bands + codes_offset(row, element)) = codes;
    if (element % SCALE_GROUP == 0) *(u16*)(bands + scale_offset(row, element)) = scale;
  }

  // Sixteen elements of a row, or zeros if not `valid`.
  static void widen(u8* squares, const u8* bands, int row, int element, bool valid) {
    u32 words[4], pairs[8];
    if constexpr (BITS == 8)
      *(uint4*)words = *(const uint4*)(bands + codes_offset(row, element));
    else
      *(uint2*)words = *(const uint2*)(bands + codes_offset(row, element));
    const u32 scale = valid ? *(const u16*)(bands + scale_offset(row, element)) : 0;
#pragma unroll
    for (int i = 0; i < 8; i++)
      pairs[i] = apply_line(Codes::decode(valid ? words[i * BITS / 16] : 0, i % (16 / BITS)), scale);
    *(uint4*)(squares + square_offset(row, element)) = *(uint4*)pairs;
    *(uint4*)(squares + square_offset(row, element + 8)) = *(uint4*)(pairs + 4);
  }
};

// `decode` gives the i-th pair of codes in a word as f16.

struct Bytes {
  static u32 encode(float x) { return __float2int_rn(fminf(fmaxf(x, -PEAK_Q8_0), PEAK_Q8_0)) + 128; }
  static u32 decode(u32 word, int i) { return raise_bytes(word, i, 1, 128); }
};

struct Nibbles {
  static u32 encode(float x) { return __float2int_rn(fminf(fmaxf(x, -8), 7)) + 8; }
  static u32 decode(u32 word, int i) {
    const u32 raised = __byte_perm(word, 0, i * 0x0101) & 0x00f0000f | 0x64006400;
    return fma_halves(raised, pack_halves(1, 1.f / 16), pack_halves(-1032, -72));
  }
};

using f16 = Wide<false>;
using bf16 = Wide<true>;
using q8_0 = Scaled<Bytes, 8, PEAK_Q8_0>;
using q4_0 = Scaled<Nibbles, 4, PEAK_Q4_0>;
using e4m3 = Scaled<Float8<3, PEAK_E4M3>, 8, PEAK_E4M3>;
using e5m2 = Scaled<Float8<2, PEAK_E5M2>, 8, PEAK_E5M2>;
