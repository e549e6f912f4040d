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

// The end of a matmul that hands its result over. Four lanes deliver each slice of each token, in the columns
// that write_slice wants of them. The last warp's spare lanes repeat the work of others.
struct SliceOutput {
  int token, slice, column;  // the slice is among the block's, and the column in the matrix
  bool busy;
  float4 weights[2], old[2];

  SliceOutput(const Matmul& m, int first_strip, int strips) {
    const int count = strips / GRANULE * TOKENS * 4, index = threadIdx.x % max(count, 1);
    token = index / 4 % TOKENS, slice = index / 4 / TOKENS, busy = threadIdx.x / 32 * 32 < count;
    column = (first_strip / GRANULE + slice) * 32 + index % 4 * 4;
    for (int i = 0; i < 2; i++)
      weights[i] = busy && m.next.norm ? __ldg((const float4*)(m.next.norm + column + 16 * i)) : four(1);
  }

  float4* place(const Matmul& m, int half) const {
    return (float4*)(m.parts[0].out + size_t(token) * m.out_stride + column + 16 * half);
  }

  void load_residual(const Matmul& m) {
    for (int i = 0; i < 2; i++) old[i] = busy && ENDING == ADD ? __ldcg(place(m, i)) : float4{};
  }

  // `rows(strip, row)` gives the token's sums for four rows.
  template <class Rows>
  void deliver(const Matmul& m, Rows rows) const {
    if (!busy) return;
    const int t = lane_id() % 4;
    float4 y[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      if constexpr (ENDING == ADD) {
        y[i] = old[i] + rows(2 * slice + i, 4 * t);
      } else {
        const int strip = 4 * slice + 2 * i + t / 2;
        const float4 a = rows(strip, t % 2 * 8), b = rows(strip, t % 2 * 8 + 4);
        y[i] = activate<ACTIVATION>(float4{a.x, a.z, b.x, b.z}, float4{a.y, a.w, b.y, b.w});
      }
      *place(m, i) = y[i];
    }
    write_slice(m.next.slice(column / 32), token, y[0] * weights[0], y[1] * weights[1]);
    const float squares = lane_sum<1, 4>(dot(y[0], y[0]) + dot(y[1], y[1]));
    if (m.next.norm && t == 0) m.next.squares[token * (m.parts[0].strips / GRANULE) + column / 32] = squares;
  }
};

template <class Unit>
inline void multiply_part(const Matmul& m, const Part& part, Shared& shared, u8* memory) {
  const int warp = warp_id(), live = EXPERTS ? max(*m.routing.live, 1) : 1, blocks = part.blocks / live;
  const int own_token = EXPERTS ? blockIdx.x / blocks : 0,
            block = blockIdx.x - part.first_block - own_token * blocks;
  const auto first_of = [&](int index) { return part.strips / GRANULE * index / blocks * GRANULE; };
  const int first_strip = first_of(block), strips = first_of(block + 1) - first_strip;
  const int row_units = ceil_div(K, Unit::COLUMNS);
  const auto first_unit = [&](int of_warp) { return strips / TOGETHER * row_units * of_warp / WARPS; };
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
    if constexpr (TOGETHER > 1) {
      const u32 turn = begin + index / TOGETHER;
      const u32 strip = first_strip + turn / row_units * TOGETHER + index % TOGETHER;
      return part.units + (size_t(strip) * row_units + turn % row_units) * Unit::BYTES;
    }
    return EXPERTS ? part.units + routed_unit<Unit>(shared.choices, first + index) * Unit::BYTES
                   : units + index * Unit::BYTES;
  };
  UnitStream<Unit, decltype(unit_at)> stream{unit_at, (end - begin) * TOGETHER, memory + warp * RING_BYTES,
                                             shared.landed[warp]};
  stream.start(!STACKED);
  memory += WARPS * RING_BYTES;
  const Slices slices = SELF_STAGED ? Slices{memory} : staged_tile(m, 0);
  float* strip_sums = (float*)(memory + SELF_STAGED * PADDED_K / 32 * Slices::BYTES);

  SliceOutput output(m, first_strip, NEXT_SLICES ? strips : 0);
  const int token = NEXT_SLICES ? output.token : threadIdx.x / 8 % TOKENS;  // whose results it delivers

  await_predecessor();
  if (NEXT_SLICES) output.load_residual(m);
  float factor = STAGER == STAGE_KERNEL ? __ldcg(m.token_factors + token) : 1, squares = 0;
  if constexpr (SELF_STAGED) {
    const int row = own_token + warp % TOKENS;
    squares = write_slices<WARPS / TOKENS, (NORMALIZE ? 32 : 64) / WARPS>(m, slices, row, row, warp / TOKENS);
    __syncthreads();
  } else if constexpr (SUMS_SQUARES) {
#pragma unroll
    for (int first = 0; first < K / 32; first += WARPS / TOKENS * 32)
      if (const int slice = first + warp / TOKENS * 32 + lane_id(); slice < K / 32)
        squares += __ldcg(m.token_factors + warp % TOKENS * (K / 32) + slice);
  }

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
  auto x = operand_at(begin % row_units);
  for (int index = begin, stack = begin / row_units; index < end; stack++) {
    float sums[TOGETHER][4] = {};
    for (const int stop = min(end, (stack + 1) * row_units); index < stop; index++) {
      const int column = index - stack * row_units, following = column + 1 < row_units ? column + 1 : 0;
      if (!HELD) x = operand_at(column);
      stream.take((index - begin) * TOGETHER, [&](const Unit(&units)[TOGETHER]) {
        multiply(sums, units, x);
        if (HELD) x = operand_at(following);
      });
    }
#pragma unroll
    for (int i = 0; i < TOGETHER; i++)
      put_sums(strip_sums + ((stack + warp) * TOGETHER + i) * TOKENS * 16, sums[i]);
  }
  if (SUMS_SQUARES) squares = lane_sum(squares);
  if (SUMS_SQUARES && lane_id() == 0) shared.squares[warp] = squares;
  __syncthreads();
  if constexpr (SUMS_SQUARES) {
    squares = 0;
    for (int w = token; w < WARPS; w += TOKENS) squares += shared.squares[w];
    factor = norm_factor(m, squares);
  }

  const auto total = [&](int strip, int row, auto sum) {
#pragma unroll
    for (int w = 0; w < WARPS; w++)
      if (max(first_unit(w), strip / TOGETHER * row_units) <
          min(first_unit(w + 1), (strip / TOGETHER + 1) * row_units))
        sum =
            sum + *(const decltype(sum)*)(strip_sums + ((strip + w * TOGETHER) * TOKENS + token) * 16 + row);
    return sum * factor;
  };
  if (NEXT_SLICES) output.deliver(m, [&](int strip, int row) { return total(strip, row, float4{}); });
  for (int i = threadIdx.x; !NEXT_SLICES && i < strips * TOKENS * 8; i += WARPS * 32) {
    const int strip = i / (8 * TOKENS), row = (first_strip + strip) * 16 + i % 8 * 2;
    const float2 sums = total(strip, i % 8 * 2, float2{});
    if constexpr (EXPERTS)
      finish_routed(m, part, shared.choices, own_token, row, sums);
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
