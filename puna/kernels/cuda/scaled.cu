// Quantizing and dequantizing whole arrays, by the rules of quantizing/scaling.py and quantizing/hqq.py.
//
// All are bound by memory. Each reads its input once, VECTOR neighbours at a time, with several loads of a
// thread in flight. A vector never crosses the edge of a block or of a group.
//
// Defines: FLOAT, the type of the matrix; VECTOR; LOADS, the vectors of a thread; and those of each part.
#include "bf16.cuh"
#include "formats.cuh"

template <class Float>
struct Stored {
  using Bits = u16;
  static u16 of(float x) { return pack_halves(x, 0); }
};
template <>
struct Stored<F32> {
  using Bits = u32;
  static u32 of(float x) { return __float_as_uint(x); }
};
template <>
struct Stored<BF16> {
  using Bits = u16;
  static u16 of(float x) { return pack_bf16(x, 0); }
};
using Bits = Stored<FLOAT>::Bits;

template <class T>
struct alignas(lesser(16, sizeof(T) * VECTOR)) Vector {
  T at[VECTOR];
};
template <class T>
inline Vector<T> load(const T* from) {
  return *(const Vector<T>*)from;
}
template <class T, class Make>
inline void store(T* to, Make make) {
  Vector<T> vector;
#pragma unroll
  for (int i = 0; i < VECTOR; i++) vector.at[i] = make(i);
  *(Vector<T>*)to = vector;
}

// Defines: CODES, one of the three structs; LARGEST, its limit; BLOCK_ROWS; BLOCK_COLUMNS.
#ifdef CODES

inline float e4m3_or_480(u32 code) { return half_to_float(shrunk_e4m3(code, 0)) * E4M3_SHRINK; }

struct e4m3 {
  static u32 encode(float x) { return Float8<3, LARGEST>::convert(x); }
  static float decode(u32 code) { return code % 128 == 127 ? __uint_as_float(~0u) : e4m3_or_480(code); }
};
// Half of E4M3, with its one NaN in the place of -0.
struct e4m3fnuz {
  static u32 encode(float x) {
    const u32 code = Float8<3, 2 * LARGEST>::convert(2 * x);
    return code == 128 ? 0 : code;
  }
  static float decode(u32 code) { return code == 128 ? __uint_as_float(~0u) : e4m3_or_480(code) / 2; }
};
struct int8 {
  static u32 encode(float x) { return __float_as_uint(fminf(fmaxf(x, -LARGEST), LARGEST) + WHOLE_NUMBERS); }
  static float decode(u32 code) { return small_float((signed char)code); }
};

// Defines: TEAM, the threads that keep one block in registers while they find its peak; LEAST_SCALE.
#ifdef TEAM

inline float team_peak(float peak) {
  peak = across_lanes<1, lesser(TEAM, 32)>(peak, max_or_nan);
  if constexpr (TEAM > 32) {
    __shared__ float of_warp[32];
    if (lane_id() == 0) of_warp[threadIdx.x / 32] = peak;
    __syncthreads();
    peak = of_warp[threadIdx.x / TEAM * (TEAM / 32) + lane_id() % (TEAM / 32)];
    peak = across_lanes<1, TEAM / 32>(peak, max_or_nan);
  }
  return peak;
}

// One Newton step makes the product with a reciprocal round as the quotient does, in a third of the time.
inline float quotient(float x, float divisor, float reciprocal) {
  const float guess = x * reciprocal;
  return copysignf(fmaf(fmaf(-guess, divisor, x), reciprocal, guess), x);
}

// Else the compiler keeps bf16 widened, in registers that would have held a third block on the SM.
inline void pack_again(Vector<Bits>& vector) {
#pragma unroll
  for (int i = 0; i < int(sizeof vector / 4); i++) asm volatile("" : "+r"(((u32*)&vector)[i]));
}

// Without `codes` it only finds scales, and with `given` ones it uses those.
extern "C" __global__ void __launch_bounds__(TEAM > 256 ? TEAM : 256)
    quantize(u8* codes, float* scales, const float* given, const Bits* x, u32 rows, u32 columns, u32 stride) {
  const u32 block = blockIdx.x * (blockDim.x / TEAM) + threadIdx.x / TEAM,
            across = ceil_div(columns, BLOCK_COLUMNS);
  const u32 top = block / across * BLOCK_ROWS, left = block % across * BLOCK_COLUMNS;
  const auto for_each_vector = [&](auto body) {
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
      const u32 at = (i * TEAM + threadIdx.x % TEAM) * VECTOR;
      const u32 row = top + at / BLOCK_COLUMNS, column = left + at % BLOCK_COLUMNS;
      if (at < BLOCK_ROWS * BLOCK_COLUMNS && row < rows && column < columns) body(i, size_t(row), column);
    }
  };
  Vector<Bits> loaded[LOADS] = {};
  for_each_vector([&](int i, size_t row, u32 column) { loaded[i] = load(x + row * stride + column); });
  float peak = 0;
