// The phases that multiply up to STEP_ROWS rows by a matrix. They share one loop and differ in what they do with the sums.
//
// Block w of `workers` takes the tiles w, w + workers, ..., in batches of WARPS, and goes through a
// batch slab by slab, so that the input streams too and need not fit anywhere.
#pragma once
#include "common/epilogue.cuh"
#include "decode/phases/experts.cuh"
#include "decode/phases/multiply.cuh"
#include "decode/phases/residual.cuh"

__device__ inline int product_rank(const Phase& phase) { return phase.has(FROM_LAST) ? rank_from_last() : blockIdx.x; }

// The tiles that the workers share, and the experts whose products add up in each.
__device__ inline int tiles_of(const Phase& phase) {
  if (!phase.is_sparse()) return phase.matrix.tiles;
  return phase.sums_experts() ? ceil_div(HIDDEN, TILE) : shared().routing.count * EXPERT_TILES;
}

__device__ inline int terms_of(const Phase& phase) { return phase.sums_experts() ? shared().routing.count : 1; }

// A slot holds one tile of a slab, or two quantised ones. One thread runs this, and has 300 ns or less for each.
__device__ inline void load_matrix(const Arguments& args, Loader& loader, const Phase& phase) {
  if (!loader.on_time || (routes(args, phase) && !await_routing(loader))) return;
  const Matrix& matrix = phase.matrix;
  const int tiles = tiles_of(phase), terms = terms_of(phase), workers = phase.workers;
  const int stride = ptx::settled(workers << matrix.is_quantised()), unit_bytes = ptx::settled(matrix.unit_bytes());
  const bool stacks_experts = phase.is_sparse() && !phase.sums_experts();
  const ExpertNumber* const active = shared().routing.active;
  for (int first = product_rank(phase); first < tiles; first += WARPS * workers)
    for (int term = 0; term < terms; ++term) {
      const int end = min(tiles, first + WARPS * workers), skipped = phase.sums_experts() ? active[term] * tiles : 0;
      const char* slab = matrix.data;
      for (int strips = matrix.strips; strips > 0; strips -= WARPS, slab += matrix.slab_bytes()) {
        const u32 bytes = min(strips, WARPS) * unit_bytes;
        const auto source = [&](u32 tile) { return slab + u64(stacks_experts ? among_all_experts<EXPERT_TILES>(tile) : skipped + tile) * bytes; };
#pragma unroll 1
        for (int tile = first; tile < end; tile += stride)
          loader.load(source(tile), bytes, HAS_QUANTISED && stride > workers && tile + workers < end ? source(tile + workers) : nullptr);
      }
    }
}

__device__ inline u64 store_logit(int row, int token, float logit) {
  if (token >= VOCABULARY) return 0;
  if (float* logits = shared().step.row[row].logits) logits[token] = logit;
  return argmax_key(logit, token);
}

__device__ inline void store_result(const Arguments& args, const Phase& phase, int row, u32 column, float2 pair) {
  float* const outputs = phase.has(ASIDE) ? args.aside + row * tiles_of(phase) * TILE : args.products + row * phase.matrix.tiles * TILE;
  *reinterpret_cast<float2*>(outputs + column) = pair;
}

__device__ inline void store_result(const Arguments& args, const Phase& phase, int row, u32 column, u32 pair) {
  *reinterpret_cast<u32*>(args.gated + row * phase.matrix.tiles * TILE + column) = pair;
}

__device__ inline void store_result(const Arguments& args, const Phase& phase, int row, u32 column, u16 value) {
  int at = row * (phase.matrix.tiles * TILE / 2) + column / 2;
  if (phase.is_sparse()) at = (row * shared().routing.count + column / (EXPERT_TILES * TILE)) * EXPERT_COLUMNS + column % (EXPERT_TILES * TILE) / 2;
  args.gated[at] = value;
}

// Two outputs of a product that does not add to the residual. Returns their argmax key, if they are logits.
__device__ inline u64 store_outputs(const Arguments& args, const Phase& phase, int row, int column, float2 sums, float scale, float2 bias) {
  u64 best = 0;
  with_epilogue<EPILOGUES & ~(1 << ADD | 1 << TERM)>(phase.epilogue, [&](auto epilogue) {
    using E = decltype(epilogue);
    float2 operand = {};
    if constexpr (E::HAS_OPERAND) operand = load_pair(args.layer_embeddings, (row * LAYERS + phase.index) * LAYER_EMBEDDING_WIDTH + column);
    const auto result = E::apply(sums, scale, bias, operand, {GELU, CAPS ? args.cap : 0});
    if constexpr (E::KIND == LOGITS) best = max(store_logit(row, column, result.x), store_logit(row, column + 1, result.y));
    else store_result(args, phase, row, column, result);
  });
  return best;
}

