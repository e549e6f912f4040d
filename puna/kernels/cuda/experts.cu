// What surrounds the experts' grouped MMQ: choosing, sorting the pairs into tiles, and adding up the results.
//
// Each expert's pairs fill whole tiles of TOKENS staged rows, in the order of their tokens, so the grouping
// is the same in every run. Only `combine` takes noticeable time, and it is bound by memory.
#include "routing.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32;

// A warp a token.
extern "C" __global__ void __launch_bounds__(THREADS) route(const __grid_constant__ Routing r) {
  release_successor();
  const int token = blockIdx.x * WARPS + warp_id(), live = *r.live;
  await_predecessor();
  if (token >= live) return;
  const Choice choice = choose_experts(r, token);
  if (lane_id() < USED) r.choices[token * USED + lane_id()] = choice;
}

// A block an expert. Each warp looks through a run of the pairs.
extern "C" __global__ void __launch_bounds__(1024) group(const __grid_constant__ Routing r) {
  __shared__ int counts[EXPERTS], of_warp[32];
  release_successor();
  const int expert = blockIdx.x, warp = warp_id(), pairs = *r.live * USED, run = ceil_div(pairs, 1024) * 32;
  const auto for_each_pair = [&](auto body) {
#pragma unroll 4
    for (int pair = warp * run + lane_id(); pair < (warp + 1) * run; pair += 32) {
      const int chosen = pair < pairs ? r.choices[pair].expert : EXPERTS;
      body(pair, chosen, __ballot_sync(ALL_LANES, chosen == expert));
    }
  };
  if (threadIdx.x < EXPERTS) counts[threadIdx.x] = 0;
  await_predecessor();
  __syncthreads();
  int found = 0;
  for_each_pair([&](int, int chosen, u32 matches) {
    if (chosen <= expert) atomicAdd(counts + chosen, 1);
    found += __popc(matches);
  });
  if (lane_id() == 0) of_warp[warp] = found;
  __syncthreads();

  int first_tile = 0;
  for (int other = lane_id(); other < expert; other += 32) first_tile += ceil_div(counts[other], TOKENS);
  first_tile = lane_sum(first_tile);
  int* rows = r.pairs + first_tile * TOKENS;
  int row = lane_sum(lane_id() < warp ? of_warp[lane_id()] : 0);
  for_each_pair([&](int pair, int chosen, u32 matches) {
    if (chosen == expert) rows[row + __popc(matches & (1u << lane_id()) - 1)] = pair;
    row += __popc(matches);
  });
  const int tiles = ceil_div(counts[expert], TOKENS);
  if (const int spare = counts[expert] + threadIdx.x; spare < tiles * TOKENS) rows[spare] = -1;
  for (int tile = threadIdx.x; tile < tiles; tile += 1024) r.tile_experts[first_tile + tile] = expert;
  if (expert == EXPERTS - 1 && threadIdx.x == 0) *r.tiles = first_tile + tiles;
}

// Four columns a thread, on a grid of (tokens, pieces of a row). `results` has a row for each pair.
extern "C" __global__ void __launch_bounds__(THREADS)
    combine(const __grid_constant__ Routing r, float* out, int out_stride, const float* results, int width) {
  release_successor();
  const int token = blockIdx.x, column = (blockIdx.y * THREADS + threadIdx.x) * 4, live = *r.live;
  await_predecessor();
  if (token >= live || column >= width) return;
  float4* to = (float4*)(out + size_t(token) * out_stride + column);
  float4 sum = __ldcg(to);
#pragma unroll
  for (int rank = 0; rank < USED; rank++) {
    const size_t pair = token * USED + rank;
    sum = sum + __ldcg((const float4*)(results + pair * width + column)) * r.choices[pair].weight;
  }
  *to = sum;
}
