// Floats to GGUF blocks, by the search that formats/schemes.py describes.
//
// A thread holds one group in registers, and a block's groups are neighbouring lanes. The numbers that they
// find go to shared memory, from which each thread assembles whole bytes. Arithmetic is the limit.
// Defines: SOURCE and SOURCE_BITS, WEIGHTED, THREADS, and the fields of the format's `Scheme`.
#include "formats.cuh"
#include "reductions.cuh"

constexpr int GROUPS = BLOCK_WEIGHTS / GROUP, BLOCKS = THREADS / GROUPS;
// A block's numbers are its codes, its two kinds of factor and its two units.
constexpr int FACTORS_AT = BLOCK_WEIGHTS, UNITS_AT = FACTORS_AT + 2 * GROUPS, NUMBERS = UNITS_AT + 2;
// For each bit of a block, 16 times the index of its number, plus its place in that.
const u16 BIT_SOURCES[] = {LAYOUT};
const float START_ENDS[] = {STARTS};
constexpr int START_COUNT = sizeof(START_ENDS) / 8;
constexpr float UNBOUNDED = 3e38f;

inline float inverse_of(float x) { return fabsf(x) > 1e-30f ? 1 / x : 0; }
inline float larger(float a, float b) { return fabsf(b) > fabsf(a) || fabsf(b) == fabsf(a) && b < a ? b : a; }
inline float rounded(float x, float low, float high) { return rintf(fminf(fmaxf(x, low), high)); }

struct Level {
  float value;
  int code;
};

inline Level nearest(float place) {
  constexpr int TABLE[][2] = {LEVEL_TABLE}, COUNT = sizeof(TABLE) / 8;
  if constexpr (COUNT == 1) {
    const float value = rounded(place, LOWEST_LEVEL, HIGHEST_LEVEL);
    return {value, int(value) + LEVEL_BIAS};
  }
  Level level{float(TABLE[0][0]), TABLE[0][1]};
#pragma unroll
  for (int i = 1; i < COUNT; i++)
    if (place > (TABLE[i - 1][0] + TABLE[i][0]) / 2.f) level = {float(TABLE[i][0]), TABLE[i][1]};
  return level;
}

struct Fit {
  float error;
  Scale line;
};

// Over a group, each term times its weight's emphasis: q is a level, and r the error left by it.
struct Sums {
  float one, q, r, qq, qr, rr;

  // The least-squares line for these levels whose minimum is at least `floor`.
  Fit improve(Scale line, float floor) const {
    const float determinant = one * qq * float(1 + DAMPING) - q * q;
    const float lift =
        HAS_MINIMUM ? fminf((r * qq - q * qr) * inverse_of(determinant), line.minimum - floor) : 0;
    const float tilt = (qr - lift * q) * inverse_of(qq);
    return {rr - tilt * (qr - lift * q) - lift * (2 * r - lift * one),
            {line.scale + tilt, line.minimum - lift}};
  }
};

struct Group {
  float x[GROUP], emphasis[GROUP];

  template <class Visit>
  void round_to(Scale line, Visit visit) const {
    const float inverse = inverse_of(line.scale);
#pragma unroll
    for (int i = 0; i < GROUP; i++) {
      const float raised = HAS_MINIMUM ? x[i] + line.minimum : x[i];
      const Level level = nearest(raised * inverse);
      visit(i, level, raised - level.value * line.scale);
    }
  }

  Sums measure(Scale line) const {
    Sums s{};
    round_to(line, [&](int i, Level level, float r) {
      const float w = emphasis[i], q = level.value;
      s = {s.one + w, s.q + w * q, s.r + w * r, s.qq + w * q * q, s.qr + w * r * q, s.rr + w * r * r};
    });
    return s;
  }

  // Step 1. It also multiplies the importances by the emphasis.
  Scale fit() {
    constexpr float FLOOR = GROUPS > 1 ? 0 : -UNBOUNDED;
    float low = x[0], high = x[0];
#pragma unroll
    for (float value : x) low = fminf(low, value), high = fmaxf(high, value);
    const float peak = larger(low, high);
    low = HAS_MINIMUM ? fminf(low, -FLOOR) : peak, high = HAS_MINIMUM ? high : 0;
#pragma unroll
    for (int i = 0; i < GROUP; i++)
      emphasis[i] *= fabsf(x[i]) * inverse_of(fabsf(peak)) + float(FLAT_EMPHASIS);
    const auto start = [&](int i) {
      float scale = (high - low) / (START_ENDS[2 * i + 1] - START_ENDS[2 * i]);
      if (POWER_OF_TWO) scale = __uint_as_float(__float_as_uint(scale) & 0x7f800000);
      return Scale{scale, HAS_MINIMUM ? scale * START_ENDS[2 * i] - low : 0};
    };
    Fit best{UNBOUNDED, start(0)};
#pragma unroll 1
    for (int i = 0; i < START_COUNT + REFITS; i++) {
      const Scale line = i < START_COUNT ? start(i) : best.line;
      const Sums sums = measure(line);
      const Fit next = POWER_OF_TWO ? Fit{sums.rr, line} : sums.improve(line, FLOOR);
      if (next.error < best.error) best = next;
    }
    return best.line;
  }

