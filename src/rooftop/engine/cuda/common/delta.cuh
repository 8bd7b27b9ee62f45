// The Gated DeltaNet, for decoding and prefill alike. reference/recurrence.py states the rule.
//
// Both go token by token, since chunks would make the bits depend on where a prompt was cut. A head's columns are
// independent, so anyone may take any. Only a sum over the keys has an order: eight lanes each make a chain of 16,
// and a butterfly adds those.
#pragma once
#include "common/arithmetic.cuh"

constexpr int DELTA_SIZE = 128, TAPS = 4;  // of a head, and of the convolution
constexpr int DELTA_GROUP = DELTA_HEADS / DELTA_KEY_HEADS;
constexpr int PROJECTED = 2 * (DELTA_KEY_HEADS + DELTA_HEADS) * DELTA_SIZE, RATES = ceil_div(2 * DELTA_HEADS, 8) * 8;  // a row of each
constexpr int CHANNELS = (2 * DELTA_KEY_HEADS + DELTA_HEADS) * DELTA_SIZE;
enum { QUERY, KEY, VALUE, OUTPUT_GATE };

// What a sequence keeps of one head. Heads share queries and keys, but with a copy each they need not wait for one another.
struct HeadState {
  float4 memory[DELTA_SIZE][DELTA_SIZE / 4];  // [value][key]
  float4 past[3][TAPS][DELTA_SIZE / 4];       // the projected query, key and value, by position % TAPS
  alignas(128) int taken;                     // tokens in `memory`
};
static_assert(sizeof(HeadState) == HEAD_STATE_BYTES);

__device__ inline HeadState& head_state(const char* layer, int state, int head) {
  return const_cast<HeadState*>(reinterpret_cast<const HeadState*>(layer))[u64(state) * DELTA_HEADS + head];
}

// Where a head's vector starts among the convolution's channels, and in a row of projections.
__device__ inline int channel_of(int kind, int head) { return (kind * DELTA_KEY_HEADS + (kind < VALUE ? head / DELTA_GROUP : head)) * DELTA_SIZE; }

__device__ inline int projection_of(int kind, int head) {
  if (!INTERLEAVES) return kind < OUTPUT_GATE ? channel_of(kind, head) : CHANNELS + head * DELTA_SIZE;
  return (head / DELTA_GROUP * 2 * (1 + DELTA_GROUP) + (kind < VALUE ? kind : 2 + (kind - VALUE) * DELTA_GROUP + head % DELTA_GROUP)) * DELTA_SIZE;
}

// A layer's small tensors, as cuda/weights/operands.py lays them out.
struct DeltaVectors {
  float4 filters[CHANNELS];
  float4 gains[DELTA_SIZE / 4];
  float log_rate[DELTA_HEADS], step_bias[DELTA_HEADS];
};

// Of a vector that a warp takes, a lane has four neighbours.
__device__ inline float4 own_quad(const float* vector) { return __ldcg(reinterpret_cast<const float4*>(vector) + lane_id()); }
__device__ inline float4 times(float4 x, float factor) { return make_float4(x.x * factor, x.y * factor, x.z * factor, x.w * factor); }
__device__ inline float squares(float4 x) { return squares(make_float2(x.x, x.y)) + squares(make_float2(x.z, x.w)); }

// One query, key or value on its way from the projections, position after position.
class Convolution {
  float4 filters[4], window[TAPS] = {};
  const int kind;

  __device__ static float mixed(float4 filter, float a, float b, float c, float d) {
    return activated(fmaf(filter.w, d, fmaf(filter.z, c, fmaf(filter.y, b, filter.x * a))), false);
  }

 public:
  __device__ Convolution(const DeltaVectors& vectors, int kind, int head) : kind(kind) {
#pragma unroll
    for (int i = 0; i < 4; ++i) filters[i] = __ldg(&vectors.filters[channel_of(kind, head) + 4 * lane_id() + i]);
  }

  __device__ void push(float4 projected) { window[0] = window[1], window[1] = window[2], window[2] = window[3], window[3] = projected; }

