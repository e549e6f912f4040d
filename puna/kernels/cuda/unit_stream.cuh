// Bringing weights to a warp of few_tokens.cu.
//
// Defines: WARPS, RING_BYTES, TOGETHER.
#pragma once
#include "bulk.cuh"
#include "mma_product.cuh"

constexpr int MOST_SLOTS = 128 / WARPS;

// One warp's units, in order: through a ring in shared memory, or without one straight from L2.
template <class Unit, class Locate>
struct UnitStream {
  static constexpr int AHEAD = RING_BYTES ? lesser(RING_BYTES / Unit::BYTES, MOST_SLOTS) : 2;

  Locate unit_at;
  int count;
  u8* ring;
  Barrier* landed;
  RingPosition position;

  // One copy a warp in flight keeps the memory busy. More would only lengthen its queues, in which the
  // loads and stores of the kernel that is running would then wait.
  void start(bool paced) {
    if constexpr (RING_BYTES) {
      if (lane_id() < AHEAD) landed[lane_id()].init(1);
      publish_shared();
      __syncwarp();
#pragma unroll 1
      for (int slot = 0; slot < min(AHEAD, count); slot++) {
        if (paced && slot > 0) landed[slot - 1].await(0);
        if (lane_id() == 0) fetch(slot, slot);
      }
    } else {
      for (int i = 0; i < min(AHEAD, count); i++) prefetch_unit<Unit>(unit_at(i));
    }
  }

  void fetch(int index, int slot) {
    if (index >= count) return;
    landed[slot].arrive_expecting(Unit::BYTES);
    copy_bulk(ring + slot * Unit::BYTES, unit_at(index), Unit::BYTES, landed + slot, true);
  }

  // The units from `index` on.
  template <class Use>
  void take(int index, Use use) {
    Unit units[TOGETHER];
    RingPosition first = position;
#pragma unroll
    for (int i = 0; i < TOGETHER; i++) {
      if constexpr (RING_BYTES) {
        landed[position.slot].await(position.parity);
        units[i] = {ring + position.slot * Unit::BYTES, lane_id()};
        position.advance(AHEAD);
      } else {
        if (index + i + AHEAD < count) prefetch_unit<Unit>(unit_at(index + i + AHEAD));
        units[i] = {unit_at(index + i), lane_id()};
      }
    }
    use(units);
    if constexpr (RING_BYTES) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < TOGETHER; i++, first.advance(AHEAD))
        if (lane_id() == 0) fetch(index + i + AHEAD, first.slot);
    }
  }
};