#pragma unroll
  for (int i = 0; i < LOADS * VECTOR; i++)
    peak = max_or_nan(peak, fabsf(FLOAT::value(loaded[i / VECTOR].at[i % VECTOR])));
  const float own = max_or_nan(team_peak(peak) / LARGEST, LEAST_SCALE);
  if (top >= rows) return;
  if (threadIdx.x % TEAM == 0) scales[block] = own;
  if (!codes) return;
  const float scale = given ? given[block] : own, reciprocal = 1 / scale;
  for_each_vector([&](int i, size_t row, u32 column) {
    pack_again(loaded[i]);
    store(codes + row * columns + column,
          [&](int j) { return CODES::encode(quotient(FLOAT::value(loaded[i].at[j]), scale, reciprocal)); });
  });
}

#else

// A thread has the same columns of LOADS rows.
extern "C" __global__ void dequantize(Bits* out, const u8* codes, const float* scales, u32 rows, u32 columns,
                                      u32 stride) {
  const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, across = columns / VECTOR;
  const u32 top = thread / across * LOADS, column = thread % across * VECTOR;
  Vector<u8> loaded[LOADS];
  float factors[LOADS];
#pragma unroll
  for (int i = 0; i < LOADS; i++) {
    const u32 row = min(top + i, rows - 1);
    loaded[i] = load(codes + size_t(row) * stride + column);
    factors[i] = scales[size_t(row / BLOCK_ROWS) * ceil_div(columns, BLOCK_COLUMNS) + column / BLOCK_COLUMNS];
  }
#pragma unroll
  for (int i = 0; i < LOADS; i++) {
    if (top + i >= rows) break;
    store(out + size_t(top + i) * columns + column,
          [&](int j) { return Stored<FLOAT>::of(CODES::decode(loaded[i].at[j]) * factors[i]); });
  }
}

#endif

// Defines: CELL, CODE_BITS and SLABS of the packing; LINE, the type of scales and zeros; AXIS; COLUMNS of the
// codes.
#else

using Line = Stored<LINE>::Bits;

// A thread has LOADS vectors of cells, and so that many of each slab. Along axis 0 they lie one below
// another, and so have the same scales and zeros.
extern "C" __global__ void dequantize(Bits* out, const CELL* cells, const Line* scales, const Line* zeros,
                                      u32 rows) {
  constexpr u32 ACROSS = COLUMNS / VECTOR;
  const u32 slab_rows = ceil_div(rows, SLABS), thread = blockIdx.x * blockDim.x + threadIdx.x;
  u32 first_row[LOADS], column[LOADS];
  Vector<CELL> loaded[LOADS];
  Line row_scale[LOADS][SLABS], row_zero[LOADS][SLABS];
#pragma unroll
  for (int i = 0; i < LOADS; i++) {
    const size_t index = AXIS ? size_t(blockIdx.x * LOADS + i) * blockDim.x + threadIdx.x : thread;
    first_row[i] = AXIS ? index / ACROSS : thread / ACROSS * LOADS + i, column[i] = index % ACROSS * VECTOR;
    loaded[i] = load(cells + size_t(min(first_row[i], slab_rows - 1)) * COLUMNS + column[i]);
#pragma unroll
    for (int slab = 0; slab < SLABS * AXIS; slab++) {
      const u32 row = min(first_row[i] + slab * slab_rows, rows - 1);
      row_scale[i][slab] = scales[row], row_zero[i][slab] = zeros[row];
    }
  }
  Vector<Line> column_scale, column_zero;
  if constexpr (AXIS == 0) column_scale = load(scales + column[0]), column_zero = load(zeros + column[0]);
#pragma unroll
  for (int at = 0; at < LOADS * SLABS; at++) {
    const int i = at / SLABS, slab = at % SLABS;
    const u32 row = first_row[i] + slab * slab_rows;
    if (first_row[i] >= slab_rows || row >= rows) continue;
    store(out + size_t(row) * COLUMNS + column[i], [&](int j) {
      const float code = small_float(bit_field(loaded[i].at[j], SLABS - 1 - slab, CODE_BITS));
      const float zero = LINE::value(AXIS ? row_zero[i][slab] : column_zero.at[j]);
      return Stored<FLOAT>::of((code - zero) * LINE::value(AXIS ? row_scale[i][slab] : column_scale.at[j]));
    });
  }
}

#endif
