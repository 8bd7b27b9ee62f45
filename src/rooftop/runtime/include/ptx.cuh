// The PTX instructions that Rooftop's kernels share, each named once. Bulk copies, and what serves them, need sm_90.
// Shared memory is addressed by its 32-bit offset, as the instructions take it.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

namespace ptx {

__device__ inline char* dynamic_shared() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

__device__ inline u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }
__device__ inline const char* shared_pointer(u32 address) { return static_cast<const char*>(__cvta_shared_to_generic(address)); }

__device__ inline u64 nanoseconds() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time)::"memory");
  return time;
}

// Makes the compiler work `value` out here, and what follows from it no sooner.
// Else a persistent kernel keeps whatever follows from a thread's number in registers throughout.
__device__ inline int settled(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ inline const char* settled(const char* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

// In an early launch the next kernel gets ready once every block has invited it, and then awaits this one's end.
// In other launches these pass at once.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__device__ inline void await_previous() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
__device__ inline void invite_next() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
#else
__device__ inline void await_previous() {}
__device__ inline void invite_next() {}
#endif

// In this order, the next kernel starts only after all before this one have ended.
__device__ inline void follow_previous() { await_previous(), invite_next(); }

// All four warps of a warpgroup set their registers per thread together.

template <int COUNT>
__device__ inline void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
__device__ inline void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Barriers among some of a block's threads. Unlike `bar`, these may be reached from different places in the code.

template <int ID, int THREADS>
__device__ inline void barrier() {
  asm volatile("barrier.sync %0, %1;" ::"n"(ID), "n"(THREADS) : "memory");
}

// All of its threads must reach this one at the same place. After it the compiler knows that a warp's lanes are together.
template <int ID, int THREADS>
__device__ inline void aligned_barrier() {
  asm volatile("barrier.sync.aligned %0, %1;" ::"n"(ID), "n"(THREADS) : "memory");
}

template <int ID, int THREADS>
__device__ inline void barrier_arrive() {
  asm volatile("barrier.arrive %0, %1;" ::"n"(ID), "n"(THREADS) : "memory");
}

template <int ID, int THREADS>
__device__ inline bool barrier_any(bool vote) {
  u32 any;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; barrier.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p;}"
               : "=r"(any) : "r"(u32(vote)), "n"(ID), "n"(THREADS) : "memory");
  return any;
}

// Words that other blocks, or the host, change while the kernel runs.

__device__ inline u32 load_acquire(const u32* word) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

