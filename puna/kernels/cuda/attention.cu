// Attention over the paged cache, a block for each KV head, split and tile of rows.
//
// For prompts the warps of a block take different rows, and the tensor cores are the limit. With FEW_ROWS
// they take different keys, and reading the cache is the limit. With FRESH, the block also adds the
// new tokens to the cache, and starts reading the old ones before the previous kernel has ended. Long
// contexts are split over blocks, and the last to finish merges the parts in order.
//
// Shared memory: [queries][SLOTS tiles, as the cache has them][a tile widened to f16, if AsRead says so]
// Defines: RESIDENT (blocks an SM), SOFTCAP, ALIBI, SINKS, and those of the headers.
#include "attention_tiles.cuh"

// The matmul that follows reads the rows of padding tokens too.
inline void clear_padding(const Attention& a, int tokens) {
  for (int token = tokens + blockIdx.x; token < a.tokens; token += gridDim.x)
    for (int i = threadIdx.x * 4; i < a.kv_heads * GROUP * HEAD; i += THREADS * 4)
      *(float4*)(a.out + size_t(token) * a.out_stride + i) = {};
}

// With a short context most blocks are idle, and so is the memory until the feed-forward matmul starts. Each
// warp brings to L2 what one of that matmul's warps will want once its ring is used up, at the memory's pace.
inline void prefetch_upcoming(const Attention& a, int warp) {
  constexpr int RING_BYTES = 12 << 10, PIECE_BYTES = 2560, PIECES = 4, PIECE_CYCLES = 1300;
  const int first = a.upcoming_strips * blockIdx.x / gridDim.x,
            past = a.upcoming_strips * (blockIdx.x + 1) / gridDim.x;
  const int run_bytes = (past - first) * (a.upcoming_strip_bytes / WARPS / 16 * 16);
  const u8* run = a.upcoming + size_t(first) * a.upcoming_strip_bytes + warp * run_bytes;
  const int end = min(run_bytes, RING_BYTES + PIECES * PIECE_BYTES);
  for (int at = RING_BYTES; at < end; at += PIECE_BYTES) {
    for (const auto start = clock64(); at > RING_BYTES && clock64() - start < PIECE_CYCLES;) continue;
    prefetch_bulk(run + at, min(PIECE_BYTES, end - at));
  }
}

// Caps, biases and masks the scores of the keys from `start` on, for the rows from `row` on.
inline void adjust(const Attention& a, const Work& work, Softmax& softmax, int row, int start) {
  if (SOFTCAP) {  // tanh by way of exp: its own instruction is too coarse for a cap of 50
    const float cap = a.softcap * LOG2_E, slope = 2 / a.softcap;
    softmax.change_scores(
        [&](float score, int, int) { return cap - __fdividef(2 * cap, fast_exp2(score * slope) + 1); });
  }
  if (ALIBI) {
    const float slopes[] = {a.slopes[work.head(row)] * LOG2_E, a.slopes[work.head(row + 8)] * LOG2_E};
    softmax.change_scores([&](float score, int side, int key) {
      return score - slopes[side] * abs(work.position(row + 8 * side) - start - key);
    });
  }
  if (start < work.first_key(ROWS - 1) || start + KEYS_A_WARP > work.key_limit(0)) {
    const int from[] = {work.first_key(row) - start, work.first_key(row + 8) - start};
    const int limits[] = {work.key_limit(row) - start, work.key_limit(row + 8) - start};
    softmax.change_scores([&](float score, int side, int key) {
      return key >= limits[side] || WINDOW && key < from[side] ? 2 * NO_SCORE : score;
    });
  }
}

// Calls body(row, element) for every fourth element of the block's results.
template <class Body>
inline void for_each_quad(const Work& work, Body body) {
  // Handing over takes whole warps, so the last one's spare lanes repeat the work of others.
  const int count = NEXT_SLICES ? ceil_div(work.rows * OUT, 128) * 128 : work.rows * OUT;
  for (int i = threadIdx.x * 4; i < count; i += THREADS * 4) body(min(i / OUT, work.rows - 1), i % OUT);
}