// HALVES is 1 for up to eight rows, which need half the arithmetic, and else 2.
template <int HALVES>
__device__ inline bool linear(const Arguments& args, const Phase& phase, Slot& slot, Handover& handover) {
  LinearScratch& scratch = shared().linear;
  const int workers = phase.workers, rows = shared().step.rows, warp = uniform(warp_id());
  const bool adds_to_residual = phase.epilogue == ADD;
  const bool routes_later = phase.is_sparse() && !phase.sums_experts();
  const int terms = terms_of(phase);
  Input<HALVES> input(phase.rows, phase.sums_experts() ? terms * EXPERT_COLUMNS : phase.matrix.columns(), rows);
  const auto own_tiles = [&] { return ceil_div(tiles_of(phase) - product_rank(phase), workers); };
  int tiles_left = ptx::settled(routes_later ? 0 : own_tiles());
  int column = ptx::settled((product_rank(phase) + own_tile() * workers) * TILE + lane_id() % 4 * 2);
  if (!handover.before_reading()) return false;

  input.fill(0);
  if (routes_later) route(args, phase, handover), tiles_left = own_tiles();
  if (!adds_to_residual && warp < rows) {
    float sum_squares[HALVES] = {};
    const auto read = [&] {
#pragma unroll
      for (int half = 0; half < HALVES && !phase.has(UNNORMED); ++half) sum_squares[half] = load_sum_squares(args, phase, min(half * 8 + warp, rows - 1));
    };
    read();
    if (handover.must_read_again(is_nan(sum_squares[0] + sum_squares[HALVES - 1]))) read();
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      const float scale = phase.has(UNNORMED) ? phase.scale : rms_scale(sum_squares[half], HIDDEN, epsilon_of(args, phase));
      if (lane_id() == 0) scratch.scale[half * 8 + warp_id()] = scale, scratch.best[half * 8 + warp_id()] = 0;
    }
  }

  u64 best[HALVES] = {};
  for (; tiles_left > 0; tiles_left -= WARPS, column += WARPS * workers * TILE) {
    const int tiles = min(tiles_left, WARPS);
    const bool has_tile = warp >= WARPS - tiles;
    const bool alternates = HALVES == 1 && phase.sums_experts() && tiles <= SUMMED_TILES / 2;  // which saves a barrier for each expert

    // Asked for now, needed after the product.
    float2 bias = {}, gain = {}, y[HALVES] = {};
    if (has_tile && phase.vector && !(EXPERT_BIASES && phase.sums_experts())) bias = load_pair(phase.vector, EXPERT_BIASES && phase.is_sparse() ? among_all_experts<EXPERT_TILES * TILE>(column) : column);
    if (has_tile && adds_to_residual) {
      gain = load_pair(phase.gain, column);
#pragma unroll
      for (int half = 0; half < HALVES; ++half)
        if (const int row = half * 8 + lane_id() / 4; row < rows && !phase.has(RESTARTS)) y[half] = load_pair(args.residual, row * HIDDEN_WIDTH + column);
    }

    int taken[HALVES] = {};
#pragma unroll 1
    for (int term = 0; term < terms; term += 1 + PAIRS_EXPERTS) {
      const bool has_two = PAIRS_EXPERTS && term + 1 < terms;
      float sums[PAIRS][HALVES][4] = {};
      if (EXPERT_BIASES && phase.sums_experts() && has_tile) bias = load_pair(phase.vector, shared().routing.active[term] * tiles_of(phase) * TILE + column);
      phase.matrix.with_format([&](auto format) {
        using F = decltype(format);
        if (has_two && warp >= WARPS / 2) skip_tiles<F>(tiles, slot, handover.deadline);
        multiply<F>(phase.matrix, tiles_left, has_two ? warp_id() % (WARPS / 2) : warp_id(), input, term * EXPERT_COLUMNS, slot, handover, sums);
        if (has_two && warp < WARPS / 2) skip_tiles<F>(tiles, slot, handover.deadline);
      });
#pragma unroll
      for (int half = 0; half < HALVES; ++half) {
        float2 of_first = {};
        const float2 total = add_segments(sums, half, tiles, rows - half * 8, alternates ? (term >> PAIRS_EXPERTS) % 2 * SUMMED_TILES / 2 : 0,
                                          adds_to_residual && !phase.sums_experts() ? added(y[half], bias) : float2{},
                                          [&](float2& so_far) { if (has_two) of_first = so_far, so_far = {}; });
        const int row = half * 8 + lane_id() / 4;
        const auto take = [&](int number, float2 sum) { take_if_chosen(row, number, unpack_bf16(Epilogue<TERM>::apply(sum, 1, bias, {}, {})), y[half], taken[half]); };
        if (!phase.sums_experts()) y[half] = total;
        else if (has_tile && row < rows) {
          if (has_two) take(term, of_first);
          take(term + has_two, total);
        }
        if (half + 1 < HALVES || (term + 1 + has_two < terms && !alternates) || tiles_left > WARPS) compute_sync();  // before the sums are overwritten
      }
    }

    if (!handover.before_writing()) return false;
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      const int row = half * 8 + lane_id() / 4;
      const bool live = has_tile && row < rows;
      if (SHARES_ASIDE && phase.sums_experts() && live)
        y[half] = with_shared_expert(y[half], args.products + row * ROUTER_WIDTH + EXPERTS, args.aside + row * tiles_of(phase) * TILE + column);
      if (adds_to_residual) store_residual(args, phase, live, row, column, y[half], gain);
      else if (live) best[half] = max(best[half], store_outputs(args, phase, row, column, y[half], scratch.scale[row], bias));
    }
  }

  if (routes_later) {  // the active experts may have left this block no tile
    ptx::wait_copies();
    return handover.before_writing();
  }
  if (phase.op == HEAD) {
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      const u64 of_row = lanes_max<4>(best[half]);
      if (lane_id() % 4 == 0 && of_row) atomicMax(&scratch.best[half * 8 + lane_id() / 4], of_row);
    }
    compute_sync();
    if (threadIdx.x < rows) atomicMax(&args.totals[threadIdx.x].best, scratch.best[threadIdx.x]);
  }
  return true;
}
