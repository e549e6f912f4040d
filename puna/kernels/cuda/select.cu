// Gathers the rows that need logits: one block a row, four floats a thread at a time.
#include "ptx.cuh"

extern "C" __global__ void select_rows(float* out, const float* x, int stride, const int* rows) {
  release_successor();
  await_predecessor();
  const float4* from = (const float4*)(x + size_t(rows[blockIdx.x]) * stride);
  float4* to = (float4*)(out + size_t(blockIdx.x) * stride);
  for (int i = threadIdx.x; i < stride / 4; i += blockDim.x) to[i] = __ldcg(from + i);
}
