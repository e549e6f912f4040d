// What the bytes of each weight format mean.
//
// A quantized block is a run of code bytes, starting at CODES_AT, and a header, which is all the rest.
// `code` reads the i-th code of a block in the file, for repacking. `scale` reads a group's scale and
// minimum from the headers of 256 weights, laid end to end.
#pragma once
#include "float8.cuh"

// PLAIN codes are repacked into bit planes. codebooks.cuh explains the others.
enum Coding { PLAIN, LEVELS, VERBATIM };

struct Coded {
  static constexpr bool INTEGERS = true;
  // Above 1 if the scale is any f32. It is then this much larger in f16, where it could be subnormal.
  static constexpr int SHRINK = 1;
};
struct Plain : Coded {
  static constexpr Coding CODING = PLAIN;
};
struct Verbatim : Coded {
  static constexpr Coding CODING = VERBATIM;
  static constexpr int CODES_AT = 0;
};

struct Scale {
  float scale, minimum;
};

inline float half_at(const u8* bytes) { return half_to_float(*(const u16*)bytes); }
inline u32 word_at(const u8* bytes) { return ((const u16*)bytes)[0] | ((const u16*)bytes)[1] << 16; }
// The floats within 2^22 of this one are the whole numbers, so adding to its bits adds to its value.
constexpr float WHOLE_NUMBERS = 3 << 22;
// Faster than the conversion instruction.
inline float small_float(int value) {
  return __int_as_float(__float_as_int(WHOLE_NUMBERS) + value) - WHOLE_NUMBERS;
}
// Exact if `factor` has as few bits as an f16.
inline float times_small(float factor, int value) {
  return fmaf(__int_as_float(__float_as_int(WHOLE_NUMBERS) + value), factor, -WHOLE_NUMBERS * factor);
}
// Byte i % RUN holds codes i, i + RUN, ... from its lowest bits up; further codes go to the next RUN bytes.
template <int WIDTH, int RUN>
inline u32 strided_code(const u8* bytes, u32 i) {
  constexpr int PER_BYTE = 8 / WIDTH;
  return bit_field(bytes[i / (RUN * PER_BYTE) * RUN + i % RUN], i / RUN % PER_BYTE, WIDTH);
}

struct F32 {
  static float value(u32 bits) { return __uint_as_float(bits); }
};
struct F16 {
  static float value(u32 bits) { return half_to_float(bits); }
};
struct BF16 {
  static float value(u32 bits) { return __uint_as_float(bits << 16); }
};

struct Q4_0 : Plain {
  static constexpr int CODES_AT = 2;
  static u32 code(const u8* codes, int i) { return strided_code<4, 16>(codes, i); }
  static Scale scale(const u8* header, u32 group) { return {half_at(header + 2 * group), 0}; }
};

struct Q4_1 : Q4_0 {
  static constexpr int CODES_AT = 4;
  static Scale scale(const u8* header, u32 group) {
    const u32 pair = ((const u32*)header)[group];
    return {half_to_float(pair), -half_to_float(pair >> 16)};
  }
};

struct Q5_0 : Q4_0 {
  static u32 code(const u8* codes, int i) {
    return Q4_0::code(codes + 4, i) | strided_code<1, 1>(codes, i) << 4;
  }
};

struct Q5_1 : Q4_1 {
  static u32 code(const u8* codes, int i) { return Q5_0::code(codes, i); }
};

struct Q8_0 : Q4_0 {
  static u32 code(const u8* codes, int i) { return codes[i] ^ 128; }
};

struct Q2_K : Plain {
  static constexpr int CODES_AT = 16;
  static u32 code(const u8* codes, int i) { return strided_code<2, 32>(codes, i); }
  static Scale scale(const u8* header, u32 group) {
    return {times_small(half_at(header + 16), header[group] & 15),
            times_small(half_at(header + 18), header[group] >> 4)};
  }
};

struct Q3_K : Plain {
  static constexpr int CODES_AT = 0;
  static u32 code(const u8* codes, int i) {
    return strided_code<2, 32>(codes + 32, i) | strided_code<1, 32>(codes, i) << 2;
  }
  static Scale scale(const u8* header, u32 group) {
    const int factor = strided_code<4, 8>(header, group) | strided_code<2, 4>(header + 8, group) << 4;
    return {times_small(half_at(header + 12), factor - 32), 0};
  }
};

