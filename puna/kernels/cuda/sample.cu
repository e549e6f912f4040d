// Draws one token from each row of logits, one block a row. Python's `Draw` has the rules.
//
// Nothing is sorted. A token's key orders it by logit and then by lower id, each filter is a least or a
// greatest key, and that is found by bisection. A cheap bound first brings the few tokens that matter into
// shared memory, so the time goes to two passes over the row.
#include "reductions.cuh"

constexpr int THREADS = 1024, SHORTLIST = 4096, MAX_ALTERNATIVES = 20;
constexpr float CERTAIN = 1ull << 40;  // the best token's mass: sums of integers do not depend on their order

struct Draw {
  u64 key;
  float temperature, top_p, min_p, top_n_sigma, typical_p, xtc_threshold;
  int top_k, alternatives;
  int changes_at, changes, mask_at, masked;  // places are in bytes, from the first draw
};

struct Change {
  int token;
  float bias, factor, amount;  // once it is made, `amount` holds the logit as it was
};

struct Pick {
  int token;
  float logit;
};

struct Survey {
  int listed;
  float log_total;
  Pick top[MAX_ALTERNATIVES];  // in no order
};

inline float minus_infinity() { return __uint_as_float(0xff800000); }

inline u64 key_of(float logit, int token) { return u64(to_ordered(logit)) << 32 | ~u32(token); }
inline u64 least_key(float logit) { return key_of(logit, 0) >> 32 << 32; }
inline int token_of(u64 key) { return ~u32(key); }
inline float logit_of(u64 key) { return from_ordered(key >> 32); }

template <int UNROLL, class Visit>
inline void for_each_logit(const float* logits, int count, Visit visit) {
#pragma unroll UNROLL
  for (int i = threadIdx.x; i < count / 4; i += THREADS) {
    const float4 v = __ldcg((const float4*)logits + i);
    visit(v.x, 4 * i), visit(v.y, 4 * i + 1), visit(v.z, 4 * i + 2), visit(v.w, 4 * i + 3);
  }
  if (const int i = count / 4 * 4 + threadIdx.x; i < count) visit(__ldcg(logits + i), i);
}

