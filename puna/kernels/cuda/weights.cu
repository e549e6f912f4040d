// Repacking a file's weights into units (unit.cuh), and reading rows back out as f32.
//
// Defines: UNIT, and FILE_WEIGHTS and FILE_BYTES of a block in the file. Both kernels are bound by memory.
#include "unit.cuh"

// One warp a unit, on a grid of (units, strips). With `odd_rows`, the rows of two matrices alternate.
extern "C" __global__ void repack(u8* units, const u8* even_rows, const u8* odd_rows, int rows, int columns) {
  const auto block_at = [&](int row, int column) -> const u8* {
    row += blockIdx.y * 16, column += blockIdx.x * UNIT::COLUMNS;
    if (row >= rows || column >= columns) return nullptr;
    const u8* matrix = odd_rows && row % 2 ? odd_rows : even_rows;
    return matrix + (size_t(odd_rows ? row / 2 : row) * columns + column) / FILE_WEIGHTS * FILE_BYTES;
  };
  UNIT::repack(units + (size_t(blockIdx.y) * gridDim.x + blockIdx.x) * UNIT::BYTES, lane_id(), block_at);
}

// Four columns a thread, on a grid of (rows, pieces of a row). Without `ids`, the rows in order.
extern "C" __global__ void dequantize(float* out, int stride, const u8* units, int rows, int columns,
                                      const int* ids) {
  await_predecessor();
  const int row = min(ids ? ids[blockIdx.x] : int(blockIdx.x), rows - 1);
  const int column = (blockIdx.y * blockDim.x + threadIdx.x) * 4;
  if (column >= columns) return;
  const size_t index = size_t(row / 16) * ceil_div(columns, UNIT::COLUMNS) + column / UNIT::COLUMNS;
  const UNIT unit{units + index * UNIT::BYTES, row % 16 / 2 * 4 + column / 4 % 4};
  *(float4*)(out + size_t(blockIdx.x) * stride + column) = unit.values(column % UNIT::COLUMNS / 16, row % 2);
}