struct Q4_K : Plain {
  static constexpr int CODES_AT = 16;
  static u32 code(const u8* codes, int i) { return strided_code<4, 32>(codes, i); }
  // Six bits each. Groups 4 to 7 have their low four in h.w, and their high two above those of groups 0 to 3.
  static Scale scale(const u8* header, u32 group) {
    const uint4 h = *(const uint4*)header;
    const u32 shift = group / 2 & 2, own = group & 4 ? 0x30303030 : 0x3f3f3f3f, extra = own ^ 0x3f3f3f3f;
    const u32 scales = h.y >> shift & own | h.w & extra, minima = h.z >> shift & own | h.w >> 4 & extra;
    const auto times = [&](float factor, u32 bytes) {  // the byte, in the mantissa of 2^23
      return fmaf(__uint_as_float(__byte_perm(0x4b000000, bytes, 0x3004 | group & 3)), factor,
                  -8388608.f * factor);
    };
    return {times(half_to_float(h.x), scales), times(half_to_float(h.x >> 16), minima)};
  }
};

struct Q5_K : Q4_K {
  static u32 code(const u8* codes, int i) {
    return Q4_K::code(codes + 32, i) | strided_code<1, 32>(codes, i) << 4;
  }
};

struct Q6_K : Plain {
  static constexpr int CODES_AT = 0;
  static u32 code(const u8* codes, int i) {
    return strided_code<4, 64>(codes, i) | strided_code<2, 32>(codes + 128, i) << 4;
  }
  static Scale scale(const u8* header, u32 group) {
    return {times_small(half_at(header + 16), (signed char)header[group]), 0};
  }
};

struct Q2_0 : Q4_0 {
  static u32 code(const u8* codes, int i) { return strided_code<2, 1>(codes, i); }
  static Scale scale(const u8* header, u32 group) { return Q4_0::scale(header, group / 2); }
};

struct Q1_0 : Q4_0 {
  static u32 code(const u8* codes, int i) { return strided_code<1, 1>(codes, i); }
  static Scale scale(const u8* header, u32 group) {
    const float d = half_at(header + group / 4 * 2);
    return {2 * d, d};
  }
};

struct TQ2_0 : Plain {
  static constexpr int CODES_AT = 0;
  static u32 code(const u8* codes, int i) { return strided_code<2, 32>(codes, i); }
  static Scale scale(const u8* header, int) { return {half_at(header), 0}; }
};

// A byte is a fraction of five base-3 digits: times 3^n it has the n-th in front, and times 3 that is the
// carry.
struct TQ1_0 : Verbatim {
  static u32 values(const u8* block, u32 step, int t) {
    const int digit = step < 10 ? step / 2 : step < 15 ? step - 10 : t;
    const u32 bytes = word_at(block + (step < 10 ? step % 2 * 16 + 4 * t : step < 15 ? 32 + 4 * t : 48));
    const u32 power = bit_field(0x1b090301, digit % 4, 8) * (digit == 4 ? 81 : 1);
    const auto carries = [&](u32 pair) { return ((pair & 0x00ff00ff) * power & 0x00ff00ff) * 3; };
    return __byte_perm(carries(bytes), carries(bytes >> 8), 0x7351) - 0x01010101;
  }
  static Scale scale(const u8* block, int) { return {half_at(block + 52), 0}; }
};

// The blocks of Python's formats/scaled.py, which are WIDTH weights wide.

template <int WIDTH>
struct FP8 : Plain {
  static constexpr bool INTEGERS = false;
  static constexpr int CODES_AT = 4, SHRINK = E4M3_SHRINK;
  static u32 code(const u8* codes, int i) { return codes[i]; }
  static Scale scale(const u8* header, u32 group) { return {((const float*)header)[group * 32 / WIDTH], 0}; }
};

template <int WIDTH>
struct INT8 : Plain {
  static constexpr int CODES_AT = 4, SHRINK = 128;
  static u32 code(const u8* codes, int i) { return Q8_0::code(codes, i); }
  static Scale scale(const u8* header, u32 group) { return FP8<WIDTH>::scale(header, group); }
};

template <int BITS, int WIDTH>
struct HQQ : Plain {
  static constexpr int CODES_AT = 4;
  static u32 code(const u8* codes, int i) {
    if constexpr (BITS == 3)
      return strided_code<2, 4>(codes, i) | strided_code<1, 4>(codes + WIDTH / 4, i) << 2;
    else
      return strided_code<BITS, 4>(codes, i);
  }
  static Scale scale(const u8* header, u32 group) {
    const u32 pair = ((const u32*)header)[group * 32 / WIDTH];
    return {half_to_float(pair), half_to_float(pair) * half_to_float(pair >> 16)};
  }
};
