// The one layout of weights on the device.
//
// A matrix is strips of 16 rows, and a strip is a run of units that each cover COLUMNS columns. A unit has as
// many bytes as the file gave those weights. It is in the order of the tensor cores' A operand: of every 16
// columns (a step), lane 4g + t owns the four from 4t on, in rows 2g and 2g + 1 (its two sides).
//
//   quantized: [low bits of the codes][high bits, if any][16 rows' headers]
//   floats:    [step][lane][side 0: x y | side 1: x y | side 0: z w | side 1: z w]
//
// Four codes make a word, one to a byte. A plane of WIDTH bits packs 8 / WIDTH words into one, and stores
// them as [vector][lane][4 packed words], so that every load is 16 bytes a lane and free of bank conflicts.
// Indices of levels are packed as neighbouring nibbles instead, and verbatim blocks are all header.
#pragma once
#include "codebooks.cuh"

template <class A, class B>
constexpr bool same_type = false;
template <class A>
constexpr bool same_type<A, A> = true;

template <class Vector>
inline auto component(Vector v, u32 i) {
  return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
}
inline u32 move_bits(u32 word, int from, int to) {
  return from >= to ? word >> from - to : word << to - from;
}

// The numbers are the fields of Python's `Format`. FP8 is laid out like the others, but its codes are not
// integers: kernels take its `halves`, as they do a FloatUnit's.
template <class Block, int BLOCK_WEIGHTS, int BLOCK_BYTES, int BITS, int GROUP_, int ZERO, bool HAS_MINIMUM>
struct QuantizedUnit {
  static constexpr bool QUANTIZED = Block::INTEGERS;
  static constexpr int GROUP = GROUP_, COLUMNS = QUANTIZED ? 256 : 128;
  static constexpr int BYTES = 16 * COLUMNS / BLOCK_WEIGHTS * BLOCK_BYTES;
  static constexpr Coding CODING = Block::CODING;
  static constexpr int STORED = CODING == PLAIN ? BITS : CODING == LEVELS ? 4 : 0;  // bits a weight in planes
  static constexpr int LOW = STORED >= 8 ? 8 : STORED >= 4 ? 4 : lesser(STORED, 2), HIGH = STORED - LOW;
  static constexpr int CODE_BYTES = BLOCK_WEIGHTS * STORED / 8, BLOCK_HEADER = BLOCK_BYTES - CODE_BYTES;
  static constexpr int HEADERS_AT = 2 * COLUMNS * STORED, ROW_HEADER = COLUMNS / BLOCK_WEIGHTS * BLOCK_HEADER;
  // With one plane, side 1's codes stay where they lie, 2^BOOST times too large: that saves a shift.
  static constexpr int BOOST = CODING == PLAIN && HIGH == 0 && BITS < 8 ? BITS : 0;

  const u8* data;
  int lane;

  u32 packed_word(int plane_at, u32 index) const {
    return component(((const uint4*)(data + plane_at))[index / 4 * 32 + lane], index % 4);
  }

  template <int WIDTH>
  u32 plane_bits(int plane_at, u32 word, int to) const {
    const u32 bits = packed_word(plane_at, word / (8 / WIDTH));
    return move_bits(bits, word % (8 / WIDTH) * WIDTH, to) & ((1 << WIDTH) - 1 << to) * 0x01010101u;
  }

  const u8* header(int side) const { return data + HEADERS_AT + (lane / 4 * 2 + side) * ROW_HEADER; }

  u32 codes(u32 step, int side) const {
    constexpr u32 ZEROS = ZERO * 0x01010101u;
    if constexpr (CODING == VERBATIM) {
      return Block::values(header(side), step, lane % 4) + ZEROS;
    } else if constexpr (CODING == LEVELS) {
      return look_up_levels(Block::levels(), packed_word(0, step), side) + ZEROS;
    } else if constexpr (HIGH > 0) {
      return plane_bits<LOW>(0, 2 * step + side, 0) | plane_bits<HIGH>(512 * LOW, 2 * step + side, LOW);
    } else {
      return plane_bits<LOW>(0, 2 * step + side, side * BOOST);
    }
  }

  Scale scale(u32 group, int side) const { return Block::scale(header(side), group); }

  // weight = scale * (what `codes` yields) - minimum
  Scale line(u32 group, int side) const {
    Scale s = scale(group, side);
    // Its product with WHOLE_NUMBERS must be exact, which takes two spare bits.
    if constexpr (Block::SHRINK > 1) s.scale = __uint_as_float(__float_as_uint(s.scale) & ~3);
    return {s.scale / (1 << side * BOOST), HAS_MINIMUM ? s.minimum : s.scale * ZERO};
  }

