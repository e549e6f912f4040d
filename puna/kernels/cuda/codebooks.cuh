// The weight formats that store indices into a table. formats.cuh has the others, and the conventions.
//
// The tables come from Python, as the macros NAME_TABLE: four signed values to a word, as the sum of
// value * 256^i. Adding ZERO to each byte of such a word makes four codes.
#pragma once
#include "formats.cuh"

// Sixteen levels: four-bit indices are repacked, and looked up in registers.

// The four levels that half of `indices` names. The first eight levels have one sign, and the others the
// opposite. A permutation picks from eight magnitudes, and yields 0 for an index whose fourth bit is set.
inline u32 look_up_levels(uint4 levels, u32 indices, int half) {
  const u32 sign = int(levels.x) < 0 ? -1 : 1;
  const u32 first = permute(sign * levels.x, sign * levels.y, indices >> 16 * half);
  const u32 second = permute(-sign * levels.z, -sign * levels.w, (indices ^ 0x88888888) >> 16 * half);
  return sign * (first - second);
}

struct IQ4_NL : Q4_0 {
  static constexpr Coding CODING = LEVELS;
  static constexpr uint4 levels() { return {IQ4_NL_TABLE}; }
};

struct IQ4_XS : IQ4_NL {
  static constexpr int CODES_AT = 8;
  static Scale scale(const u8* header, u32 group) {
    const uint2 h = *(const uint2*)header;
    const int factor = bit_field(h.y, group, 4) | bit_field(h.x >> 16, group, 2) << 4;
    return {half_to_float(h.x) * small_float(factor - 32), 0};
  }
};

// The levels are twice the E2M1 values, so the scales are halved.
struct MXFP4 : IQ4_NL {
  static constexpr int CODES_AT = 1;
  static constexpr uint4 levels() { return {MXFP4_TABLE}; }
  static Scale scale(const u8* header, u32 group) {
    const u32 exponent = header[group];
    return {__uint_as_float(exponent < 2 ? 0x200000 << exponent : exponent - 1 << 23), 0};
  }
};

struct NVFP4 : MXFP4 {
  static constexpr int CODES_AT = 4;
  static u32 code(const u8* codes, int i) { return strided_code<4, 8>(codes, i); }
  static Scale scale(const u8* header, u32 group) {
    const u32 e4m3 = header[group];  // in an f16's place it is 256 times too small
    return {e4m3 == 0x7f ? 0 : half_to_float((e4m3 & 0x7f) << 7) * 128, 0};
  }
};

// Grids: blocks stay as the file has them, and `values` finds the four from column 16 * step + 4t on.

const u32 IQ3_S_GRID[] = {IQ3_S_TABLE}, IQ3_XXS_GRID[] = {IQ3_XXS_TABLE}, IQ2_S_GRID[] = {IQ2_S_TABLE};
const u32 IQ2_XS_GRID[] = {IQ2_XS_TABLE}, IQ2_XXS_GRID[] = {IQ2_XXS_TABLE}, IQ1_GRID[] = {IQ1_S_TABLE};

// Lane t takes the low or the high four of eight signs.
inline u32 with_signs(const u32& magnitudes, u32 signs, int t) {
  const u32 word = __ldg(&magnitudes),
            negative = (bit_field(signs, t % 2, 4) * 0x00204081 & 0x01010101) * 0xff;
  return word - 2 * (word & negative);
}
// Of eight signs, seven are stored: an even number are negative.
inline u32 complete_signs(u32 seven) { return seven | __popc(seven) << 7; }
inline u32 signs_in_word(const u8* word, u32 step, int t) {
  return complete_signs(bit_field(word_at(word), step % 2 * 2 + t / 2, 7));
}
inline float odd_factor(u32 bits) { return small_float(2 * bits + 1); }

