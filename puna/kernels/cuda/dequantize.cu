// GGUF blocks, as a file stores them, to floats.
//
// A thread block copies the bytes of TILE weights to shared memory, and lays their headers end to end as the
// formats' structs expect. Each thread then writes 16 bytes at a time. Memory is the limit.
// Defines: BLOCK, UNIT, FILE_WEIGHTS, FILE_BYTES, CODE_ZERO, TARGET, TILE and THREADS.
#include "unit.cuh"

constexpr int TILE_BYTES = TILE / FILE_WEIGHTS * FILE_BYTES, PER_THREAD = same_type<TARGET, F32> ? 4 : 8;

// The weights from `column` on, of 256 whose blocks and headers these are.
template <class Block>
inline float4 four_values(const u8* blocks, const u8* headers, u32 column, Scale s) {
  const auto code = [&](u32 i) {
    return UNIT::file_code(blocks + column / FILE_WEIGHTS * FILE_BYTES + Block::CODES_AT,
                           column % FILE_WEIGHTS + i);
  };
  u32 word;
  if constexpr (Block::CODING == VERBATIM)
    word = Block::values(headers, column / 16, column / 4 % 4);
  else if constexpr (Block::CODING == LEVELS)
    word = look_up_levels(Block::levels(), code(0) | code(1) << 4 | code(2) << 8 | code(3) << 12, 0);
  const auto value = [&](u32 i) {
    const int level = Block::CODING == PLAIN ? code(i) : bit_field(word + CODE_ZERO * 0x01010101u, i, 8);
    return s.scale * small_float(level - CODE_ZERO) - s.minimum;
  };
  return {value(0), value(1), value(2), value(3)};
}

inline uint2 narrowed(float4 v) { return pack_halves<same_type<TARGET, BF16>>(v); }

extern "C" __global__ __launch_bounds__(THREADS) void dequantize(uint4* out, const u8* data, int blocks) {
  __shared__ __align__(16) u8 staged[TILE_BYTES];
  __shared__ __align__(16) u8 gathered[TILE / 256 * UNIT::ROW_HEADER];
  const u32 own_blocks = min(TILE / FILE_WEIGHTS, blocks - blockIdx.x * (TILE / FILE_WEIGHTS));
  const u32 own_bytes = own_blocks * FILE_BYTES;
  data += size_t(blockIdx.x) * TILE_BYTES, out += size_t(blockIdx.x) * (TILE / PER_THREAD);

  constexpr int LOADS = ceil_div(TILE_BYTES / 16, THREADS);
  uint4 loaded[LOADS];
#pragma unroll
  for (u32 i = 0, at = threadIdx.x; i < LOADS; i++, at += THREADS)
    if (at < own_bytes / 16) loaded[i] = ((const uint4*)data)[at];
#pragma unroll
  for (u32 i = 0, at = threadIdx.x; i < LOADS; i++, at += THREADS)
    if (at < own_bytes / 16) ((uint4*)staged)[at] = loaded[i];
  if (const u32 at = own_bytes / 16 * 16 + threadIdx.x; at < own_bytes) staged[at] = data[at];
  __syncthreads();

  const u8* headers = staged;
  if constexpr (UNIT::CODE_BYTES > 0) {
    for (u32 i = threadIdx.x; i < own_blocks * UNIT::BLOCK_HEADER; i += THREADS) {
      const int at = i % UNIT::BLOCK_HEADER;
      gathered[i] =
          staged[i / UNIT::BLOCK_HEADER * FILE_BYTES + (at < BLOCK::CODES_AT ? at : at + UNIT::CODE_BYTES)];
    }
    headers = gathered;
    __syncthreads();
  }

  // A thread keeps its column from turn to turn, and so the places of its bits.
  const u32 column = threadIdx.x * PER_THREAD % 256;
#pragma unroll
  for (u32 turn = 0; turn < TILE / PER_THREAD / THREADS; turn++) {
    const u32 at = turn * THREADS + threadIdx.x;
    const u32 run = turn * (THREADS * PER_THREAD / 256) + threadIdx.x * PER_THREAD / 256;
    if (at * PER_THREAD >= own_blocks * FILE_WEIGHTS) return;
    const u8 *own = staged + run * (256 / FILE_WEIGHTS * FILE_BYTES),
             *header = headers + run * UNIT::ROW_HEADER;
    const Scale s = BLOCK::scale(header, column / UNIT::GROUP);
    const float4 first = four_values<BLOCK>(own, header, column, s);
    if constexpr (PER_THREAD == 4) {
      ((float4*)out)[at] = first;
    } else {
      const uint2 low = narrowed(first), high = narrowed(four_values<BLOCK>(own, header, column + 4, s));
      out[at] = {low.x, low.y, high.x, high.y};
    }
  }
}