  float4 values(u32 step, int side) const {
    const Scale s = scale(step * 16 / GROUP, side);
    const u32 word = codes(step, side) >> side * BOOST;
    const auto value = [&](int i) {
      if constexpr (QUANTIZED)
        return s.scale * (int(bit_field(word, i, 8)) - ZERO) - s.minimum;
      else
        return s.scale * (half_to_float(shrunk_e4m3(word >> 8 * i)) * E4M3_SHRINK);
    };
    return {value(0), value(1), value(2), value(3)};
  }

  // The A operand in f16.
  uint4 halves(u32 step) const {
    u32 pairs[4];
#pragma unroll
    for (int side = 0; side < 2; side++) {
      const Scale s = scale(step * 16 / GROUP, side);
#pragma unroll
      for (int i = 0; i < 2; i++) {
        const u32 word = codes(step, side);
        const u32 centred = QUANTIZED
                                ? raise_bytes(word, i, Block::SHRINK << side * BOOST, ZERO / Block::SHRINK)
                                : shrunk_e4m3(word, 2 * i, 2 * i + 1);
        pairs[2 * i + side] = apply_line(centred, pack_halves(s.scale * Block::SHRINK, -s.minimum));
      }
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

  static u32 file_code(const u8* codes, int i) {
    if constexpr (CODING == VERBATIM)
      return 0;
    else
      return Block::code(codes, i);
  }

  // `block_at(row, column)` is the file's block for a place in this unit, or null outside the matrix.
  template <class BlockAt>
  static void repack(u8* unit, int lane, BlockAt block_at) {
    const auto write_plane = [&](int plane_at, int width, int from) {
      for (int packed = 0; packed < COLUMNS / 64 * width; packed++) {
        u32 bits = 0;
        for (int field = 0; field < 8 / width; field++) {
          const int word = packed * (8 / width) + field, column = word / 2 * 16 + lane % 4 * 4;
          const u8* block = block_at(lane / 4 * 2 + word % 2, column);
          for (int i = 0; block && i < 4; i++) {
            const u32 code = file_code(block + Block::CODES_AT, column % BLOCK_WEIGHTS + i);
            bits |= bit_field(code >> from, 0, width)
                    << (CODING == LEVELS ? 4 * i + 16 * field : 8 * i + field * width);
          }
        }
        ((u32*)(unit + plane_at))[(packed / 4 * 32 + lane) * 4 + packed % 4] = bits;
      }
    };
    if constexpr (LOW > 0) write_plane(0, LOW, 0);
    if constexpr (HIGH > 0) write_plane(512 * LOW, HIGH, LOW);
    for (int i = lane; i < 16 * ROW_HEADER; i += 32) {
      const u8* block = block_at(i / ROW_HEADER, i % ROW_HEADER / BLOCK_HEADER * BLOCK_WEIGHTS);
      const int at = i % BLOCK_HEADER;
      unit[HEADERS_AT + i] = block ? block[at < Block::CODES_AT ? at : at + CODE_BYTES] : 0;
    }
  }
};

template <class Float, int BITS>
struct FloatUnit {
  static constexpr bool QUANTIZED = false;
  static constexpr int GROUP = 32, BYTES = 4096, COLUMNS = BYTES / 16 * 8 / BITS, VECTORS = BITS / 16;

  const u8* data;
  int lane;

  uint4 vector(u32 index) const { return ((const uint4*)data)[index * 32 + lane]; }

  // One of the lane's eight weights in this step.
  float element(u32 step, int i) const {
    if constexpr (BITS == 32)
      return Float::value(component(vector(2 * step + i / 4), i % 4));
    else
      return Float::value(bit_field(component(vector(step), i / 2), i % 2, 16));
  }

  float4 values(u32 step, int side) const {
    const auto at = [&](int i) { return element(step, 2 * side + i); };
    return {at(0), at(1), at(4), at(5)};
  }

  uint4 halves(u32 step) const {
    if constexpr (same_type<Float, F16>) return vector(step);
    const auto pair = [&](int i) { return pack_halves(element(step, 2 * i), element(step, 2 * i + 1)); };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  template <class BlockAt>
  static void repack(u8* unit, int lane, BlockAt block_at) {
    constexpr int SIZE = BITS / 8, PER_VECTOR = 16 / SIZE;
    for (int i = 0; i < COLUMNS / 2; i++) {
      const u8* from = block_at(lane / 4 * 2 + i / 2 % 2, i / 8 * 16 + lane % 4 * 4 + i / 4 % 2 * 2 + i % 2);
      u8* to = unit + (i / PER_VECTOR * 32 + lane) * 16 + i % PER_VECTOR * SIZE;
      if constexpr (BITS == 32)
        *(u32*)to = from ? *(const u32*)from : 0;
      else
        *(u16*)to = from ? *(const u16*)from : 0;
    }
  }
};
