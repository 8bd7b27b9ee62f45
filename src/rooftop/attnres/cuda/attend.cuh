// The softmax over one token's sources and their weighted sum, which the forward and the backward share.
//
// GROUP sources at a time sit in registers from their scoring to their mixing, so each is read once. If they are ALL of
// the sources, every loop over groups folds away. If not, the softmax is carried from group to group.
#pragma once
#include "sums.cuh"

constexpr int MOST_SOURCES = ALL ? GROUP : 65;
constexpr bool ALONE = MOST_SOURCES == 1;  // whose weight is 1 whatever its score
static_assert(2 * GROUP <= 32, "a lane for each sum");

struct Inputs {
  const char *query, *norm_weight, *output_norm_weight;
  int hidden, source_count;
  u32 tokens;
  u32 wave;      // the blocks of the backward
  u32 zeros[3];  // for `Run::again` and `issue_before_use`
  float inverse_hidden, eps, output_norm_eps;
  float scale;  // of the scores
  Rows sources[MOST_SOURCES];  // newest first

  __device__ int count() const { return ALL ? GROUP : source_count; }
  __device__ float inverse_rms(float squares, float epsilon) const { return ptx::reciprocal_root(fmaf(squares, inverse_hidden, epsilon)); }
};

struct Group {
  Row rows[GROUP];  // zeros past the last source
  int first;

  __device__ bool has(const Inputs& in, int member) const { return member < GROUP && first + member < in.count(); }

  __device__ void fetch(const Inputs& in, u32 token, int from) {
    first = from;
    EACH(i, GROUP) {
      if (i == 0 || has(in, i)) load(rows[i], in.sources[first + i][token], in.hidden);
      else EACH(r, RUNS) rows[i][r] = {};
    }
  }
};

// The two factors of the query, which are multiplied only once the sources' loads are under way.
struct Query {
  Weights query, norm_weight;

  __device__ static Query load(const Inputs& in, int run, u32 zero = 0) {
    if constexpr (ALONE) return {};
    else return {load_weights(in.query + zero, run, in.hidden), load_weights(in.norm_weight + zero, run, in.hidden)};
  }

  __device__ float operator[](int e) const { return query[e] * norm_weight[e]; }
};

struct Score { float value, inverse_rms; };

// Lanes 2i and 2i + 1 get the score of member i.
template <class Sums>
__device__ inline Score score(const Inputs& in, const Group& group, const Floats& query, Sums& row_sums) {
  float sums[2 * GROUP] = {};
  EACH(i, GROUP) EACH(r, RUNS) EACH(e, RUN) {
    const float v = group.rows[i][r][e];
    sums[2 * i] = fmaf(v, query[r][e], sums[2 * i]);
    sums[2 * i + 1] = fmaf(v, v, sums[2 * i + 1]);
  }
  const float sum = row_sums(sums);
  const float dot = from_lane(lane_id() & ~1, sum) * in.scale, inverse_rms = in.inverse_rms(from_lane(lane_id() | 1, sum), in.eps);
  return {group.has(in, lane_id() / 2) ? dot * inverse_rms : minus_infinity(), inverse_rms};
}

struct Softmax {
  float peak, total;
  __device__ float numerator(float score) const { return ptx::exp2((score - peak) * LOG2_E); }
};

// `group` comes in as the first, and goes out as the last. `on_score` sees each group's scores.
template <class Sums, class OnScore>
__device__ inline Softmax attend(const Inputs& in, u32 token, const Query (&factors)[RUNS], Group& group, Sums& row_sums,
                                 Floats& mixed, OnScore on_score) {
  if constexpr (ALONE) {
    EACH(r, RUNS) EACH(e, RUN) mixed[r][e] = group.rows[0][r][e];
    on_score({0, 0});
    return {0, 1};
  }
  Floats query;
  EACH(r, RUNS) EACH(e, RUN) query[r][e] = factors[r][e], mixed[r][e] = 0;

  Softmax softmax = {minus_infinity(), 0};
  while (true) {
    const Score mine = score(in, group, query, row_sums);
    on_score(mine);

    const float earlier_peak = softmax.peak;
    softmax.peak = max(earlier_peak, lanes_max(mine.value));
    if constexpr (!ALL) {
      const float decay = softmax.numerator(earlier_peak);
      softmax.total *= decay;
      EACH(r, RUNS) EACH(e, RUN) mixed[r][e] *= decay;
    }
    const float numerator = softmax.numerator(mine.value);
    EACH(i, GROUP) {
      const float weight = from_lane(2 * i, numerator);
      softmax.total += weight;
      EACH(r, RUNS) EACH(e, RUN) mixed[r][e] = fmaf(weight, group.rows[i][r].again(e, in.zeros[0]), mixed[r][e]);
    }
    if (ALL || group.first + GROUP >= in.count()) break;
    group.fetch(in, token, group.first + GROUP);
    issue_before_use(in.zeros[0], group.rows);
  }
  const float share = ptx::reciprocal(softmax.total);
  EACH(r, RUNS) EACH(e, RUN) mixed[r][e] *= share;
  return softmax;
}
