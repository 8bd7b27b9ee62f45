// What the host and the persistent kernel share. kernel.py reads these structures, and supplies the constants.
#pragma once
#include "sampler/sequences.cuh"
#include "weights/matrix.cuh"

struct Phase {
  Matrix matrix;        // attention: its data are the layer's KV pages, and a recurrence's its states
  u16* rows;            // [STEP_ROWS][columns]: a product's input, or a mixer's output
  const float* vector;  // a product's bias or null, attention's rotary table, DeltaVectors, or the gain of the phase's own norm
  const float* gain;    // of the next norm; attention: of each query and key head, or its sinks, or null; a router: of each expert
  u8 op, epilogue;
  u16 flags;
  u16 index;            // the layer, or a filter's round
  u16 workers;          // blocks that share the work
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
  int sequence, position, token;
  int first_fresh;        // the sequence's first position in this step; earlier ones are in the cache
  int page[VARIANTS];     // that holds `position`
  int state;              // the sequence's recurrent one
};

// The plan of one step. Block 0 writes it, and every block keeps a copy.
struct Step {
  int rows;
  u32 ops;  // a bit for each that this step needs
  int drawers;
  int drawer[STEP_ROWS];  // the rows that need more than their largest logit
  Row row[STEP_ROWS];
};

// Uploaded before a launch and read back after it.
struct Control {
  int steps_left;
  int slices;  // launches that have used up their time
  u32 fault;   // see Signaller::report
};

struct Arguments {
  Control* control;
  u32* arrivals;             // zero at launch
  Sequence* sequences;       // [STEP_ROWS], since each needs a row
  Step* step;
  float* residual;           // [STEP_ROWS][HIDDEN_WIDTH]
  u16* normed;               // [STEP_ROWS][HIDDEN_WIDTH]: residual times gain, still to be scaled
  u16* further_normed[2];    // the same under other gains
  float* sum_squares;        // [STEP_ROWS][SUM_SQUARES_WIDTH]: of the residual, by tile
  float* products;           // [STEP_ROWS][rows of the matrix]: projections, a router's logits, or a branch
  float* aside;              // likewise: a DeltaNet's rates, or a second branch
  u16* gated;                // [STEP_ROWS][columns of the next matrix]
  float* layer_embeddings;   // [STEP_ROWS][LAYERS][LAYER_EMBEDDING_WIDTH]
  float* span_parts;         // [attention items][TEAM][PART_WIDTH]
  u32* span_tickets;         // [STEP_ROWS][TEAMS], zero between phases
  float* logits;             // [STEP_ROWS][VOCABULARY]
  RowTotals* totals;         // [STEP_ROWS]
  const u32* stop;           // host memory
  u64* stamps;               // [steps][PHASES][MARKS][blocks], or null
  u64 timeout_ns;            // of a step
  u64 slice_ns;              // after which a launch begins no further step
  float epsilon, clip, cap;
  int first, last;           // the phases [first, last) to run; the whole program repeats
  Phase program[PHASES];     // in the constant bank, so that no phase starts with a trip to L2
};

// A launch runs either the whole program, over and over, or one phase.
__device__ inline bool repeats(const Arguments& args) { return args.last - args.first == PHASES; }
