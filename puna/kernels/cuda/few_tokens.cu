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
//
// Defines: WARPS; RING_BYTES; STAGER, who makes the slices; GRANULE, the strips that stay in one block;
// TOGETHER, the strips that a warp takes at once, so that they share its loads of slices; and those of the
// headers.
#include "slice_output.cuh"
#include "unit_stream.cuh"

enum Stager { SELF, STAGE_KERNEL, PREDECESSOR };

constexpr bool SELF_STAGED = STAGER == SELF, SUMS_SQUARES = NORMALIZE && STAGER != STAGE_KERNEL;
constexpr bool STACKED = EXPERTS && NORMALIZE;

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

// The strips of one block. A turn is one unit from each of TOGETHER strips, and the warps share the turns.
template <class Unit>
struct Share {
  static constexpr int ROW_UNITS = ceil_div(K, Unit::COLUMNS);

  int live, token;  // with experts: how many tokens there are, and this block's
  int first_strip, strips;

  Share(const Matmul& m, const Part& part) : live(EXPERTS ? max(*m.routing.live, 1) : 1) {
    const int blocks = part.blocks / live;
    token = EXPERTS ? blockIdx.x / blocks : 0;
    const int block = blockIdx.x - part.first_block - token * blocks;
    const auto first_of = [&](int index) { return part.strips / GRANULE * index / blocks * GRANULE; };
    first_strip = first_of(block), strips = first_of(block + 1) - first_strip;
  }

  int first_turn(int warp) const { return strips / TOGETHER * ROW_UNITS * warp / WARPS; }

  // A function from an index to the address of that unit, among those from turn `begin` on.
  auto locator(const Part& part, const Choice* choices, int begin) const {
    const size_t first = size_t(first_strip) * ROW_UNITS + begin;
    return [=, &part, first_strip = first_strip, units = part.units + first * Unit::BYTES](int index) {
      if constexpr (TOGETHER > 1) {
        const u32 turn = begin + index / TOGETHER;
        const u32 strip = first_strip + turn / ROW_UNITS * TOGETHER + index % TOGETHER;
        return part.units + (size_t(strip) * ROW_UNITS + turn % ROW_UNITS) * Unit::BYTES;
      }
      return EXPERTS ? part.units + routed_unit<Unit>(choices, first + index) * Unit::BYTES
                     : units + index * Unit::BYTES;
    };
  }

  // A token's sums for a Vector of rows, over the warps that met in the strip.
  template <class Vector>
  Vector total(const float* strip_sums, int strip, int of_token, int row) const {
    const int begin = strip / TOGETHER * ROW_UNITS;
    Vector sum{};
#pragma unroll
    for (int w = 0; w < WARPS; w++)
      if (max(first_turn(w), begin) < min(first_turn(w + 1), begin + ROW_UNITS))
        sum = sum + *(const Vector*)(strip_sums + ((strip + w * TOGETHER) * TOKENS + of_token) * 16 + row);
    return sum;
  }
};

// Makes the slices, if that falls to this kernel. Returns the lane's part of the sum of a token's squares.
inline float stage_inputs(const Matmul& m, Slices slices, int first_token, int warp) {
  float squares = 0;
  if constexpr (SELF_STAGED) {
    const int row = first_token + warp % TOKENS;
    squares = write_slices<WARPS / TOKENS, (NORMALIZE ? 32 : 64) / WARPS>(m, slices, row, row, warp / TOKENS);
    __syncthreads();
  } else if constexpr (SUMS_SQUARES) {
#pragma unroll
    for (int first = 0; first < K / 32; first += WARPS / TOKENS * 32)
      if (const int slice = first + warp / TOKENS * 32 + lane_id(); slice < K / 32)
        squares += __ldcg(m.token_factors + warp % TOKENS * (K / 32) + slice);
  }
  return squares;
}

