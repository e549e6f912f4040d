// Stream-k MMQ on Hopper: weights are unpacked to f16 in registers, as wgmma's A operand.
//
// A warp multiplies each strip; while one warpgroup unpacks, another has the tensor cores. Two more
// warps feed them through rings in shared memory, one with weights and one with activations. Bound by the
// tensor cores from about 128 tokens, and below that by reading the weights.
//
// Activations are staged as f16, scaled by each token's peak: [token tile][64 columns][token][64, swizzled].
// Defines: THREADS, RESIDENT (blocks an SM), WEIGHT_RING_BYTES, X_SLOTS, MOST_SLOTS, STAGE_THREADS, and those
// of the headers.
#include "stream_k.cuh"
#include "wgmma.cuh"

constexpr int WARPS = STRIPS;          // that multiply
constexpr int X_BYTES = TOKENS * 128;  // of 64 columns

inline u8* staged_columns(const Matmul& m, int token_tile, int column) {
  return m.staged + (size_t(token_tile) * (PADDED_K / 64) + column / 64) * X_BYTES;
}

// One block a token, which keeps the row in registers while it finds the peak.
extern "C" __global__ void __launch_bounds__(STAGE_THREADS) stage(const __grid_constant__ Matmul m) {
  release_successor();
  await_predecessor();
  constexpr int STAGE_LOADS = ceil_div(PADDED_K, 4 * STAGE_THREADS);
  const int token = blockIdx.x, row = EXPERTS ? source_row(m, token) : token;
  if (row < 0) return;
  const auto column = [&](int i) -> int { return (i * STAGE_THREADS + threadIdx.x) * 4; };
  Input inputs[STAGE_LOADS];
#pragma unroll
  for (int i = 0; i < STAGE_LOADS; i++)
    inputs[i] = Input::load<4 * STAGE_THREADS * STAGE_LOADS != K>(m, row, column(i));
  float4 values[STAGE_LOADS];
  float squares = 0, top = SMALLEST_PEAK;
#pragma unroll
  for (int i = 0; i < STAGE_LOADS; i++) top = peak(top, values[i] = inputs[i].weighted(column(i), squares));
  if (NORMALIZE) squares = block_sum(squares);
  const float scale = across_block(top, max_or_nan) / 16384, factor = 1 / scale;
  if (threadIdx.x == 0) m.token_factors[token] = scale * norm_factor(m, squares);

  // A unit gives lane t the columns 4t to 4t + 3, where wgmma expects 2t, 2t + 1, 2t + 8 and 2t + 9. So of
  // each 16 columns, the lanes' first pairs make one 16-byte piece and their second pairs the next.
  const int t = threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < STAGE_LOADS; i++) {
    if (column(i) >= PADDED_K) break;
    const uint2 pairs = pack_halves(values[i] * factor);
    const u32 traded = __shfl_xor_sync(ALL_LANES, t % 2 ? pairs.x : pairs.y, 1);
    const int piece = (column(i) % 64 / 16 * 2 + t % 2) ^ token % 8;
    u8* to = staged_columns(m, token / TOKENS, column(i)) + token % TOKENS * 128 + piece * 16 + t / 2 * 8;
    *(uint2*)to = t % 2 ? uint2{traded, pairs.y} : uint2{pairs.x, traded};
  }
}

struct RingBarriers {
  Barrier full[MOST_SLOTS], empty[MOST_SLOTS];
};

template <int SLOTS, int BYTES>
struct Ring {
  RingBarriers& barriers;
  u8* memory;
  RingPosition position;

  u8* slot() const { return memory + position.slot * BYTES; }

  // `copy(slot, barrier)` starts copies of BYTES in all.
  template <class Copy>
  void fill(Copy copy) {
    barriers.empty[position.slot].await(position.parity ^ 1);
    if (lane_id() == 0) barriers.full[position.slot].arrive_expecting(BYTES);
    __syncwarp();
    copy(slot(), barriers.full + position.slot);
    position.advance(SLOTS);
  }

  const u8* acquire() const {
    barriers.full[position.slot].await(position.parity);
    return slot();
  }

  void release() {
    barriers.empty[position.slot].arrive();
    position.advance(SLOTS);
  }
};

template <class Unit>
struct Pipeline {
  static constexpr int TURN_BYTES = WARPS * Unit::BYTES,
                       WEIGHT_SLOTS = lesser(WEIGHT_RING_BYTES / TURN_BYTES, MOST_SLOTS);

