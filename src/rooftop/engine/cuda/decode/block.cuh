// A block's threads and shared memory: WARPS computing warps, one that signals to other blocks, and those that load.
#pragma once
#include <warp.cuh>
#include "common/delta.cuh"
#include "common/pages.cuh"
#include "decode/structs.cuh"
#include "sampler/sampling.cuh"

constexpr int COMPUTE_THREADS = 32 * WARPS;
constexpr int SIGNALLER = WARPS, LOADER = WARPS + 1;
constexpr int ACTIVE_THREADS = 32 * (LOADER + FETCHING_WARPS);

// On Hopper registers change hands in groups of four warps, so two more warps come along only to give theirs away.
constexpr int COMPUTE_REGISTERS = 224, OTHER_REGISTERS = 56;
static_assert(THREADS == COMPUTE_THREADS + 128 && ACTIVE_THREADS <= THREADS && SAMPLING_THREADS == COMPUTE_THREADS);

enum { START_BARRIER, MEETING_BARRIER, COMPUTE_BARRIER, VOTE_BARRIER, OPEN_BARRIER, CLOSE_BARRIER };

constexpr int STAGED_BYTES = STRIP * 2 + 16;  // a row of a strip; the padding spreads rows over the banks
constexpr int SUMMED_TILES = PORTABLE ? WARPS / 2 : WARPS;  // at a time
constexpr int EXPERT_WORDS = EXPERTS ? ceil_div(EXPERTS, 32) : 1;

struct LinearScratch {
  alignas(16) char staged[WARPS][STEP_ROWS][STAGED_BYTES];
  alignas(16) float sums[WARPS][SUMMED_TILES][8][TILE];  // [strip][tile of the batch][row][column]
  float scale[STEP_ROWS];
  u64 best[STEP_ROWS];
};

template <class H>
struct AttentionScratch {
  static constexpr int TEAM = TEAM_SIZES[H::NUMBER];  // query heads of an item
  alignas(128) char fresh[SEQUENCE_ROWS * H::WIDTH * 4];  // the sequence's keys and values of this step, laid out as a page
  alignas(16) Queries<H, TEAM> queries;
  // What each warp tells the others of its page.
  alignas(16) float tops[8][WARPS];
  alignas(16) uint4 steps[WARPS][PAGE / 16][32];  // two pairs of weights, the lane's entry, and in the first its sum of weights
};

constexpr int BUNDLE = 8 * WARPS;

template <class H>
struct BundleScratch {
  alignas(128) char fresh[sizeof(AttentionScratch<H>::fresh)];
  alignas(16) Queries<H, 8> queries[WARPS];
};

// Only a drafter's block cannot do without bundles, so nothing else may take slots from the ring for them.
template <class H>
constexpr bool HAS_BUNDLES = BLOCK_VARIANTS >> H::NUMBER & 1 || (MOST_DRAFTS && sizeof(BundleScratch<H>) <= sizeof(LinearScratch));

template <bool IS_WIDE> struct Number { using Type = u8; };
template <> struct Number<true> { using Type = u16; };
using ExpertNumber = Number<(EXPERTS > 256)>::Type;

struct Routing {
  u64 wanted, listed;  // barriers: the loader waits for a list of active experts, and it is there
  u32 turn;
  int count;
  ExpertNumber active[32 * EXPERT_WORDS];
  u32 chosen[STEP_ROWS][EXPERT_WORDS];
  float weights[STEP_ROWS][EXPERTS ? CHOSEN : 1];
};

struct AdvanceScratch {
  Sequence sequences[32];
  // The rest is of each sequence too.
  int room[STEP_ROWS];                     // the most drafts that it could have
  int suffixes[STEP_ROWS][LONGEST_MATCH];  // its last tokens, the newest first
  int first_piece[STEP_ROWS + 1];          // of its history, among those of all
  u32 matches[STEP_ROWS];
  bool is_learned[STEP_ROWS];              // its drafts are to be a learned drafter's
  float chances[STEP_ROWS][STEP_ROWS];     // that a draft is right, if those before it are
};

struct Scratch {
  union {
    LinearScratch linear;
    AttentionScratch<Heads<0>> attention;
    AttentionScratch<Heads<VARIANTS - 1>> second_attention;
    char bundles[HAS_BUNDLES<Heads<0>> ? sizeof(BundleScratch<Heads<0>>) : 1];
    char second_bundles[HAS_BUNDLES<Heads<VARIANTS - 1>> ? sizeof(BundleScratch<Heads<VARIANTS - 1>>) : 1];
    DeltaScratch<SEQUENCE_ROWS> recurrence;
    SamplingScratch sampling;
    AdvanceScratch advance;
  };
  Step step;
  u64 slice_end, step_start;  // zero until the first step
  u64* stamps;                // of this step
  int first_item[VARIANTS][STEP_ROWS + 1];  // of each row's attention
  int first_bundle[VARIANTS][STEP_ROWS + 1];  // likewise; all zero unless rows are to share their reading of the KV
  Routing routing;
  volatile bool is_late;
  bool is_leaving;  // unlike that, it changes only between two phases
};

// The table must start at a multiple of its size, and shared memory starts at most 1 KB past one.
constexpr bool HAS_LEVEL_TABLE = CODES >> NF4 & 1 && SHARED_BYTES >= 200'000 && sizeof(Scratch) + 1024 <= sizeof(LevelTable);
constexpr int RING_OFFSET = HAS_LEVEL_TABLE ? 2 * sizeof(LevelTable) : sizeof(Scratch) + 128;
constexpr int SLOTS = (SHARED_BYTES - RING_OFFSET - 8) / (SLOT_BYTES + 16);
static_assert(SLOTS >= 2, "a product holds two at once");

struct Shared : Scratch {
  alignas(128) char room_for_levels[RING_OFFSET - sizeof(Scratch)];
  alignas(128) char slots[SLOTS][SLOT_BYTES];
  u64 filled[SLOTS], drained[SLOTS], meeting;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ inline Shared& shared() { return *reinterpret_cast<Shared*>(ptx::dynamic_shared()); }
__device__ inline int rank_from_last() { return gridDim.x - 1 - blockIdx.x; }
__device__ inline int step_section() { return MOST_GUESSES ? shared().step.section : MODEL; }
__device__ inline u32 level_table() { return ptx::shared_address(shared().room_for_levels) + 0xffff & ~0xffff; }
__device__ inline void compute_sync() { ptx::aligned_barrier<COMPUTE_BARRIER, COMPUTE_THREADS>(); }
__device__ inline bool compute_any(bool vote) { return ptx::barrier_any<VOTE_BARRIER, COMPUTE_THREADS>(vote); }

// Ends code in which lanes may spin or shuffle apart. Without it the compiler would assume so of the whole loop over phases,
// and guard every branch and barrier. For the same reason the frequent phases branch on `uniform(warp_id())`.
__device__ inline void regroup() { compute_sync(); }
