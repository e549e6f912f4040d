// Floats of eight bits.
#pragma once
#include "ptx.cuh"

// Two of a word's E4M3 codes as a pair of f16, exactly, but E4M3_SHRINK times too small. NaN becomes 480.
constexpr int E4M3_SHRINK = 256;
inline u32 shrunk_e4m3(u32 word, int low = 0, int high = 1) {
  return permute(word, 0, 0x8080 + low * 0x11 + high * 0x1100) << 7 & 0xbf80bf80;
}

// `LIMIT` is the magnitude at which codes saturate.
template <int MANTISSA, int LIMIT>
struct Float8 {
  static constexpr int BIAS = (1 << 6 - MANTISSA) - 1, DROPPED = 23 - MANTISSA;

  // Scaled so that the exponent has the byte's bias, an f32 is the byte and more mantissa, subnormals too.
  static u32 encode(float x) {
    const u32 bits = __float_as_uint(fminf(fabsf(x), LIMIT) * __uint_as_float(BIAS << 23));
    return bits + (1 << DROPPED - 1) - 1 + (bits >> DROPPED & 1) >> DROPPED | __float_as_uint(x) >> 31 << 7;
  }
  // The same for numbers. Hopper has an instruction, which saturates at the end of the type's own range.
  static u32 convert(float x) {
    if constexpr (ARCH >= 90 && MANTISSA == 3 && LIMIT == 7 << 6) {
      u16 pair;
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(x));
      return pair;
    } else {
      return encode(x);
    }
  }
  // Bytes `which` and `which + 2`, as a pair of f16.
  static u32 decode(u32 word, int which) {
    if (MANTISSA == 2) return __byte_perm(0, word, which ? 0x7050 : 0x6040);
    return fma_halves(shrunk_e4m3(word, which, which + 2), pack_halves(E4M3_SHRINK, E4M3_SHRINK), 0);
  }
};
