// The persistent kernel: runs the program of phases step after step, until no sequence is live.
// The computing warps, the loader and the signaller each walk the program for themselves.
#include "decode/advance.cuh"
#include "decode/phases/bundles.cuh"
#include "decode/phases/drafter.cuh"
#include "decode/phases/linear.cuh"
#include "decode/phases/recurrence.cuh"

constexpr int ADVANCE_PHASE = 0, EMBED_PHASE = 1;

__device__ inline int workers_of(const Phase& phase) {
  const Step& step = shared().step;
  if (!(step.ops >> phase.op & 1)) return 0;
  if (phase.is(RECUR)) return min(recurrence_items(), int(gridDim.x));
  if (phase.op == ATTEND && bundle_items(phase.variant())) return gridDim.x;
  return phase.op == ATTEND ? min(attention_items(phase.variant()), int(gridDim.x)) : phase.workers;
}

__device__ inline int rank_in(const Phase& phase) { return phase.op == ATTEND || phase.is(RECUR) ? attention_rank() : product_rank(phase); }

// A step of the model goes on through a drafter's CONTEXT.
constexpr int MODEL_END = SECTION_ENDS[CONTEXT], DRAFTER_END = SECTION_ENDS[DRAFTER];
__device__ inline int first_of_step() { return step_section() == MODEL ? EMBED_PHASE : step_section() == DRAFTER ? MODEL_END : DRAFTER_END; }
__device__ inline int first_planned(const Arguments& args) { return max(args.first, first_of_step()); }
__device__ inline int end_of_planned(const Arguments& args) {
  return MOST_GUESSES ? min(args.last, step_section() == MODEL ? MODEL_END : step_section() == DRAFTER ? DRAFTER_END : PHASES) : args.last;
}

// All three roles meet twice a step. The named barrier is enough for the card, but racecheck now and
// then misses one that warps reach from different places, so an mbarrier says the same.
template <int MEETING>
__device__ inline void meet(const Arguments& args) {
  const u32 echo = ptx::shared_address(&shared().meeting);
  ptx::mbarrier_arrive(echo, 1);
  ptx::barrier<MEETING_BARRIER, ACTIVE_THREADS>();
  Deadline::from_now(args).wait([&] { return ptx::mbarrier_try_wait(echo, MEETING); });
  __syncwarp();
}

// Once block 0 has planned the step, every block takes a copy of the plan. False if there is nothing more to do.
template <bool COMPUTES = false>
__device__ inline bool begin_step(const Arguments& args) {
  if (args.last == EMBED_PHASE) return false;
  meet<0>(args);
  if (shared().is_late) return false;  // nobody waits between the two meetings, so all see the same
  if (threadIdx.x < sizeof(Step) / 8)
    reinterpret_cast<u64*>(&shared().step)[threadIdx.x] = __ldcg(reinterpret_cast<const u64*>(args.step) + threadIdx.x);
  if (COMPUTES && uniform(warp_id()) == WARPS - 1) {
    number_attention<Heads<0>>(args, *args.step);
    if (VARIANTS > 1) number_attention<Heads<VARIANTS - 1>>(args, *args.step);
  }
  meet<1>(args);
  return shared().step.rows > 0;
}

__device__ inline void load(const Arguments& args) {
  Loader loader = {};
  while (begin_step(args)) {
    if (is_fetching_lane()) {
      loader.deadline = Deadline::from_now(args);
      fence_before_fetches();
      for (int p = first_planned(args); p < end_of_planned(args); ++p) {
        const Phase& phase = args.program[p];
        if (rank_in(phase) >= workers_of(phase)) continue;
        if (phase.queue) loader.queue = min(int(phase.queue), SLOTS);
        if (phase.op == ATTEND) with_attention(phase, [&](auto attention) { attention.load_pages(loader, phase); });
        else if (phase.is_product()) load_matrix(args, loader, phase);
      }
      loader.finish();
    }
    __syncwarp();
    if (!repeats(args)) return;
  }
}

__device__ inline void hand_over(const Arguments& args) {
  Signaller signaller = {args, args.stamps, Deadline::from_now(args)};
  do {
    if (args.first == ADVANCE_PHASE) {
      if (blockIdx.x == 0) signaller.run(ADVANCE_PHASE, signaller.wait(ADVANCE_PHASE), 0, 1);
      signaller.expected += 1;
      signaller.wait(EMBED_PHASE);
    }
    if (lane_id() == 0) shared().stamps = signaller.stamps;
    if (!begin_step(args)) break;
    signaller.deadline = Deadline::from_now(args);
    for (int p = first_planned(args); p < end_of_planned(args); ++p) {
      const int rank = rank_in(args.program[p]), workers = workers_of(args.program[p]);
      // The first has waited already, for the plan.
      if (rank < workers && !signaller.run(p, p == first_of_step() || signaller.wait(p), rank, workers)) break;
      signaller.expected += workers;
    }
    if (signaller.stamps) signaller.stamps += PHASES * MARKS * gridDim.x;
  } while (repeats(args));
  if (shared().is_late) signaller.report(EMBED_PHASE);
}

