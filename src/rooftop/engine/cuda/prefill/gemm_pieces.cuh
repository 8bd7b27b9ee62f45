// Which block of gemm.cu computes what. gemm.py chooses among three ways to fill the card:
//
// - Whole pieces are dealt out in turn.
// - Where there are too few, blocks share a sum's segments out, and the next kernel adds their terms.
// - Where a last round would be half empty, they run a relay. All segments stand in one line, of which each cluster
//   takes an equal leg, from its end backwards. So it starts with a piece's first segments, and hands their total on
//   to the next leg, which needs it only last. So the order of the sum stays, and a wait is rare.
#pragma once
#include "prefill/gemm_stages.cuh"

// What a block does at a time.
struct Piece {
  Group rows;
  int first_tile;  // within their expert
  int first_segment, end_segment;
};

// Each set of rows has a relay of its own, and those run side by side, so that they read the same weights.
struct Leg {
  u32 first, end;  // in the line

  __device__ explicit Leg(const Arguments& args) : first(blockIdx.x / BLOCKS / args.across * args.leg), end(min(first + args.leg, args.down * args.together)) {}
  __device__ static u32 block_before(const Arguments& args) { return blockIdx.x - args.across * BLOCKS; }
};

// Clusters that run together share their weights, or read neighbouring ones. They take turns at the last rows, which may be fewer.
// Only the first of the blocks that share a sum can add its segments up, since the order is fixed.
template <class Visit>
__device__ __forceinline__ void for_each_piece(const Arguments& args, Visit visit) {
  const bool has_groups = RINGS == 1 && args.groups;
  if (has_groups) ptx::follow_previous();  // else each role waits only once it has worked out its first piece
  const u32 across = has_groups ? uniform(__ldcg(args.group_count)) : args.across;
  u32 number = blockIdx.x / BLOCKS;
  if (args.leg) number = (Leg(args).end - 1) / args.together * across + number % across;
  for (; number < across * args.shares * args.down; number += args.leg ? -args.across : gridDim.x / BLOCKS) {
    const u32 minor = has_groups ? args.down : across, outer = number / minor, inner = (number + (args.leg ? 0 : outer)) % minor, share = outer & (args.shares - 1);
    int first = share * args.together, end = min(first + args.together, args.matrix.segments());
    if (args.leg) {
      const int start = blockIdx.x / BLOCKS / minor * args.leg - outer * args.together;  // of the leg, from this piece's
      first = max(0, start), end = min(end, start + args.leg);
      if (first >= end) return;
    }
    Group rows = {0, int(inner) * args.tokens, args.rows};
    if (const Group* group = args.groups + outer; has_groups) rows = {uniform(group->expert), uniform(group->first_row), group->end_row};
    rows.end_row = uniform(min(rows.end_row, rows.first_row + args.tokens));
    const int tile = ((has_groups ? inner : outer >> __popc(args.shares - 1)) * BLOCKS + cluster_rank()) * TILES, step = share ? 1 : end - first;
#pragma unroll 1
    for (int segment = first; segment < end; segment += step) visit(Piece{rows, tile, segment, segment + step});
  }
}

template <class Visit>
__device__ inline void for_each_strip(const Arguments& args, const Piece& piece, Visit visit) {
#pragma unroll 1
  for (int segment = piece.first_segment; segment < piece.end_segment; ++segment)
#pragma unroll 1
    for (int strip = segment; strip < args.matrix.strips; strip += WARPS) visit(strip);
}

// A total that is handed on lies among the terms, in its giver's place.
__device__ inline Column baton_of(const Arguments& args, u32 block, const Piece& piece) {
  return {args.terms + (int(block) * args.tokens - piece.rows.first_row) * (TILES * TILE) + ptx::settled(threadIdx.x) / 4u * 2, TILES * TILE};
}

// A spare warp signals for the multiplying ones, since a fence among the copies takes microseconds.
enum { GIVEN_BARRIER = 1, TAKEN_BARRIER };
constexpr int RELAY_THREADS = CONSUMERS + 32;

__device__ inline void signal_batons(const Arguments& args) {
  const Leg leg(args);
  ptx::follow_previous();
  if (leg.end % args.together) {
    ptx::barrier<GIVEN_BARRIER, RELAY_THREADS>();
    if (lane_id() == 0) ptx::add_release(args.batons + blockIdx.x, 1);
  }
  if (leg.first % args.together) {
    if (u32* const baton = args.batons + Leg::block_before(args); lane_id() == 0) ptx::await_or_trap(baton), *baton = 0;
    __syncwarp(), ptx::barrier_arrive<TAKEN_BARRIER, RELAY_THREADS>();
  }
}
