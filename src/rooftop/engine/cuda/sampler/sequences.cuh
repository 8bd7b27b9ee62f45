// The sequences of a launch, and the plan of a step. sequences.py mirrors what the host writes and reads.
#pragma once
#include <constants.cuh>
#include <ptx.cuh>

struct Penalties {
  float repetition, inverse_repetition, presence, frequency;
};

// Only for a sequence with a bias, penalties or top log-probs. See survey.cuh.
struct Survey {
  const float* bias;  // [VOCABULARY]; this and the next two are null if no logit is to change
  u32* uses;          // USE_AS_OUTPUT for each time that a token was generated, plus 1 if it is in the prompt
  float* adjusted;    // this step's logits, after the bias and the penalties
  u64* rankings;      // host memory, [steps][MAX_TOP_LOGPROBS], with entries like the journal's
  Penalties penalties;
  int top_count;
  // Ballots, which are zero between steps.
  u64 favourite;      // of the largest adjusted logit
  u64 peaks[PEAKS];
  u64 ranked[MAX_TOP_LOGPROBS];
};

// A slot is live while position < length.
struct Sequence {
  u64 seed;
  float* logits;              // if set: where every position's logits go
  const int* tokens;          // by position; only those from `position` on need exist
  const int* pages;
  const float* residual;      // if set: prefill has taken the token at `position` through all layers, to this
  Survey* survey;             // or null
  int newest;                 // the token at length - 1
  int position;               // tokens that steps have taken
  int length;                 // tokens known
  int limit;                  // the length at which it ends
  int sampled;                // tokens sampled in this launch
  int row;                    // the row of this step that yields its next token, or -1
  float inverse_temperature;  // 0: greedy
  int top_k;                  // 0: off
  float top_p;                // 1: off
  float log_min_p;            // -inf: off
  int ignore_eos;
  int wants_logprobs;
};

// Uploaded before a launch and read back after it.
struct Control {
  Sequence sequences[ROWS];
  int steps_left;
  u32 fault;  // see Signaller::report
};

// Written by all blocks with integer atomics, whose result does not depend on their order.
struct Tally {
  u64 best;                           // ballot of the largest logit
  u64 drawn;                          // ballot of the sampled token
  u64 mass;                           // the softmax's denominator
  u64 histograms[2][ROUNDS][DIGITS];  // top-k, then top-p
};

struct Row {
  float* logits;    // where to store them, or null
  const int* pages;
  const float* residual;  // if set, the step goes from it straight to the output layer
  int slot, position, token;
  int first_fresh;  // the sequence's first position in this step; earlier ones are in the cache
  int page;         // that holds `position`
};

// The plan of one step. Block 0 writes it, and every block keeps a copy.
struct Step {
  int rows;
  u32 kinds;  // a bit for each kind of phase that this step needs
  int drawers;
  int drawer[ROWS];  // the rows that need more than their largest logit
  Row row[ROWS];
};

static_assert(sizeof(Control) == CONTROL_BYTES && sizeof(Step) <= STEP_BYTES && sizeof(Tally) == TALLY_BYTES);
static_assert(sizeof(Survey) == SURVEY_BYTES);
