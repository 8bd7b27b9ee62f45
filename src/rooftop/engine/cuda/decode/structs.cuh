// What the host and the persistent kernel share. kernel.py reads these structures, and supplies the constants.
#pragma once
#include "sampler/sequences.cuh"
#include "weights/matrix.cuh"

struct Phase {
  Matrix matrix;        // attention: its data are the layer's KV pages, and a recurrence's its states
  u16* rows;            // [STEP_ROWS][columns]: a product's input, or a mixer's output
  const float* vector;  // a product's bias or null, attention's rotary table, DeltaVectors, or the gain of the phase's own norm
  const float* gain;    // of the next norm; attention: of each query and key head, or its sinks, or null; a router: of each expert;
                        // a recurrence: where its drafts' projections are kept
  u8 op, epilogue;
  u8 index;             // the layer, or a filter's round
  u8 queue;             // its copies that may be in flight
  u32 flags;
  u16 workers;          // blocks that share the work
  u16 blanked;          // an early phase's pieces of 16 bytes, in each row, that the phase before writes
  float scale;          // of a table's row, of a product without a norm, or of the scores, with log2(e)

  // What the model never has costs the kernel nothing.
  __device__ bool has(int flag) const { return flags & flag & FLAGS; }
  __device__ bool is(int which) const { return OPS >> which & 1 && op == which; }
  __device__ bool is_product() const { return op == PRODUCT || op == HEAD; }
  __device__ bool is_sparse() const { return has(SPARSE); }
  __device__ bool sums_experts() const { return has(SUMS_EXPERTS); }
  __device__ bool borrows() const { return has(BORROWS); }
  __device__ int variant() const { return has(SECOND_VARIANT); }
};

struct Row {
  float* logits;          // where to store them, or null
  const int* pages;
  int sequence, position;
  int first_fresh;        // the sequence's first position in this step; earlier ones are in the cache
  int page[VARIANTS];     // that holds `position`
  int state;              // the sequence's recurrent one
  int depth;              // 1 for its first draft, and so on
  int source;             // for a draft head: the row whose residual is of the position before, or -1 if a page has that
};

// The plan of one step. Block 0 writes it, and every block keeps a copy.
struct Step {
  int section;            // MODEL, or the one that a drafter's step runs
  int rows;
  u32 ops;  // a bit for each that this step needs
  int drawers;
  int drafts;             // of the rows
  int tokens[STEP_ROWS];
  int drawer[STEP_ROWS];  // the rows that need more than their largest logit
  Row row[STEP_ROWS];
};

// Uploaded before a launch and read back after it.
struct Control {
  int steps_left;
  int slices;  // launches that have used up their time
  u32 fault;   // see Signaller::report
  // The run's latest step without drafts, with which those that have some are compared.
  float plain_ns;
  int plain_rows, steps_since_plain;
};

// A sequence's guesses at its next tokens. Not all of them get a row.
struct Proposal {
  int count;
  int tokens[STEP_ROWS];
  u8 kinds[STEP_ROWS];
  // While a learned drafter is at work, or else -1.
  int row;        // the sequence's first in the latest step
  int block_row;  // likewise, in the step that has left the logits of its block
};

// What drafts have gained and cost lately. It outlasts runs, and changes no result.
struct Drafting {
  u32 tries[KINDS], hits[KINDS];  // of each kind of guess
  float row_costs[STEP_ROWS];     // of a draft, as a share of a step with 1, 2, ... real rows
  float step_costs[2];            // of a step of DRAFTER and of MARKOV, likewise
  Proposal proposals[STEP_ROWS];
};

struct Arguments {
  Control* control;
  u64* arrivals;             // zero at launch: the hand-overs' counter, and a line later the bundles'
  Sequence* sequences;       // [STEP_ROWS], since each needs a row
  Step* step;
  float* residual;           // [STEP_ROWS][HIDDEN_WIDTH]
  u16* normed;               // [STEP_ROWS][HIDDEN_WIDTH]: residual times gain, still to be scaled
  u16* twin_normed;          // takes turns with it, so that one can be blanked while the other is read
  u16* further_normed[2];    // the same under other gains
  float* sum_squares;        // [2][STEP_ROWS][SUM_SQUARES_WIDTH]: of the residual, by tile, for each of the twins
  float* products;           // [STEP_ROWS][rows of the matrix]: projections, a router's logits, or a branch
  float* aside;              // likewise: a DeltaNet's rates, or a second branch
  u16* gated;                // [STEP_ROWS][columns of the next matrix]
  float* layer_embeddings;   // [STEP_ROWS][LAYERS][LAYER_EMBEDDING_WIDTH]
  float* span_parts;         // [attention items][TEAM][PART_WIDTH]
  u32* span_tickets;         // [STEP_ROWS][TEAMS], zero between phases
  float* logits;             // [STEP_ROWS][VOCABULARY]
  RowTotals* totals;         // [STEP_ROWS]
  Drafting* drafting;        // this and the next two are null without a drafter
  int* paged_tokens;         // [pages of TOKENS_VARIANT][PAGE]
  float* draft_scratch;      // [STEP_ROWS][DRAFT_SCRATCH_WIDTH]: a draft's adjusted logits and mask, or a drafter's logits
  u16* taps;                 // [STEP_ROWS][TAPS_WIDTH]
  u32* paged_outputs;        // [pages of TOKENS_VARIANT][HIDDEN_WIDTH / 2]
  const u32* stop;           // host memory
  u64* stamps;               // [steps][PHASES][MARKS][blocks], or null
  u64 timeout_ns;            // of a step
  u64 slice_ns;              // after which a launch begins no further step
  float epsilon, drafter_epsilon, clip, cap;
  int fixed_drafts;          // if not 0, a sequence gets so many whatever they gain
  int first, last;           // the phases [first, last) to run; the whole program repeats
  Phase program[PHASES];     // in the constant bank, so that no phase starts with a trip to L2
};

__device__ inline float epsilon_of(const Arguments& args, const Phase& phase) { return phase.has(OWN_EPSILON) ? args.drafter_epsilon : args.epsilon; }

__device__ inline float* sum_squares_of(const Arguments& args, const Phase& phase, int row) {
  return args.sum_squares + (phase.has(TWIN) * STEP_ROWS + row) * SUM_SQUARES_WIDTH;
}

// A launch runs either the whole program, over and over, or one phase.
__device__ inline bool repeats(const Arguments& args) { return args.last - args.first == PHASES; }
