// The end of sampling: one thread reports a row's token to the host, and applies the stop test.
#pragma once
#include "sampler/adjust.cuh"

constexpr int ENDED = -1;

struct Outcome {
  int token;  // or NOT_FINITE
  LogSoftmax softmax;
};

// It means nothing if the row has missed its mask.
__device__ inline Outcome outcome_of(const SampledRow& row) {
  const Sequence& sequence = row.sequence;
  const u64 best = __ldcg(&row.totals.best), drawn = __ldcg(&row.totals.drawn), mass = __ldcg(&row.totals.mass);
  const u64 favourite = row.is_adjusted() ? __ldcg(&row.totals.favourite) : best;
  if (!is_finite(value_of(best)) || !is_finite(value_of(favourite))) return {NOT_FINITE};
  const float scale = sequence.inverse_temperature;
  Outcome outcome = {token_of(scale > 0 ? drawn : favourite)};
  if (sequence.logprobs) outcome.softmax = {value_of(best), 1, log_of_mass(mass)};
  if (sequence.logprobs == PROCESSED_LOGPROBS) outcome.softmax = {value_of(favourite), scale, scale > 0 ? outcome.softmax.log_mass : 0};  // a greedy choice is certain
  return outcome;
}

// A sequence that ends or reaches its limit keeps its length, and so stops being live.
// One that has missed its mask steps back instead, so that its newest token is read again, to the same bits.
// Returns the token with which a later run may go on, or ENDED.
__device__ inline int append_token(Sequence& sequence, const SampledRow& row) {
  if (missed_mask(row)) {
    report_miss(*sequence.adjustments);
    --sequence.position;
    return sequence.newest;
  }
  const Outcome outcome = outcome_of(row);
  const int token = outcome.token;
  int marks = 0;
  float logprob = 0;
  if (token != NOT_FINITE) {
    if (MOST_DRAFTS) marks = (row.is_draft() ? FROM_DRAFT : sequence.drafts) << TOKEN_BITS;
    if (sequence.logprobs) logprob = outcome.softmax.of(__ldcg(row.reported() + token));
    if (sequence.adjustments) close_adjustments(sequence, row.totals, token, outcome.softmax);
  }
  ptx::store_to_host(sequence.journal + sequence.sampled++, journal_entry(marks | token, logprob));

  const bool ends = token == NOT_FINITE || is_end_token(sequence, token);
  if (!ends && sequence.length + 1 < sequence.limit) sequence.newest = token, ++sequence.length;
  return ends ? ENDED : token;
}
