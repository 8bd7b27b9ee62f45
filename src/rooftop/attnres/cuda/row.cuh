// A row of the hidden size, spread over the registers of a block, or of a cluster of SPLIT blocks.
//
// Each thread owns RUNS runs of 16 bytes, THREADS runs apart, and the same columns of every row. Rows that are not
// ALIGNED are moved element by element into the same registers, so alignment changes no bit of a result.
#pragma once
#include <constants.cuh>
#include <hopper.cuh>
#include <warp.cuh>

enum { BF16, F16, F32 };

constexpr int THREADS = 32 * WARPS;          // for a row
constexpr int RUN = DTYPE == F32 ? 4 : 8;    // elements
constexpr int WIDTH = THREADS * RUNS * RUN;  // the hidden size, or more if the row is RAGGED
static_assert(WEIGHT_DTYPE == DTYPE || WEIGHT_DTYPE == F32);

#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)

struct Rows {
  char* data;  // null for an absent tensor
  i64 stride;  // in bytes
  __device__ char* operator[](u32 token) const { return data + token * stride; }
};

__device__ inline u32 thread_of_row() { return blockIdx.x % SPLIT * (THREADS / SPLIT) + threadIdx.x; }
__device__ inline int column_of(int run) { return (run * THREADS + thread_of_row()) * RUN; }
template <class T> __device__ T* start_of(int run, T* row) { return row + thread_of_row() * RUN + run * THREADS * RUN; }
__device__ inline bool is_inside(int column, int hidden) { return !RAGGED || column < hidden; }

template <int TYPE> struct Storage { using Bits = u16; };
template <> struct Storage<F32> { using Bits = u32; };

// RUN elements as they lie in memory. They are widened at each use, which halves the registers that they take.
template <int TYPE>
struct Run {
  using Bits = typename Storage<TYPE>::Bits;
  static constexpr int PER_WORD = 4 / sizeof(Bits), WORDS = RUN / PER_WORD;
  u32 words[WORDS];

  __device__ static Run rounded(const float (&values)[RUN]) {
    Run run;
    EACH(w, WORDS) {
      if constexpr (TYPE == F32) run.words[w] = __float_as_uint(values[w]);
      else if constexpr (TYPE == F16) run.words[w] = ptx::pack_fp16(values[2 * w], values[2 * w + 1]);
      else run.words[w] = ptx::pack_bf16(values[2 * w], values[2 * w + 1]);
    }
    return run;
  }

  __device__ Bits bits(int e) const { return words[e / PER_WORD] >> e % PER_WORD * 16; }

  __device__ float operator[](int e) const {
    if constexpr (TYPE == F32) return __uint_as_float(words[e]);
    else if constexpr (TYPE == F16) return ptx::unpack_fp16(bits(e));
    else return e % 2 ? unpack_bf16(words[e / 2]).y : unpack_bf16(words[e / 2]).x;
  }

  // The same, for a later pass. The compiler would keep the first pass's floats for it, and spill them. A zero that it
  // cannot see through, another for each pass, makes it widen afresh.
  __device__ float again(int e, u32 zero) const {
    if constexpr (TYPE == F32) return (*this)[e];
    else if constexpr (TYPE == F16) return ptx::unpack_fp16((words[e / 2] | zero) >> e % 2 * 16);
    else return __uint_as_float(__byte_perm(words[e / 2], zero, e % 2 ? 0x3254 : 0x1054));
  }

  // Columns from `hidden` on are zero. A row that is READ_ONLY is never written during the kernel.
  template <bool READ_ONLY>
  __device__ static Run load(const char* row, int run, int hidden) {
    const int column = column_of(run);
    const Bits* const first = start_of(run, reinterpret_cast<const Bits*>(row));
    Run loaded = {};
    if constexpr (!ALIGNED) {
      EACH(e, RUN) if (is_inside(column + e, hidden)) loaded.words[e / PER_WORD] |= u32(first[e]) << e % PER_WORD * 16;
    } else if (is_inside(column, hidden)) {
      EACH(i, WORDS / 4) {
        const uint4* const at = reinterpret_cast<const uint4*>(first) + i;
        const uint4 v = READ_ONLY ? __ldg(at) : *at;
        u32* const w = loaded.words + 4 * i;
        w[0] = v.x, w[1] = v.y, w[2] = v.z, w[3] = v.w;
      }
    }
    return loaded;
  }

  __device__ void store(char* row, int run, int hidden) const {
    static_assert(WORDS == 4);
    const int column = column_of(run);
    Bits* const first = start_of(run, reinterpret_cast<Bits*>(row));
    if constexpr (!ALIGNED) {
      EACH(e, RUN) if (is_inside(column + e, hidden)) first[e] = bits(e);
    } else if (is_inside(column, hidden)) {
      ptx::store_once(reinterpret_cast<uint4*>(first), make_uint4(words[0], words[1], words[2], words[3]));
    }
  }
};

using Values = Run<DTYPE>;
using Weights = Run<WEIGHT_DTYPE>;

// This thread's share of a row: as stored, and in float32.
using Row = Values[RUNS];
using Floats = float[RUNS][RUN];

__device__ inline Weights load_weights(const char* row, int run, int hidden) { return Weights::load<true>(row, run, hidden); }
__device__ inline void load(Row& target, const char* row, int hidden) { EACH(r, RUNS) target[r] = Values::load<false>(row, r, hidden); }
__device__ inline void store(char* row, const Row& source, int hidden) { EACH(r, RUNS) source[r].store(row, r, hidden); }

// Left alone, the compiler issues some loads, uses them, and only then issues more: several trips to memory in a row.
// This loop would change everything `loaded`, so all loads stay above it and all uses below. It never makes a turn.
template <class... Loaded>
__device__ inline void issue_before_use(u32 zero, Loaded&... loaded) {
  const auto change = [](auto& each) {
    u32* const words = reinterpret_cast<u32*>(&each);
    EACH(w, int(sizeof each) / 4) words[w] *= words[w];
  };
#pragma unroll 1
  for (u32 turn = 0; turn < zero; ++turn) (change(loaded), ...);
}
