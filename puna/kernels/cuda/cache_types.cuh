// How the cache holds one head's keys, or its values. Python's `CacheType` has the rounding rules.
//
// Positions go in bands of eight. Sixteen-bit types store a band as 8 x 8 squares, [element / 8][8][8], which
// both ldmatrix and wgmma read without bank conflicts, transposed or not, so it goes to shared memory as it
// is. Scaled types store [element / 16][8][8 cells] and then [group][8] scales. Cell j has the codes of
// elements j and j + 8, so one load serves two operands. A tile that several warps read is widened to squares
// of f16; a warp with keys of its own decodes them in registers.
//
// `as_keys` and `as_values` give 16 positions by 16 elements as the B operands of two mmas: k runs along the
// elements of keys, and along the positions of values.
//
// Defines: HEAD, the size of a head; FEW_ROWS; SCALE_GROUP; the PEAK of each scaled type.
#pragma once
#include "float8.cuh"
#include "mma.cuh"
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

  static uint4 as_keys(const u8* bands, int element) {
    const int lane = lane_id();
    return load_matrices(bands + square_offset(lane / 16 * 8 + lane % 8, element + lane / 8 % 2 * 8));
  }
  // Positions that are not valid were fetched as zeros.
  static uint4 as_values(const u8* bands, int element, int) {
    return load_matrices<true>(bands + square_offset(lane_id() % 16, element + lane_id() / 16 * 8));
  }
};

template <class Codes, int BITS, int PEAK>
struct Scaled {
  static constexpr bool SCALED = true, BRAIN = false;
  static constexpr int SCALES_AT = HEAD * BITS, BAND_BYTES = SCALES_AT + HEAD / SCALE_GROUP * 16;

  static constexpr int CELL_BYTES = BITS / 4, ROW_BYTES = 8 * CELL_BYTES;

  // Of the cells with this element.
  static int cells_offset(u32 row, u32 element) {
    return row / 8 * BAND_BYTES + (element / 16 * 8 + row % 8) * ROW_BYTES;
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
    const auto cell = [&](float x, int i) { return u64(code(x)) << 2 * BITS * i; };
    u64 cells = cell(v.x, 0) | cell(v.y, 1) | cell(v.z, 2) | cell(v.w, 3);
    cells |= __shfl_xor_sync(ALL_LANES, cells, 2) << BITS;
    if (!bands || element % 16 >= 8) return;
    u8* to = bands + cells_offset(row, element) + element % 8 * CELL_BYTES;
    if constexpr (BITS == 8)
      *(u64*)to = cells;
    else
      *(u32*)to = cells;
    if (element % SCALE_GROUP == 0) *(u16*)(bands + scale_offset(row, element)) = scale;
  }

  // Two neighbouring cells, in the halves of a word.
  static u32 two_cells(const u8* at) {
    return BITS == 8 ? *(const u32*)at : __byte_perm(*(const u16*)at, 0, 0x4140);
  }

  static uint4 as_keys(const u8* bands, int element) {
    const int g = lane_id() / 4, t = lane_id() % 4;
    const auto pair = [&](int first_row, int which) {
      const u32 cells =
          two_cells(bands + cells_offset(first_row, element) + g * ROW_BYTES + 2 * t * CELL_BYTES);
      return apply_line(Codes::decode(cells, which),
                        ((const u16*)(bands + scale_offset(first_row, element)))[g]);
    };
    return {pair(0, 0), pair(0, 1), pair(8, 0), pair(8, 1)};
  }

  // Positions from `valid_rows` on give zeros, whatever the page holds there.
  static uint4 as_values(const u8* bands, int element, int valid_rows) {
    const int g = lane_id() / 4, t = lane_id() % 4;
    uint4 squares;
    if constexpr (BITS == 8)
      squares = load_matrices<true>(bands + cells_offset(lane_id() % 16, 0) + cells_offset(0, element));
    const auto pair = [&](int first_row, int which) {
      const u8* at = bands + cells_offset(first_row, element) + 2 * t * ROW_BYTES + g;
      const u32 cells = BITS == 4 ? at[0] | at[ROW_BYTES] << 16 : first_row ? squares.y : squares.x;
      const u32 scales = ((const u32*)(bands + scale_offset(first_row, element)))[t];
      const int left = valid_rows - first_row - 2 * t;
      const u32 valid = left > 1 ? ~0u : left > 0 ? 0xffff : 0;
      return fma_halves(Codes::decode(cells & valid, which), scales & valid, 0);
    };
    return {pair(0, 0), pair(8, 0), pair(0, 1), pair(8, 1)};
  }

  // Sixteen elements of a row, or zeros if not `valid`.
  static void widen(u8* squares, const u8* bands, int row, int element, bool valid) {
    u32 words[4];
    if constexpr (BITS == 8)
      *(uint4*)words = *(const uint4*)(bands + cells_offset(row, element));
    else
      *(uint2*)words = *(const uint2*)(bands + cells_offset(row, element));
    const u32 scale = valid ? *(const u16*)(bands + scale_offset(row, element)) : 0;
#pragma unroll
    for (int which = 0; which < 2; which++) {
      const auto pair = [&](int i) {
        const u32 cells = BITS == 8 ? words[i] : __byte_perm(words[i / 2], 0, i % 2 ? 0x4342 : 0x4140);
        return apply_line(Codes::decode(valid ? cells : 0, which), scale);
      };
      *(uint4*)(squares + square_offset(row, element + 8 * which)) = {pair(0), pair(1), pair(2), pair(3)};
    }
  }
};

// `decode` takes a cell in each half of a word, and gives their first codes, or their second, as a pair of
// f16. Integers get there by way of the mantissa of 1024.

struct Bytes {
  static u32 encode(float x) { return __float2int_rn(fminf(fmaxf(x, -PEAK_Q8_0), PEAK_Q8_0)) + 128; }
  static u32 decode(u32 cells, int which) {
    const u32 raised = __byte_perm(0x64, cells, which ? 0x0705 : 0x0604);
    return fma_halves(raised, pack_halves(1, 1), pack_halves(-1152, -1152));
  }
};

struct Nibbles {
  static u32 encode(float x) { return __float2int_rn(fminf(fmaxf(x, -8), 7)) + 8; }
  static u32 decode(u32 cells, int which) {
    const float factor = which ? 1.f / 16 : 1, offset = -1024 * factor - 8;
    const u32 raised = cells & 0x000f000f << 4 * which | 0x64006400;
    return fma_halves(raised, pack_halves(factor, factor), pack_halves(offset, offset));
  }
};

// How a tile of this type stands in shared memory when a warp reads it.
template <class Type, bool WIDENED = Type::SCALED && !FEW_ROWS>
struct AsRead : Type {};
template <class Type>
struct AsRead<Type, true> : Wide<false> {};

using f16 = Wide<false>;
using bf16 = Wide<true>;
using q8_0 = Scaled<Bytes, 8, PEAK_Q8_0>;
using q4_0 = Scaled<Nibbles, 4, PEAK_Q4_0>;
using e4m3 = Scaled<Float8<3, PEAK_E4M3>, 8, PEAK_E4M3>;
using e5m2 = Scaled<Float8<2, PEAK_E5M2>, 8, PEAK_E5M2>;
