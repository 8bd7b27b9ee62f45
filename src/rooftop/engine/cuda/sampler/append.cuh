// The end of sampling: one thread reports a row's token to the host, and applies the stop test.
#pragma once
#include "sampler/adjust.cuh"

constexpr int ENDED = -1;

// A sequence that ends or reaches its limit keeps its length, and so stops being live.
// One that has missed its mask steps back instead, so that its newest token is read again, to the same bits.
// Returns the token with which a later run may go on, or ENDED.
__device__ inline int append_token(Sequence& sequence, const RowTotals& totals, const float* logits) {
  if (missed_mask(sequence)) {
    report_miss(*sequence.adjustments), clear_keys(*sequence.adjustments);
    --sequence.position;
    return sequence.newest;
  }
  const u64 best = __ldcg(&totals.best), drawn = __ldcg(&totals.drawn), mass = __ldcg(&totals.mass);
  const float top = value_of(best);
  int token = NOT_FINITE;
  float logprob = 0;
  const u64 favourite = adjusts(sequence) ? __ldcg(&sequence.adjustments->favourite) : best;
  if (is_finite(top) && is_finite(value_of(favourite))) {
    token = token_of(sequence.inverse_temperature > 0 ? drawn : favourite);
    LogSoftmax softmax = {};
    if (sequence.logprobs) {
      const float scale = sequence.inverse_temperature;  // a greedy choice is certain
      softmax = {top, 1, log_of_mass(mass)};
      if (sequence.logprobs == PROCESSED_LOGPROBS) softmax = {value_of(favourite), scale, scale > 0 ? softmax.log_mass : 0};
      logprob = softmax.of(__ldcg(reported_logits(sequence, logits) + token));
    }
    if (sequence.adjustments) close_adjustments(sequence, token, softmax);
  }
  ptx::store_to_host(sequence.journal + sequence.sampled++, journal_entry(token, logprob));

  const bool ends = token == NOT_FINITE || is_end_token(sequence, token);
  if (!ends && sequence.length + 1 < sequence.limit) sequence.newest = token, ++sequence.length;
  return ends ? ENDED : token;
}
