// The hand-over from one phase's blocks to the next one's.
//
// One counter orders all phases. Only a phase's workers wait and arrive, and none of them can arrive
// before all workers of the phase before have, so the count alone says which phases are complete.
// A warp of its own, the signaller, does the waiting and the fence.
//
// That fence takes longer than many a product, so most phases start EARLY, on a count of hints that no fence guards.
// Their input was filled with NaN two phases before. So a number in it is the new one, and whoever finds a NaN waits
// for the fenced count and reads again. Results for this step are stored only after that count.
// Hints can thus change no bit. handovers.py chooses the phases.
#pragma once
#include <rooftop/stamps.cuh>
#include "decode/deadline.cuh"

constexpr int HANDOVER_THREADS = COMPUTE_THREADS + 32;
constexpr u64 ARRIVAL = 1, HINT = 1ull << 32;  // the counter's two halves
constexpr int FEW_ROWS = 4;

__device__ inline bool has_reached(u32 count, u32 expected) { return int(count - expected) >= 0; }

// The experts of many rows have too much to blank.
__device__ inline bool starts_early(const Arguments& args, const Phase& phase) {
  return phase.has(EARLY) && repeats(args) && (!phase.sums_experts() || shared().step.rows <= FEW_ROWS);
}

__device__ inline void mark(u64* stamps, int phase, int which) {
  if (lane_id() == 0) rooftop::stamp(stamps, phase * MARKS + which);
}

// The computing warps' side. False, for all of them alike, if the block is late.
// Until it returns a warp must leave the scratch memory alone: others may still be in the phase before.
__device__ inline bool await_inputs() {
  ptx::barrier<OPEN_BARRIER, HANDOVER_THREADS>();  // synccheck refuses a vote among warps that come from different places
  return !lanes_any(shared().is_leaving);
}

__device__ inline void publish_outputs() { ptx::barrier_arrive<CLOSE_BARRIER, HANDOVER_THREADS>(); }

// A phase that can start early takes the two halves of `await_inputs` from here.
struct Handover {
  const Arguments& args;
  Deadline deadline;
  int phase = 0;
  u32 expected = 0, expected_before = 0;  // arrivals of all earlier phases, and of all but the last
  bool is_early = false;                  // and still ahead of the fenced count

  __device__ void pass(int workers) { expected_before = expected, expected += workers; }

  __device__ bool before_reading() {
    is_early = starts_early(args, args.program[phase]);
    if (!is_early) return await_inputs();
    if (uniform(warp_id()) == 0) {
      const u32 hints = args.program[phase].blanked ? expected : expected_before;
      deadline.wait([&] {
        const u64 counter = ptx::load_acquire(args.arrivals);
        return has_reached(counter, expected_before) && has_reached(counter / HINT, hints);
      });
      if (args.stamps) mark(shared().stamps, phase, MARK_WORKING);
    }
    compute_sync();
    return true;
  }

  // By a whole warp. If so, the input is complete by now.
  __device__ bool must_read_again(bool saw_nan) const {
    if (!lanes_any(saw_nan)) return false;
    deadline.wait([&] { return has_reached(ptx::load_acquire(args.arrivals), expected); });
    __syncwarp();
    return true;
  }

  __device__ bool before_writing() {
    if (!is_early) return true;
    is_early = false;
    return await_inputs();
  }
};

// By one warp of each worker.
__device__ inline void blank_input(const Arguments& args, const Phase& reader, int rank, int workers) {
  const int rows = shared().step.rows;
  const bool is_of_products = reader.op == ATTEND || (reader.is_sparse() && !reader.sums_experts());
  const int pieces = reader.blanked * (reader.sums_experts() ? min(EXPERTS, rows * CHOSEN) : 1);
  const int stride = reader.is_sparse() || is_of_products ? pieces : reader.matrix.columns() / 8;
  uint4* const input = is_of_products ? reinterpret_cast<uint4*>(args.products) : reinterpret_cast<uint4*>(reader.rows);
#pragma unroll 1
  for (int first = rank * 32; first < pieces; first += workers * 32)
#pragma unroll 1
    for (int row = 0, i = min(first + lane_id(), pieces - 1); row < rows; ++row) {
      input[row * stride + i] = make_uint4(~0u, ~0u, ~0u, ~0u);
      if (reader.has(READS_NEW_NORM)) sum_squares_of(args, reader, row)[i] = __uint_as_float(~0u);
    }
}

struct Signaller {
  const Arguments& args;
  u64* stamps;
  Deadline deadline;
  u32 expected = 0;  // arrivals of all phases before the current one

  // The first late block tells the host its number and the phase.
  __device__ void report(int phase) const { atomicCAS(&args.control->fault, 0u, (blockIdx.x + 1) << 16 | phase); }

  __device__ bool wait(int phase) const {
    mark(stamps, phase, MARK_WAITING);
    const bool on_time = !shared().is_late && deadline.wait([&] { return has_reached(ptx::load_acquire(args.arrivals), expected); });
    if (!on_time) report(phase);
    return on_time;
  }

  // Lets the computing warps run the phase, unless the block is late, and then tells the other blocks.
  __device__ bool run(int phase, bool on_time, int rank, int workers) const {
    if (on_time && phase + 2 < PHASES && starts_early(args, args.program[phase + 2])) blank_input(args, args.program[phase + 2], rank, workers);
    const bool leaves = lanes_any(!on_time);
    if (leaves) shared().is_leaving = true;
    ptx::barrier<OPEN_BARRIER, HANDOVER_THREADS>();
    if (leaves) return false;
    if (stamps && !starts_early(args, args.program[phase])) mark(stamps, phase, MARK_WORKING);
    ptx::barrier<CLOSE_BARRIER, HANDOVER_THREADS>();
    mark(stamps, phase, MARK_DONE);
    if (shared().is_late) report(phase);
    else if (lane_id() == 0) ptx::add_relaxed(args.arrivals, HINT), ptx::add_release(args.arrivals, ARRIVAL);
    return true;
  }
};