  __device__ float4 operator()(float4 projected) {
    push(projected);
    const auto& [a, b, c, d] = window;
    const float4 x = make_float4(mixed(filters[0], a.x, b.x, c.x, d.x), mixed(filters[1], a.y, b.y, c.y, d.y), mixed(filters[2], a.z, b.z, c.z, d.z), mixed(filters[3], a.w, b.w, c.w, d.w));
    if (kind == VALUE) return x;
    constexpr float QUERY_SCALE = 0.08838834764831845f;  // 1 / sqrt(DELTA_SIZE)
    return times(x, rsqrtf(lanes_sum(squares(x)) + 1e-6f) * (kind == QUERY ? QUERY_SCALE : 1));
  }
};

__device__ inline float4& past_of(HeadState& state, int kind, int position) { return state.past[kind][position & TAPS - 1][lane_id()]; }
__device__ inline float4 recall(HeadState& state, int kind, int position) { return position < 0 ? float4{} : __ldcg(&past_of(state, kind, position)); }

// A token shrinks the memory by `decay`, and moves what it holds under its key by `beta` towards its value.
struct alignas(16) Rates {
  float decay, beta;
};

__device__ inline Rates rates_of(const float* row, const DeltaVectors& vectors, int head) {
  const int at = INTERLEAVES ? head + head / DELTA_GROUP * DELTA_GROUP : head;
  const float writing = __ldcg(row + at), x = __ldcg(row + at + (INTERLEAVES ? DELTA_GROUP : DELTA_HEADS)) + __ldg(&vectors.step_bias[head]);
  const float step = x > 20 ? x : log1pf(expf(x));
  return {expf(-expf(__ldg(&vectors.log_rate[head])) * step), sigmoid_of_log2(writing * LOG2_E)};
}

// COUNT columns of memory that meet the same keys, in the registers of eight lanes, which are APART. The l-th of those has
// the keys 4l to 4l + 3 of every 32. From one column to the next are STRIDE bytes.
template <int COUNT, int STRIDE, int APART>
class Columns {
  float4 memory[COUNT][4];

  __device__ static int quad(int i) { return 8 * i + lane_id() / APART % 8; }
  __device__ static float4* place(HeadState& state, int first, int c, int i) { return &state.memory[first][quad(i)] + c * (STRIDE / 16); }
  __device__ static float chain(float4 a, float4 b, float sum) { return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum)))); }

 public:
  // This lane's part of a query or a key.
  struct Vector {
    float4 quads[4];

    __device__ explicit Vector(const float4* whole) : quads{whole[quad(0)], whole[quad(1)], whole[quad(2)], whole[quad(3)]} {}
  };

  // A sequence's first token finds a state that was somebody else's.
  __device__ Columns(HeadState& state, int first, int position) {
#pragma unroll
    for (int i = 0; i < 4 * COUNT; ++i) memory[i / 4][i % 4] = position ? __ldcg(place(state, first, i / 4, i % 4)) : float4{};
  }

  __device__ void store(HeadState& state, int first) const {
#pragma unroll
    for (int i = 0; i < 4 * COUNT; ++i) *place(state, first, i / 4, i % 4) = memory[i / 4][i % 4];
  }

  // This lane's terms of what the memory holds under `x`.
  __device__ void chains(const Vector& x, float* terms) const {
#pragma unroll
    for (int c = 0; c < COUNT; ++c) terms[c] = chain(memory[c][3], x.quads[3], chain(memory[c][2], x.quads[2], chain(memory[c][1], x.quads[1], chain(memory[c][0], x.quads[0], 0))));
  }

  __device__ void read(const Vector& x, float (&held)[COUNT]) const {
    chains(x, held);
#pragma unroll
    for (int distance = APART; distance < 8 * APART; distance *= 2)
#pragma unroll
      for (float& sum : held) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
  }

  // `held` is what it has read for the key.
  __device__ void correct(int c, const Vector& key, float held, float value, Rates rates) {
    const float change = rates.beta * fmaf(-rates.decay, held, value);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 k = key.quads[i], kept = times(memory[c][i], rates.decay);
      memory[c][i] = make_float4(fmaf(k.x, change, kept.x), fmaf(k.y, change, kept.y), fmaf(k.z, change, kept.z), fmaf(k.w, change, kept.w));
    }
  }
};

