// What prefill.py tells the kernels of prefill.cu.
#pragma once
#include "matrix.cuh"

constexpr int QUERY_WIDTH = KV_HEADS * GROUP * HEAD_WIDTH;

struct Row {
  int token, position, page;
};

// Some of a sequence's queries. Query q is head q % GROUP of the group, at position q / GROUP.
struct QueryTile {
  int first, end;
  int row_of_start;  // the row that position 0 would have
  int page_table;    // where the sequence's starts
};

struct Arguments {
  Matrix table;  // the embedding, if the residual is to start from it; else without data
  const Row* rows;
  const QueryTile* tiles;
  const int* page_tables;
  const float2* rotary;
  const float* gain;  // of the norm; for heads, of the query and the key norm
  float* residual;    // [rows][HIDDEN_WIDTH]
  char* normed;       // swizzled: residual times gain
  float* scale;       // [rows]
  const float* qkv;   // [rows][QKV_WIDTH]
  u32* queries;       // [rows][QUERY_WIDTH / 2]
  char* cache;        // of the layer
  char* attended;     // swizzled
  const float* logits;
  float2* softmax;    // of each row of logits: the largest, and the log of the mass
  float epsilon, score_scale;
  int row_count, capacity;
};
