// Stands in for the runtime's ptx.cuh. An asynchronous copy ruins its target at once and lands as late as it may.
#pragma once
#include "machine.h"

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

namespace ptx {

inline char* dynamic_shared() { return machine::shared_at(0, 0); }
inline u32 shared_address(const void* pointer) { return static_cast<const char*>(pointer) - dynamic_shared(); }
inline int settled(int value) { return value; }
inline const char* settled(const char* pointer) { return pointer; }
inline void follow_previous() {}
inline void prefetch_to_l2(const void*) {}
template <int> void take_registers() {}
template <int> void give_up_registers() {}
inline u64 nanoseconds() { return (3ull << 62) + machine::switches; }  // a card's clock has any origin

template <int ID, int THREADS> bool barrier_any(bool vote) { return machine::meet(machine::block().barriers[ID], THREADS, vote); }
template <int ID, int THREADS> void barrier_arrive() { machine::arrive(machine::block().barriers[ID], THREADS); }
template <int ID, int THREADS> void barrier() { barrier_any<ID, THREADS>(false); }

inline u32 load_acquire(const u32* word) { return machine::yield(), *static_cast<const volatile u32*>(word); }
inline u64 load_relaxed(const u64* word) { return machine::yield(), *static_cast<const volatile u64*>(word); }
inline void store_relaxed(u64* word, u64 value) { *word = value; }
inline u32 load_from_host(const u32* word) { return load_acquire(word); }
inline void add_release(u32* word, u32 value) { *word += value; }
inline u32 add_acquire_release(u32* word, u32 value) { return atomicAdd(word, value); }
inline void store_to_host(u64* word, u64 value) { *word = value; }

inline machine::Copy begin_copy(u32 target, const void* source, u32 bytes) {
  REQUIRE((size_t(source) | bytes) % (bytes == 4 ? 4 : 16) == 0 && bytes > 0);
  std::memset(machine::shared_at(target, bytes), 0xff, bytes);
  return {target, source, bytes};
}

inline void land(const std::vector<machine::Copy>& copies) {
  for (const auto& copy : copies) std::memcpy(machine::shared_at(copy.target, copy.bytes), copy.source, copy.bytes);
}

inline machine::Mbarrier& state_of(u32 barrier) { return machine::block().mbarriers.at(barrier); }
inline void mbarrier_init(u32 barrier, int arrivals) { machine::block().mbarriers[barrier] = {arrivals, arrivals}; }
inline void mbarrier_arrive(u32 barrier, int arrivals) { state_of(barrier).count(arrivals, 0); }
inline void mbarrier_arrive_and_expect(u32 barrier, u32 bytes) { state_of(barrier).count(1, bytes); }

inline void mbarrier_arrive_after_copies(u32 barrier) {
  state_of(barrier).copies.push_back([=, copies = std::exchange(machine::self->copies, {})] { land(copies), mbarrier_arrive(barrier, 1); });
}

inline bool mbarrier_try_wait(u32 barrier, u32 parity) {
  auto& state = state_of(barrier);
  if (state.phase != parity) return true;
  machine::yield();
  if (!state.copies.empty())
    for (auto& copy : std::exchange(state.copies, {})) copy();
  return false;
}

inline void mbarrier_wait_or_trap(u32 barrier, u32 parity) {
  for (const u64 start = nanoseconds(); !mbarrier_try_wait(barrier, parity);) REQUIRE(nanoseconds() - start < 100'000'000);
}

inline void fence_before_bulk() {}
inline u64 evict_first_policy() { return 0; }
inline u64 evict_normal_policy() { return 0; }

inline void bulk_copy(u32 target, const void* source, int bytes, u32 barrier, u64) {
  state_of(barrier).copies.push_back([=, copy = begin_copy(target, source, bytes)] { land({copy}), state_of(barrier).count(0, -bytes); });
}

inline void copy_async(u32 target, const void* source) { machine::self->copies.push_back(begin_copy(target, source, 16)); }

template <int BYTES>
void copy_async_or_zero(u32 target, const void* source, bool exists) {
  static const uint4 zeros = {};
  machine::self->copies.push_back(begin_copy(target, exists ? source : &zeros, BYTES));
}

inline void end_copy_group() { machine::self->copy_groups.emplace_back().swap(machine::self->copies); }

template <int STILL_IN_FLIGHT>
void wait_copy_groups() {
  for (auto& groups = machine::self->copy_groups; groups.size() > STILL_IN_FLIGHT; groups.pop_front()) land(groups.front());
}

inline void wait_copies() { end_copy_group(), wait_copy_groups<0>(); }

inline float2 load_shared_pair(u32 address) { return reinterpret_cast<float2*>(machine::shared_at(address & ~15, 16))[address / 8 % 2]; }

inline uint4 load_matrices(u32 row, bool transposed = false) {
  const auto rows = machine::exchange(*reinterpret_cast<uint4*>(machine::shared_at(row, 16)));
  const int quad = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
  const auto word = [&](int matrix) {
    const auto at = [&](int r, int c) -> u32 { return reinterpret_cast<const u16*>(&rows(matrix * 8 + r))[c]; };
    return transposed ? at(pair, quad) | at(pair + 1, quad) << 16 : at(quad, pair) | at(quad, pair + 1) << 16;
  };
  return {word(0), word(1), word(2), word(3)};
}

inline uint4 load_matrices_transposed(u32 row) { return load_matrices(row, true); }

// One step of a tensor core's sum, for every instruction alike. The words hold two bf16 each.
template <class Row, class Column>
float tensor_step(double sum, Row row, Column column) {
  for (int k = 0; k < 8; ++k) {
    const u32 x = row(k), y = column(k);
    sum += double(__uint_as_float(x << 16)) * __uint_as_float(y << 16);
    sum += double(__uint_as_float(x & 0xffff0000)) * __uint_as_float(y & 0xffff0000);
  }
  return sum;
}

inline void mma(float (&c)[4], uint4 a, u32 b0, u32 b1) {
  struct Operands { u32 a[4], b[2]; };
  const auto lanes = machine::exchange(Operands{{a.x, a.y, a.z, a.w}, {b0, b1}});
  const int quad = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
  for (int i = 0; i < 4; ++i)
    c[i] = tensor_step(c[i], [&](int k) { return lanes(quad * 4 + k % 4).a[i / 2 + k / 4 * 2]; }, [&](int k) { return lanes((pair + i % 2) * 4 + k % 4).b[k / 4]; });
}

inline void mma_tf32(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  struct Operands { u32 a[4], b[2]; };
  const auto lanes = machine::exchange(Operands{{a[0], a[1], a[2], a[3]}, {b[0], b[1]}});
  const int quad = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    double sum = c[i];
    for (int k = 0; k < 8; ++k) {
      const u32 x = lanes(quad * 4 + k % 4).a[i / 2 + k / 4 * 2], y = lanes((pair + i % 2) * 4 + k % 4).b[k / 4];
      sum += double(__uint_as_float(x & ~0x1fffu)) * __uint_as_float(y & ~0x1fffu);
    }
    c[i] = std::abs(float(sum)) > std::abs(sum) ? std::nextafter(float(sum), 0.f) : sum;  // toward zero
  }
}

inline u32 round_tf32(float value) { return std::isfinite(value) ? __float_as_uint(value) + 0x1000 & ~0x1fffu : __float_as_uint(value); }

inline u32 pack_bf16(float low, float high) {
  const auto round = [](float value) {
    const u32 bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

inline float2 unpack_e4m3(u16 pair) {
  const auto one = [](int code) { return std::ldexp((code & 7) + (code & 120 ? 8.f : 0.f), std::max(code >> 3 & 15, 1) - 10) * (code & 128 ? -1 : 1); };
  return {one(pair), one(pair >> 8)};
}

inline float exp2(float x) { return std::exp2(x); }
inline float reciprocal(float x) { return 1 / x; }
inline float reciprocal_root(float x) { return rsqrtf(x); }

inline void store_once(uint4* target, uint4 value) { REQUIRE(size_t(target) % 16 == 0); *target = value; }

}  // namespace ptx
