// Stream-k MMQ with mma.sync, for cards without wgmma: int8 for quantized weights, f16 for floats.
//
// Each warp reads its own two strips of weights straight from L2. The block shares the activations of a turn,
// which are copied to shared memory one turn ahead. Bound by the arithmetic that applies the scales.
#include "mma_product.cuh"
#include "stream_k.cuh"

constexpr int WARPS = STRIPS / 2;

template <class Unit>
inline void multiply_part(const Matmul& m, const Part& part, u8* memory) {
  constexpr int TURN_BYTES = Unit::COLUMNS / 32 * Slices::BYTES;
  const Schedule schedule{m, part, ceil_div(K, Unit::COLUMNS)};
  const int warp = warp_id();
  schedule.for_each_piece([&](Piece piece) {
    const u8* staged = staged_tile(m, schedule.token_tile(piece)).data;
    const auto buffer = [&](int turn) { return memory + turn % 2 * TURN_BYTES; };
    const auto fetch = [&](int turn) {
      for (int at = threadIdx.x * 16; at < TURN_BYTES; at += WARPS * 32 * 16)
        copy_async(buffer(turn) + at, staged + turn * TURN_BYTES + at);
      commit_copies();
    };
    Unit units[] = {{schedule.first_unit<Unit>(piece, 2 * warp), lane_id()},
                    {schedule.first_unit<Unit>(piece, 2 * warp + 1), lane_id()}};
    float sums[2][SUMS] = {};
    __syncthreads();
    fetch(piece.begin);
    for (int turn = piece.begin; turn < piece.end; turn++) {
      await_copies<0>();
      __syncthreads();
      if (turn + 1 < piece.end) {
        fetch(turn + 1);
        for (Unit unit : units) prefetch_unit<Unit>(unit.data + Unit::BYTES);
      }
      multiply(sums, units, Operand<Unit>{{buffer(turn)}});
      for (Unit& unit : units) unit.data += Unit::BYTES;
    }
    schedule.finish(sums[0], piece, 2 * warp);
    schedule.finish(sums[1], piece, 2 * warp + 1);
  });
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, 1) matmul(const __grid_constant__ Matmul m) {
  extern __shared__ __align__(128) u8 memory[];
  release_successor();
  await_predecessor();
  with_own_part<UNITS>(m.parts,
                       [&](auto unit, const Part& part) { multiply_part<decltype(unit)>(m, part, memory); });
}
