// Which experts a token goes to. A pair is one of a token's choices: pair = token * USED + rank.
//
// Defines: EXPERTS, which is 0 for a plain matmul; USED.
#pragma once
#include "reductions.cuh"

struct Choice {
  int expert;
  float weight;
};

struct Routing {
  const float *scores, *scales;
  const int* live;  // the tokens that are not padding
  // For MMQ; experts.cu fills these in.
  Choice* choices;    // by pair
  int* pairs;         // by staged row; negative where a tile is not full
  int* tile_experts;  // by tile of staged rows
  int* tiles;
  int score_stride;
};

// Orders as the score does, with NaN on top so that it spoils the weights. Never zero.
inline u32 score_key(float score) { return to_ordered(score) | (score == score ? 0 : ~0u); }

// By a whole warp. Each of the first USED lanes gets the choice of its rank.
inline Choice choose_experts(const Routing& r, int token) {
  constexpr int EACH = ceil_div(EXPERTS + !EXPERTS, 32);
  u32 keys[EACH], own_key = 0;
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    const int expert = i * 32 + lane_id();
    keys[i] = expert < EXPERTS ? score_key(__ldcg(r.scores + size_t(token) * r.score_stride + expert)) : 0;
  }
  Choice own{};
#pragma unroll
  for (int rank = 0; rank < USED; rank++) {
    u32 best = 0, last = 0;  // the complement of an index, so that the lowest wins
#pragma unroll
    for (u32 key : keys) best = max(best, key);
    best = warp_max(best);
#pragma unroll
    for (int i = EACH - 1; i >= 0; i--) last = keys[i] == best ? ~(i * 32 + lane_id()) : last;
    const int expert = ~warp_max(last);
#pragma unroll
    for (int i = 0; i < EACH; i++) keys[i] = expert == i * 32 + lane_id() ? 0 : keys[i];
    if (lane_id() == rank) own.expert = expert, own_key = best;
  }
  const float score = from_ordered(own_key);
  const float top = __shfl_sync(ALL_LANES, score, 0), odds = lane_id() < USED ? __expf(score - top) : 0;
  own.weight = __fdividef(odds, lane_sum<1, 16>(odds)) * (r.scales ? __ldg(r.scales + own.expert) : 1);
  return own;
}
