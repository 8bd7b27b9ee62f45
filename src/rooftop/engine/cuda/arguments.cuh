// What the host and the kernel share. arguments.py mirrors these structures, and supplies the
// constants: the model's sizes (see shape.py) and the numbers of the kinds of phase.
#pragma once
#include <constants.cuh>
#include <ptx.cuh>

struct Phase {
  int kind;
  int index;            // attention: the layer; a filter: its round
  int columns;          // of the matrix, padded to whole strips
  int tiles;            // of the matrix, TILE rows each
  int workers;          // blocks that share the tiles
  const char* matrix;   // attention: the layer's KV pages
  const u16* input;     // [ROWS][columns]
  const float* bias;    // or null
  const float* gain;    // of the next norm; attention: of the query and the key norm, or null
};

// A slot is live while position < length.
struct Sequence {
  u64 seed;
  float* logits;              // if set: where every position's logits go, and nothing is sampled
  const int* tokens;          // by position; only those from `position` on need exist
  const int* pages;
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
  int slot, position, token;
  int first_fresh;  // the sequence's first position in this step; earlier ones are in the cache
  int page;         // that holds `position`
  int first_item;   // of this row's attention work
};

// The plan of one step. Block 0 writes it, and every block keeps a copy.
struct Step {
  int rows;
  int attention_items;
  u32 kinds;  // a bit for each kind of phase that this step needs
  int drawers;
  int drawer[ROWS];  // the rows that need more than their largest logit
  Row row[ROWS];
};

struct Arguments {
  Control* control;
  u32* arrivals;          // zero at launch
  Step* step;
  const int* end_tokens;
  const float2* rotary;   // [context][HEAD_WIDTH / 2]: cosine, sine
  float* residual;        // [ROWS][HIDDEN_WIDTH]
  u16* normed;            // [ROWS][HIDDEN_WIDTH]: residual times gain, still to be scaled
  float* energy;          // [ROWS][ENERGY_WIDTH]: the residual's sum of squares, by tile
  float* qkv;             // [ROWS][QKV_WIDTH]
  u16* attended;          // [ROWS][ATTENDED_WIDTH]
  u16* gated;             // [ROWS][GATED_WIDTH]
  float* span_parts;      // [attention items][GROUP][PART_WIDTH]
  u32* span_tickets;      // [ROWS][KV_HEADS], zero between phases
  float* logits;          // [ROWS][VOCABULARY]
  Tally* tallies;         // [ROWS]
  u64* journal;           // host memory, [ROWS][journal_width] by slot: log-prob << 32 | token
  const u32* stop;        // host memory
  u64* stamps;            // [steps][PHASES][MARKS][blocks], or null
  u64 patience;           // nanoseconds that a step may take
  float epsilon;
  float score_scale;      // log2(e) / sqrt(head size)
  int journal_width, end_token_count;
  int chunk;              // rows that one sequence may take in a step
  int first, last;        // the phases [first, last) to run; the whole program repeats
  Phase program[PHASES];  // in the constant bank, so that no phase starts with a trip to L2
};

static_assert(sizeof(Arguments) == ARGUMENTS_BYTES && sizeof(Control) == CONTROL_BYTES);
static_assert(sizeof(Step) <= STEP_BYTES && sizeof(Tally) == TALLY_BYTES);
