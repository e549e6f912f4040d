// The gated delta net: `convolve` prepares all tokens at once, and `recur` takes them in order.
//
// The columns of a head's state do not affect each other. A block keeps 32 of them in registers, eight lanes
// to a column, for all of a sequence's tokens. Bound by the latency of two sums a token.
//
// A slot is [value head][32 columns][KEY / 32 vectors][thread], then the last three rows of input.
// Defines: KEY_HEADS, VALUE_HEADS, KEY, VALUE (the sizes of a head), CHUNK (tokens in shared memory).
#include "activations.cuh"
#include "reductions.cuh"
#include "step.cuh"

constexpr int THREADS = 256, KEYS_AT = KEY_HEADS * KEY, VALUES_AT = 2 * KEYS_AT;
constexpr int WIDTH = VALUES_AT + VALUE_HEADS * VALUE, TAIL_AT = VALUE_HEADS * KEY * VALUE;

struct DeltaNet {
  Step step;
  const float *qkv, *rates, *taps, *decay, *step_bias;
  float *convolved, *out, *states;
  int qkv_stride, rates_stride, taps_stride, out_stride;
};

struct Sequence {
  int first, end;       // tokens of the step
  const float* before;  // null at position 0
  float* after;

  Sequence(const DeltaNet& d, int index)
      : first(d.step.query_starts[index]), end(d.step.query_starts[index + 1]) {
    const auto slot = [&](int i) {
      return d.states + size_t(d.step.slots[2 * index + i]) * (TAIL_AT + 3 * WIDTH);
    };
    before = d.step.lengths[index] > end - first ? slot(0) : nullptr, after = slot(1);
  }

  // `token` may be up to three before the first.
  float4 input(const DeltaNet& d, int token, int column) const {
    if (token >= first) return __ldcg((const float4*)(d.qkv + size_t(token) * d.qkv_stride + column));
    return before ? __ldcg((const float4*)(before + TAIL_AT + (token - first + 3) * WIDTH + column))
                  : float4{};
  }
};

// Four columns a thread.
extern "C" __global__ void __launch_bounds__(THREADS) convolve(const __grid_constant__ DeltaNet d) {
  release_successor();
  constexpr int PIECES = ceil_div(WIDTH, 4 * THREADS);
  const int token = blockIdx.x / PIECES, own = (blockIdx.x % PIECES * THREADS + threadIdx.x) * 4;
  if (token >= d.step.counts[0]) return await_predecessor();
  const Sequence sequence(d, d.step.owners[token]);
  const int column = min(own, WIDTH - 4);
  float4 taps[4], sum = {};
#pragma unroll
  for (int i = 0; i < 4; i++) taps[i] = __ldg((const float4*)(d.taps + i * d.taps_stride + column));
  await_predecessor();
#pragma unroll
  for (int i = 0; i < 4; i++) sum = sum + taps[i] * sequence.input(d, token - 3 + i, column);
  const float4 y = activate<SILU>(sum);
  const float unit = rsqrtf(lane_sum<1, KEY / 4>(dot(y, y)) + 1e-6f);
  const float factor = column < KEYS_AT ? unit * rsqrtf(KEY) : column < VALUES_AT ? unit : 1;
  if (own < WIDTH) *(float4*)(d.convolved + size_t(token) * WIDTH + column) = y * factor;
}

struct __align__(16) Token {
  float4 query[KEY / 4], key[KEY / 4];
  float values[32], kept, rate;
};

inline void fetch_tokens(const DeltaNet& d, Token* tokens, int first, int count, int head, int first_column) {
  constexpr int QUADS = KEY / 2 + 8;
  for (int i = threadIdx.x; i < count * QUADS; i += THREADS) {
    const int at = i % QUADS * 4;
    const int column = at < 2 * KEY ? at / KEY * KEYS_AT + head % KEY_HEADS * KEY + at % KEY
                                    : VALUES_AT + first_column + at - 2 * KEY;
    copy_async((float*)(tokens + i / QUADS) + at, d.convolved + size_t(first + i / QUADS) * WIDTH + column);
  }
  commit_copies();
  if (threadIdx.x < count) {
    const float* rates = d.rates + size_t(first + threadIdx.x) * d.rates_stride + head;
    const float a = __ldcg(rates + VALUE_HEADS) + d.step_bias[head];
    tokens[threadIdx.x].kept = expf(d.decay[head] * (a > 20 ? a : log1pf(expf(a))));
    tokens[threadIdx.x].rate = activate<SIGMOID>(__ldcg(rates));
  }
  await_copies<0>();
}

extern "C" __global__ void __launch_bounds__(THREADS) recur(const __grid_constant__ DeltaNet d) {
  extern __shared__ Token tokens[];
  release_successor();
  constexpr int BLOCKS = VALUE_HEADS * VALUE / 32, VECTORS = KEY / 32;
  const int block = blockIdx.x % BLOCKS, head = block * 32 / VALUE, part = threadIdx.x % 8;
  if (blockIdx.x / BLOCKS >= d.step.counts[1]) return await_predecessor();
  const Sequence sequence(d, blockIdx.x / BLOCKS);
  const auto place = [&](int i) { return (block * VECTORS + i) * THREADS + threadIdx.x; };
  float4 state[VECTORS] = {};
#pragma unroll
  for (int i = 0; i < VECTORS; i++)
    if (sequence.before) state[i] = __ldcg((const float4*)sequence.before + place(i));
  await_predecessor();

  for (int first = sequence.first; first < sequence.end; first += CHUNK) {
    const int count = min(CHUNK, sequence.end - first);
    __syncthreads();
    fetch_tokens(d, tokens, first, count, head, block * 32);
    __syncthreads();
#pragma unroll 2
    for (int t = 0; t < count; t++) {
      const Token& token = tokens[t];
      float4 key[VECTORS], recalled = {}, result = {};
#pragma unroll
      for (int i = 0; i < VECTORS; i++)
        key[i] = token.key[i * 8 + part], recalled = recalled + key[i] * state[i];
      const float known = token.kept * lane_sum<1, 8>(dot(recalled, four(1)));
      const float change = token.rate * (token.values[threadIdx.x / 8] - known);
#pragma unroll
      for (int i = 0; i < VECTORS; i++) {
        state[i] = state[i] * token.kept + key[i] * change;
        result = result + state[i] * token.query[i * 8 + part];
      }
      const float total = lane_sum<1, 8>(dot(result, four(1)));
      if (part == 0) d.out[size_t(first + t) * d.out_stride + block * 32 + threadIdx.x / 8] = total;
    }
  }

#pragma unroll
  for (int i = 0; i < VECTORS; i++) ((float4*)sequence.after)[place(i)] = state[i];
  // Only now, since `convolve` reads the old inputs from many blocks.
  for (int column = (threadIdx.x * BLOCKS + block) * 4; column < WIDTH; column += THREADS * BLOCKS * 4) {
    float4 tail[3];
#pragma unroll
    for (int i = 0; i < 3; i++) tail[i] = sequence.input(d, sequence.end - 3 + i, column);
#pragma unroll
    for (int i = 0; i < 3; i++) *(float4*)(sequence.after + TAIL_AT + i * WIDTH + column) = tail[i];
  }
}
