// Which rows and keys one block of attention takes, and how it brings its queries to shared memory.
//
// A row is one query head of one token, so the heads that share a KV head share a pass over it. The grid
// does not depend on the lengths: some blocks find that they have no rows or no keys.
//
// Defines: FEW_ROWS, WARPS, SHARPENED; FRESH, if not 0, the most tokens that a sequence brings, which
// attention then adds to the cache itself.
#pragma once
#include "softmax.cuh"

constexpr bool GENERATING = FRESH == 1;
constexpr int THREADS = WARPS * 32, ROWS = FEW_ROWS ? 16 : WARPS * 16;
constexpr int TILE = FEW_ROWS ? WARPS * KEYS_A_WARP : KEYS_A_WARP;  // keys
constexpr int FEWEST_TILES = FEW_ROWS ? 2 : 8;  // in a split: with fewer, merging costs more than it saves

struct Work {
  const int* table;
  int first_token, first_position;  // of the sequence's tokens in this step
  int tokens;
  int first_row, rows;         // within the sequence
  int begin, end;              // keys
  int split, splits;           // of those that have keys
  int kv_head, first_element;  // of the values
  int job;                     // shared by the splits
  bool causal;

  int token(int row) const { return first_token + (first_row + row) / GROUP; }
  int position(int row) const { return first_position + (first_row + row) / GROUP; }
  int head(int row) const { return kv_head * GROUP + (first_row + row) % GROUP; }
  bool idle() const { return rows <= 0 || split >= splits; }

  // A row sees the keys from the first up to the second.
  int first_key(int row) const { return WINDOW ? max(0, position(row) - WINDOW + 1) : 0; }
  int key_limit(int row) const {
    return min(end, causal ? position(row) + 1 : WINDOW ? position(row) + WINDOW : end);
  }
};

inline Work find_work(const Attention& a) {
  const Step& step = a.step;
  // Later rows see more keys, so they go first.
  const int columns = a.kv_heads * (HEAD / OUT), column = blockIdx.x % columns;
  const int row_tile = a.row_tiles - 1 - blockIdx.x / (columns * a.splits);
  if (row_tile < 0) return {};
  const auto first_tile = [&](int sequence) {
    return GENERATING ? sequence * ceil_div(GROUP, ROWS)
                      : step.query_starts[sequence] * GROUP / ROWS + sequence;
  };
  int sequence = GENERATING ? row_tile / ceil_div(GROUP, ROWS) : 0;
  for (int past = GENERATING ? 0 : step.counts[1]; sequence + 1 < past;) {
    const int middle = (sequence + past) / 2;
    (first_tile(middle) <= row_tile ? sequence : past) = middle;
  }

  Work work{table_of(step, sequence), step.query_starts[sequence]};
  work.kv_head = column / (HEAD / OUT), work.first_element = column % (HEAD / OUT) * OUT;
  work.split = blockIdx.x / columns % a.splits, work.job = row_tile * columns + column;
  work.causal = GENERATING || step.causal[sequence], work.end = step.lengths[sequence];
  work.tokens = step.query_starts[sequence + 1] - work.first_token;
  work.first_position = work.end - work.tokens;
  work.first_row = (row_tile - first_tile(sequence)) * ROWS;
  work.rows = min(ROWS, work.tokens * GROUP - work.first_row);

  const int begin = work.first_key(0) / TILE * TILE, end = work.key_limit(work.rows - 1);
  const int share = max(FEWEST_TILES, ceil_div(ceil_div(end - begin, TILE), a.splits)) * TILE;
  work.splits = ceil_div(end - begin, share);
  work.begin = begin + work.split * share, work.end = min(end, work.begin + share);
  return work;
}

inline void put_query(const Attention& a, const Work& work, u8* queries, int row, int element,
                      float4 rotated) {
  const float sharper =
      SHARPENED ? 1 + a.sharpening * __logf(1 + work.position(row) / a.sharpening_period) : 1;
  *(uint2*)(queries + square_offset(row, element)) =
      pack_halves<Keys::BRAIN>(rotated * (a.scale * LOG2_E * sharper));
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
      values[i] =
          row(i) < work.rows ? load_qkv(a, work.token(row(i)), work.head(row(i)), element(i)) : float4{};
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      if (row(i) < ROWS)
        put_query(a, work, queries, row(i), element(i),
                  Rotation(a, work.position(row(i)), element(i))(values[i]));
    }
  }
}

// A line is HEAD / 4 threads, which hold one head.
constexpr int LINES = FRESH ? THREADS / (HEAD / 4) : 1;
inline int own_line() { return threadIdx.x / (HEAD / 4); }
inline int own_element() { return threadIdx.x % (HEAD / 4) * 4; }

// The queries, keys and values of fresh tokens. All else is done while the previous kernel still runs, so
// that one trip to L2 is all that follows it. Each line returns the entry of the token with its number.
inline Entry load_fresh(const Attention& a, const Work& work, u8* queries) {
  constexpr int EACH = ceil_div(lesser(GROUP * FRESH, ROWS), LINES) + !FRESH;
  const int line = own_line(), element = own_element(), fresh = GENERATING ? 0 : min(line, work.tokens - 1);
  const auto has_row = [&](int i) { return line < LINES && line + i * LINES < work.rows; };
  const auto row = [&](int i) { return has_row(i) ? line + i * LINES : 0; };
  const int position = work.first_position + fresh;
  const HeadNorm query_norm(a.query_norm, a.query_epsilon, element),
      key_norm(a.key_norm, a.key_epsilon, element);
  Rotation rotation(a, position, element), rotations[EACH];
  pin(rotation.sines), pin(rotation.cosines);
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    rotations[i] = GENERATING ? rotation : Rotation(a, work.position(row(i)), element);
    if (!GENERATING) pin(rotations[i].sines), pin(rotations[i].cosines);
  }
  const bool appends =
      line < work.tokens && work.split == 0 && work.first_row == 0 && work.first_element == 0;
  const auto band = [&](Kind kind) {
    return appends ? band_of(a, work.table, position, work.kv_head, kind) : nullptr;
  };
  u8 *key_band = band(KEYS), *value_band = band(VALUES);
  for (int spare = work.rows + line; line < LINES && spare < ROWS; spare += LINES)
    put_query(a, work, queries, spare, element, {});

  await_predecessor();
  float4 values[EACH];
#pragma unroll
  for (int i = 0; i < EACH; i++)
    values[i] =
        query_norm.load(a, GENERATING ? work.first_token : work.token(row(i)), work.head(row(i)), element);
  const Entry entry = Entry::load(a, work.first_token + fresh, work.kv_head, element, key_norm, rotation);
#pragma unroll
  for (int i = 0; i < EACH; i++)
    if (has_row(i)) put_query(a, work, queries, row(i), element, rotations[i](values[i]));
  entry.store(key_band, value_band, position, element);
  return entry;
}