// Eight neighbouring lanes have one of the next matmul's slices.
inline void hand_over(const Attention& a, const Work& work, int row, int element, float4 own) {
  const auto of_lane = [&](int lane) {
    const auto take = [&](float v) { return __shfl_sync(ALL_LANES, v, lane); };
    return float4{take(own.x), take(own.y), take(own.z), take(own.w)};
  };
  const int slice = (work.head(row) * HEAD + work.first_element + element) / 32;
  write_slice(a.next.slice(slice), work.token(row), of_lane(lane_id() & ~4), of_lane(lane_id() | 4));
}

// Brings the warps' results together, and then those of the splits.
inline void finish(const Attention& a, const Work& work, const Softmax& softmax, float* shared, int warp) {
  constexpr int SPLIT_FLOATS = ROWS * PARTIAL_FLOATS;
  const bool split = work.splits > 1;
  const auto parked = [&](int part, int row) {
    return a.parked + (size_t(work.job) * a.splits + part) * SPLIT_FLOATS + row * PARTIAL_FLOATS;
  };
  const auto result = [&](int row) {
    return a.out + size_t(work.token(row)) * a.out_stride + work.head(row) * HEAD + work.first_element;
  };
  const auto block_result = [&](int row) { return split ? parked(work.split, row) : result(row); };

  if (FEW_ROWS) __syncthreads();  // `shared` was the ring
#pragma unroll
  for (int side = 0; side < 2; side++) {
    const int row = (FEW_ROWS ? 0 : warp * 16) + side * 8 + lane_id() / 4;
    float* to = FEW_ROWS ? shared + warp * SPLIT_FLOATS + row * PARTIAL_FLOATS : block_result(row);
    softmax.write(row < work.rows ? to : nullptr, side, FEW_ROWS || split);
  }
  if (FEW_ROWS) {
    __syncthreads();
    for_each_quad(work, [&](int row, int element) {
      const float4 merged =
          merge<false>(block_result(row), split, shared + row * PARTIAL_FLOATS, WARPS, SPLIT_FLOATS, element);
      if (NEXT_SLICES && !split) hand_over(a, work, row, element, merged);
    });
  }
  if (!split) return;
  __syncthreads();
  if (!__syncthreads_or(threadIdx.x == 0 && arrives_last(a.arrivals + work.job, work.splits))) return;
  for_each_quad(work, [&](int row, int element) {
    const float4 merged = merge<true>(result(row), false, parked(0, row), work.splits, SPLIT_FLOATS, element);
    if (NEXT_SLICES) hand_over(a, work, row, element, merged);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) attend(const __grid_constant__ Attention a) {
  extern __shared__ __align__(128) u8 queries[];
  u8* ring = queries + ROWS * HEAD * 2;
  release_successor();
  const int warp = warp_id();
  const Work work = find_work(a);
  const int tokens = a.step.counts[0];
  if (work.idle()) {
    if constexpr (FRESH && ARCH >= 90) {
      if (lane_id() == 0) prefetch_upcoming(a, warp);
    }
    await_predecessor();
    clear_padding(a, tokens);
    return;
  }

  if (!FRESH) await_predecessor();
  TileRing tiles{a, work, ring};
  tiles.start();
  Entry entry;
  if constexpr (FRESH)
    entry = load_fresh(a, work, queries);
  else
    load_queries(a, work, queries);

  const int first_row = FEW_ROWS ? 0 : warp * 16, first_key = FEW_ROWS ? warp * KEYS_A_WARP : 0;
  const u8* own_queries = queries + (WGMMA_ATTENTION ? first_row / 64 * 64 : first_row) * HEAD * 2;
  const int own_row = first_row + lane_id() / 4;
  Softmax softmax;
  if (SINKS && work.split == 0 && first_key == 0)
    for (int side = 0; side < 2; side++)
      softmax.add_sink(side, a.sinks[work.head(own_row + 8 * side)] * LOG2_E);

  for (int start = work.begin; start < work.end; start += TILE) {
    softmax.score(own_queries, tiles.next<Keys>(KEYS, start, first_key, entry.key));
    adjust(a, work, softmax, own_row, start + first_key);
    softmax.weigh();
    const u8* values = tiles.next<Values>(VALUES, start, first_key, entry.value);
    softmax.add_values(values, work.first_element, work.end - start - first_key);
  }
  finish(a, work, softmax, (float*)ring, warp);
  clear_padding(a, tokens);
}
