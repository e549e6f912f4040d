// One warp's online softmax for 16 query rows, and the merging of partial results.
//
// Scores are in units of log 2. Defines: KEYS_A_WARP, the keys that a warp takes at a time; OUT, the
// elements of the values that a block takes, which for a large head is half; WGMMA_ATTENTION.
#pragma once
#include "cache.cuh"
#include "wgmma.cuh"

constexpr float LOG2_E = 1.44269504f;
constexpr float NO_SCORE = -1e30f;  // finite, so that differences of maxima are never NaN

// A partial result for one row is OUT sums of weighted values, then the top score and the sum of weights.
constexpr int PARTIAL_FLOATS = OUT + 4;

struct Softmax {
  float out[OUT / 2] = {}, scores[KEYS_A_WARP / 2];
  float top[2] = {NO_SCORE, NO_SCORE}, total[2] = {};  // of rows g and g + 8; `total` is this lane's share

  // With wgmma, `queries` are the 64 rows of the warpgroup; otherwise this warp's.
  void score(const u8* queries, const u8* keys) {
    if constexpr (WGMMA_ATTENTION) {
      const u64 a = describe(queries, 128, HEAD * 16), b = describe(keys, 128, HEAD * 16);
      run_wgmmas(scores, [&] {
        wgmma_shared<false, Keys::BRAIN>(scores, a, b);
#pragma unroll
        for (int k = 16; k < HEAD; k += 16)
          wgmma_shared<true, Keys::BRAIN>(scores, skip_bytes(a, k * 16), skip_bytes(b, k * 16));
      });
    } else {
      const int lane = lane_id();
#pragma unroll
      for (float& score : scores) score = 0;
#pragma unroll
      for (int k = 0; k < HEAD; k += 16) {
        const uint4 a = load_matrices(queries + square_offset(lane % 16, k + lane / 16 * 8));
#pragma unroll
        for (int key = 0; key < KEYS_A_WARP; key += 16) {
          const uint4 b = AsRead<Keys>::as_keys(keys + key / 8 * AsRead<Keys>::BAND_BYTES, k);
          mma_halves<Keys::BRAIN>(scores + key / 2, a, b.x, b.y);
          mma_halves<Keys::BRAIN>(scores + key / 2 + 4, a, b.z, b.w);
        }
      }
    }
  }

  // Replaces each score by change(score, its row's side, its key among those just scored).
  template <class Change>
  void change_scores(Change change) {
#pragma unroll
    for (int i = 0; i < KEYS_A_WARP / 2; i++)
      scores[i] = change(scores[i], i / 2 % 2, i / 4 * 8 + lane_id() % 4 * 2 + i % 2);
  }

  // Before any key: a score with no value.
  void add_sink(int side, float score) {
    top[side] = fmaxf(score, NO_SCORE), total[side] = lane_id() % 4 == 0 && score > NO_SCORE;
  }

  // Turns the scores into weights. The top is raised only once it is well out of date, which spares most
  // rescaling; weights then stay below 2^SLACK, which f16 holds.
  void weigh() {
    constexpr float SLACK = 6;
    float best[2] = {NO_SCORE, NO_SCORE};
#pragma unroll
    for (int i = 0; i < KEYS_A_WARP / 2; i++) best[i / 2 % 2] = fmaxf(best[i / 2 % 2], scores[i]);
    if (__any_sync(ALL_LANES, best[0] > top[0] + SLACK || best[1] > top[1] + SLACK)) {
#pragma unroll
      for (int side = 0; side < 2; side++) {
        const float raised = fmaxf(top[side], lane_max<1, 4>(best[side])),
                    factor = fast_exp2(top[side] - raised);
        top[side] = raised, total[side] *= factor;
#pragma unroll
        for (int i = 2 * side; i < OUT / 2; i += 4) out[i] *= factor, out[i + 1] *= factor;
      }
    }
#pragma unroll
    for (int i = 0; i < KEYS_A_WARP / 2; i++)
      total[i / 2 % 2] += scores[i] = fast_exp2(scores[i] - top[i / 2 % 2]);
  }

  void add_values(const u8* values, int first_element, int valid_keys) {
    uint4 weights[KEYS_A_WARP / 16];
#pragma unroll
    for (int i = 0; i < KEYS_A_WARP / 16; i++) {
      const auto pair = [&](int j) {
        return pack_halves<Values::BRAIN>(scores[8 * i + j], scores[8 * i + j + 1]);
      };
      weights[i] = {pair(0), pair(2), pair(4), pair(6)};
    }
    if constexpr (WGMMA_ATTENTION) {
      const u64 b = describe(values + first_element * 16, HEAD * 16, 128);
      run_wgmmas(out, [&] {
#pragma unroll
        for (int i = 0; i < KEYS_A_WARP / 16; i++)
          wgmma<OUT, 128, true, Values::BRAIN>(out, weights[i], skip_bytes(b, i * 32 * HEAD));
      });
    } else {
#pragma unroll
      for (int i = 0; i < KEYS_A_WARP / 16; i++) {
#pragma unroll
        for (int n = 0; n < OUT; n += 16) {
          const uint4 b = AsRead<Values>::as_values(values + 2 * i * AsRead<Values>::BAND_BYTES,
                                                    first_element + n, valid_keys - 16 * i);
          mma_halves<Values::BRAIN>(out + n / 2, weights[i], b.x, b.y);
          mma_halves<Values::BRAIN>(out + n / 2 + 4, weights[i], b.z, b.w);
        }
      }
    }
  }

  // Writes row g + 8 * side, as a `partial` result or divided by its total, if `to` is not null.
  void write(float* to, int side, bool partial) const {
    const float sum = lane_sum<1, 4>(total[side]), factor = partial ? 1 : 1 / sum;
    if (!to) return;
#pragma unroll
    for (int n = 0; n < OUT; n += 8)
      *(float2*)(to + n + lane_id() % 4 * 2) = {out[n / 2 + 2 * side] * factor,
                                                out[n / 2 + 2 * side + 1] * factor};
    if (partial && lane_id() % 4 == 0) *(float2*)(to + OUT) = {top[side], sum};
  }
};

// Merges four elements of `count` partial results, `stride` floats apart, in order. `to` is as for `write`.
template <bool GLOBAL>
inline float4 merge(float* to, bool partial, const float* from, int count, int stride, int element) {
  constexpr int TOGETHER = 8;
  const auto load = [](const auto* at) { return GLOBAL ? __ldcg(at) : *at; };
  float4 out = {};
  float top = NO_SCORE, total = 0;
  for (int first = 0; first < count; first += TOGETHER) {
    float4 values[TOGETHER];
    float2 terms[TOGETHER];
    float raised = top;
#pragma unroll
    for (int i = 0; i < TOGETHER; i++) {
      const float* row = from + (first + i) * stride;
      values[i] = first + i < count ? load((const float4*)(row + element)) : float4{};
      terms[i] = first + i < count ? load((const float2*)(row + OUT)) : float2{NO_SCORE, 0};
      raised = fmaxf(raised, terms[i].x);
    }
    const float kept = fast_exp2(top - raised);
    out = out * kept, total *= kept, top = raised;
#pragma unroll
    for (int i = 0; i < TOGETHER; i++) {
      const float weight = fast_exp2(terms[i].x - top);
      out = out + values[i] * weight, total += terms[i].y * weight;
    }
  }
  *(float4*)(to + element) = out = out * (partial ? 1 : 1 / total);
  if (partial && element == 0) *(float2*)(to + OUT) = {top, total};
  return out;
}
