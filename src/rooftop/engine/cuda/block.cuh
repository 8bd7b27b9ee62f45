// A block's threads and shared memory: WARPS computing warps, one that loads and one that signals to other blocks.
#pragma once
#include <warp.cuh>
#include "arguments.cuh"

constexpr int COMPUTE_THREADS = 32 * WARPS;
constexpr int LOADER = WARPS, SIGNALLER = WARPS + 1;
constexpr int ACTIVE_THREADS = COMPUTE_THREADS + 64;

// Registers change hands in groups of four warps, so two more warps come along only to give theirs away.
constexpr int COMPUTE_REGISTERS = 224, OTHER_REGISTERS = 56;
static_assert(THREADS == COMPUTE_THREADS + 128);

enum { START_BARRIER, MEETING_BARRIER, COMPUTE_BARRIER, OPEN_BARRIER, CLOSE_BARRIER };

constexpr int SLOT_BYTES = TILE * SLAB * 2;    // each warp multiplies one strip of it
constexpr int STAGED_BYTES = STRIP * 2 + 16;   // a row of a strip; the padding spreads rows over the banks

struct LinearScratch {
  alignas(16) char staged[WARPS][ROWS][STAGED_BYTES];
  alignas(16) float sums[WARPS][WARPS][8][TILE];  // [strip][tile of the batch][row][column]
  float scale[ROWS];
  u64 best[ROWS];
};

struct AttentionScratch {
  alignas(128) char fresh[ROWS * HEAD_WIDTH * 4];  // this step's keys and values, as a page of ROWS positions
  alignas(16) u32 queries[GROUP][HEAD_WIDTH / 2 + 4];
  alignas(16) float parts[WARPS][GROUP][PART_WIDTH];
};

struct SamplingScratch {
  u32 low[DIGITS], high[DIGITS];  // halves of a histogram; shared memory has no native 64-bit add
  u32 threshold[2];
};

struct Workbench {
  union {
    LinearScratch linear;
    AttentionScratch attention;
    SamplingScratch sampling;
    Sequence sequences[ROWS];
  };
  Step step;
  volatile bool is_late;
  bool is_leaving;  // set only while the computing warps wait for a phase
};

constexpr int SLOTS = (SHARED_BYTES - sizeof(Workbench) - 128) / (SLOT_BYTES + 16);
static_assert(SLOTS >= WARPS, "attention holds a page for each warp at once");

struct Shared : Workbench {
  alignas(128) char slots[SLOTS][SLOT_BYTES];
  u64 filled[SLOTS], drained[SLOTS], meeting;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ inline Shared& shared() { return *reinterpret_cast<Shared*>(ptx::dynamic_shared()); }
__device__ inline void compute_sync() { ptx::barrier<COMPUTE_BARRIER, COMPUTE_THREADS>(); }
__device__ inline bool compute_any(bool vote) { return ptx::barrier_any<COMPUTE_BARRIER, COMPUTE_THREADS>(vote); }
