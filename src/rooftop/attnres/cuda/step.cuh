// The whole operator for one token: add, block write, scores, softmax, mix and output norm.
//
// Every load is issued before the first is used, and then two barriers lie between them and the result. Which thread
// has which column never depends on the number of tokens, and so neither does the order of a sum.
#pragma once
#include "attend.cuh"

constexpr bool EARLY_QUERY = ALL && WEIGHT_DTYPE != F32;  // else its factors do not fit beside the loads in flight

struct Arguments {
  Rows out, delta, slot;  // `delta` is added to the newest source in place, and `slot` gets a copy of that source
  float* scores;          // [sources, tokens], oldest first, if the kernel KEEPS_SCORES
  Inputs inputs;
};

__device__ inline void keep(const Arguments& args, u32 token, const Group& group, Score score) {
  const Inputs& in = args.inputs;
  const int member = thread_of_row() / 2;
  if (thread_of_row() % 2 || !group.has(in, member)) return;
  args.scores[i64(in.count() - 1 - group.first - member) * in.tokens + token] = score.value;
}

template <class Sums>
__device__ inline void step(const Arguments& args, u32 token, Sums& row_sums) {
  const Inputs& in = args.inputs;
  Row delta = {};
  Query query[RUNS];
  Group group;
  Weights gain[RUNS];
  const auto load_gain = [&] {
    if (in.output_norm_weight) EACH(r, RUNS) gain[r] = load_weights(in.output_norm_weight, r, in.hidden);
  };
  if (args.delta.data) load(delta, args.delta[token], in.hidden);
  if (EARLY_QUERY) EACH(r, RUNS) query[r] = Query::load(in, r);
  group.fetch(in, token, 0);
  if (ALONE) load_gain();
  else if (EARLY_QUERY) issue_before_use(in.zeros[0], delta, query, group.rows);
  else issue_before_use(in.zeros[0], delta, group.rows);

  Row& prefix = group.rows[0];
  if (args.delta.data) EACH(r, RUNS) {
    float sum[RUN];
    EACH(e, RUN) sum[e] = prefix[r][e] + delta[r][e];
    prefix[r] = Values::rounded(sum);
  }

  if (!EARLY_QUERY) EACH(r, RUNS) query[r] = Query::load(in, r);

  Floats mixed;
  attend(in, token, query, group, row_sums, mixed, [&](Score score) {
    if constexpr (KEEPS_SCORES) keep(args, token, group, score);
    if (ALL && !ALONE) load_gain();  // into the registers that the query has left
    if (group.first > 0) return;
    if (args.delta.data) store(in.sources[0][token], prefix, in.hidden);
    if (ALL && args.slot.data) store(args.slot[token], prefix, in.hidden);
  });
  if (!ALL) load_gain();
  if (!ALL && args.slot.data) {  // only now, since the slot may be a source of a later group
    load(prefix, in.sources[0][token], in.hidden);
    store(args.slot[token], prefix, in.hidden);
  }

  if (in.output_norm_weight) {
    float squares[1] = {};
    EACH(r, RUNS) EACH(e, RUN) squares[0] = fmaf(mixed[r][e], mixed[r][e], squares[0]);
    const float scale = in.inverse_rms(row_sums(squares), in.output_norm_eps);
    EACH(r, RUNS) EACH(e, RUN) mixed[r][e] = mixed[r][e] * scale * gain[r][e];
  }
  EACH(r, RUNS) Values::rounded(mixed[r]).store(args.out[token], r, in.hidden);
}
