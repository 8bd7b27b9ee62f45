// Drafts by lookup: what followed the latest earlier occurrence of a sequence's longest suffix. reference/drafting.py states the rule.
//
// Every row leaves its token beside its KV. So the history is shared, cached and evicted with the pages, and the host has no part in it.
#pragma once
#include "decode/handover.cuh"

constexpr int NO_TOKEN = -1;
constexpr int PIECE = 16;          // tokens that a thread searches at a time
constexpr int POSITION_BITS = 28;  // a match is its length << POSITION_BITS | the position of its last token
static_assert(PAGE % PIECE == 0 && LONGEST_MATCH == 8);

__device__ inline int* paged_token(const Arguments& args, const int* pages, int position) {
  return args.paged_tokens + Heads<TOKENS_VARIANT>::page_in(pages, position / PAGE) * PAGE + position % PAGE;
}

// The tokens from `first` to `newest` are searched. A window has given the pages before them back.
struct History {
  const Arguments& args;
  const Sequence& sequence;
  const int newest, first;

  __device__ History(const Arguments& args, const Sequence& sequence, int reach)
      : args(args), sequence(sequence), newest(sequence.length - 1), first(max(Heads<TOKENS_VARIANT>::oldest_seen(newest), sequence.length - reach) / PIECE * PIECE) {}

  __device__ int operator[](int position) const { return position < first ? NO_TOKEN : position == newest ? sequence.newest : __ldcg(paged_token(args, sequence.pages, position)); }
  __device__ int pieces() const { return ceil_div(newest - first, PIECE); }

  __device__ u32 best_match(int piece, const int (&suffix)[LONGEST_MATCH]) const {
    const int start = first + piece * PIECE;
    const auto vectors = [&](int position) { return reinterpret_cast<const uint4*>(paged_token(args, sequence.pages, position)); };
    const uint4 *const before = vectors(piece ? start - LONGEST_MATCH : start), *const own = vectors(start);
    int tokens[LONGEST_MATCH + PIECE];
#pragma unroll
    for (int i = 0; i < LONGEST_MATCH + PIECE; i += 4) {
      const uint4 four = __ldcg(i < LONGEST_MATCH ? before + i / 4 : own + (i - LONGEST_MATCH) / 4);
      tokens[i] = four.x, tokens[i + 1] = four.y, tokens[i + 2] = four.z, tokens[i + 3] = four.w;
    }
    u32 best = 0;
#pragma unroll
    for (int at = 0; at < PIECE; ++at) {
      u32 length = 0;
      bool goes_on = start + at < newest;
#pragma unroll
      for (int back = 0; back < LONGEST_MATCH; ++back) length += goes_on &= (piece || back <= at) && tokens[LONGEST_MATCH + at - back] == suffix[back];
      best = max(best, length ? length << POSITION_BITS | start + at : 0);
    }
    return best;
  }

  // The copy may run into itself.
  __device__ int copied(u32 match, int ahead) const {
    const int end = match % (1 << POSITION_BITS);
    return match ? (*this)[end + 1 + ahead % (newest - end)] : NO_TOKEN;
  }
};

// Finds the best match of each sequence that has room for drafts, by all computing warps. Returns how far back each has looked.
__device__ inline int look_up(const Arguments& args) {
  AdvanceScratch& scratch = shared().advance;
  const bool searches = lane_id() < STEP_ROWS && scratch.room[lane_id()] > 0;
  const int reach = SEARCHED_TOKENS >> (32 - __clz(max(1, __popc(__ballot_sync(ALL_LANES, searches))) - 1));
  if (const int number = threadIdx.x / LONGEST_MATCH, back = threadIdx.x % LONGEST_MATCH; number < STEP_ROWS && scratch.room[number] > 0) {
    const History history(args, scratch.sequences[number], reach);
    scratch.suffixes[number][back] = history[history.newest - back], scratch.matches[number] = 0;
  }
  if (warp_id() == WARPS - 1) {
    const int pieces = searches ? History(args, scratch.sequences[lane_id()], reach).pieces() : 0, first = lanes_running_sum(pieces) - pieces;
    if (lane_id() <= STEP_ROWS) scratch.first_piece[lane_id()] = first;
  }
  compute_sync();
#pragma unroll 1
  for (int piece = threadIdx.x, number = 0; piece < scratch.first_piece[STEP_ROWS]; piece += COMPUTE_THREADS) {
    while (scratch.first_piece[number + 1] <= piece) ++number;
    const u32 match = History(args, scratch.sequences[number], reach).best_match(piece - scratch.first_piece[number], scratch.suffixes[number]);
    if (match) atomicMax(&scratch.matches[number], match);
  }
  compute_sync();
  return reach;
}
