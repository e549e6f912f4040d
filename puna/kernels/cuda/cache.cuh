// The paged cache of keys and values, and the rotation that comes before it.
//
// A page is [KV head][keys, values][PAGE positions], each part as cache_types.cuh lays it out.
// Defines: GROUP, the query heads for each KV head; PAGE; KEY_TYPE; VALUE_TYPE; AMPLIFIED, the pairs that
// `amplitude` applies to; HEAD_NORMS; WINDOW.
#pragma once
#include "cache_types.cuh"
#include "slice_layout.cuh"
#include "step.cuh"

struct Attention {
  Step step;
  Handover next;
  const float* qkv;
  float* out;
  u8* cache;
  const u32* turns;  // for each pair of a head: the angle that a position adds, in 2^-32 of a circle
  const float *slopes, *sinks, *query_norm, *key_norm;
  float* parked;
  u32* arrivals;
  int tokens, kv_heads, qkv_stride, out_stride, row_tiles, splits, sharpening_period;
  float scale, softcap, amplitude, sharpening, query_epsilon, key_epsilon;
  const u8* upcoming;  // the units of the feed-forward matrix that comes next, if any
  int upcoming_strips, upcoming_strip_bytes;
};

enum Kind { KEYS, VALUES };

using Keys = KEY_TYPE;
using Values = VALUE_TYPE;

inline const int* table_of(const Step& step, int sequence) {
  return step.pages + (WINDOW ? step.window_starts : step.table_starts)[sequence];
}

// The band that holds a position.
inline u8* band_of(const Attention& a, const int* table, u32 position, int kv_head, Kind kind) {
  const size_t head = size_t(table[position / PAGE]) * a.kv_heads + kv_head;
  const int band = position % PAGE / 8;
  return a.cache + head * (PAGE / 8 * (Keys::BAND_BYTES + Values::BAND_BYTES)) +
         (kind == KEYS ? band * Keys::BAND_BYTES : PAGE / 8 * Keys::BAND_BYTES + band * Values::BAND_BYTES);
}

// `head` counts through the queries, the keys and the values.
inline float4 load_qkv(const Attention& a, int token, int head, int element) {
  return __ldcg((const float4*)(a.qkv + size_t(token) * a.qkv_stride + head * HEAD + element));
}

// The RMS norm of a head whose size is a power of two, and whose elements are in neighbouring lanes.
struct HeadNorm {
  float4 weight;
  float epsilon;

  HeadNorm(const float* weights, float epsilon, int element) : epsilon(epsilon) {
    if (HEAD_NORMS) weight = __ldg((const float4*)(weights + element));
  }

  float4 load(const Attention& a, int token, int head, int element) const {
    const float4 own = load_qkv(a, token, head, element);
    if (!HEAD_NORMS) return own;
    float squares = dot(own, own);
#pragma unroll
    for (int other = 128; other < HEAD; other += 128) {  // what other warps hold
      const float4 v = load_qkv(a, token, head, element ^ other);
      squares += dot(v, v);
    }
    return own * weight * rsqrtf(lane_sum<1, lesser(HEAD / 4, 32)>(squares) * (1.f / HEAD) + epsilon);
  }
};

// For four elements of a head. Integers wrap at whole circles, so the angle is exact at any position.
struct Rotation {
  float sines[2], cosines[2];

  Rotation() = default;
  Rotation(const Attention& a, int position, int element) {
#pragma unroll
    for (int pair = 0; pair < 2; pair++) {
      const int turn = position * __ldg(a.turns + element / 2 + pair);
      __sincosf(turn * (6.2831853f / 4294967296.f), sines + pair, cosines + pair);
      if (element / 2 + pair < AMPLIFIED) sines[pair] *= a.amplitude, cosines[pair] *= a.amplitude;
    }
  }

  float4 operator()(float4 v) const {
    return {v.x * cosines[0] - v.y * sines[0], v.x * sines[0] + v.y * cosines[0],
            v.z * cosines[1] - v.w * sines[1], v.z * sines[1] + v.w * cosines[1]};
  }
};

// Four elements of a token's key and of its value.
struct Entry {
  float4 key, value;

  static Entry load(const Attention& a, int token, int kv_head, int element, HeadNorm norm,
                    Rotation rotation) {
    const int key_head = a.kv_heads * GROUP + kv_head;
    const float4 key = norm.load(a, token, key_head, element),
                 value = load_qkv(a, token, key_head + a.kv_heads, element);
    return {rotation(key), value};
  }

  void store(u8* key_band, u8* value_band, int position, int element) const {
    if (Keys::SCALED || key_band) Keys::store(key_band, position % 8, element, key);
    if (Values::SCALED || value_band) Values::store(value_band, position % 8, element, value);
  }
};

// One block a token.
extern "C" __global__ void append(const __grid_constant__ Attention a) {
  release_successor();
  const int token = blockIdx.x, position = a.step.positions[token], width = a.kv_heads * HEAD;
  const int* table = table_of(a.step, a.step.owners[token]);
  const bool padding = token >= a.step.counts[0];
  await_predecessor();
  for (int first = 0; !padding && first < width; first += blockDim.x * 4) {
    const int i = first + threadIdx.x * 4, kv_head = i % width / HEAD, element = i % HEAD;
    const auto band = [&](Kind kind) {
      return i < width ? band_of(a, table, position, kv_head, kind) : nullptr;
    };
    Entry::load(a, token, kv_head, element, {a.key_norm, a.key_epsilon, element}, {a, position, element})
        .store(band(KEYS), band(VALUES), position, element);
  }
}