  Schedule schedule;
  Ring<X_SLOTS, X_BYTES> x;
  Ring<WEIGHT_SLOTS, TURN_BYTES> weights;

  Pipeline(const Matmul& m, const Part& part, RingBarriers* barriers, u8* memory)
      : schedule{m, part, ceil_div(K, Unit::COLUMNS)},
        x{barriers[0], memory},
        weights{barriers[1], memory + X_SLOTS * X_BYTES} {}

  void feed_weights() {
    const int warp = lane_id();  // that this lane serves
    const bool once = schedule.token_tiles == 1;
    int filled = 0;
    schedule.for_each_piece([&](Piece piece) {
      const u8* unit = schedule.first_unit<Unit>(piece, warp);
      for (int turn = piece.begin; turn < piece.end; turn++, unit += Unit::BYTES) {
        // The first lap goes a turn at a time, so as not to hold up the kernel before, as in few_tokens.cu.
        if (filled > 0 && filled < WEIGHT_SLOTS) weights.barriers.full[filled - 1].await(0);
        filled++;
        weights.fill([&](u8* slot, Barrier* landed) {
          if (warp < WARPS) copy_bulk(slot + warp * Unit::BYTES, unit, Unit::BYTES, landed, once);
        });
      }
    });
  }

  void feed_activations() {
    await_predecessor();
    schedule.for_each_piece([&](Piece piece) {
      const u8* from = staged_columns(schedule.m, schedule.token_tile(piece), piece.begin * Unit::COLUMNS);
      for (int left = (piece.end - piece.begin) * (Unit::COLUMNS / 64); left > 0; left--, from += X_BYTES) {
        x.fill([&](u8* slot, Barrier* landed) {
          if (lane_id() == 0) copy_bulk(slot, from, X_BYTES, landed, false);
        });
      }
    });
  }

  void multiply_64_columns(float (&sums)[SUMS], Unit unit, int first_step) {
    uint4 a[4];
#pragma unroll
    for (int i = 0; i < 4; i++) a[i] = unit.halves(first_step + i);
    const u64 b = describe_swizzled(x.acquire());
    run_wgmmas(sums, [&] {
#pragma unroll
      for (int i = 0; i < 4; i++) wgmma<TOKENS, 1024>(sums, a[i], skip_bytes(b, 32 * i));
    });
    x.release();
  }

  void multiply(int warp) {
    await_predecessor();
    schedule.for_each_piece([&](Piece piece) {
      float sums[SUMS] = {};
      for (int turn = piece.begin; turn < piece.end; turn++) {
        const Unit unit{weights.acquire() + warp * Unit::BYTES, lane_id()};
#pragma unroll
        for (int step = 0; step < Unit::COLUMNS / 16; step += 4) multiply_64_columns(sums, unit, step);
        weights.release();
      }
      schedule.finish(sums, piece, warp);
    });
  }
};

// The largest tile needs the feeders' registers. They can hand those over only as a whole warpgroup.
constexpr bool HANDS_OVER = TOKENS == 128;
static_assert(THREADS == (WARPS + (HANDS_OVER ? 4 : 2)) * 32);

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) matmul(const __grid_constant__ Matmul m) {
  extern __shared__ __align__(1024) u8 memory[];
  __shared__ RingBarriers barriers[2];
  release_successor();
  const int warp = warp_id();
  if (lane_id() == 0) {  // the lanes of one warp would take turns at this
    for (int slot = warp; slot < MOST_SLOTS; slot += THREADS / 32)
      for (RingBarriers& ring : barriers) ring.full[slot].init(1), ring.empty[slot].init(WARPS * 32);
    publish_shared();
  }
  if (EXPERTS) await_predecessor();  // the schedule depends on the routing
  __syncthreads();
  const auto with_pipeline = [&](auto role) {
    with_own_part<UNITS>(m.parts, [&](auto unit, const Part& part) {
      role(Pipeline<decltype(unit)>(m, part, barriers, memory));
    });
  };
  if (warp >= WARPS) {
    if constexpr (HANDS_OVER) shrink_registers<32>();
    if (warp == WARPS) with_pipeline([](auto pipeline) { pipeline.feed_weights(); });
    if (warp == WARPS + 1) with_pipeline([](auto pipeline) { pipeline.feed_activations(); });
  } else {
    if constexpr (HANDS_OVER) grow_registers<112>();
    with_pipeline([&](auto pipeline) { pipeline.multiply(warp); });
  }
}