__device__ inline SampledRow drawing_row(const Arguments& args, int drawer) {
  const Step& step = shared().step;
  const Row& row = step.row[step.drawer[drawer]];
  return sampled_row(args, step, args.sequences[row.sequence], step.drawer[drawer], MOST_DRAFTS ? row.depth : 0, row.position);
}

__device__ inline void sample_rows(const Arguments& args, const Phase& phase) {
  const auto row_of = [&](int i) { return drawing_row(args, i); };
  for_each_slice(shared().step.drawers, row_of, [&](const LogitSlice& slice) { sample(slice, phase.op, phase.index, shared().sampling, compute_sync); });
}

// The output layer's blocks do this last, which leaves the host the most time and takes no phase of its own.
__device__ inline void fetch_masks(const Arguments& args, const Phase& head) {
  const Step& step = shared().step;
  if (!(step.ops >> ADJUST & 1)) return;
  for (int i = blockIdx.x; i < step.drawers; i += head.workers) fetch_mask(drawing_row(args, i), compute_sync);
  regroup();
}

__device__ __forceinline__ bool run_phase(const Arguments& args, const Phase& phase, Slot& slot, Handover& handover) {
  if (phase.is_product()) {
    if (phase.sums_experts() && routes(args, phase)) route(args, phase, handover);
    if (!(shared().step.rows <= 8 ? linear<1>(args, phase, slot, handover) : linear<2>(args, phase, slot, handover))) return false;
    if (phase.op == HEAD) fetch_masks(args, phase);
    return true;
  }
  if (phase.op == ATTEND) return with_attention(phase, [&](auto attention) { return attention.run(args, phase, slot, handover); });
  if (phase.is(RECUR)) return recur(args, phase, rank_in(phase));
  if (!await_inputs()) return false;
  const Step& step = shared().step;
  if (phase.op == EMBED) embed(args, phase), clear_tables(step.drawers, [&](int i) -> RowTotals& { return args.totals[step.drawer[i]]; });
  else if (phase.is(JOIN)) join(args, phase);
  else if (phase.is(EMBED_LAYERS)) embed_for_layers(args, phase);
  else if (phase.is(SETTLE)) settle_states(args);
  else if (MOST_GUESSES && phase.op < HEAD) run_drafter_phase(args, phase);
  else sample_rows(args, phase);
  regroup();
  return true;
}

__device__ __forceinline__ void compute(const Arguments& args) {
  Slot slot;
  Handover handover = {args};
  do {
    if (args.first == ADVANCE_PHASE && blockIdx.x == 0 && advance(args)) publish_outputs();
    regroup();
    if (!begin_step<true>(args)) break;
    handover.deadline = Deadline::from_now(args), handover.pass(args.first == ADVANCE_PHASE);
    for (handover.phase = first_planned(args); handover.phase < end_of_planned(args); ++handover.phase) {
      const Phase& phase = args.program[handover.phase];
      if (rank_in(phase) < workers_of(phase)) {
        if (!run_phase(args, phase, slot, handover)) break;
        publish_outputs();
      }
      handover.pass(workers_of(phase));
    }
  } while (repeats(args));
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) engine(const __grid_constant__ Arguments args) {
  if (threadIdx.x == 32 * LOADER) {
    init_ring();
    if (EXPERTS) init_routing();
    ptx::mbarrier_init(ptx::shared_address(&shared().meeting), ACTIVE_THREADS);
    shared().is_late = shared().is_leaving = false, shared().slice_end = shared().step_start = 0, shared().step.section = MODEL;
  }
  if (HAS_LEVEL_TABLE) LevelsInTable::fill(*reinterpret_cast<LevelTable*>(ptx::dynamic_shared() + (level_table() - ptx::shared_address(&shared()))), THREADS);
  ptx::barrier<START_BARRIER, THREADS>();
  const int role = uniform(warp_id());
  if (role < WARPS) {
    if constexpr (!PORTABLE) ptx::take_registers<COMPUTE_REGISTERS>();
    compute(args);
  } else {
    if constexpr (!PORTABLE) ptx::give_up_registers<OTHER_REGISTERS>();
    if (role == SIGNALLER) hand_over(args);
    else if (role < LOADER + FETCHING_WARPS) load(args);
  }
}
