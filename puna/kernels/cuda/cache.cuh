// The paged cache of keys and values, and the rotation that comes before it.
//
// A page is [KV head][keys, values][64 positions x HEAD] in f16. Those matrices are stored as 8 x 8 squares,
// [position / 8][element / 8][8][8], which both ldmatrix and wgmma read without bank conflicts, transposed or
// not: a page goes to shared memory as it is.
//
// Defines: HEAD, the size of a head; GROUP, the query heads for each KV head; PAGE, the positions in a page.
#pragma once
#include "ptx.cuh"

// The arrays of Python's `StepLayout`.
struct Step {
  const int *positions, *owners, *logit_rows, *counts, *query_starts, *lengths, *table_starts, *pages;
};

struct Attention {
  Step step;
  const float* qkv;
  float* out;
  u8* cache;
  const u32* turns;  // for each pair of a head: the angle that a position adds, in 2^-32 of a circle
  float* parked;
  u32* arrivals;
  int tokens, kv_heads, qkv_stride, out_stride, row_tiles, splits;
  float scale;
};

enum Kind { KEYS, VALUES };

constexpr int PAGE_BYTES = PAGE * HEAD * 2;  // of one head's keys

inline int square_offset(int row, int element) { return (row / 8 * HEAD + element / 8 * 8 + row % 8) * 16 + element % 8 * 2; }

inline u8* page_of(const Attention& a, const int* table, int position, int kv_head, int kind) {
  return a.cache + ((size_t(table[position / PAGE]) * a.kv_heads + kv_head) * 2 + kind) * PAGE_BYTES;
}

// `head` counts through the queries, the keys and the values.
inline float4 load_qkv(const Attention& a, int token, int head, int element) {
  return __ldcg((const float4*)(a.qkv + size_t(token) * a.qkv_stride + head * HEAD + element));
}

// For four elements of a head. Integers wrap at whole circles, so the angle is exact at any position.
struct Rotation {
  float sines[2], cosines[2];

  Rotation(const Attention& a, int position, int element) {
#pragma unroll
    for (int pair = 0; pair < 2; pair++) {
      const int turn = position * __ldg(a.turns + element / 2 + pair);
      __sincosf(turn * (6.2831853f / 4294967296.f), sines + pair, cosines + pair);
    }
  }

  float4 operator()(float4 v) const {
    return {v.x * cosines[0] - v.y * sines[0], v.x * sines[0] + v.y * cosines[0],
            v.z * cosines[1] - v.w * sines[1], v.z * sines[1] + v.w * cosines[1]};
  }
};

// Four elements of a token's key and value, as the cache holds them.
struct Entry {
  uint2 halves[2];

  static Entry load(const Attention& a, int token, int kv_head, int element, Rotation rotation) {
    const int key_head = a.kv_heads * GROUP + kv_head;
    const float4 key = load_qkv(a, token, key_head, element), value = load_qkv(a, token, key_head + a.kv_heads, element);
    return {pack_halves(rotation(key)), pack_halves(value)};
  }

  void store(u8* keys_page, int position, int element) const {
    u8* at = keys_page + square_offset(position % PAGE, element);
    *(uint2*)at = halves[KEYS];
    *(uint2*)(at + PAGE_BYTES) = halves[VALUES];
  }
};

// One block a token.
extern "C" __global__ void append(const __grid_constant__ Attention a) {
  release_successor();
  const int token = blockIdx.x, position = a.step.positions[token];
  const int* table = a.step.pages + a.step.table_starts[a.step.owners[token]];
  const bool padding = token >= a.step.counts[0];
  await_predecessor();
  if (padding) return;
  for (int i = threadIdx.x * 4; i < a.kv_heads * HEAD; i += blockDim.x * 4) {
    const int kv_head = i / HEAD, element = i % HEAD;
    u8* page = page_of(a, table, position, kv_head, KEYS);
    Entry::load(a, token, kv_head, element, Rotation(a, position, element)).store(page, position, element);
  }
}