__device__ inline u64 load_acquire(const u64* word) {
  u64 value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

// Until the word is not zero. It is for a word of an earlier block, which is therefore running or done. After 20 s the launch fails.
__device__ inline void await_or_trap(const u32* word) {
  for (const u64 start = nanoseconds(); !load_acquire(word);)
    if (nanoseconds() - start > 20'000'000'000) asm volatile("trap;");
}

__device__ inline void add_release(u32* word, u32 value) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

__device__ inline void add_release(u64* word, u64 value) {
  asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

__device__ inline void add_relaxed(u64* word, u64 value) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

__device__ inline u32 add_acquire_release(u32* word, u32 value) {
  u32 old;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;" : "=r"(old) : "l"(word), "r"(value) : "memory");
  return old;
}

__device__ inline u64 load_relaxed(const u64* word) {
  u64 value;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

__device__ inline void store_relaxed(u64* word, u64 value) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

__device__ inline u32 load_from_host(const u32* word) {
  u32 value;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

__device__ inline uint4 load_from_host(const uint4* words) {
  uint4 v;
  asm volatile("ld.relaxed.sys.global.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(words) : "memory");
  return v;
}

// Later loads see what the host wrote before this word.
__device__ inline u64 acquire_from_host(const u64* word) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

__device__ inline void store_to_host(u64* word, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

// Transaction barriers, and the bulk copies that complete on them.

__device__ inline void mbarrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Without sm_90a these use only what sm_80 has, so that Hopper can test the code of other cards.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define POLL "mbarrier.try_wait.parity.shared::cta.b64 p,"
__device__ inline void mbarrier_arrive(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
#else
#define POLL "mbarrier.test_wait.parity.shared::cta.b64 p,"
__device__ inline void mbarrier_arrive(u32 barrier, u32 arrivals) {
  for (u32 i = 0; i < arrivals; ++i) asm volatile("{.reg .b64 state; mbarrier.arrive.shared::cta.b64 state, [%0];}" ::"r"(barrier) : "memory");
}
#endif

__device__ inline bool mbarrier_try_wait(u32 barrier, u32 parity) {
  u32 done;
  asm volatile("{.reg .pred p;" POLL "[%1], %2; selp.u32 %0, 1, 0, p;}" : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
  return done;
}

// For waits that no other program can prolong: after 20 s the launch fails, and takes the CUDA context with it.
__device__ inline void mbarrier_wait_or_trap(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred p; .reg .u64 start, now;"
      POLL "[%0], %1; @p bra done;"
      "  mov.u64 start, %%globaltimer;"
      "again:" POLL "[%0], %1; @p bra done;"
      "  mov.u64 now, %%globaltimer; sub.u64 now, now, start; setp.lt.s64 p, now, 20000000000; @p bra again;"
      "  trap;"
      "done:}" ::"r"(barrier), "r"(parity) : "memory");
}

#undef POLL

// Arrives once this thread's earlier `copy_async` calls have landed.
__device__ inline void mbarrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// The barrier's phase then completes only when these bytes have landed.
__device__ inline void mbarrier_arrive_and_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Orders earlier ordinary accesses before later bulk copies.
__device__ inline void fence_before_bulk() { asm volatile("fence.proxy.async;" ::: "memory"); }

__device__ inline u64 evict_first_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ inline u64 evict_normal_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ inline void bulk_copy(u32 target, const void* source, u32 bytes, u32 barrier, u64 policy) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               ::"r"(target), "l"(source), "r"(bytes), "r"(barrier), "l"(policy) : "memory");
}

__device__ inline void bulk_load(u32 target, const void* source, u32 bytes, u32 barrier, u64 policy) {
  mbarrier_arrive_and_expect(barrier, bytes), bulk_copy(target, source, bytes, barrier, policy);
}

// Copies by single threads. Those of 16 bytes bypass L1.

__device__ inline void copy_async(u32 target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

__device__ inline void prefetch_to_l1(const void* source) { asm volatile("prefetch.global.L1 [%0];" ::"l"(source)); }
__device__ inline void prefetch_to_l2(const void* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }

template <int BYTES>
__device__ inline void copy_async_or_zero(u32 target, const void* source, bool exists) {
  const int size = exists ? BYTES : 0;
  if constexpr (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(size) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(target), "l"(source), "r"(size), "n"(BYTES) : "memory");
}

__device__ inline void wait_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
__device__ inline void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int STILL_IN_FLIGHT>
__device__ inline void wait_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(STILL_IN_FLIGHT) : "memory");
}

// From a table that no longer changes.
__device__ inline float2 load_shared_pair(u32 address) {
  float2 pair;
  asm("ld.shared.v2.f32 {%0,%1}, [%2];" : "=f"(pair.x), "=f"(pair.y) : "r"(address));
  return pair;
}

// Tensor cores. Lanes 8i to 8i + 7 address the 16-byte rows of the 8 x 8 matrix that lands in word i.

__device__ inline uint4 load_matrices(u32 row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(row) : "memory");
  return m;
}

__device__ inline uint4 load_matrices_transposed(u32 row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(row) : "memory");
  return m;
}

// c[16 x 8] += a[16 x 16] b[16 x 8], bf16 operands and a float32 sum.
__device__ inline void mma(float (&c)[4], uint4 a, u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// c[16 x 8] += a[16 x 8] b[8 x 8]. The operands' low 13 bits are ignored.
__device__ inline void mma_tf32(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Arithmetic.

// One predicated instruction, where the compiler would select and then subtract.
__device__ inline void subtract_if(u32& value, u32 amount, u32 condition) {
  asm("{.reg .pred p; setp.ne.u32 p, %2, 0; @p sub.u32 %0, %0, %1;}" : "+r"(value) : "r"(amount), "r"(condition));
}

__device__ inline u32 round_tf32(float value) {
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

__device__ inline u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// a * b + c in each half, rounded once. Subnormal numbers are kept.
__device__ inline u32 fma_bf16(u32 a, u32 b, u32 c) {
  u32 pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

// As operands of the above, these two take no instruction.

__device__ inline u32 low_twice(u32 pair) {
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(pair));
  return pair;
}

__device__ inline u32 high_twice(u32 pair) {
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(pair));
  return pair;
}

// One instruction, where the compiler would take one for each constant.
__device__ inline u32 and_or(u32 value, u32 kept, u32 set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(value) : "r"(kept), "r"(set));
  return value;
}

// Two of four e4m3 numbers, the first in the low byte. Their NaN comes out finite before sm_89.
__device__ inline float2 unpack_e4m3(u32 four, bool is_upper) {
  float2 values;
  u16 pairs[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(pairs[0]), "=h"(pairs[1]) : "r"(four));  // a shift would be an instruction
  const u16 pair = pairs[is_upper];
#if __CUDA_ARCH__ >= 890
  asm("{.reg .b32 both; .reg .b16 x, y; cvt.rn.f16x2.e4m3x2 both, %2; mov.b32 {x, y}, both; cvt.f32.f16 %0, x; cvt.f32.f16 %1, y;}"
      : "=f"(values.x), "=f"(values.y) : "h"(pair));
#else
  values = make_float2(__int_as_float(int(pair) << 24 >> 4 & 0x87f00000) * 0x1p120f, __int_as_float(int(pair) << 16 >> 4 & 0x87f00000) * 0x1p120f);
#endif
  return values;
}

__device__ inline float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ inline float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ inline float reciprocal_root(float x) {
  float y;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Float64. The estimates have about 20 bits.

__device__ inline double reciprocal(double x) {
  double y;
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(y) : "d"(x));
  return y;
}

__device__ inline double reciprocal_root(double x) {
  double y;
  asm("rsqrt.approx.ftz.f64 %0, %1;" : "=d"(y) : "d"(x));
  return y;
}

// c[16 x 8] += a[16 x 8] b[8 x 8], laid out as for `mma_tf32`.
__device__ inline void mma_f64(double (&c)[4], const double (&a)[4], const double (&b)[2]) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+d"(c[i % 2 * 2]), "+d"(c[i % 2 * 2 + 1]) : "d"(a[i]), "d"(b[i / 2]));
  }
#endif
}

// Goes around L1. Unlike a plain store it stays where it is written, so the values for later ones take no registers yet.
__device__ inline void store_once(uint4* target, uint4 v) {
  asm volatile("st.global.L1::no_allocate.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(target), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}

}  // namespace ptx
