// How MMQ shares its tiles among a persistent grid, and how it finishes them.
//
// A tile is STRIPS strips of 16 rows by TOKENS tokens, and takes one turn for each unit along k. The turns of
// the first `split_tiles` tiles are cut into `split_blocks` equal runs, none of them empty. The other tiles
// go to the blocks whole, in rounds, so that blocks which share weights or activations read them together.
//
//   tile    |    0    |    1    |    2    |    3    |    4    |
//   block   |  0   |  1  |  2   |    0    |    1    |    2    |     split_tiles 2, split_blocks 3
//
// A warp with only a piece of its strip parks its sums. The last to arrive adds all the pieces in the order
// of k, so the result does not depend on who that is, and nobody waits.
//
// With experts, each tile of tokens has its own matrix. Only the device knows how many there are, so it cuts
// the tiles of the last round itself, each into at most the part's `split_blocks` equal runs.
//
// Defines: STRIPS.
#pragma once
#include "matmul.cuh"

constexpr int SUMS = TOKENS / 2;  // of one thread in one strip

struct Piece {
  int tile, begin, end;  // turns
};

struct Schedule {
  const Matmul& m;
  const Part& part;
  int turns, token_tiles, split_tiles, split_blocks;

  Schedule(const Matmul& m, const Part& part, int turns) : m(m), part(part), turns(turns) {
    token_tiles = EXPERTS ? *m.routing.tiles : m.tokens / TOKENS;
    split_tiles = EXPERTS ? tiles() % part.blocks : part.split_tiles;
    split_blocks =
        EXPERTS ? split_tiles * min(part.blocks / max(split_tiles, 1), part.split_blocks) : part.split_blocks;
  }

  int block() const { return blockIdx.x - part.first_block; }
  int strips() const { return EXPERTS ? EXPERT_STRIPS : part.strips; }
  int row_tiles() const { return ceil_div(strips(), STRIPS); }
  int tiles() const { return row_tiles() * token_tiles; }
  int token_tile(Piece piece) const { return EXPERTS ? piece.tile / row_tiles() : piece.tile % token_tiles; }
  // In the matrix or the expert; past its edge for some strips of the last tiles.
  int strip_index(Piece piece, int strip) const {
    return (EXPERTS ? piece.tile % row_tiles() : piece.tile / token_tiles) * STRIPS + strip;
  }
  int strips_before(Piece piece) const {
    return EXPERTS ? m.routing.tile_experts[token_tile(piece)] * EXPERT_STRIPS : 0;
  }
  int run_start(int of_block) const { return split_tiles * turns * of_block / split_blocks; }
  int block_with(int turn) const { return ((turn + 1) * split_blocks - 1) / (split_tiles * turns); }

  // A strip past the edge repeats the last rows, and its results are dropped.
  template <class Unit>
  const u8* first_unit(Piece piece, int strip) const {
    const size_t index = strips_before(piece) + min(strip_index(piece, strip), strips() - 1);
    return part.units + (index * turns + piece.begin) * Unit::BYTES;
  }

  template <class Work>
  void for_each_piece(Work work) const {
    const bool splits = block() < split_blocks;
    int turn = splits ? run_start(block()) : 0, whole = split_tiles + block();
    const int run_end = splits ? run_start(block() + 1) : 0;
    while (turn < run_end || whole < tiles()) {
      Piece piece{whole, 0, turns};
      if (turn < run_end) {
        piece.tile = turn / turns, piece.begin = turn % turns;
        piece.end = min(turns, piece.begin + run_end - turn);
        turn += piece.end - piece.begin;
      } else {
        whole += part.blocks;
      }
      work(piece);
    }
  }

  // A run can end in one tile after it began in another, so a block has two places to park.
  float4* parking(int of_block, int tile, int strip) const {
    const int place = 2 * (part.first_block + of_block) + (run_start(of_block) < tile * turns);
    return (float4*)m.parked + place * (SUMS / 4 * STRIPS * 32) + strip * 32 + lane_id();
  }

  // True if this warp is the last at the strip, and `sums` is now the whole.
  bool fix_up(float (&sums)[SUMS], int tile, int strip) const {
    const int first = block_with(tile * turns), last = block_with((tile + 1) * turns - 1);
    const auto ask_once = [&](auto question) {
      __syncwarp();
      const bool answer = lane_id() == 0 && question(m.arrivals + (part.first_block + first) * STRIPS + strip,
                                                     last - first + 1);
      __syncwarp();
      return __any_sync(ALL_LANES, answer);
    };
    // The first two pieces commute, so either can stay in registers while the others are added to it. Then
    // the last to arrive need not park at all, which for a large tile is worth a look.
    const bool stays = block() <= first + 1;
    if (!(TOKENS > 32 && stays && ask_once(others_arrived))) {
      float4* own = parking(block(), tile, strip);
#pragma unroll
      for (int i = 0; i < SUMS; i += 4)
        __stcg(own + i / 4 * STRIPS * 32, {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
      if (!ask_once(arrives_last)) return false;
    }

#pragma unroll
    for (float& sum : sums) sum = stays ? sum : 0;
    constexpr int TOGETHER = SUMS <= 8 ? 4 : SUMS <= 16 ? 2 : 1;  // peers whose loads fit in registers
#pragma unroll 1
    for (int peers = first; peers <= last; peers += TOGETHER) {
#pragma unroll
      for (int peer = peers; peer < peers + TOGETHER; peer++) {
        const bool wanted = peer <= last && !(stays && peer == block());
        if (TOGETHER == 1 && !wanted) continue;
        const float4* parked = parking(peer, tile, strip);
#pragma unroll
        for (int i = 0; i < SUMS; i += 4) {
          const float4 v = wanted ? __ldcg(parked + i / 4 * STRIPS * 32) : float4{};
          sums[i] += v.x, sums[i + 1] += v.y, sums[i + 2] += v.z, sums[i + 3] += v.w;
        }
      }
    }
    return true;
  }

  void finish(float (&sums)[SUMS], Piece piece, int strip) const {
    if (strip_index(piece, strip) >= strips()) return;
    if (piece.end - piece.begin < turns && !fix_up(sums, piece.tile, strip)) return;
    const int first_token = token_tile(piece) * TOKENS + lane_id() % 4 * 2;
    const int row = strip_index(piece, strip) * 16 + lane_id() / 4 * 2;
    // All the loads go before the stores, which the compiler must assume to alias them.
#pragma unroll
    for (int i = 0; i < SUMS; i += 4) {
      const float2 factors = *(const float2*)(m.token_factors + first_token + 2 * i);
      sums[i] *= factors.x, sums[i + 1] *= factors.y, sums[i + 2] *= factors.x, sums[i + 3] *= factors.y;
    }
    const float2 bias = bias_pair(m, part, strips_before(piece) * 16 + row);
#pragma unroll
    for (int i = 0; i < SUMS; i += 4) {
      const int token = first_token + 2 * i;
      const int2 to = EXPERTS ? *(const int2*)(m.routing.pairs + token) : int2{token, token + 1};
      if (!EXPERTS || to.x >= 0) finish_pair(m, part, to.x, row, sums[i], sums[i + 2], bias);
      if (!EXPERTS || to.y >= 0) finish_pair(m, part, to.y, row, sums[i + 1], sums[i + 3], bias);
    }
  }
};
