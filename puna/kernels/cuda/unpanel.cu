// Turns the CPU's panels of weights back into a file's rows, which `repack` in weights.cu takes.
//
// A panel has LANES rows, with their blocks interleaved field by field; split/panels.py makes the table that
// undoes it. A thread makes one byte of each row of a panel, on a grid of (panels, pieces of a row), so that
// a warp uses all of each line that it reads. It is far quicker than the bus that brings the panels.
//
// Defines: LANES; BLOCK_BYTES; TERMS, the most that one byte is made of.
#include "basics.cuh"

struct alignas(16) Term {
  int at, lane_bytes, shift, mask;
};

extern "C" __global__ void unpanel(u8* rows, const u8* panels, const Term* table, int row_bytes) {
  const int column = blockIdx.y * blockDim.x + threadIdx.x, within = column % BLOCK_BYTES;
  if (column >= row_bytes) return;
  const size_t first_row = size_t(blockIdx.x) * LANES;
  const u8* block = panels + first_row * row_bytes + (column - within) * LANES;
  int bytes[LANES] = {};
  for (int i = 0; i < TERMS; i++) {
    const Term term = table[within * TERMS + i];
#pragma unroll
    for (int lane = 0; lane < LANES; lane++)
      bytes[lane] |= (block[term.at + lane * term.lane_bytes] << 8 >> term.shift) & term.mask;
  }
#pragma unroll
  for (int lane = 0; lane < LANES; lane++) rows[(first_row + lane) * row_bytes + column] = bytes[lane];
}
