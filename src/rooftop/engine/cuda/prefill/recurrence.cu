// The Gated DeltaNet in a pass. A decoding row takes one kernel, as in the persistent one.
//
// A prompt's tokens must go one after another, so all that need not is moved out of that loop: `convolve` comes before
// the `scan`, and `gate_outputs` after it.
#include "common/delta.cuh"
#include "prefill/tiles.cuh"
#include "sampler/sequences.cuh"

// The consecutive rows of one prompt. A list of them is in the order of their rows, and ends in some that have none.
struct Chunk {
  int row, count, position, state;
  int snapshot, saved_rows;  // that state gets this one after so many of the rows; 0: none
};

struct Arguments {
  const PassRow* rows;
  const Sequence* sequences;  // of the decoding rows
  const int* decoders;
  const Chunk* chunks;
  const float* products;  // [rows][PROJECTED]
  const float* aside;     // [rows][RATES]
  const float* vectors;
  char* states;           // of the layer
  char* convolved;        // a ConvolvedRow for each
  char* gated;            // swizzled
  float epsilon;
  int row_count, chunk_count, capacity;
};

struct ConvolvedRow {
  float channels[CHANNELS];  // the scan's outputs take the place of the values
  Rates rates[DELTA_HEADS];
};
static_assert(sizeof(ConvolvedRow) == CONVOLVED_BYTES);

__device__ inline ConvolvedRow& convolved(const Arguments& args, int row) { return reinterpret_cast<ConvolvedRow*>(args.convolved)[row]; }
__device__ inline const DeltaVectors& vectors_of(const Arguments& args) { return *reinterpret_cast<const DeltaVectors*>(args.vectors); }
__device__ inline float4 projection(const Arguments& args, int row, int kind, int head) { return own_quad(args.products + u64(row) * PROJECTED + projection_of(kind, head)); }

__device__ inline void store_gated(const Arguments& args, int row, int head, uint2 outputs) {
  *reinterpret_cast<uint2*>(args.gated + swizzled_offset(row, head * DELTA_SIZE + 4 * lane_id(), args.capacity)) = outputs;
}

// Up to TAPS - 1 rows before the chunk's first, which its state remembers.
__device__ inline float4 projection_in(const Arguments& args, const Chunk& chunk, int row, int kind, int head) {
  return row >= 0 ? projection(args, chunk.row + row, kind, head) : recall(head_state(args.states, chunk.state, head), kind, chunk.position + row);
}

// A block to a head of a row.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 2) recur_decoders(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  const int row = blockIdx.x / DELTA_HEADS, head = blockIdx.x % DELTA_HEADS;
  if (row >= *args.decoders || args.rows[row].position == NO_POSITION) return;
  const DeltaRows rows = {args.products + u64(row) * PROJECTED, args.aside + row * RATES, args.rows[row].position, 1};
  recur_in_block(head_state(args.states, args.sequences[row].state, head), vectors_of(args), head, rows, args.epsilon, *reinterpret_cast<DeltaScratch<1>*>(ptx::dynamic_shared()),
                 [] { return true; }, [] { __syncthreads(); }, [&](int, uint2 outputs) { store_gated(args, row, head, outputs); });
}

