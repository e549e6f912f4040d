// Quantizing and dequantizing whole arrays as FP8 or int8, by the rules of quantizing/scaling.py.
//
// Both are bound by memory. Each reads its input once, with a thread's LOADS vectors in flight together.
// Defines: CODES, one of the three structs; LARGEST, its limit; BLOCK_ROWS; BLOCK_COLUMNS; LOADS.
#include "arrays.cuh"
#include "reductions.cuh"

inline float e4m3_or_480(u32 code) { return half_to_float(shrunk_e4m3(code)) * E4M3_SHRINK; }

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
