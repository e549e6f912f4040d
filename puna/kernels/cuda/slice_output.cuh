// The end of a matmul in few_tokens.cu that hands its result over to the next one.
//
// Four lanes deliver each slice of each token, in the columns that write_slice wants of them. The last warp's
// spare lanes repeat the work of others.
//
// Defines: GRANULE, the strips that make a slice.
#pragma once
#include "matmul.cuh"

struct SliceOutput {
  int token, slice, column;  // the slice is among the block's, and the column in the matrix
  bool busy;
  float4 weights[2], old[2];

  SliceOutput(const Matmul& m, int first_strip, int strips) {
    const int count = strips / GRANULE * TOKENS * 4, index = threadIdx.x % max(count, 1);
    token = index / 4 % TOKENS, slice = index / 4 / TOKENS, busy = threadIdx.x / 32 * 32 < count;
    column = (first_strip / GRANULE + slice) * 32 + index % 4 * 4;
    for (int i = 0; i < 2; i++)
      weights[i] = busy && m.next.norm ? __ldg((const float4*)(m.next.norm + column + 16 * i)) : four(1);
  }

  float4* place(const Matmul& m, int half) const {
    return (float4*)(m.parts[0].out + size_t(token) * m.out_stride + column + 16 * half);
  }

  void load_residual(const Matmul& m) {
    for (int i = 0; i < 2; i++) old[i] = busy && ENDING == ADD ? __ldcg(place(m, i)) : float4{};
  }

  // `rows(strip, row)` gives the token's sums for four rows.
  template <class Rows>
  void deliver(const Matmul& m, Rows rows) const {
    if (!busy) return;
    const int t = lane_id() % 4;
    float4 y[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      if constexpr (ENDING == ADD) {
        y[i] = old[i] + rows(2 * slice + i, 4 * t);
      } else {
        const int strip = 4 * slice + 2 * i + t / 2;
        const float4 a = rows(strip, t % 2 * 8), b = rows(strip, t % 2 * 8 + 4);
        y[i] = activate<ACTIVATION>(float4{a.x, a.z, b.x, b.z}, float4{a.y, a.w, b.y, b.w});
      }
      *place(m, i) = y[i];
    }
    write_slice(m.next.slice(column / 32), token, y[0] * weights[0], y[1] * weights[1]);
    const float squares = lane_sum<1, 4>(dot(y[0], y[0]) + dot(y[1], y[1]));
    if (m.next.norm && t == 0) m.next.squares[token * (m.parts[0].strips / GRANULE) + column / 32] = squares;
  }
};