// The tokens whose keys are from `floor` to `best`.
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
        if (shortlist[i] >= floor && shortlist[i] <= best) visit(shortlist[i]);
    } else {
      const float least = logit_of(floor);
      for_each_logit<UNROLL>(logits, vocabulary, [&](float logit, int token) {
        if (logit >= least)
          if (const u64 key = key_of(logit, token); key >= floor && key <= best) visit(key);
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

  float gap(u64 key) const { return logit_of(best) - logit_of(key); }
  auto masses() const {
    return [top = logit_of(best)](u64 key) { return u64(expf(logit_of(key) - top) * CERTAIN); };
  }

  // The highest of the keys that pass `test`, or 0; with `flip`, the lowest, or all ones.
  template <class Test>
  u64 extreme(bool flip, Test test) const {
    u64 found = 0;
    for_each([&](u64 key) { found = max(found, !test(key) ? 0 : flip ? ~key : key); });
    found = block_max(found);
    return flip ? ~found : found;
  }

  // Keeps the fewest best tokens whose weights reach `goal`. Each round also moves a bound onto a real key,
  // so the rounds are about as many as it takes to tell the tokens apart.
  template <class Weight>
  void keep(u64 goal, Weight weight) {
    u64 low = floor, high = best;
    while (low < high) {
      const u64 middle = high - (high - low) / 2;
      const bool enough = total(middle, weight) >= goal;
      const u64 nearest = extreme(enough, [&](u64 key) { return (key >= middle) == enough; });
      if (enough)
        low = nearest;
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

inline void keep_top(Candidates& candidates, int count, u64 own_best) {
  candidates.raise_floor(bound_top(own_best, count));
  candidates.keep(count, [](u64) { return 1; });
}

// Each thread has its own tokens in their own order, as there is no shortlist yet, so the sums repeat
// exactly.
inline void keep_within_sigmas(Candidates& candidates, float sigmas) {
  double count = 0, sum = 0, squares = 0;
  candidates.for_each<4>([&](u64 key) {
    const double gap = candidates.gap(key);
    count += 1, sum += gap, squares += gap * gap;
  });
  count = block_sum(count), sum = block_sum(sum) / count, squares = block_sum(squares) / count;
  candidates.raise_floor(least_key(logit_of(candidates.best) - sigmas * sqrt(max(squares - sum * sum, 0.))));
}

// Finds the reach bit by bit: positive floats are ordered as their bits are.
inline void keep_typical(Candidates& candidates, float share) {
  const auto mass = candidates.masses();
  const double total = candidates.total(0, mass);
  const float expected =
      candidates.total(0, [&](u64 key) { return u64(mass(key) * candidates.gap(key)); }) / total;
  const auto distance = [&](u64 key) { return __float_as_uint(fabsf(candidates.gap(key) - expected)); };
  u32 reach = 0;
  for (u32 bit = 1u << 30; bit; bit /= 2) {
    const u64 nearer =
        candidates.total(0, [&](u64 key) { return distance(key) < (reach | bit) ? mass(key) : 0; });
    if (nearer <= share * total) reach |= bit;
  }
  const auto typical = [&](u64 key) { return distance(key) <= reach; };
  const u64 floor = candidates.extreme(true, typical);
  candidates.best = candidates.extreme(false, typical);
  candidates.raise_floor(floor);
}

inline u64 choose(Candidates candidates, const Draw& draw, u64 own_best) {
  if (draw.top_n_sigma > 0) keep_within_sigmas(candidates, draw.top_n_sigma);
  if (draw.top_k > 0 && draw.top_k < candidates.vocabulary) keep_top(candidates, draw.top_k, own_best);
  if (draw.typical_p < 1) keep_typical(candidates, draw.typical_p);
  const auto mass = candidates.masses();
  // Top-p's goal counts the tokens that min-p drops; given the goal, the order of the two does not matter.
  const u64 goal = draw.top_p < 1 ? u64(double(draw.top_p) * candidates.total(0, mass)) : 0;
  if (draw.min_p > 0) candidates.raise_floor(least_key(logit_of(candidates.best) + logf(draw.min_p)));
  if (draw.top_p < 1) candidates.keep(max(goal, 1ull), mass);
  if (draw.xtc_threshold <= 0.5f) {
    const double least = double(draw.xtc_threshold) * candidates.total(0, mass);
    candidates.best =
        min(candidates.best, candidates.extreme(true, [&](u64 key) { return mass(key) >= least; }));
  }
  if (draw.temperature <= 0) return candidates.best;
  u64 winner = 0;
  candidates.for_each([&](u64 key) {
    const float score = -candidates.gap(key) / draw.temperature + gumbel_noise(draw.key, token_of(key));
    winner = max(winner, key_of(score, token_of(key)));
  });
  return block_max(winner);
}

// All the tokens with finite logits. If there are none, or a logit is NaN or plus infinity, `best` is 0.
inline Candidates scan(const float* logits, int vocabulary, u64& own_best) {
  float top = minus_infinity();
  int top_token = 0;
  bool broken = false;
  for_each_logit<8>(logits, vocabulary, [&](float logit, int token) {
    broken |= !(logit < -minus_infinity());
    if (logit > top) top = logit, top_token = token;
  });
  own_best = key_of(top, top_token);
  const u64 best = block_max(own_best), finite = least_key(-3.4028235e38f);
  return {logits, vocabulary, finite, __syncthreads_or(broken) || best < finite ? 0 : best};
}

// What log-probabilities need, from the logits as the model left them. `surveys` is the host's.
extern "C" __global__ void __launch_bounds__(THREADS)
    survey(Survey* surveys, const float* logits, int stride, int vocabulary, const Draw* draws) {
  __shared__ int listed;
  const int wanted = draws[blockIdx.x].alternatives;
  if (wanted < 0) return;
  if (threadIdx.x == 0) listed = 0;
  u64 own_best;
  Candidates candidates = scan(logits + size_t(blockIdx.x) * stride, vocabulary, own_best);
  if (!candidates.best) return;
  Survey& out = surveys[blockIdx.x];
  const float log_total =
      logit_of(candidates.best) + logf(candidates.total(0, candidates.masses()) / CERTAIN);
  if (wanted) {
    keep_top(candidates, wanted, own_best);
    candidates.for_each([&](u64 key) { out.top[atomicAdd(&listed, 1)] = {token_of(key), logit_of(key)}; });
  }
  __syncthreads();
  if (threadIdx.x == 0) out.listed = listed, out.log_total = log_total;
}

// Bans are added, not assigned, so that they hide no NaN.
inline void adjust(float* logits, int vocabulary, Change* changes, int count, const u32* mask) {
  for (int i = threadIdx.x; i < count; i += THREADS) {
    const Change change = changes[i];
    const float was = logits[change.token], biased = was + change.bias;
    logits[change.token] =
        __fsub_rn(biased > 0 ? biased / change.factor : biased * change.factor, change.amount);
    changes[i].amount = was;
  }
  __syncthreads();
  if (!mask) return;
#pragma unroll 8
  for (int i = threadIdx.x; i < vocabulary; i += THREADS)
    if (!(__ldg(mask + i / 32) >> i % 32 & 1))
      atomicAdd(logits + i, minus_infinity());  // need not wait for a load
  __threadfence();
  __syncthreads();
}

// `tokens` stays on the device, for the next step. `picks` is the host's, and has `vocabulary` for a failure.
extern "C" __global__ void __launch_bounds__(THREADS)
    sample(int* tokens, Pick* picks, float* logits, int stride, int vocabulary, Draw* draws) {
  const Draw draw = draws[blockIdx.x];
  Change* changes = (Change*)((char*)draws + draw.changes_at);
  logits += size_t(blockIdx.x) * stride;
  adjust(logits, vocabulary, changes, draw.changes,
         draw.masked ? (u32*)((char*)draws + draw.mask_at) : nullptr);

  u64 own_best;
  const Candidates candidates = scan(logits, vocabulary, own_best);
  const bool best_wins = draw.temperature <= 0 && draw.typical_p >= 1 && draw.xtc_threshold > 0.5f;
  const u64 winner = !candidates.best || best_wins ? candidates.best : choose(candidates, draw, own_best);
  const int token = winner ? token_of(winner) : 0;
  if (threadIdx.x == 0) {
    tokens[blockIdx.x] = token;
    picks[blockIdx.x].token = winner ? token : vocabulary;
  }
  if (draw.alternatives < 0) return;
  bool changed = false;
  for (int i = threadIdx.x; i < draw.changes; i += THREADS)
    if (changes[i].token == token) picks[blockIdx.x].logit = changes[i].amount, changed = true;
  if (!__syncthreads_or(changed) && threadIdx.x == 0) picks[blockIdx.x].logit = __ldcg(logits + token);
}
