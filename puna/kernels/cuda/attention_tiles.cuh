// Bringing a block's keys and values from the cache to shared memory.
//
// Defines: SLOTS, the tiles in the ring.
#pragma once
#include "attention_work.cuh"

constexpr int SLOT_BYTES =
    TILE / 8 * (Keys::BAND_BYTES > Values::BAND_BYTES ? Keys::BAND_BYTES : Values::BAND_BYTES);

constexpr int RUN = lesser(TILE, PAGE);  // keys that lie together

// Past the end, the last run stands in.
inline const u8* run_at(const Attention& a, const Work& work, int start, Kind kind) {
  return band_of(a, work.table, min(start, (work.end - 1) / RUN * RUN), work.kv_head, kind);
}

// Starts copying the tile that begins with key `start`. Positions past the end become zeros, because what the
// page holds there may be NaN, and fresh tokens are left for the caller.
inline void fetch_wide_tile(const Attention& a, const Work& work, u8* to, int start, Kind kind) {
  constexpr int PIECES = RUN * HEAD / 8;
#pragma unroll
  for (int run = 0; run < TILE / RUN; run++, start += RUN, to += PIECES * 16) {
    const u8* from = run_at(a, work, start, kind);
#pragma unroll
    for (u32 first = 0; first < PIECES; first += THREADS) {
      const int piece = first + threadIdx.x;
      if (PIECES % THREADS != 0 && piece >= PIECES) break;
      const int row =
          (THREADS % HEAD ? u32(piece) / HEAD : first / HEAD + threadIdx.x / HEAD) * 8 + threadIdx.x % 8;
      if (FRESH && row >= work.first_position - start && row < work.end - start) continue;
      copy_async(to + piece * 16, from + piece * 16, row < work.end - start);
    }
  }
}

// A scaled type comes whole, whatever it holds. Each run has a team of threads.
template <class Type>
inline void fetch_tile(const Attention& a, const Work& work, u8* to, int start, Kind kind) {
  if (!Type::SCALED) return fetch_wide_tile(a, work, to, start, kind);
  constexpr int BYTES = RUN / 8 * Type::BAND_BYTES, TEAM = THREADS / (TILE / RUN);
  const int run = threadIdx.x / TEAM, own = threadIdx.x % TEAM * 16;
  const u8* from = run_at(a, work, start + run * RUN, kind) + own;
#pragma unroll
  for (int at = 0; at < BYTES; at += TEAM * 16)
    if (at + own < BYTES) copy_async(to + run * BYTES + own + at, from + at);
}

template <class Type>
inline void widen_tile(u8* squares, const u8* tile, int valid_rows) {
#pragma unroll
  for (u32 first = 0; first < TILE * HEAD / 16; first += THREADS) {
    const u32 i = first + threadIdx.x, row = i / (HEAD / 2) * 8 + i % 8;
    if (TILE * HEAD / 16 % THREADS == 0 || row < TILE)
      Type::widen(squares, tile, row, i % (HEAD / 2) / 8 * 16, int(row) < valid_rows);
  }
}

inline void share_writes() {
  if constexpr (WGMMA_ATTENTION) publish_shared();
  __syncthreads();
}

// The block's tiles take turns in it: keys, values, keys, and so on.
struct TileRing {
  const Attention& a;
  const Work& work;
  u8* memory;
  int turn = 0;

  u8* slot(int of_turn) const { return memory + u32(of_turn) % SLOTS * SLOT_BYTES; }

  void fetch(int of_turn, Kind kind) const {
    if (const int start = work.begin + of_turn / 2 * TILE; start < work.end) {
      kind == KEYS ? fetch_tile<Keys>(a, work, slot(of_turn), start, kind)
                   : fetch_tile<Values>(a, work, slot(of_turn), start, kind);
    }
    commit_copies();
  }

  void start() const {
#pragma unroll
    for (int i = 0; i < SLOTS - 1; i++) fetch(i, Kind(i % 2));
  }

  // The tile that begins with key `start`, from its `first_key` on. `own` is this thread's part of a fresh
  // token.
  template <class Type>
  const u8* next(Kind kind, int start, int first_key, float4 own) {
    u8* tile = slot(turn);
    const int fresh = work.first_position + own_line();
    const bool has_fresh = FRESH && fresh >= start && fresh < min(start + TILE, work.end);
    if (!Type::SCALED && has_fresh) Type::store(tile, fresh - start, own_element(), own);
    await_copies<SLOTS - 2>();
    share_writes();
    fetch(turn++ + SLOTS - 1, Kind((kind + SLOTS - 1) % 2));
    if constexpr (Type::SCALED && FRESH) {
      if (start + TILE > work.first_position) {  // a band's scales came as one piece, stale ones too
        Type::store(has_fresh ? tile : nullptr, fresh - start, own_element(), own);
        share_writes();
      }
    } else if constexpr (Type::SCALED && !AsRead<Type>::SCALED) {
      widen_tile<Type>(memory + SLOTS * SLOT_BYTES, tile, work.end - start);
      share_writes();
      return memory + SLOTS * SLOT_BYTES;
    }
    return tile + first_key / 8 * Type::BAND_BYTES;
  }
};
