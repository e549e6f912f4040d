// Gathers the rows that need logits: one block a row, four floats a thread at a time.
#include "ptx.cuh"

extern "C" __global__ void select_rows(float* out, int out_stride, const float* x, int x_stride, int width,
                                       const int* rows) {
  release_successor();
  await_predecessor();
  const float4* from = (const float4*)(x + size_t(rows[blockIdx.x]) * x_stride);
  float4* to = (float4*)(out + size_t(blockIdx.x) * out_stride);
  for (int i = threadIdx.x; i < ceil_div(width, 4); i += blockDim.x) to[i] = __ldcg(from + i);
}
