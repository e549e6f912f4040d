// The matmul for up to 8 tokens, with the norm before it and the activation or residual after it.
//
// Bound by reading the weights. A block owns whole strips, which are one run of units in memory, and each
// warp streams an equal piece of that run. The streams start before the previous kernel has ended. Warps
// that meet in a strip add their sums in shared memory, in a fixed order.
//
// Shared memory: [RING_BYTES for each warp][slices, if SELF_STAGED][sums of strip + warp][token][row]
// Defines: WARPS, RING_BYTES, SELF_STAGED (else `stage` has run), and those of the headers.
#include "bulk.cuh"
#include "mma_product.cuh"

constexpr int MOST_SLOTS = 128 / WARPS;

// One warp's units, in order: through a ring in shared memory, or without one straight from L2.
template <class Unit>
struct UnitStream {
  static constexpr int AHEAD = RING_BYTES ? lesser(RING_BYTES / Unit::BYTES, MOST_SLOTS) : 2;

  const u8* units;
  int count;
  u8* ring;
  Barrier* landed;
  RingPosition position;

  // One copy a warp in flight keeps the memory busy. More would only lengthen its queues, in which the
  // loads and stores of the kernel that is running would then wait.
  void start() {
    if constexpr (RING_BYTES) {
      if (lane_id() < AHEAD) landed[lane_id()].init(1);
      publish_shared();
      __syncwarp();
#pragma unroll 1
      for (int slot = 0; slot < min(AHEAD, count); slot++) {
        if (slot > 0) landed[slot - 1].await(0);
        if (lane_id() == 0) fetch(slot, slot);
      }
    } else {
      for (int i = 0; i < min(AHEAD, count); i++) prefetch_unit<Unit>(units + i * Unit::BYTES);
    }
  }

  void fetch(int index, int slot) {
    if (index >= count) return;
    landed[slot].arrive_expecting(Unit::BYTES);
    copy_bulk(ring + slot * Unit::BYTES, units + index * Unit::BYTES, Unit::BYTES, landed + slot, true);
  }

  template <class Use>
  void take(int index, Use use) {
    if constexpr (RING_BYTES) {
      landed[position.slot].await(position.parity);
      use(Unit{ring + position.slot * Unit::BYTES, lane_id()});
      __syncwarp();
      if (lane_id() == 0) fetch(index + AHEAD, position.slot);
      position.advance(AHEAD);
    } else {
      if (index + AHEAD < count) prefetch_unit<Unit>(units + (index + AHEAD) * Unit::BYTES);
      use(Unit{units + index * Unit::BYTES, lane_id()});
    }
  }
};

// Adds up the columns that belong to one token, and leaves them as [token][row].
inline void put_sums(float* to, float (&sums)[4]) {
  constexpr int COLUMNS = lesser(TOKENS, 2), LANES = TOKENS / COLUMNS;
  if (TOKENS == 1) sums[0] += sums[1], sums[2] += sums[3];
  const int t = lane_id() % 4;
#pragma unroll
  for (int column = 0; column < COLUMNS; column++) {
    const float2 pair = {lane_sum<LANES, 4>(sums[column]), lane_sum<LANES, 4>(sums[2 + column])};
    if (t < LANES) ((float2*)to)[(2 * t + column) * 8 + lane_id() / 4] = pair;
  }
}

struct Shared {
  Barrier landed[WARPS][MOST_SLOTS];
  float squares[WARPS];
};

template <class Unit>
inline void multiply_part(const Matmul& m, const Part& part, Shared& shared, u8* memory) {
  const int warp = warp_id(), block = blockIdx.x - part.first_block;
  const int first_strip = part.strips * block / part.blocks;
  const int strips = part.strips * (block + 1) / part.blocks - first_strip;
  const int row_units = ceil_div(K, Unit::COLUMNS);
  const auto first_unit = [&](int of_warp) { return strips * row_units * of_warp / WARPS; };
  const int begin = first_unit(warp), end = first_unit(warp + 1);

  UnitStream<Unit> stream{part.units + (size_t(first_strip) * row_units + begin) * Unit::BYTES, end - begin,
                          memory + warp * RING_BYTES, shared.landed[warp]};
  stream.start();
  memory += WARPS * RING_BYTES;
  const Slices slices = SELF_STAGED ? Slices{memory} : staged_tile(m, 0);
  float* strip_sums = (float*)(memory + (SELF_STAGED ? PADDED_K / 32 * Slices::BYTES : 0));

  const int token = threadIdx.x / 8 % TOKENS;  // whose results this thread delivers

  await_predecessor();
  float factor = SELF_STAGED ? 0 : __ldcg(m.token_factors + token);
  if constexpr (SELF_STAGED) {
    constexpr int IN_FLIGHT = (NORMALIZE ? 32 : 64) / WARPS;
    const float squares =
        lane_sum(write_slices<WARPS / TOKENS, IN_FLIGHT>(m, slices, warp % TOKENS, warp / TOKENS));
    if (lane_id() == 0) shared.squares[warp] = squares;
    __syncthreads();
  }

  for (int index = begin, strip = begin / row_units; index < end; strip++) {
    float sums[1][4] = {};
    for (const int stop = min(end, (strip + 1) * row_units); index < stop; index++) {
      const Slices unit_slices = slices.from((index - strip * row_units) * (Unit::COLUMNS / 32));
      stream.take(index - begin, [&](Unit unit) { multiply<Unit, 1>(sums, {unit}, unit_slices); });
    }
    put_sums(strip_sums + (strip + warp) * TOKENS * 16, sums[0]);
  }
  if constexpr (SELF_STAGED) {
    for (int w = token; w < WARPS; w += TOKENS) factor += shared.squares[w];
    factor = norm_factor(m, factor);
  }
  __syncthreads();

  for (int i = threadIdx.x; i < strips * TOKENS * 8; i += WARPS * 32) {
    const int strip = i / (8 * TOKENS);
    float2 total = {};
#pragma unroll
    for (int w = 0; w < WARPS; w++) {
      if (max(first_unit(w), strip * row_units) >= min(first_unit(w + 1), (strip + 1) * row_units)) continue;
      const float2 sums = ((const float2*)strip_sums)[w * TOKENS * 8 + i];
      total.x += sums.x, total.y += sums.y;
    }
    finish_pair(m, part, token, (first_strip + strip) * 16 + i % 8 * 2, total.x * factor, total.y * factor);
  }
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, 2) matmul(const __grid_constant__ Matmul m) {
  extern __shared__ __align__(128) u8 memory[];
  __shared__ Shared shared;
  release_successor();
  with_own_part<UNITS>(
      m.parts, [&](auto unit, const Part& part) { multiply_part<decltype(unit)>(m, part, shared, memory); });
}
