// The phases that only a learned drafter has.
#pragma once
#include "common/pairing.cuh"
#include "decode/drafts/verify.cuh"
#include "decode/phases/residual.cuh"

__device__ inline auto into_taps(const Arguments& args, int row, int first_column) {
  return [taps = args.taps + row * TAPS_WIDTH + first_column](int column, u32 pair) { *reinterpret_cast<u32*>(taps + column) = pair; };
}

__device__ inline void tap(const Arguments& args, const Phase& phase) {
  for_each_pair([&](int row, int column) {
    const float2 pair = load_pair(args.residual, row * HIDDEN_WIDTH + column);
    if (column < HIDDEN) into_taps(args, row, phase.index * HIDDEN)(column, ptx::pack_bf16(pair.x, pair.y));
  });
}

// The position after those of a sequence's rows that count: not a rejected draft, nor a token that has missed its mask.
__device__ inline int end_of_counted(const Arguments& args, const Sequence& sequence) {
  if (sequence.row < 0) return sequence.position;
  return sequence.position + accepted_drafts(args, shared().step, sequence) - missed_mask(finished_row(args, shared().step, sequence, 0));
}

// A block takes one half of a row.
__device__ inline void pair(const Arguments& args, const Phase& phase) {
  const Step& step = shared().step;
  const auto pairing = pairing_of(phase.vector, HIDDEN, args.epsilon, shared().linear.scale, [] { compute_sync(); });
  const auto residual = [&](int row) { return args.residual + row * HIDDEN_WIDTH; };
#pragma unroll 1
  for (int half = blockIdx.x; half < 2 * step.rows; half += phase.workers) {
    const int row = half / 2;
    const Row& plan = step.row[row];
    if (half % 2) {
      pairing.embedding(phase.matrix, step.tokens[row], phase.scale, into_taps(args, row, 0));
      if (HIDDEN + threadIdx.x < HIDDEN_WIDTH) args.normed[row * HIDDEN_WIDTH + HIDDEN + threadIdx.x] = 0;  // as an embedding would
      continue;
    }
    if (plan.source >= 0) pairing.output(residual(plan.source), into_taps(args, row, HIDDEN));
    else pairing.recall(args.paged_outputs, plan.position ? Heads<TOKENS_VARIANT>::page_in(plan.pages, (plan.position - 1) / PAGE) : -1, into_taps(args, row, HIDDEN));
    if (step.section != MODEL || (plan.source >= 0 && plan.position % PAGE)) continue;
    const int ahead = min(end_of_counted(args, args.sequences[plan.sequence]) - plan.position, PAGE - plan.position % PAGE) - 1;
    if (ahead >= 0) pairing.leave(args.paged_outputs, plan.page[TOKENS_VARIANT], residual(row + ahead));
  }
}

// A warp takes a key and its value.
template <class H>
__device__ inline void place(const Arguments& args, const Phase& phase) {
  using Vector = HeadVector<H>;
#pragma unroll 1
  for (int i = warp_id() * phase.workers + blockIdx.x; i < shared().step.rows * H::KV; i += phase.workers * WARPS) {
    const Row& plan = shared().step.row[i / H::KV];
    const float* const projections = args.products + i / H::KV * H::projected(false);
    const int head = H::QUERIES + i % H::KV;
    Vector key, value;
    key.fetch_constants(phase.vector, phase.gain, plan.position, head), key.fetch(projections, head), value.fetch(projections, head + H::KV);
    typename Vector::Pairs keys, values;
    key.template convert<false>(projections, head, epsilon_of(args, phase), args.clip, keys), value.template convert<true>(projections, head, epsilon_of(args, phase), args.clip, values);
    Vector::store_entry(const_cast<char*>(phase.matrix.data) + H::page_offset(plan.page[H::NUMBER], i % H::KV), plan.position, keys, values);
  }
}

__device__ inline void embed_guess(const Arguments& args, const Phase& phase) {
  constexpr int COLUMNS = ceil_div(MARKOV_RANK, STRIP) * STRIP;
  for (int row = blockIdx.x; row < shared().step.rows; row += phase.workers)
    for (int column = 2 * threadIdx.x; column < COLUMNS; column += 2 * COMPUTE_THREADS) {
      const float2 pair = weight_pair(phase.matrix, shared().step.tokens[row - row % MARKOV_FOLD], column, MARKOV_RANK);
#pragma unroll
      for (int tile = 0; tile < MARKOV_FOLD; ++tile)
        *reinterpret_cast<u32*>(args.gated + (row * MARKOV_FOLD + tile) * COLUMNS + column) = tile == row % MARKOV_FOLD ? ptx::pack_bf16(pair.x, pair.y) : 0;
    }
}

// From a sequence's rows of the folded product.
__device__ inline float markov_term(const Arguments& args, int first_row, u32 logit) {
  constexpr u32 FOLDED = MARKOV_FOLD * TILE, WIDTH = ceil_div(DRAFTER_LOGITS, FOLDED) * TILE;
  return __ldcg(args.products + (first_row + logit % FOLDED / TILE) * WIDTH + logit / FOLDED * TILE + logit % TILE);
}

// With the temperature and the noise of the model's own draw, a drafter that has the model's logits is always right.
__device__ inline void guess(const Arguments& args, const Phase& phase) {
  const Step& step = shared().step;
  const auto row_of = [&](int i) {
    const Row& row = step.row[i * MARKOV_FOLD];
    return SampledRow{row.logits, args.sequences[row.sequence], args.totals[i * MARKOV_FOLD], row.position - FIRST_GUESS};
  };
  for_each_slice<DRAFTER_LOGITS>(step.rows / MARKOV_FOLD, row_of, [&](const LogitSlice& slice) {
    const float scale = slice.sequence.inverse_temperature;
    const u64 key = noise_key(slice);
    struct Logit { float value; int token; };
    const auto load = [&](int i) { return Logit{__ldcg(slice.logits + i) + (MARKOV_RANK ? markov_term(args, &slice.totals - args.totals, i) : 0), phase.vector ? int(__ldg(phase.vector + i)) : i}; };
    u64 best = 0;
    slice.for_each(load, [&](int, Logit logit) { best = max(best, argmax_key(scale > 0 ? logit.value * scale + gumbel_noise(noise_bits(key, logit.token)) : logit.value, logit.token)); }, [] {});
    best = lanes_max(best);
    if (lane_id() == 0) atomicMax(&slice.totals.drawn, best);
  });
}

__device__ inline void run_drafter_phase(const Arguments& args, const Phase& phase) {
  if (phase.is(TAP)) tap(args, phase);
  else if (phase.is(PAIR)) pair(args, phase);
  else if (phase.is(PLACE)) phase.variant() ? place<Heads<VARIANTS - 1>>(args, phase) : place<Heads<0>>(args, phase);
  else if (phase.is(EMBED_GUESS)) embed_guess(args, phase);
  else guess(args, phase);
}
