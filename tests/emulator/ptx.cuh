// Stands in for the runtime's ptx.cuh.
#pragma once
#include "machine.h"

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

namespace ptx {

char* dynamic_shared();
inline u32 shared_address(const void* pointer) { return static_cast<const char*>(pointer) - dynamic_shared(); }
inline const char* shared_pointer(u32 address) { return dynamic_shared() + address; }
inline int settled(int value) { return value; }
inline const char* settled(const char* pointer) { return pointer; }
inline void await_previous() {}
inline void invite_next() {}
inline void follow_previous() {}
inline void prefetch_to_l1(const void*) {}
inline void prefetch_to_l2(const void*) {}
template <int> void take_registers() {}
template <int> void give_up_registers() {}
u64 nanoseconds();

bool meet_at(int id, int threads, bool vote);
void arrive_at(int id, int threads);
template <int ID, int THREADS> bool barrier_any(bool vote) { return meet_at(ID, THREADS, vote); }
template <int ID, int THREADS> void barrier_arrive() { arrive_at(ID, THREADS); }
template <int ID, int THREADS> void barrier() { meet_at(ID, THREADS, false); }
template <int ID, int THREADS> void aligned_barrier() { meet_at(ID, THREADS, false); }

u32 load_acquire(const u32* word);
u64 load_acquire(const u64* word);
inline void await_or_trap(const u32* word) { REQUIRE(load_acquire(word)); }  // blocks run in their order
u64 load_relaxed(const u64* word);
u32 load_from_host(const u32* word);
inline uint4 load_from_host(const uint4* words) { return __ldg(words); }
inline u64 acquire_from_host(const u64* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }
u32 add_acquire_release(u32* word, u32 value);
inline void add_release(u32* word, u32 value) { add_acquire_release(word, value); }
void add_relaxed(u64* word, u64 value);
inline void add_release(u64* word, u64 value) { add_relaxed(word, value); }
inline void store_relaxed(u64* word, u64 value) { *word = value; }
inline void store_to_host(u64* word, u64 value) { *word = value; }

void mbarrier_init(u32 barrier, int arrivals);
void mbarrier_arrive(u32 barrier, int arrivals);
void mbarrier_arrive_and_expect(u32 barrier, u32 bytes);
void mbarrier_arrive_after_copies(u32 barrier);
bool mbarrier_try_wait(u32 barrier, u32 parity);
void mbarrier_wait_or_trap(u32 barrier, u32 parity);

inline void fence_before_bulk() {}
inline u64 evict_first_policy() { return 0; }
inline u64 evict_normal_policy() { return 0; }

void bulk_copy(u32 target, const void* source, int bytes, u32 barrier, u64 policy);
void copy_async(u32 target, const void* source, int bytes = 16);
void end_copy_group();
void land_copy_groups(size_t still_in_flight);
template <int STILL_IN_FLIGHT> void wait_copy_groups() { land_copy_groups(STILL_IN_FLIGHT); }
inline void wait_copies() { end_copy_group(), land_copy_groups(0); }

template <int BYTES>
void copy_async_or_zero(u32 target, const void* source, bool exists) {
  static const uint4 zeros = {};
  copy_async(target, exists ? source : &zeros, BYTES);
}

float2 load_shared_pair(u32 address);
uint4 load_matrices(u32 row, bool transposed = false);
inline uint4 load_matrices_transposed(u32 row) { return load_matrices(row, true); }

void mma(float (&c)[4], uint4 a, u32 b0, u32 b1);
void mma_tf32(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]);

inline void subtract_if(u32& value, u32 amount, u32 condition) { value -= condition ? amount : 0; }
u32 round_tf32(float value);
u32 pack_bf16(float low, float high);
u32 fma_bf16(u32 a, u32 b, u32 c);
inline u32 low_twice(u32 pair) { return (pair & 0xffff) * 0x10001; }
inline u32 high_twice(u32 pair) { return (pair >> 16) * 0x10001; }
inline u32 and_or(u32 value, u32 kept, u32 set) { return value & kept | set; }
float2 unpack_e4m3(u16 pair);
inline float2 unpack_e4m3(u32 four, bool is_upper) { return unpack_e4m3(four >> 16 * is_upper); }

inline float exp2(float x) { return std::exp2(x); }
inline float reciprocal(float x) { return 1 / x; }
inline float reciprocal_root(float x) { return rsqrtf(x); }

inline double estimate(double exact) { return __longlong_as_double(__double_as_longlong(exact) & ~0xffffffffll); }
inline double reciprocal(double x) { return estimate(1 / x); }
inline double reciprocal_root(double x) { return estimate(1 / std::sqrt(x)); }
void mma_f64(double (&c)[4], const double (&a)[4], const double (&b)[2]);

inline void store_once(uint4* target, uint4 value) { REQUIRE(size_t(target) % 16 == 0); *target = value; }

}  // namespace ptx