struct IQ3_S : Verbatim {
  static u32 values(const u8* block, u32 step, int t) {
    const u32 index = block[2 + 4 * step + t] | bit_field(block[66 + step / 2], step % 2 * 4 + t, 1) << 8;
    return with_signs(IQ3_S_GRID[index], block[74 + 2 * step + t / 2], t);
  }
  static Scale scale(const u8* block, u32 group) {
    return {half_at(block) * odd_factor(strided_code<4, 1>(block + 106, group)), 0};
  }
};

struct IQ3_XXS : Verbatim {
  static u32 values(const u8* block, u32 step, int t) {
    return with_signs(IQ3_XXS_GRID[block[2 + 4 * step + t]],
                      signs_in_word(block + 66 + step / 2 * 4, step, t), t);
  }
  static Scale scale(const u8* block, u32 group) {
    return {half_at(block) / 4 * odd_factor(block[69 + 4 * group] >> 4), 0};
  }
};

struct IQ2_S : Verbatim {
  static u32 values(const u8* block, u32 step, int t) {
    const u32 index = block[2 + 2 * step + t / 2] | bit_field(block[66 + step / 2], step % 2 * 2 + t / 2, 2)
                                                        << 8;
    return with_signs(IQ2_S_GRID[2 * index + t % 2], block[34 + 2 * step + t / 2], t);
  }
  static Scale scale(const u8* block, u32 group) {
    return {half_at(block) / 8 * odd_factor(strided_code<4, 1>(block + 74, group)), 0};
  }
};

struct IQ2_XS : Verbatim {
  static u32 values(const u8* block, u32 step, int t) {
    const u32 entry = ((const u16*)block)[1 + 2 * step + t / 2];
    return with_signs(IQ2_XS_GRID[entry % 512 * 2 + t % 2], complete_signs(entry >> 9), t);
  }
  static Scale scale(const u8* block, u32 group) {
    return {half_at(block) / 8 * odd_factor(strided_code<4, 1>(block + 66, group)), 0};
  }
};

struct IQ2_XXS : Verbatim {
  static u32 values(const u8* block, u32 step, int t) {
    const u8* group = block + 2 + step / 2 * 8;
    return with_signs(IQ2_XXS_GRID[2 * group[step % 2 * 2 + t / 2] + t % 2],
                      signs_in_word(group + 4, step, t), t);
  }
  static Scale scale(const u8* block, u32 group) {
    return {half_at(block) / 8 * odd_factor(block[9 + 8 * group] >> 4), 0};
  }
};

// A grid value plus or minus an eighth, in eighths.
inline u32 shifted_eighths(u32 index, bool down, int t) {
  return 8 * __ldg(IQ1_GRID + 2 * index + t % 2) + (down ? -0x01010101 : 0x01010101);
}

struct IQ1_S : Verbatim {
  static u32 values(const u8* block, u32 step, int t) {
    const u32 high = ((const u16*)block)[17 + step / 2];
    return shifted_eighths(block[2 + 2 * step + t / 2] | bit_field(high, step % 2 * 2 + t / 2, 3) << 8,
                           high >> 15, t);
  }
  static Scale scale(const u8* block, u32 group) {
    return {half_at(block) / 8 * odd_factor(block[35 + 2 * group] >> 4 & 7), 0};
  }
};

struct IQ1_M : Verbatim {
  static u32 values(const u8* block, u32 step, int t) {
    const u32 high = bit_field(block[32 + step], t / 2, 4);
    return shifted_eighths(block[2 * step + t / 2] | high % 8 << 8, high >> 3, t);
  }
  // The block's f16 is spread over the top nibbles of the four u16s that hold the groups' factors.
  static Scale scale(const u8* block, u32 group) {
    const uint2 h = *(const uint2*)(block + 48);
    const float d = half_to_float(h.x >> 12 & 0xf | h.x >> 24 & 0xf0 | h.y >> 4 & 0xf00 | h.y >> 16 & 0xf000);
    return {d / 8 * odd_factor(bit_field((group & 8 ? h.y : h.x) >> (group & 4) * 4, group % 4, 3)), 0};
  }
};
