// The matmul for up to 8 tokens, with the norm before it and the activation or residual after it.
//
// Bound by reading the weights. A block owns whole strips, which are one run of units in memory, and each
// warp streams an equal piece of that run. The streams start before the previous kernel has ended. Warps
// that meet in a strip add their sums in shared memory, in a fixed order.
//
// With experts, each token has its own blocks, and TOKENS is 1. For gate and up, its matrix is those of its
// experts one below another. For down they stand side by side, so that the product adds them up.
//
// Shared memory: [RING_BYTES for each warp][slices, if SELF_STAGED][sums of strip + warp][token][row]
// Defines: WARPS, RING_BYTES, SELF_STAGED (else `stage` has run), and those of the headers.
#include "bulk.cuh"
#include "mma_product.cuh"

constexpr int MOST_SLOTS = 128 / WARPS;

// One warp's units, in order: through a ring in shared memory, or without one straight from L2.
template <class Unit, class Locate>
struct UnitStream {
  static constexpr int AHEAD = RING_BYTES ? lesser(RING_BYTES / Unit::BYTES, MOST_SLOTS) : 2;

  Locate unit_at;
  int count;
  u8* ring;
  Barrier* landed;
  RingPosition position;

  // One copy a warp in flight keeps the memory busy. More would only lengthen its queues, in which the
  // loads and stores of the kernel that is running would then wait.
  void start(bool paced) {
    if constexpr (RING_BYTES) {
      if (lane_id() < AHEAD) landed[lane_id()].init(1);
      publish_shared();
      __syncwarp();
#pragma unroll 1
      for (int slot = 0; slot < min(AHEAD, count); slot++) {
        if (paced && slot > 0) landed[slot - 1].await(0);
        if (lane_id() == 0) fetch(slot, slot);
      }
    } else {
      for (int i = 0; i < min(AHEAD, count); i++) prefetch_unit<Unit>(unit_at(i));
    }
  }

  void fetch(int index, int slot) {
    if (index >= count) return;
    landed[slot].arrive_expecting(Unit::BYTES);
    copy_bulk(ring + slot * Unit::BYTES, unit_at(index), Unit::BYTES, landed + slot, true);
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
      if (index + AHEAD < count) prefetch_unit<Unit>(unit_at(index + AHEAD));
      use(Unit{unit_at(index), lane_id()});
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
  Choice choices[USED];
};

constexpr bool STACKED = EXPERTS && NORMALIZE;

// Where the index-th unit of a token's matrix is among those of all the experts.
template <class Unit>
inline size_t routed_unit(const Choice* choices, u32 index) {
  constexpr u32 ROW = ceil_div(STACKED ? K : SEGMENT, Unit::COLUMNS), EXPERT = EXPERT_STRIPS * ROW;
  if (STACKED) return size_t(choices[index / EXPERT].expert) * EXPERT + index % EXPERT;
  return size_t(choices[index / ROW % USED].expert) * EXPERT + index / (ROW * USED) * ROW + index % ROW;
}

// Gate and up have a row of results for each pair, times its weight.
inline void finish_routed(const Matmul& m, const Part& part, const Choice* choices, int token, int row,
                          float2 sums) {
  constexpr int ROWS = EXPERT_STRIPS * 16;
  const auto bias_of = [&](int rank) { return bias_pair(m, part, choices[rank].expert * ROWS + row % ROWS); };
  if (const int rank = row / ROWS; STACKED)
    return finish_pair(m, part, token * USED + rank, row % ROWS, sums.x, sums.y, bias_of(rank),
                       choices[rank].weight);
  float2 bias = {};
  for (int rank = 0; BIAS_STEP && rank < USED; rank++)
    bias.x += bias_of(rank).x * choices[rank].weight, bias.y += bias_of(rank).y * choices[rank].weight;
  finish_pair(m, part, token, row, sums.x, sums.y, bias);
}

template <class Unit>
inline void multiply_part(const Matmul& m, const Part& part, Shared& shared, u8* memory) {
  const int warp = warp_id(), live = EXPERTS ? max(*m.routing.live, 1) : 1, blocks = part.blocks / live;
  const int own_token = EXPERTS ? blockIdx.x / blocks : 0,
            block = blockIdx.x - part.first_block - own_token * blocks;
  const int first_strip = part.strips * block / blocks;
  const int strips = part.strips * (block + 1) / blocks - first_strip;
  const int row_units = ceil_div(K, Unit::COLUMNS);
  const auto first_unit = [&](int of_warp) { return strips * row_units * of_warp / WARPS; };
  const int begin = first_unit(warp), end = first_unit(warp + 1);

  if constexpr (EXPERTS) {
    if (own_token >= live) return await_predecessor();
    if (warp == 0) {
      const Choice choice = choose_experts(m.routing, own_token);
      if (lane_id() < USED) shared.choices[lane_id()] = choice;
    }
    __syncthreads();
  }
  const size_t first = size_t(first_strip) * row_units + begin;
  const auto unit_at = [&, units = part.units + first * Unit::BYTES](int index) {
    return EXPERTS ? part.units + routed_unit<Unit>(shared.choices, first + index) * Unit::BYTES
                   : units + index * Unit::BYTES;
  };
  UnitStream<Unit, decltype(unit_at)> stream{unit_at, end - begin, memory + warp * RING_BYTES,
                                             shared.landed[warp]};
  stream.start(!STACKED);
  memory += WARPS * RING_BYTES;
  const Slices slices = SELF_STAGED ? Slices{memory} : staged_tile(m, 0);
  float* strip_sums = (float*)(memory + (SELF_STAGED ? PADDED_K / 32 * Slices::BYTES : 0));

  const int token = threadIdx.x / 8 % TOKENS;  // whose results this thread delivers

  await_predecessor();
  float factor = SELF_STAGED ? 0 : __ldcg(m.token_factors + token);
  if constexpr (SELF_STAGED) {
    constexpr int IN_FLIGHT = (NORMALIZE ? 32 : 64) / WARPS;
    const int row = own_token + warp % TOKENS;
    const float squares =
        lane_sum(write_slices<WARPS / TOKENS, IN_FLIGHT>(m, slices, row, row, warp / TOKENS));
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
    const int row = (first_strip + strip) * 16 + i % 8 * 2;
    if constexpr (EXPERTS)
      finish_routed(m, part, shared.choices, own_token, row, {total.x * factor, total.y * factor});
    else
      finish_pair(m, part, token, row, total.x * factor, total.y * factor, bias_pair(m, part, row));
  }
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, 2) matmul(const __grid_constant__ Matmul m) {
  extern __shared__ __align__(128) u8 memory[];
  __shared__ Shared shared;
  // Down starts only once gate and up have the scores, so it can route and fetch before its own wait.
  if (STACKED) await_predecessor();
  release_successor();
  with_own_part<UNITS>(
      m.parts, [&](auto unit, const Part& part) { multiply_part<decltype(unit)>(m, part, shared, memory); });
}
