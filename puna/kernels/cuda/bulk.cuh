// Bulk copies from global to shared memory, and the barriers that say when they have landed. From sm_90.
#pragma once
#include "ptx.cuh"

// A phase ends when all expected threads and bytes have arrived; then the next begins.
struct Barrier {
  u64 state;

  void init(int threads) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(threads)
                 : "memory");
  }
  void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }
  void await(int parity) {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}" ::"r"(
            shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Shows this thread's writes to shared memory to the copy engine and to wgmma.
inline void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Data that is read `once` leaves L2 first, so that it does not push out the activations.
inline void copy_bulk(void* to, const void* from, int bytes, Barrier* landed, bool once) {
  u64 policy;
  if (once)
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], "
      "%4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(landed)), "l"(policy)
      : "memory");
}

inline void prefetch_bulk(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// A place in a ring of buffers, and the parity of its barrier's phase on this lap.
struct RingPosition {
  int slot = 0, parity = 0;

  void advance(int slots) {
    if (++slot == slots) slot = 0, parity ^= 1;
  }
};