// A head's outputs, normed and then gated, as the next product takes them.
__device__ inline uint2 gated_outputs(float4 outputs, float4 gains, float4 gates, float epsilon) {
  const float4 x = times(outputs, rms_scale(squares(outputs), DELTA_SIZE, epsilon));
  const auto gated = [](float normed, float gain, float gate) { return normed * gain * activated(gate, false); };
  return make_uint2(ptx::pack_bf16(gated(x.x, gains.x, gates.x), gated(x.y, gains.y, gates.y)), ptx::pack_bf16(gated(x.z, gains.z, gates.z), gated(x.w, gains.w, gates.w)));
}

template <int MOST_ROWS>
struct DeltaScratch {
  float4 vectors[MOST_ROWS][3][DELTA_SIZE / 4];  // the outputs take the place of the values
  Rates rates[MOST_ROWS];
};

// A few consecutive tokens of one sequence.
struct DeltaRows {
  const float *projections, *rates;  // of the first
  int position, count;
  int drafts = 0;  // the last so many leave the state as it is
};

// One block of eight warps takes a head through them. Until `await` it reads only what earlier steps have written, and
// leaves the scratch alone. store(row, four outputs of this lane) ends it.
template <int MOST_ROWS, class Await, class Sync, class Store>
__device__ inline bool recur_in_block(HeadState& state, const DeltaVectors& vectors, int head, DeltaRows rows, float epsilon, DeltaScratch<MOST_ROWS>& scratch,
                                      Await await, Sync sync, Store store) {
  static_assert(WARPS == 8 && MOST_ROWS <= 32);
  using Own = Columns<4, 4 * DELTA_SIZE, 1>;
  const int first = threadIdx.x / 8 * 4;
  Own columns(state, first, rows.position);
  // A token that missed its mask comes again. The memory has it already, so it only reads.
  const bool is_repeated = rows.position && __ldcg(&state.taken) > rows.position;
  const int warp = uniform(warp_id()), kind = min(warp, int(VALUE)), kept = rows.count - rows.drafts;
  Convolution convolution(vectors, kind, head);
#pragma unroll
  for (int back = TAPS - 1; back > 0; --back) convolution.push(recall(state, kind, rows.position - back));
  const float4 gains = __ldg(&vectors.gains[lane_id()]);
  if (!await()) return false;

  const auto projection = [&](int row, int of_kind) { return own_quad(rows.projections + row * PROJECTED + projection_of(of_kind, head)); };
  float4 gates = projection(min(warp_id(), rows.count - 1), OUTPUT_GATE);
  if (warp <= VALUE) {
#pragma unroll 1
    for (int row = 0; row < rows.count; ++row) {
      const float4 projected = projection(row, kind);
      if (row < kept) past_of(state, kind, rows.position + row) = projected;
      scratch.vectors[row][kind][lane_id()] = convolution(projected);
    }
  } else if (warp_id() == WARPS - 1 && lane_id() < rows.count) {
    scratch.rates[lane_id()] = rates_of(rows.rates + lane_id() * RATES, vectors, head);
  }
  sync();

#pragma unroll 1
  for (int row = 0; row < rows.count; ++row) {
    float4& own = scratch.vectors[row][VALUE][first / 4];
    const float values[] = {own.x, own.y, own.z, own.w};
    float held[4], outputs[4];
    if (row || !is_repeated) {
      const Own::Vector key(scratch.vectors[row][KEY]);
      columns.read(key, held);
#pragma unroll
      for (int c = 0; c < 4; ++c) columns.correct(c, key, held[c], values[c], scratch.rates[row]);
    }
    columns.read(Own::Vector(scratch.vectors[row][QUERY]), outputs);
    __syncwarp();
    if (lane_id() % 8 == 0) own = make_float4(outputs[0], outputs[1], outputs[2], outputs[3]);
    if (row + 1 == kept) columns.store(state, first);
  }
  sync();

  if (threadIdx.x == 0) state.taken = rows.position + kept;
#pragma unroll 1
  for (int row = warp; row < rows.count; row += WARPS) {
    if (row >= WARPS) gates = projection(row, OUTPUT_GATE);
    store(row, gated_outputs(scratch.vectors[row][VALUE][lane_id()], gains, gates, epsilon));
  }
  return true;
}
