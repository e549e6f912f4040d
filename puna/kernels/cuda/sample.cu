// Draws one token from each row of logits, one block a row. Python's `Draw` has the rules.
//
// Nothing is sorted. A token's key orders it by logit and then by lower id, each filter is a least key, and
// that is found by bisection. A cheap bound first brings the few tokens that matter into shared memory, so
// the time goes to two passes over the row.
#include "ptx.cuh"

constexpr int THREADS = 1024, SHORTLIST = 4096;
constexpr float CERTAIN = 1ull << 40;  // the best token's mass: sums of integers do not depend on their order

struct Draw {
  u64 key;
  float temperature, top_p, min_p;
  int top_k, first_bias, biases;
};

struct Bias {
  int token;
  float amount;
};

inline float minus_infinity() { return __uint_as_float(0xff800000); }

inline u64 key_of(float logit, int token) {
  const u32 bits = __float_as_uint(logit + 0.f);  // one zero, not two
  return u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~u32(token);
}
inline u64 least_key(float logit) { return key_of(logit, 0) >> 32 << 32; }
inline int token_of(u64 key) { return ~u32(key); }
inline float logit_of(u64 key) { return __uint_as_float(key >> 63 ? key >> 32 & ~0u >> 1 : ~key >> 32); }

template <class Combine>
inline u64 across_block(u64 value, Combine combine) {
  __shared__ u64 of_warp[32];
  value = across_lanes(value, combine);
  __syncthreads();
  if (lane_id() == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return across_lanes(of_warp[lane_id()], combine);
}
inline u64 block_max(u64 value) {
  return across_block(value, [](u64 a, u64 b) { return max(a, b); });
}
inline u64 block_sum(u64 value) {
  return across_block(value, [](u64 a, u64 b) { return a + b; });
}

template <int UNROLL, class Visit>
inline void for_each_logit(const float* logits, int count, Visit visit) {
#pragma unroll UNROLL
  for (int i = threadIdx.x; i < count / 4; i += THREADS) {
    const float4 v = __ldcg((const float4*)logits + i);
    visit(v.x, 4 * i), visit(v.y, 4 * i + 1), visit(v.z, 4 * i + 2), visit(v.w, 4 * i + 3);
  }
  if (const int i = count / 4 * 4 + threadIdx.x; i < count) visit(__ldcg(logits + i), i);
}

// The tokens whose keys are at least `floor`.
struct Candidates {
  const float* logits;
  int vocabulary;
  u64 floor, best;
  const u64* shortlist = nullptr;
  int listed;

  template <int UNROLL = 1, class Visit>
  void for_each(Visit visit) const {
    if (shortlist) {
      for (int i = threadIdx.x; i < listed; i += THREADS)
        if (shortlist[i] >= floor) visit(shortlist[i]);
    } else {
      const float least = logit_of(floor);
      for_each_logit<UNROLL>(logits, vocabulary, [&](float logit, int token) {
        if (logit >= least && key_of(logit, token) >= floor) visit(key_of(logit, token));
      });
    }
  }

  void raise_floor(u64 key) {
    __shared__ u64 keys[SHORTLIST];
    __shared__ int count;
    floor = min(max(floor, key), best);
    if (shortlist) return;
    __syncthreads();
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    for_each<4>([&](u64 key) {
      if (const int at = atomicAdd(&count, 1); at < SHORTLIST) keys[at] = key;
    });
    __syncthreads();
    listed = count;
    if (listed <= SHORTLIST) shortlist = keys;
  }

  template <class Weight>
  u64 total(u64 from, Weight weight) const {
    u64 sum = 0;
    for_each([&](u64 key) { sum += key >= from ? weight(key) : 0; });
    return block_sum(sum);
  }

  // Keeps the fewest best tokens whose weights reach `goal`. Each round also moves a bound onto a real key,
  // so the rounds are about as many as it takes to tell the tokens apart.
  template <class Weight>
  void keep(u64 goal, Weight weight) {
    u64 low = floor, high = best;
    while (low < high) {
      const u64 middle = high - (high - low) / 2;
      const bool enough = total(middle, weight) >= goal;
      u64 nearest = 0;  // below the middle, or the complement of the nearest from it up
      for_each([&](u64 key) { nearest = max(nearest, (key >= middle) != enough ? 0 : enough ? ~key : key); });
      nearest = block_max(nearest);
      if (enough)
        low = ~nearest;
      else
        high = nearest;
    }
    raise_floor(low);
  }
};

// A key that at least `count` tokens reach, as that many threads' best do.
inline u64 bound_top(u64 own_best, int count) {
  u64 bound = 0;
  for (u64 bit = 1ull << 63; bit >= 1ull << 44; bit /= 2)
    if (__syncthreads_count(own_best >= (bound | bit)) >= count) bound |= bit;
  return bound;
}

inline float gumbel_noise(u64 key, int token) {
  u64 z = key + token * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return -logf(-logf((float((z ^ z >> 31) >> 41) + 0.5f) / 8388608));
}

inline u64 choose(Candidates candidates, const Draw& draw, u64 own_best) {
  const float top = logit_of(candidates.best);
  const auto mass = [&](u64 key) { return u64(expf(logit_of(key) - top) * CERTAIN); };
  if (draw.top_k > 0 && draw.top_k < candidates.vocabulary) {
    candidates.raise_floor(bound_top(own_best, draw.top_k));
    candidates.keep(draw.top_k, [](u64) { return 1; });
  }
  // Top-p's goal counts the tokens that min-p drops; given the goal, the order of the two does not matter.
  const u64 goal = draw.top_p < 1 ? u64(double(draw.top_p) * candidates.total(0, mass)) : 0;
  if (draw.min_p > 0) candidates.raise_floor(least_key(top + logf(draw.min_p)));
  if (draw.top_p < 1) candidates.keep(max(goal, 1ull), mass);
  u64 winner = 0;
  candidates.for_each([&](u64 key) {
    const float score = (logit_of(key) - top) / draw.temperature + gumbel_noise(draw.key, token_of(key));
    winner = max(winner, key_of(score, token_of(key)));
  });
  return block_max(winner);
}

// `tokens` stays on the device, for the next step. `results` is the host's, and has `vocabulary` for a
// failure.
extern "C" __global__ void __launch_bounds__(THREADS)
    sample(int* tokens, int* results, float* logits, int stride, int vocabulary, const Draw* draws) {
  const Draw draw = draws[blockIdx.x];
  const Bias* biases = (const Bias*)(draws + gridDim.x) + draw.first_bias;
  logits += size_t(blockIdx.x) * stride;
  for (int i = threadIdx.x; i < draw.biases; i += THREADS) logits[biases[i].token] += biases[i].amount;
  __syncthreads();

  float top = minus_infinity();
  int top_token = 0;
  bool broken = false;
  for_each_logit<8>(logits, vocabulary, [&](float logit, int token) {
    broken |= !(logit < -minus_infinity());
    if (logit > top) top = logit, top_token = token;
  });
  const u64 own_best = key_of(top, top_token), finite = least_key(-3.4028235e38f);
  u64 winner = block_max(own_best);
  broken = __syncthreads_or(broken) || winner < finite;
  if (!broken && draw.temperature > 0) winner = choose({logits, vocabulary, finite, winner}, draw, own_best);
  if (threadIdx.x == 0) {
    tokens[blockIdx.x] = broken ? 0 : token_of(winner);
    results[blockIdx.x] = broken ? vocabulary : token_of(winner);
  }
}
