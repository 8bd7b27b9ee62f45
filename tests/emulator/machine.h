// Enough of CUDA to run a kernel on one CPU core. Every thread is a fiber, and the next one to run is
// drawn at random, so a missing barrier shows as a wrong result. Memory ordering is not modelled.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#define __device__
#define __forceinline__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define REQUIRE(condition) \
  if (!(condition)) std::fprintf(stderr, "emulator: %s:%d: %s\n", __FILE__, __LINE__, #condition), std::abort()

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct Index { unsigned x; };
inline Index threadIdx, blockIdx, gridDim;

namespace machine {

struct Thread;

struct Meeting {
  std::vector<Thread*> waiting;
  unsigned arrived = 0;
  bool any = false;
};

struct Copy { unsigned target; const void* source; unsigned bytes; };
using Work = std::vector<std::function<void()>>;

struct Mbarrier {
  int arrivals, pending, bytes = 0;
  unsigned phase = 0;
  Work copies;  // they land when somebody waits

  void count(int arrived, int expected_bytes) {
    REQUIRE(arrived <= pending);
    pending -= arrived, bytes += expected_bytes;
    if (!pending && !bytes) pending = arrivals, phase ^= 1;
  }
};

struct Warp {
  Meeting meeting;
  alignas(16) char posted[2][32][32];  // two sets, so that one meeting serves an exchange
};

struct Block {
  unsigned index, threads;
  std::vector<uint4> shared;
  Meeting barriers[16];
  Warp warps[32];
  std::map<unsigned, Mbarrier> mbarriers;
};

struct Thread {
  unsigned block, index, exchanges = 0;
  bool started = false, vote = false;
  std::vector<Copy> copies;
  std::deque<std::vector<Copy>> copy_groups;
  ucontext_t start;
  jmp_buf resume;
};

inline std::vector<Block> blocks;
inline std::vector<Thread*> ready;
inline Thread* self;
inline jmp_buf scheduler;
inline std::minstd_rand random;
inline std::function<void()> body;
inline unsigned long long switches, alive;

inline Block& block() { return blocks[self->block]; }
inline void suspend() { if (!_setjmp(self->resume)) _longjmp(scheduler, 1); }
inline void yield() { ready.push_back(self), suspend(); }

inline void arrive(Meeting& meeting, unsigned count) {
  if (++meeting.arrived < count) return;
  for (Thread* thread : meeting.waiting) thread->vote = meeting.any, ready.push_back(thread);
  meeting.waiting.clear(), meeting.arrived = 0, meeting.any = false;
}

inline bool meet(Meeting& meeting, unsigned count, bool vote = false) {
  meeting.any |= vote;
  meeting.waiting.push_back(self);
  arrive(meeting, count);
  suspend();
  return self->vote;
}

// Posts this lane's value, and returns a function from a lane's number to its value.
template <class T>
auto exchange(T value) {
  static_assert(sizeof(T) <= 32);
  Warp& warp = block().warps[self->index / 32];
  auto* posted = warp.posted[self->exchanges++ % 2];
  std::memcpy(posted[self->index % 32], &value, sizeof value);
  meet(warp.meeting, 32);
  return [posted](unsigned lane) -> const T& { return *reinterpret_cast<const T*>(posted[lane % 32]); };
}

inline char* shared_at(unsigned address, unsigned bytes) {
  REQUIRE(address % (bytes == 4 ? 4 : 16) == 0 && address + size_t(bytes) <= block().shared.size() * 16);
  return reinterpret_cast<char*>(block().shared.data()) + address;
}

// Some consecutive blocks of the grid, side by side.
inline void run(unsigned first, unsigned grid, unsigned threads, unsigned shared_bytes, std::function<void()> kernel) {
  constexpr size_t STACK = (64 << 10) + 448;  // uneven, or all stacks would share a few sets of the cache
  static std::vector<char> stacks;
  stacks.resize(std::max(stacks.size(), STACK * grid * threads));
  body = kernel, alive = grid * threads;
  blocks.assign(grid, {});
  for (Block& each : blocks) each.index = first++, each.threads = threads, each.shared.assign(shared_bytes / 16, {~0u, ~0u, ~0u, ~0u});
  std::vector<Thread> all(grid * threads);
  for (unsigned i = 0; i < all.size(); ++i) {
    all[i].block = i / threads, all[i].index = i % threads;
    getcontext(&all[i].start);
    all[i].start.uc_stack = {.ss_sp = &stacks[i * STACK], .ss_size = STACK};
    makecontext(&all[i].start, [] { body(), --alive, _longjmp(scheduler, 1); }, 0);
    ready.push_back(&all[i]);
  }
  _setjmp(scheduler);
  if (ready.empty()) {
    REQUIRE(alive == 0);  // else some threads wait at a barrier that the others never reach
    return;
  }
  std::swap(ready[random() % ready.size()], ready.back());
  self = ready.back(), ready.pop_back(), ++switches;
  threadIdx.x = self->index, blockIdx.x = block().index;
  if (self->started) _longjmp(self->resume, 1);
  self->started = true;
  setcontext(&self->start);
}

}  // namespace machine

inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline unsigned long long __float2ull_rn(float value) { return value > 0 ? std::llrint(value) : 0; }
inline unsigned long long __double2ull_ru(double value) { return std::ceil(value); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
inline float min(float a, float b) { return std::fmin(a, b); }
inline float max(float a, float b) { return std::fmax(a, b); }
template <class T> T min(T a, T b) { return std::min(a, b); }
template <class T> T max(T a, T b) { return std::max(a, b); }
template <class T> T __ldg(const T* at) { REQUIRE(size_t(at) % alignof(T) == 0); return *at; }
template <class T> T __ldcg(const T* at) { return __ldg(at); }
template <class T> T atomicAdd(T* at, T value) { return (*at += value) - value; }
template <class T> T atomicMax(T* at, T value) { const T old = *at; *at = max(old, value); return old; }
template <class T> void atomicCAS(T* at, T expected, T value) { if (*at == expected) *at = value; }

inline void __syncthreads() { machine::meet(machine::block().barriers[0], machine::block().threads); }
inline void __syncwarp() { machine::meet(machine::block().warps[threadIdx.x / 32].meeting, 32); }
template <class T> T __shfl_sync(unsigned, T value, int lane) { return machine::exchange(value)(lane); }
template <class T> T __shfl_xor_sync(unsigned, T value, int mask) { return machine::exchange(value)(threadIdx.x ^ mask); }
template <class T> T __shfl_up_sync(unsigned, T value, unsigned by) {
  return machine::exchange(value)(threadIdx.x - (threadIdx.x % 32 >= by ? by : 0));
}
inline unsigned __ballot_sync(unsigned, bool vote) {
  const auto votes = machine::exchange(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes(lane)) << lane;
  return bits;
}
inline unsigned __reduce_max_sync(unsigned, unsigned value) {
  const auto values = machine::exchange(value);
  for (int lane = 0; lane < 32; ++lane) value = std::max(value, values(lane));
  return value;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}
