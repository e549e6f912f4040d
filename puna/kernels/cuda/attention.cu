// Causal attention over the paged cache, a block for each KV head, split and tile of rows.
//
// A row is one query head of one token, so the heads that share a KV head share a pass over it. For prompts
// the warps of a block take different rows, and the tensor cores are the limit. With FEW_ROWS
// they take different keys, and reading the cache is the limit. When GENERATING, the block also adds the
// new token to the cache, and starts reading the old ones before the previous kernel has ended.
//
// Long contexts are split over blocks, and the last to finish merges the parts in order. The grid does not
// depend on the lengths: blocks that have no rows or no keys leave.
//
// Shared memory: [queries][SLOTS tiles, keys and values by turns], all as squares (cache.cuh).
// Defines: FEW_ROWS, GENERATING, WARPS, SLOTS, RESIDENT (blocks an SM), and those of the headers.
#include "softmax.cuh"

constexpr int THREADS = WARPS * 32, ROWS = FEW_ROWS ? 16 : WARPS * 16;
constexpr int TILE = FEW_ROWS ? WARPS * KEYS_A_WARP : KEYS_A_WARP, TILE_BYTES = TILE * HEAD * 2;
constexpr int FEWEST_TILES = FEW_ROWS ? 2 : 8;  // in a split: with fewer, merging costs more than it saves
static_assert(TILE % PAGE == 0);

// The rows and keys of one block.
struct Work {
  const int* table;
  int first_token, first_position;  // of the sequence's tokens in this step
  int first_row, rows;              // within the sequence
  int begin, end;                   // keys
  int splits;                       // that have keys
  int kv_head, split, row_tile;

  int token(int row) const { return first_token + (first_row + row) / GROUP; }
  int position(int row) const { return first_position + (first_row + row) / GROUP; }
  int head(int row) const { return kv_head * GROUP + (first_row + row) % GROUP; }
  bool idle() const { return rows <= 0 || split >= splits; }
};

inline Work find_work(const Attention& a) {
  const Step& step = a.step;
  // Later rows see more keys, so they go first.
  const int row_tile = a.row_tiles - 1 - blockIdx.x / (a.kv_heads * a.splits);
  if (row_tile < 0) return {};
  const auto first_tile = [&](int sequence) {
    return GENERATING ? sequence * ceil_div(GROUP, ROWS) : step.query_starts[sequence] * GROUP / ROWS + sequence;
  };
  int sequence = GENERATING ? row_tile / ceil_div(GROUP, ROWS) : 0;
  for (int past = GENERATING ? 0 : step.counts[1]; sequence + 1 < past;) {
    const int middle = (sequence + past) / 2;
    (first_tile(middle) <= row_tile ? sequence : past) = middle;
  }
  Work work{step.pages + step.table_starts[sequence], step.query_starts[sequence]};
  work.kv_head = blockIdx.x % a.kv_heads, work.split = blockIdx.x / a.kv_heads % a.splits, work.row_tile = row_tile;
  const int tokens = step.query_starts[sequence + 1] - work.first_token;
  work.first_position = step.lengths[sequence] - tokens;
  work.first_row = (row_tile - first_tile(sequence)) * ROWS;
  work.rows = min(ROWS, tokens * GROUP - work.first_row);
  const int keys = work.position(work.rows - 1) + 1;
  const int share = max(FEWEST_TILES, ceil_div(ceil_div(keys, TILE), a.splits)) * TILE;
  work.splits = ceil_div(keys, share);
  work.begin = work.split * share, work.end = min(keys, work.begin + share);
  return work;
}

// The row of a page that holds this thread's 16 bytes, of those from `first` on.
inline int row_of_piece(u32 first) {
  const u32 square_row = THREADS % HEAD ? (first + threadIdx.x) / HEAD : first / HEAD + threadIdx.x / HEAD;
  return square_row * 8 + threadIdx.x % 8;
}

