// What the host and the kernel share. arguments.py mirrors these structures, and supplies the
// constants: the model's sizes (see shape.py) and the numbers of the kinds of phase.
#pragma once
#include "matrix.cuh"
#include "sequences.cuh"

struct Phase {
  Matrix matrix;      // attention: its data are the layer's KV pages
  const u16* input;   // [ROWS][columns]
  const float* bias;  // or null
  const float* gain;  // of the next norm; attention: of the query and the key norm, or null
  int kind;
  int index;          // attention: the layer; a filter: its round
  int workers;        // blocks that share the tiles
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

static_assert(sizeof(Arguments) == ARGUMENTS_BYTES);
