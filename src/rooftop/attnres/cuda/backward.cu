// The gradients of the mix. `reference.mix_backward` has the same formulas in PyTorch.
//
// The forward saves nothing: with the sources in registers, doing it again costs no traffic. A block takes every
// `wave`-th token, and sums the weights' gradients over them; `finish` then adds the blocks' sums in a fixed order.
#include "attend.cuh"

struct Arguments {
  Rows d_out, d_newest;  // the gradient of source i lies i * source_step bytes from the newest's
  i64 source_step;
  float* partials;  // [wave, 2 with an output norm or else 1, WIDTH]
  char *d_query, *d_norm_weight, *d_output_norm_weight;
  Inputs inputs;

  __device__ float* partials_of(i64 block) const { return partials + block * (inputs.output_norm_weight ? 2 : 1) * WIDTH; }
};

static_assert(sizeof(Arguments) == 8 * 18 + 16 * MOST_SOURCES, "as kernels.py packs them");

struct Shared {
  Tables tables;
  Score scores[96];      // of every source, and room for lanes that have none
  float sums[2][WIDTH];  // if SUMS_ON_CHIP
};

// A thread's columns of a running sum. No other thread touches them, so they need no barrier.
struct alignas(16) Summed {
  float values[RUN];
  __device__ static Summed& at(float* row, int run) { return *reinterpret_cast<Summed*>(start_of(run, row)); }
};

// Replaces the mix by its gradient, and returns this thread's part of the dot product of the two.
__device__ inline float to_gradient(const Inputs& in, Floats& mixed, const Row& d_out, float* d_gain, BlockSums& block_sums) {
  float dot = 0;
  const auto replace = [&](float& value, float gradient) { dot = fmaf(gradient, value, dot), value = gradient; };
  if (!in.output_norm_weight) {
    EACH(r, RUNS) EACH(e, RUN) replace(mixed[r][e], d_out[r][e]);
    return dot;
  }
  float sums[2] = {};
  EACH(r, RUNS) {
    const Weights gain = load_weights(in.output_norm_weight, r, in.hidden);
    EACH(e, RUN) {
      sums[0] = fmaf(mixed[r][e], mixed[r][e], sums[0]);
      sums[1] = fmaf(mixed[r][e], d_out[r].again(e, in.zeros[0]) * gain[e], sums[1]);
    }
  }
  const float sum = block_sums(sums);
  const float scale = in.inverse_rms(from_lane(0, sum), in.output_norm_eps);
  const float along = from_lane(1, sum) * in.inverse_hidden * scale * scale * scale;
  EACH(r, RUNS) {
    const Weights gain = load_weights(in.output_norm_weight + in.zeros[1], r, in.hidden);
    Summed summed = Summed::at(d_gain, r);
    EACH(e, RUN) {
      const float scaled = d_out[r].again(e, in.zeros[1]) * scale;
      summed.values[e] = fmaf(scaled, mixed[r][e], summed.values[e]);
      replace(mixed[r][e], fmaf(scaled, gain[e], -along * mixed[r][e]));
    }
    Summed::at(d_gain, r) = summed;
  }
  return dot;
}

// A source's gradient is a sum of three rows: d_mixed, the query and the source itself. These are their factors.
struct Factors { float d_mixed, query, source; };

// Lane i gets those of member i.
__device__ inline Factors factors_of(const Inputs& in, const Group& group, const Floats& d_mixed, float mixed_dot, Softmax softmax,
                                     const Score* scores, BlockSums& block_sums) {
  if constexpr (ALONE) return {1, 0, 0};
  float sums[GROUP] = {};
  EACH(i, GROUP) {
    EACH(r, RUNS) EACH(e, RUN) sums[i] = fmaf(d_mixed[r][e], group.rows[i][r].again(e, in.zeros[1]), sums[i]);
    sums[i] -= mixed_dot;  // summed in the same order, so a source with all the weight leaves exactly zero
  }
  const float lead = block_sums(sums);
  const Score score = scores[group.first + lane_id()];
  const float weight = softmax.numerator(score.value) * ptx::reciprocal(softmax.total);
  const float d_dot = weight * lead * score.inverse_rms;
  return {weight, d_dot * in.scale, -d_dot * score.value * score.inverse_rms * in.inverse_hidden};
}