// Starts copying the `turn`-th of the block's tiles. Positions past the end become zeros, because what the
// page holds there may be NaN. The place of a token that is being generated is left for the caller.
inline void fetch(const Attention& a, const Work& work, u8* ring, int turn) {
#pragma unroll
  for (int page = 0; page < TILE / PAGE; page++) {
    const int tile_start = work.begin + turn / 2 * TILE, start = tile_start + page * PAGE;
    if (tile_start >= work.end) break;
    const u8* from = page_of(a, work.table, min(start, work.end - 1), work.kv_head, turn % 2);
    u8* to = ring + turn % SLOTS * TILE_BYTES + page * PAGE_BYTES;
#pragma unroll
    for (int first = 0; first < PAGE_BYTES / 16; first += THREADS) {
      const int piece = first + threadIdx.x, row = row_of_piece(first);
      if (PAGE_BYTES / 16 % THREADS != 0 && piece >= PAGE_BYTES / 16) break;
      if (!GENERATING || row != work.first_position - start) copy_async(to + piece * 16, from + piece * 16, row < work.end - start);
    }
  }
  commit_copies();
}

inline void put_query(const Attention& a, u8* queries, int row, int element, float4 rotated) {
  *(uint2*)(queries + square_offset(row, element)) = pack_halves(rotated * (a.scale * 1.44269504f));
}

// A prompt's queries. Rows past the last are zeros.
inline void load_queries(const Attention& a, const Work& work, u8* queries) {
  // Eight rows by 16 elements a warp, which is whole sectors of global memory and whole squares of shared.
  constexpr int PIECES = ROWS / 8 * (HEAD / 16), EACH = ceil_div(PIECES, WARPS), BATCH = lesser(EACH, 8);
  for (int first = threadIdx.x / 32; first < PIECES; first += BATCH * WARPS) {
    const auto row = [&](int i) { return (first + i * WARPS) / (HEAD / 16) * 8 + lane_id() / 4; };
    const auto element = [&](int i) { return (first + i * WARPS) % (HEAD / 16) * 16 + lane_id() % 4 * 4; };
    float4 values[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      values[i] = row(i) < work.rows ? load_qkv(a, work.token(row(i)), work.head(row(i)), element(i)) : float4{};
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      if (row(i) < ROWS) put_query(a, queries, row(i), element(i), Rotation(a, work.position(row(i)), element(i))(values[i]));
    }
  }
}

// The queries, key and value of a generated token. All else is done while the previous kernel still runs, so
// that one trip to L2 is all that follows it. The first HEAD / 4 threads return the entry that they appended.
inline Entry load_token(const Attention& a, const Work& work, u8* queries, bool appends) {
  constexpr int LINES = THREADS / (HEAD / 4), EACH = ceil_div(lesser(GROUP, ROWS), LINES);
  const int line = threadIdx.x / (HEAD / 4), element = threadIdx.x % (HEAD / 4) * 4;
  const auto has_row = [&](int i) { return line < LINES && line + i * LINES < work.rows; };
  Rotation rotation(a, work.first_position, element);
  pin(rotation.sines), pin(rotation.cosines);
  u8* page = page_of(a, work.table, work.first_position, work.kv_head, KEYS);
  for (int row = work.rows + line; line < LINES && row < ROWS; row += LINES) put_query(a, queries, row, element, {});

  await_predecessor();
  float4 values[EACH];
#pragma unroll
  for (int i = 0; i < EACH; i++) values[i] = load_qkv(a, work.first_token, work.head(has_row(i) ? line + i * LINES : 0), element);
  const Entry entry = Entry::load(a, work.first_token, work.kv_head, element, rotation);
#pragma unroll
  for (int i = 0; i < EACH; i++)
    if (has_row(i)) put_query(a, queries, line + i * LINES, element, rotation(values[i]));
  if (appends && work.first_row == 0) entry.store(page, work.first_position, element);
  return entry;
}

// The matmul that follows reads the rows of padding tokens too.
inline void clear_padding(const Attention& a, int tokens) {
  for (int token = tokens + blockIdx.x; token < a.tokens; token += gridDim.x)
    for (int i = threadIdx.x * 4; i < a.out_stride; i += THREADS * 4) *(float4*)(a.out + size_t(token) * a.out_stride + i) = {};
}