  // Step 3. The sums are for fitting the units: a level counts as many times as its factor.
  Scale choose_factors(Scale line, Scale units, Sums& best) const {
    constexpr int SIDE = 2 * REACH + 1, OTHER_SIDE = HAS_MINIMUM ? SIDE : 1;
    const auto factor = [](float value, float unit, int move) {
      const float centre = rounded(value * inverse_of(unit), LOWEST_FACTOR, HIGHEST_FACTOR);
      return rounded(centre + move, LOWEST_FACTOR, HIGHEST_FACTOR);
    };
    Scale factors{};
    best = {0, 0, 0, 0, 0, UNBOUNDED};
#pragma unroll 1
    for (int i = 0; i < SIDE * OTHER_SIDE; i++) {
      const float f = factor(line.scale, units.scale, i / OTHER_SIDE - REACH);
      const float m = factor(line.minimum, units.minimum, i % OTHER_SIDE - OTHER_SIDE / 2);
      const Sums s = measure({f * units.scale, m * units.minimum});
      if (s.rr < best.rr)
        factors = {f, m}, best = {s.one * m * m, s.q * m * f, s.r * m, s.qq * f * f, s.qr * f, s.rr};
    }
    return factors;
  }
};

// Step 2. Returns what the stored units stand for.
inline Scale store_units(Scale units, u32& bits) {
  if (POWER_OF_TWO) {
    bits = (__float_as_uint(units.scale) >> 23) + 1;  // the table's levels are doubled
    return units;
  }
  constexpr float SIGN = GROUPS > 1 ? 1 : -1;  // a block of one group stores an offset
  bits = pack_halves(units.scale, units.minimum * SIGN);
  return {half_to_float(bits), half_to_float(bits >> 16) * SIGN};
}

// For each warp, `squares` gets the sum of the squared errors and of the squared weights.
extern "C" __global__ __launch_bounds__(THREADS) void quantize(u8* out, float2* squares, const void* data,
                                                               int blocks, const float* importance,
                                                               int columns) {
  __shared__ u16 all_numbers[BLOCKS][NUMBERS];
  const int first_block = blockIdx.x * BLOCKS, own_blocks = min(BLOCKS, blocks - first_block);
  const int g = threadIdx.x % GROUPS;
  const size_t first = (size_t(blockIdx.x) * THREADS + threadIdx.x) * GROUP, column = first % columns;
  u16* numbers = all_numbers[threadIdx.x / GROUPS];

  Group group;
  const bool present = threadIdx.x / GROUPS < own_blocks;
#pragma unroll
  for (int i = 0; i < GROUP; i++) {
    const u32 bits = !present            ? 0
                     : SOURCE_BITS == 32 ? ((const u32*)data)[first + i]
                                         : ((const u16*)data)[first + i];
    group.x[i] = SOURCE::value(bits);
    group.emphasis[i] = WEIGHTED ? importance[column + i] : 1;
  }

  Scale line = group.fit();
  constexpr float WIDEST = -(LOWEST_FACTOR) > HIGHEST_FACTOR ? LOWEST_FACTOR : HIGHEST_FACTOR;
  const auto unit = [](float value) { return across_lanes<1, GROUPS>(value, larger) / WIDEST; };
  Scale wanted{unit(line.scale), unit(line.minimum)};
  u32 unit_bits;
  if constexpr (GROUPS == 1) {
    line = store_units(wanted, unit_bits);
  } else {
    Scale factors;
#pragma unroll 1
    for (int round = 0; round < ROUNDS; round++) {
      Sums s;
      const Scale units = store_units(wanted, unit_bits);
      factors = group.choose_factors(line, units, s);
      line = {factors.scale * units.scale, factors.minimum * units.minimum};
      const auto total = lane_sum<1, GROUPS, float>;
      wanted = Sums{total(s.one), total(s.q), total(s.r), total(s.qq), total(s.qr), 0}.improve(units, 0).line;
    }
    numbers[FACTORS_AT + g] = int(factors.scale) + FACTOR_BIAS;
    numbers[FACTORS_AT + GROUPS + g] = int(factors.minimum) + FACTOR_BIAS;
  }
  if (g == 0) numbers[UNITS_AT] = unit_bits, numbers[UNITS_AT + 1] = unit_bits >> 16;

  float error = 0, energy = 0;
  group.round_to(line, [&](int i, Level level, float r) {
    numbers[g * GROUP + i] = level.code;
    error += r * r, energy += group.x[i] * group.x[i];
  });
  error = lane_sum(error), energy = lane_sum(energy);
  if (lane_id() == 0) squares[(blockIdx.x * THREADS + threadIdx.x) / 32] = {error, energy};

  __syncthreads();
  for (int at = threadIdx.x; at < own_blocks * BLOCK_BYTES; at += THREADS) {
    u32 byte = 0;
#pragma unroll
    for (int bit = 0; bit < 8; bit++) {
      const u32 source = BIT_SOURCES[at % BLOCK_BYTES * 8 + bit];
      byte |= (all_numbers[at / BLOCK_BYTES][source / 16] >> source % 16 & 1) << bit;
    }
    out[size_t(first_block) * BLOCK_BYTES + at] = byte;
  }
}