// A warp takes one vector through CONVOLVED_ROWS rows, so that it loads most of them only once.
extern "C" __global__ void __launch_bounds__(32 * WARPS) convolve(const __grid_constant__ Arguments args) {
  ptx::await_previous();  // if invited, the scan's blocks would crowd onto the first multiprocessors to fall free
  constexpr int VECTORS = CHANNELS / DELTA_SIZE;
  const int number = blockIdx.x * WARPS + warp_id(), vector = number % VECTORS, first = number / VECTORS * CONVOLVED_ROWS;
  const int kind = min(vector / DELTA_KEY_HEADS, int(VALUE)), head = (vector - kind * DELTA_KEY_HEADS) * (kind == VALUE ? 1 : DELTA_GROUP);
  int ended = 0;
  for (int i = 0; i < args.chunk_count; i += 32) {
    const Chunk* const chunk = args.chunks + i + lane_id();
    ended += __popc(__ballot_sync(ALL_LANES, i + lane_id() < args.chunk_count && chunk->count && chunk->row + chunk->count <= first));
  }
  Convolution convolution(vectors_of(args), kind, head);
#pragma unroll 1
  for (int i = ended; i < args.chunk_count; ++i) {
    const Chunk chunk = args.chunks[i];
    const int begin = max(first - chunk.row, 0), end = min(first + CONVOLVED_ROWS - chunk.row, chunk.count);
    if (begin >= end) return;
    float4 projections[CONVOLVED_ROWS];
#pragma unroll
    for (int j = 0; j < CONVOLVED_ROWS; ++j) projections[j] = projection(args, chunk.row + min(begin + j, end - 1), kind, head);
#pragma unroll
    for (int back = TAPS - 1; back > 0; --back) convolution.push(projection_in(args, chunk, begin - back, kind, head));
#pragma unroll
    for (int j = 0; j < CONVOLVED_ROWS; ++j)
      if (begin + j < end) reinterpret_cast<float4*>(convolved(args, chunk.row + begin + j).channels + vector * DELTA_SIZE)[lane_id()] = convolution(projections[j]);
    if (const int row = chunk.row + begin + lane_id(); kind == VALUE && begin + lane_id() < end)
      convolved(args, row).rates[head] = rates_of(args.aside + row * RATES, vectors_of(args), head);
  }
}

// The scan is bound by its multiply-adds, as long as little else is issued. So a lane takes one column of several heads,
// which share their queries and keys, and four neighbouring lanes load the same parts of those.
using Scanned = Columns<SCANNED_HEADS, sizeof(HeadState), 4>;
constexpr int SCANNING_THREADS = 8 * SCANNED_COLUMNS;

struct StagedRow {
  float4 query[DELTA_SIZE / 4], key[DELTA_SIZE / 4];
  alignas(16) float values[SCANNED_HEADS][SCANNED_COLUMNS];
  Rates rates[SCANNED_HEADS];
};

struct alignas(16) Terms { float of_head[4]; };

struct ScanScratch {
  StagedRow stages[2][STAGED_ROWS];
  Terms terms[STAGED_ROWS][SCANNING_THREADS + 4];  // of the outputs; the padding spreads rows over the banks
};
static_assert(sizeof(ScanScratch) == SCAN_SHARED_BYTES && sizeof(StagedRow) <= 16 * SCANNING_THREADS);

// Some columns of some heads, on their way through a chunk's rows.
struct Scan {
  const Arguments& args;
  const int head, first_column;

  __device__ static ScanScratch& scratch() { return *reinterpret_cast<ScanScratch*>(ptx::dynamic_shared()); }
  __device__ static int own_column() { return warp_id() * 4 + lane_id() % 4; }

  // A thread copies the same 16 bytes of every row. Returns where those are among its floats.
  __device__ int staged_source() const {
    const int at = 4 * threadIdx.x, value = at - 2 * DELTA_SIZE, rate = value - SCANNED_HEADS * SCANNED_COLUMNS;
    if (value < 0) return channel_of(at / DELTA_SIZE, head) + at % DELTA_SIZE;
    return rate < 0 ? channel_of(VALUE, head + value / SCANNED_COLUMNS) + first_column + value % SCANNED_COLUMNS : CHANNELS + 4 * head + rate;
  }

  __device__ void ask_for(int first, int end, int stage, int source) const {
    const float* const own = convolved(args, first).channels + source;
    const int count = threadIdx.x < sizeof(StagedRow) / 16 ? end - first : 0;
#pragma unroll
    for (int i = 0; i < STAGED_ROWS; ++i)
      if (i < count) ptx::copy_async(ptx::shared_address(&scratch().stages[stage][i]) + 16 * threadIdx.x, own + i * (CONVOLVED_BYTES / 4));
  }

  // What a row writes to the memory.
  struct Token {
    Scanned::Vector key;
    float values[SCANNED_HEADS];
    Rates rates[SCANNED_HEADS];

    __device__ explicit Token(const StagedRow& row) : key(row.key) {
#pragma unroll
      for (int c = 0; c < SCANNED_HEADS; ++c) values[c] = row.values[c][own_column()], rates[c] = row.rates[c];
    }
  };

