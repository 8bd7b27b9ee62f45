// What the host and the kernel share. arguments.py mirrors these structures, and supplies the
// constants: the model's sizes (see shape.py) and the numbers of the kinds of phase.
#pragma once
#include "sampler/sequences.cuh"
#include "weights/matrix.cuh"

struct Phase {
  Matrix matrix;        // attention: its data are the layer's KV pages
  u16* rows;            // [ROWS][columns]: a product's input, or attention's output
  const float* vector;  // a product's bias or null, attention's rotary table, or the gain of the phase's own norm
  const float* gain;    // of the next norm; attention: of each query and key head, or null
  u16 kind, flags;
  u16 index;            // the layer, or a filter's round
  u16 workers;          // blocks that share the work
  float scale;          // of a table's row, of a product without a norm, or of the scores, with log2(e)

  // What the model never has costs the kernel nothing.
  __device__ bool has(int flag) const { return flags & flag & FLAGS; }
  __device__ bool is(int which) const { return KINDS >> which & 1 && kind == which; }
  __device__ bool is_sparse() const { return has(SPARSE); }
  __device__ bool borrows() const { return has(BORROWS); }
  __device__ int variant() const { return has(SECOND_VARIANT); }
};

struct Arguments {
  Control* control;
  u32* arrivals;          // zero at launch
  Step* step;
  const int* end_tokens;
  float* residual;        // [ROWS][HIDDEN_WIDTH]
  u16* normed;            // [ROWS][HIDDEN_WIDTH]: residual times gain, still to be scaled
  float* energy;          // [ROWS][ENERGY_WIDTH]: the residual's sum of squares, by tile
  float* products;        // [ROWS][rows of the matrix]: projections, a router's logits, or a branch
  u16* gated;             // [ROWS][columns of the next matrix]
  float* own;             // [ROWS][LAYERS][OWN_WIDTH]: each layer's own embedding
  float* span_parts;      // [attention items][TEAM][PART_WIDTH]
  u32* span_tickets;      // [ROWS][TEAMS], zero between phases
  float* logits;          // [ROWS][VOCABULARY]
  Tally* tallies;         // [ROWS]
  u64* journal;           // host memory, [ROWS][journal_width] by slot: log-prob << 32 | token
  const u32* stop;        // host memory
  u64* stamps;            // [steps][PHASES][MARKS][blocks], or null
  u64 patience;           // nanoseconds that a step may take
  float epsilon, clip, cap;
  int journal_width, end_token_count;
  int chunk;              // rows that one sequence may take in a step
  int first, last;        // the phases [first, last) to run; the whole program repeats
  Phase program[PHASES];  // in the constant bank, so that no phase starts with a trip to L2
};

static_assert(sizeof(Arguments) == ARGUMENTS_BYTES);

// A launch runs either the whole program, over and over, or one phase.
__device__ inline bool repeats(const Arguments& args) { return args.last - args.first == PHASES; }