__device__ inline void write_gradients(const Arguments& args, u32 token, const Group& group, const Floats& d_mixed, Factors mine, float* d_product) {
  const Inputs& in = args.inputs;
  EACH(r, RUNS) {
    const Query query = Query::load(in, r, in.zeros[2]);
    Summed summed = Summed::at(d_product, r);
    char* target = args.d_newest[token] + group.first * args.source_step;
    EACH(i, GROUP) if (group.has(in, i)) {
      const Factors of = {from_lane(i, mine.d_mixed), from_lane(i, mine.query), from_lane(i, mine.source)};
      float gradient[RUN];
      EACH(e, RUN) {
        const float v = group.rows[i][r].again(e, in.zeros[2]);
        gradient[e] = ALONE ? d_mixed[r][e] : fmaf(of.d_mixed, d_mixed[r][e], fmaf(of.query, query[e], of.source * v));
        if (!ALONE) summed.values[e] = fmaf(of.query, v, summed.values[e]);
      }
      Values::rounded(gradient).store(target, r, in.hidden);
      target += args.source_step;
    }
    Summed::at(d_product, r) = summed;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) backward(const __grid_constant__ Arguments args) {
  const Inputs& in = args.inputs;
  Shared& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared());
  BlockSums block_sums = {shared.tables};
  float* const d_product = SUMS_ON_CHIP ? shared.sums[0] : args.partials_of(blockIdx.x);  // of query * norm_weight
  float* const d_gain = d_product + WIDTH;
  EACH(r, RUNS) {
    Summed::at(d_product, r) = {};
    if (in.output_norm_weight) Summed::at(d_gain, r) = {};
  }

  for (u32 token = blockIdx.x; token < in.tokens; token += in.wave) {
    Query query[RUNS];
    Group group;
    Row d_out;
    group.fetch(in, token, 0);
    if (ALL) load(d_out, args.d_out[token], in.hidden);
    issue_before_use(in.zeros[0], group.rows);
    EACH(r, RUNS) query[r] = Query::load(in, r, in.zeros[0] & token);

    Floats mixed;
    const Softmax softmax = attend(in, token, query, group, block_sums, mixed, [&](Score score) {
      if (threadIdx.x < 2 * GROUP && threadIdx.x % 2 == 0) shared.scores[group.first + threadIdx.x / 2] = score;
    });
    if (!ALL) load(d_out, args.d_out[token], in.hidden);
    const float mixed_dot = to_gradient(in, mixed, d_out, d_gain, block_sums);
    const Floats& d_mixed = mixed;

    // Back through the groups: the last is still in registers, and the later ones are likelier to be in L2.
    while (true) {
      const Factors factors = factors_of(in, group, d_mixed, mixed_dot, softmax, shared.scores, block_sums);
      write_gradients(args, token, group, d_mixed, factors, d_product);
      if (ALL || group.first == 0) break;
      group.fetch(in, token, group.first - GROUP);
      issue_before_use(in.zeros[0], group.rows);
    }
  }

  if (SUMS_ON_CHIP) EACH(r, RUNS) {
    Summed::at(args.partials_of(blockIdx.x), r) = Summed::at(d_product, r);
    if (in.output_norm_weight) Summed::at(args.partials_of(blockIdx.x) + WIDTH, r) = Summed::at(d_gain, r);
  }
}

// A block takes 32 columns, and each of its warps a share of the partial sums.
constexpr int FINISHING_WARPS = 16;

extern "C" __global__ void __launch_bounds__(32 * FINISHING_WARPS) finish(const __grid_constant__ Arguments args) {
  const Inputs& in = args.inputs;
  auto& table = *reinterpret_cast<float2(*)[FINISHING_WARPS][32]>(ptx::dynamic_shared());
  const int column = blockIdx.x * 32 + lane_id();

  float2 sum = {};
#pragma unroll 4
  for (int block = warp_id(); block < in.wave; block += FINISHING_WARPS) {
    sum.x += args.partials_of(block)[column];
    if (in.output_norm_weight) sum.y += args.partials_of(block)[WIDTH + column];
  }
  table[warp_id()][lane_id()] = sum;
  __syncthreads();
  if (warp_id() > 0 || column >= in.hidden) return;
  EACH(w, FINISHING_WARPS - 1) sum.x += table[w + 1][lane_id()].x, sum.y += table[w + 1][lane_id()].y;

  const auto read = [&](const char* row) { return Weights{{reinterpret_cast<const Weights::Bits*>(row)[column]}}[0]; };
  const auto write = [&](char* row, float value) { reinterpret_cast<Weights::Bits*>(row)[column] = Weights::rounded({value}).bits(0); };
  write(args.d_query, sum.x * read(in.norm_weight));
  write(args.d_norm_weight, sum.x * read(in.query));
  if (in.output_norm_weight) write(args.d_output_norm_weight, sum.y);
}