// Brings the warps' results together, and then those of the splits.
inline void finish(const Attention& a, const Work& work, const Softmax& softmax, float* shared, int warp) {
  constexpr int SPLIT_FLOATS = ROWS * PARTIAL_FLOATS;
  const int tile = work.row_tile * a.kv_heads + work.kv_head;
  const bool split = work.splits > 1;
  const auto parked = [&](int part, int row) { return a.parked + (size_t(tile) * a.splits + part) * SPLIT_FLOATS + row * PARTIAL_FLOATS; };
  const auto result = [&](int row) { return a.out + size_t(work.token(row)) * a.out_stride + work.head(row) * HEAD; };
  const auto block_result = [&](int row) { return split ? parked(work.split, row) : result(row); };
  const auto for_each_quad = [&](auto body) {
    for (int i = threadIdx.x * 4; i < work.rows * HEAD; i += THREADS * 4) body(i / HEAD, i % HEAD);
  };

  if (FEW_ROWS) __syncthreads();  // `shared` was the ring
#pragma unroll
  for (int side = 0; side < 2; side++) {
    const int row = (FEW_ROWS ? 0 : warp * 16) + side * 8 + lane_id() / 4;
    float* to = FEW_ROWS ? shared + warp * SPLIT_FLOATS + row * PARTIAL_FLOATS : block_result(row);
    softmax.write(row < work.rows ? to : nullptr, side, FEW_ROWS || split);
  }
  if (FEW_ROWS) {
    __syncthreads();
    for_each_quad([&](int row, int element) {
      merge<false>(block_result(row), split, shared + row * PARTIAL_FLOATS, WARPS, SPLIT_FLOATS, element);
    });
  }
  if (!split) return;
  __syncthreads();
  if (!__syncthreads_or(threadIdx.x == 0 && arrives_last(a.arrivals + tile, work.splits))) return;
  for_each_quad([&](int row, int element) { merge<true>(result(row), false, parked(0, row), work.splits, SPLIT_FLOATS, element); });
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) attend(const __grid_constant__ Attention a) {
  extern __shared__ __align__(128) u8 queries[];
  u8* ring = queries + ROWS * HEAD * 2;
  release_successor();
  const int warp = warp_id();
  const Work work = find_work(a);
  const int tokens = a.step.counts[0];
  if (work.idle()) {
    await_predecessor();
    clear_padding(a, tokens);
    return;
  }

  if (!GENERATING) await_predecessor();
#pragma unroll
  for (int turn = 0; turn < SLOTS - 1; turn++) fetch(a, work, ring, turn);
  const int element = threadIdx.x * 4;
  const bool appends = GENERATING && work.end > work.first_position && element < HEAD;
  Entry entry;
  if constexpr (GENERATING) entry = load_token(a, work, queries, appends);
  else load_queries(a, work, queries);

  const int first_row = FEW_ROWS ? 0 : warp * 16, first_key = FEW_ROWS ? warp * KEYS_A_WARP : 0;
  const u8* own_queries = queries + (WGMMA_ATTENTION ? first_row / 64 * 64 : first_row) * HEAD * 2;
  Softmax softmax;
  for (int start = work.begin, turn = 0; start < work.end; start += TILE) {
    const auto next_tile = [&](Kind kind) {
      u8* tile = ring + turn % SLOTS * TILE_BYTES;
      if (appends && work.first_position < start + TILE)
        *(uint2*)(tile + square_offset(work.first_position - start, element)) = entry.halves[kind];
      await_copies<SLOTS - 2>();
      if constexpr (WGMMA_ATTENTION) publish_shared();
      __syncthreads();
      fetch(a, work, ring, turn++ + SLOTS - 1);
      return tile + first_key * HEAD * 2;
    };
    softmax.score(own_queries, next_tile(KEYS));
    if (start + TILE > work.position(0)) {
      const auto visible = [&](int side) {
        return min(work.end, work.position(first_row + side * 8 + lane_id() / 4) + 1) - start - first_key;
      };
      softmax.mask({visible(0), visible(1)});
    }
    softmax.weigh();
    softmax.add_values(next_tile(VALUES));
  }
  finish(a, work, softmax, (float*)ring, warp);
  clear_padding(a, tokens);
}
