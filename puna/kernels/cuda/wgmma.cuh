// Hopper's warpgroup matmul: c[64 x N] += a[64 x 16] b[16 x N], in f16 (bf16 if BRAIN) with f32 sums.
//
// Each of four warps holds 16 rows of c, as N / 8 results of mma_halves one after another.
#pragma once
#include "bulk.cuh"

// An operand in shared memory, made of 8 x 8 matrices that lie `k_bytes` apart along k and `mn_bytes`
// apart along its other dimension.
inline u64 describe(const void* start, u64 k_bytes, u64 mn_bytes) {
  return (shared_address(start) & 0x3ffff) >> 4 | k_bytes >> 4 << 16 | mn_bytes >> 4 << 32;
}
// Rows of 64 values, in which row r has its 16-byte piece p at p ^ (r % 8). Aligned to 1,024 bytes.
inline u64 describe_swizzled(const void* start) { return describe(start, 16, 1024) | 1ull << 62; }
inline u64 skip_bytes(u64 description, int bytes) { return description + (bytes >> 4); }

#define SUMS_4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define FIRST_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define FIRST_16 FIRST_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_32 FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FIRST_48 FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define FIRST_64 FIRST_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA_AS(type, n, operands, ...) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" operands : __VA_ARGS__)
#define WGMMA(n, operands, ...)                                                \
  if constexpr (NOW == n && BRAIN) WGMMA_AS("bf16", n, operands, __VA_ARGS__); \
  if constexpr (NOW == n && !BRAIN) WGMMA_AS("f16", n, operands, __VA_ARGS__)
#define A_AND_B "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(int(TRANSPOSED))

// With a in registers. Eight columns of b take COLUMN_BYTES; if TRANSPOSED, its rows are contiguous.
template <int N, int COLUMN_BYTES, bool TRANSPOSED = false, bool BRAIN = false>
inline void wgmma(float* c, uint4 a, u64 b) {
  constexpr int NOW = N >= 128 ? 128 : N >= 96 ? 96 : N >= 64 ? 64 : N >= 32 ? 32 : 16;
  WGMMA(16, FIRST_8 "}, {%8,%9,%10,%11}, %12, 1, 1, 1, %13;", SUMS_8(0) : A_AND_B);
  WGMMA(32, FIRST_16 "}, {%16,%17,%18,%19}, %20, 1, 1, 1, %21;", SUMS_16(0) : A_AND_B);
  WGMMA(64, FIRST_32 "}, {%32,%33,%34,%35}, %36, 1, 1, 1, %37;", SUMS_32(0) : A_AND_B);
  WGMMA(96, FIRST_48 "}, {%48,%49,%50,%51}, %52, 1, 1, 1, %53;", SUMS_32(0), SUMS_16(32) : A_AND_B);
  WGMMA(128, FIRST_64 "}, {%64,%65,%66,%67}, %68, 1, 1, 1, %69;", SUMS_32(0), SUMS_32(32) : A_AND_B);
  if constexpr (N > NOW)
    wgmma<N - NOW, COLUMN_BYTES, TRANSPOSED, BRAIN>(c + NOW / 2, a, skip_bytes(b, NOW / 8 * COLUMN_BYTES));
}

// With a in shared memory too, and N = 64. Unless it is to ADD, c is overwritten.
template <bool ADD, bool BRAIN>
inline void wgmma_shared(float* c, u64 a, u64 b) {
  constexpr int NOW = 64;
  WGMMA(64, FIRST_32 "}, %32, %33, %34, 1, 1, 0, 0;", SUMS_32(0) : "l"(a), "l"(b), "n"(int(ADD)));
}

// Runs the wgmmas that `issue` starts, to their end.
template <int COUNT, class Issue>
inline void run_wgmmas(float (&sums)[COUNT], Issue issue) {
  pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  issue();
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(sums);
}

template <int REGISTERS>
inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS>
inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