  // A warp may be alone on its scheduler. So a token's query goes with the next one's key, whose butterfly it hides.
  __device__ static void take(Scanned& columns, const StagedRow* rows, int count) {
    Token token(rows[0]);
    float held[SCANNED_HEADS];
    columns.read(token.key, held);
#pragma unroll 4
    for (int i = 0; i < count; ++i) {
      const Token next(rows[min(i + 1, count - 1)]);
      const Scanned::Vector query(rows[i].query);
#pragma unroll
      for (int c = 0; c < SCANNED_HEADS; ++c) columns.correct(c, token.key, held[c], token.values[c], token.rates[c]);
      Terms terms = {};
      columns.read(next.key, held), columns.chains(query, terms.of_head);
      scratch().terms[i][threadIdx.x] = terms, token = next;
    }
  }

  // Nothing waits for an output, so its butterfly is left until a lane can do a whole one.
  __device__ void store_outputs(int first, int count) const {
    __syncwarp();
#pragma unroll
    for (int done = 0; done < STAGED_ROWS; done += 8) {
      const int row = done + lane_id() / 4;
      if (row >= count) continue;
      const Terms* const terms = &scratch().terms[row][32 * warp_id() + lane_id() % 4];
#pragma unroll
      for (int c = 0; c < SCANNED_HEADS; ++c) {
        const auto two = [&](int lane) { return terms[4 * lane].of_head[c] + terms[4 * lane + 4].of_head[c]; };
        convolved(args, first + row).channels[channel_of(VALUE, head + c) + first_column + own_column()] = (two(0) + two(2)) + (two(4) + two(6));
      }
    }
  }

  // While it works on STAGED_ROWS of the rows [begin, end), the next are on their way.
  __device__ void run(Scanned& columns, int begin, int end) const {
    const int source = staged_source();
    __syncthreads();
    ask_for(begin, end, 0, source);
#pragma unroll 1
    for (int first = begin, stage = 0; first < end; first += STAGED_ROWS, stage ^= 1) {
      ptx::wait_copies(), __syncthreads();
      ask_for(first + STAGED_ROWS, end, stage ^ 1, source);
      const int count = min(STAGED_ROWS, end - first);
      take(columns, scratch().stages[stage], count), store_outputs(first, count);
    }
  }
};

// A block to SCANNED_COLUMNS of SCANNED_HEADS of a chunk. With Qwen's 16 keys, a single prompt makes 128 blocks.
extern "C" __global__ void __launch_bounds__(SCANNING_THREADS, 1) scan(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  constexpr int PARTS = DELTA_SIZE / SCANNED_COLUMNS, TEAMS = DELTA_HEADS / SCANNED_HEADS;
  const Chunk chunk = args.chunks[blockIdx.x / (PARTS * TEAMS)];
  const int head = blockIdx.x / PARTS % TEAMS * SCANNED_HEADS, part = blockIdx.x % PARTS;
  if (chunk.count == 0) return;
  const Scan scan = {args, head, part * SCANNED_COLUMNS};
  const int column = scan.first_column + scan.own_column();
  Scanned columns(head_state(args.states, chunk.state, head), column, chunk.position);
#pragma unroll 1
  for (int done = 0; done < chunk.count;) {
    const bool saves = done < chunk.saved_rows;
    const int end = saves ? chunk.saved_rows : chunk.count, state = saves ? chunk.snapshot : chunk.state;
    scan.run(columns, chunk.row + done, chunk.row + end);
    columns.store(head_state(args.states, state, head), column);
    if (part < SCANNED_HEADS && warp_id() <= VALUE) {
      HeadState& target = head_state(args.states, state, head + part);
#pragma unroll
      for (int back = TAPS; back > 0; --back) past_of(target, warp_id(), chunk.position + end - back) = projection_in(args, chunk, end - back, warp_id(), head + part);
      if (threadIdx.x == 0) target.taken = chunk.position + end;
    }
    done = end;
  }
}

// A warp to a head of a prompt's row.
extern "C" __global__ void __launch_bounds__(32 * WARPS) gate_outputs(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  const int number = blockIdx.x * WARPS + warp_id(), row = number / DELTA_HEADS, head = number % DELTA_HEADS;
  if (row >= args.row_count) return;
  const float4 outputs = own_quad(convolved(args, row).channels + channel_of(VALUE, head)), gates = projection(args, row, OUTPUT_GATE, head);
  if (row < *args.decoders || args.rows[row].position == NO_POSITION) return;
  store_gated(args, row, head, gated_outputs(outputs, __ldg(&vectors_of(args).gains[lane_id()]), gates, args.epsilon));
}