// One warp's turns. It leaves its sums for each strip that it had a part of.
template <class Unit, class Stream>
inline void multiply_turns(float* strip_sums, Stream& stream, Slices slices, int begin, int end, int warp) {
  constexpr int ROW_UNITS = Share<Unit>::ROW_UNITS;
  // Slices in global memory are a long way off, so those of eight tokens are asked for before the weights are
  // awaited.
  constexpr bool HELD = MINIMA_BY_MMA && !SELF_STAGED;
  const auto operand_at = [&](int column) {
    const Slices own = slices.from(column * (Unit::COLUMNS / 32));
    if constexpr (HELD)
      return HeldOperand<Unit>(own);
    else
      return Operand<Unit>{own};
  };
  auto x = operand_at(begin % ROW_UNITS);
  for (int turn = begin, stack = begin / ROW_UNITS; turn < end; stack++) {
    float sums[TOGETHER][4] = {};
    for (const int stop = min(end, (stack + 1) * ROW_UNITS); turn < stop; turn++) {
      const int column = turn - stack * ROW_UNITS, following = column + 1 < ROW_UNITS ? column + 1 : 0;
      if (!HELD) x = operand_at(column);
      stream.take((turn - begin) * TOGETHER, [&](const Unit(&units)[TOGETHER]) {
        multiply(sums, units, x);
        if (HELD) x = operand_at(following);
      });
    }
#pragma unroll
    for (int i = 0; i < TOGETHER; i++)
      put_sums(strip_sums + ((stack + warp) * TOGETHER + i) * TOKENS * 16, sums[i]);
  }
}

template <class Unit>
inline void multiply_part(const Matmul& m, const Part& part, Shared& shared, u8* memory) {
  const int warp = warp_id();
  const Share<Unit> share(m, part);
  const int begin = share.first_turn(warp), end = share.first_turn(warp + 1);
  if constexpr (EXPERTS) {
    if (share.token >= share.live) return await_predecessor();
    if (warp == 0) {
      const Choice choice = choose_experts(m.routing, share.token);
      if (lane_id() < USED) shared.choices[lane_id()] = choice;
    }
    __syncthreads();
  }
  auto unit_at = share.locator(part, shared.choices, begin);
  UnitStream<Unit, decltype(unit_at)> stream{unit_at, (end - begin) * TOGETHER, memory + warp * RING_BYTES,
                                             shared.landed[warp]};
  stream.start(!STACKED);
  memory += WARPS * RING_BYTES;
  const Slices slices = SELF_STAGED ? Slices{memory} : staged_tile(m, 0);
  float* strip_sums = (float*)(memory + SELF_STAGED * PADDED_K / 32 * Slices::BYTES);
  SliceOutput output(m, share.first_strip, NEXT_SLICES ? share.strips : 0);
  const int token = NEXT_SLICES ? output.token : threadIdx.x / 8 % TOKENS;  // whose results it delivers

  await_predecessor();
  if (NEXT_SLICES) output.load_residual(m);
  float factor = STAGER == STAGE_KERNEL ? __ldcg(m.token_factors + token) : 1;
  float squares = stage_inputs(m, slices, share.token, warp);
  multiply_turns<Unit>(strip_sums, stream, slices, begin, end, warp);

  if (SUMS_SQUARES) squares = lane_sum(squares);
  if (SUMS_SQUARES && lane_id() == 0) shared.squares[warp] = squares;
  __syncthreads();
  if constexpr (SUMS_SQUARES) {
    squares = 0;
    for (int w = token; w < WARPS; w += TOKENS) squares += shared.squares[w];
    factor = norm_factor(m, squares);
  }
  if (NEXT_SLICES) {
    return output.deliver(m, [&](int strip, int row) {
      return share.template total<float4>(strip_sums, strip, token, row) * factor;
    });
  }
  for (int i = threadIdx.x; i < share.strips * TOKENS * 8; i += WARPS * 32) {
    const int strip = i / (8 * TOKENS), row = (share.first_strip + strip) * 16 + i % 8 * 2;
    const float2 sums = share.template total<float2>(strip_sums, strip, token, i % 8 * 2) * factor;
    if constexpr (EXPERTS)
      finish_routed(m, part, shared.choices, share.token, row, sums);
    else
      finish_pair(m, part, token, row, sums.x, sums.y, bias_pair(m, part, row));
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
