// out = scale * (norm(x) * activation(gate), plus out if ADD), for what the matmuls cannot fuse.
//
// A row is cut into runs of RUN columns, and a team of TEAM threads keeps one run in registers. With a norm,
// a run is what it normalizes. Bound by latency for a few tokens, and by memory for many.
//
// Defines: WIDTH; RUN; TEAM, a warp or the block; NORM; ACTIVATION; GATE; ADD.
#include "activations.cuh"
#include "reductions.cuh"

enum Norm { NO_NORM, RMS_NORM, LAYER_NORM };
enum Gate { NO_GATE, GATE_A_ROW, GATE_AN_ELEMENT };

constexpr int THREADS = 256, RUNS = ceil_div(WIDTH, RUN), LOADS = ceil_div(RUN, 4 * TEAM);

struct Blend {
  float* out;
  const float *x, *gate, *weight, *bias;
  int rows, out_stride, x_stride, gate_stride;
  float epsilon, scale;
};

inline float team_mean(float value) {
  return (TEAM == 32 ? lane_sum(value) : block_sum(value)) * (1.f / RUN);
}

extern "C" __global__ void __launch_bounds__(THREADS) blend(const __grid_constant__ Blend b) {
  release_successor();
  const int team = blockIdx.x * (THREADS / TEAM) + threadIdx.x / TEAM, start = team % RUNS * RUN;
  const size_t row = team / RUNS;
  const auto for_each_quad = [&](auto body) {
#pragma unroll
    for (int i = 0; i < LOADS; i++)
      if (const int at = (i * TEAM + threadIdx.x % TEAM) * 4; at < RUN && start + at < WIDTH) body(i, at);
  };
  float4 x[LOADS], weights[LOADS], gates[LOADS], old[LOADS];
  if (NORM && row < b.rows)
    for_each_quad([&](int i, int at) { weights[i] = __ldg((float4*)(b.weight + at)); });
  await_predecessor();
  if (row >= b.rows) return;

  float* out = b.out + row * b.out_stride + start;
  for_each_quad([&](int i, int at) {
    x[i] = __ldcg((float4*)(b.x + row * b.x_stride + start + at));
    if (GATE == GATE_A_ROW) gates[i] = four(__ldcg(b.gate + row * b.gate_stride));
    if (GATE == GATE_AN_ELEMENT) gates[i] = __ldcg((float4*)(b.gate + row * b.gate_stride + start + at));
    if (ADD) old[i] = __ldcg((float4*)(out + at));
  });
  float sum = 0, squares = 0;
  if (NORM == LAYER_NORM) {
    for_each_quad([&](int i, int) { sum += dot(x[i], four(1)); });
    const float mean = team_mean(sum);
    for_each_quad([&](int i, int) { x[i] = x[i] + four(-mean); });
  }
  for_each_quad([&](int i, int) { squares += dot(x[i], x[i]); });
  const float factor = NORM ? rsqrtf(team_mean(squares) + b.epsilon) : 1;
  for_each_quad([&](int i, int at) {
    float4 y = NORM ? x[i] * factor * weights[i] : x[i];
    if (NORM == LAYER_NORM) y = y + __ldg((float4*)(b.bias + at));
    if (GATE) y = activate<ACTIVATION>(gates[i], y);
    *(float4*)(out + at) = (ADD ? y + old[i] : y) * b.scale;
  });
}
