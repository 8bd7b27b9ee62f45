// One row's choice of experts, by one warp, for decoding and prefill alike.
#pragma once
#include "common/arithmetic.cuh"
#include "common/ordered.cuh"

// Adds a shared expert whose product was a dense one. It comes last and is rounded, as it would be among the others.
__device__ inline float2 with_shared_expert(float2 sum, const float* logit, const float* product) {
  const float2 y = __ldcg(reinterpret_cast<const float2*>(product));
  return weighted_sum(sum, sigmoid_of_log2(__ldcg(logit) * LOG2_E), unpack_bf16(ptx::pack_bf16(y.x, y.y)));
}

// Lane l speaks for the experts l, l + 32 and so on. Of equal ones the first is chosen.
template <int WORDS>
class Choice {
  int lane = ptx::settled(lane_id());
  float weights[WORDS];

 public:
  u32 chosen[WORDS] = {};  // a bit for each expert
  bool saw_nan;            // in this lane

  // `sums_chosen`: the softmax is over the chosen experts, and not over all.
  // `shares`: the last expert is always among them, and is weighed by its sigmoid.
  __device__ Choice(const float* logits, int experts, int count, bool sums_chosen, bool shares) {
    experts -= shares, count -= shares;
    const float shared_logit = shares ? __ldcg(logits + experts) : 0;
    saw_nan = is_nan(shared_logit);
    u32 keys[WORDS];
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      const bool exists = 32 * i + lane < experts;
      weights[i] = exists ? __ldcg(logits + 32 * i + lane) : minus_infinity();
      keys[i] = exists ? key_of(weights[i]) : 0, saw_nan |= is_nan(weights[i]);
    }
    float top = 0;
#pragma unroll 1
    for (int round = 0; round < count; ++round) {
      u32 own = 0, own_rank = 0;
#pragma unroll
      for (int i = 0; i < WORDS; ++i)
        if (keys[i] > own) own = keys[i], own_rank = ~(32 * i + lane);
      const u32 best = __reduce_max_sync(ALL_LANES, own), expert = ~__reduce_max_sync(ALL_LANES, own == best ? own_rank : 0);
      if (round == 0) top = value_of(u64(best) << 32);
#pragma unroll
      for (int i = 0; i < WORDS; ++i) {
        chosen[i] |= expert / 32 == i ? 1u << expert % 32 : 0;
        keys[i] = expert == 32 * i + lane ? 0 : keys[i];
      }
    }
    float total = 0;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      weights[i] = ptx::exp2((weights[i] - top) * LOG2_E);
      total += !sums_chosen || chosen[i] >> lane & 1 ? weights[i] : 0;
    }
    const float scale = ptx::reciprocal(lanes_sum(total));
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      weights[i] = shares && 32 * i + lane == experts ? sigmoid_of_log2(shared_logit * LOG2_E) : weights[i] * scale;
      chosen[i] |= shares && experts / 32 == i ? 1u << experts % 32 : 0;
    }
  }

  // Calls visit(k, expert, weight) for this lane's chosen experts. k counts the row's in rising order.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
    int before = 0;
#pragma unroll
    for (int i = 0; i < WORDS; before += __popc(chosen[i++]))
      if (chosen[i] >> lane & 1) visit(before + __popc(chosen[i] & ((1u << lane) - 1)), 32 * i + lane, weights[i]);
  }
};
