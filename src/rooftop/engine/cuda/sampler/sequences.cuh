// The sequences of a run, as the kernels keep them. structs.py reads these structures for the host.
#pragma once
#include <constants.cuh>
#include <ptx.cuh>

struct Penalties {
  float repetition, inverse_repetition, presence, frequency;
};

// Host memory, through which a slot asks for its masks. See mask.cuh.
struct MaskLine {
  u64 question;  // ticket << TOKEN_BITS | the token that the mask must follow
  u64 misses;    // steps that had no mask in time
  u64 answer;    // from the host: the ticket whose mask is ready
  u32 patience_ns;
  // Only for a sequence that drafts. Each word has a ticket too, so they may arrive in any order.
  u64 trail[TRAIL];            // the latest questions, by ticket
  u64 drafts[MASKED_DRAFTS];   // that are to follow the question's token
  u64 draft_answer;            // from the host: how many of them have their masks, and NO_MORE_MASKS
  u64 forced[TRAIL];           // from the host: the questions that the grammar leaves no choice in
};

// Only for a sequence with a bias, penalties, a constraint, a least length or top log-probs. See adjust.cuh.
struct Adjustments {
  const float* bias;  // [VOCABULARY]; this and the next are null without a bias and penalties
  u32* uses;          // USE_AS_OUTPUT for each time that a token was generated, plus 1 if it is in the prompt
  float* adjusted;    // this step's logits, after the bias, the penalties and the mask; null if none is to change
  u32* mask;          // a bit for each allowed token; this and the next two are null without a constraint
  const u32* host_mask;
  MaskLine* line;
  u64 ticket, misses;
  u64 drafted_ticket; // the last under which it had drafts
  u64 forced[TRAIL];  // as in the line
  Penalties penalties;
  int min_length;     // a shorter sequence cannot take an end token
  int top_count;
  int host_mask_words;  // from `host_mask` to that of its first draft, and so on
};

// A sequence is live while position < length.
struct Sequence {
  u64 seed;
  float* logits;              // if set: where every position's logits go
  const int* tokens;          // by position; only those from `position` on need exist
  const int* pages;           // [page][cache group]
  const int* end_tokens;
  const int* script;          // if set: the drafts by position, in place of any drafter's
  Adjustments* adjustments;   // or null
  u64* journal;               // host memory, an entry for each sampled token: log-prob << 32 | marks | token
  u64* rankings;              // host memory, MAX_TOP_LOGPROBS such entries for each
  int newest;                 // the token at length - 1
  int position;               // tokens that steps have taken
  int length;                 // tokens known
  int limit;                  // the length at which it ends
  int sampled;                // tokens sampled in this run
  int row;                    // the row of this step that yields its next token, or -1
  int drafts;                 // the rows after that one; `position` counts them only once they are accepted
  int state;                  // the recurrent one that is its own
  float inverse_temperature;  // 0: greedy
  int top_k;                  // 0: off
  float top_p;                // 1: off
  float log_min_p;            // -inf: off
  int end_token_count;
  int logprobs;               // 0, RAW_LOGPROBS or PROCESSED_LOGPROBS
};

__device__ inline bool is_end_token(const Sequence& sequence, int token) {
  bool ends = false;
#pragma unroll 1
  for (int i = 0; i < sequence.end_token_count; ++i) ends |= token == sequence.end_tokens[i];
  return ends;
}

// Written by all blocks with integer atomics, whose result does not depend on their order.
struct RowTotals {
  u64 best;                           // argmax key of the logits
  u64 drawn;                          // that of the sampled token
  u64 mass;                           // the softmax's denominator
  u64 favourite;                      // the argmax key of the adjusted logits
  u64 is_late;                        // its mask did not come in time
  u64 peaks[PEAKS];                   // this and the next are argmax keys too
  u64 ranked[MAX_TOP_LOGPROBS];
  u64 histograms[2][ROUNDS][DIGITS];  // top-k, then top-p

  // `clear_tables` does the rest, for a row that needs them.
  __device__ void clear() { best = drawn = mass = favourite = is_late = 0; }
};
