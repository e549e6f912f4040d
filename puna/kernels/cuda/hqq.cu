// Dequantizing a whole array as the hqq package packs it; quantizing/hqq.py has the layout. Bound by memory.
//
// Defines: CELL, CODE_BITS and SLABS of the packing; LINE, the type of scales and zeros; AXIS; COLUMNS of the
// codes; LOADS.
#include "arrays.cuh"

using Line = Stored<LINE>::Bits;

// A thread has LOADS vectors of cells, and so that many of each slab. Along axis 0 they lie one below
// another, and so have the same scales and zeros.
extern "C" __global__ void dequantize(Bits* out, const CELL* cells, const Line* scales, const Line* zeros,
                                      u32 rows) {
  constexpr u32 ACROSS = COLUMNS / VECTOR;
  const u32 slab_rows = ceil_div(rows, SLABS), thread = blockIdx.x * blockDim.x + threadIdx.x;
  u32 first_row[LOADS], column[LOADS];
  Vector<CELL> loaded[LOADS];
  Line row_scale[LOADS][SLABS], row_zero[LOADS][SLABS];
#pragma unroll
  for (int i = 0; i < LOADS; i++) {
    const size_t index = AXIS ? size_t(blockIdx.x * LOADS + i) * blockDim.x + threadIdx.x : thread;
    first_row[i] = AXIS ? index / ACROSS : thread / ACROSS * LOADS + i, column[i] = index % ACROSS * VECTOR;
    loaded[i] = load(cells + size_t(min(first_row[i], slab_rows - 1)) * COLUMNS + column[i]);
#pragma unroll
    for (int slab = 0; slab < SLABS * AXIS; slab++) {
      const u32 row = min(first_row[i] + slab * slab_rows, rows - 1);
      row_scale[i][slab] = scales[row], row_zero[i][slab] = zeros[row];
    }
  }
  Vector<Line> column_scale, column_zero;
  if constexpr (AXIS == 0) column_scale = load(scales + column[0]), column_zero = load(zeros + column[0]);
#pragma unroll
  for (int at = 0; at < LOADS * SLABS; at++) {
    const int i = at / SLABS, slab = at % SLABS;
    const u32 row = first_row[i] + slab * slab_rows;
    if (first_row[i] >= slab_rows || row >= rows) continue;
    store(out + size_t(row) * COLUMNS + column[i], [&](int j) {
      const float code = small_float(bit_field(loaded[i].at[j], SLABS - 1 - slab, CODE_BITS));
      const float zero = LINE::value(AXIS ? row_zero[i][slab] : column_zero.at[j]);
      return Stored<FLOAT>::of((code - zero) * LINE::value(AXIS ? row_scale[i][slab] : column_scale.at[j]));
    });
  }
}
