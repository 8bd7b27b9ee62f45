// The instructions of sm_90a behind a GEMM: tensor copies, clusters and warpgroup products.
#pragma once
#include <ptx.cuh>

// Four dimensions, the first of them contiguous. The driver encodes it: see tensor_map.py.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

namespace ptx {

// True in one lane. The compiler knows that, and keeps what the lane then does in uniform registers.
__device__ inline bool elect_one() {
  u32 is_elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(is_elected));
  return is_elected;
}

// Clusters.

__device__ inline void cluster_barrier() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The condition is a predicate, since a branch that parts the lanes would cost a hundred cycles.
__device__ inline void mbarrier_arrive_in(u32 block, u32 barrier, bool condition = true) {
  asm volatile("{.reg .b32 remote; .reg .pred p; setp.ne.u32 p, %2, 0; mapa.shared::cluster.u32 remote, %0, %1; @p mbarrier.arrive.shared::cluster.b64 _, [remote];}"
               ::"r"(barrier), "r"(block), "r"(u32(condition)) : "memory");
}

// Transaction barriers.

__device__ inline void publish_mbarriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// To the same place, and the same barrier, in both blocks of a cluster of two.
__device__ inline void bulk_copy_for_pair(u32 target, const void* source, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;"
               ::"r"(target), "l"(source), "r"(bytes), "r"(barrier), "h"(u16(3)) : "memory");
}

// Copies of a map's box. What lies outside the tensor is loaded as zero, and is not stored.

struct Corner {
  int x, y, z, w;
};

// Orders this thread's ordinary accesses to shared memory before later tensor copies and warpgroup products.
__device__ inline void fence_shared_for_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void load_box(u32 target, const TensorMap& map, Corner at, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
               ::"r"(target), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier) : "memory");
}

// To the same place, and the same barrier, in both blocks of a cluster of two.
__device__ inline void load_box_for_pair(u32 target, const TensorMap& map, Corner at, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
               ::"r"(target), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "h"(u16(3)) : "memory");
}

__device__ inline void store_box(const TensorMap& map, Corner at, u32 source) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5]; cp.async.bulk.commit_group;"
               ::"l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(source) : "memory");
}

template <int STILL_READING>
__device__ inline void wait_box_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(STILL_READING) : "memory");
}

// The reverse of `load_matrices`.
__device__ inline void store_matrices(u32 row, uint4 m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row), "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w) : "memory");
}

__device__ inline u32 pack_fp16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline float unpack_fp16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Warpgroup products. An operand is rows of 128 bytes with the 128-byte swizzle, from a multiple of 1024.
// If its rows run along k, there is one for each m or n. Otherwise there is one for each k, and
// each further 64 of m or n lie `next_box` bytes on.
__device__ inline u64 describe_operand(u32 address, u32 next_box) {
  constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = u64(1024 >> 4) << 32;
  return SWIZZLE_128 | EIGHT_ROWS | (next_box >> 4) << 16 | (address & 0x3ffff) >> 4;
}

// An operand made of 8 x 8 matrices, each 128 bytes in a row. The steps are in bytes from one to the next.
__device__ inline u64 describe_matrices(u32 address, u32 step_in_k, u32 step_in_n) {
  return u64(step_in_n >> 4) << 32 | (step_in_k >> 4) << 16 | (address & 0x3ffff) >> 4;
}

#define TEN(tens) "%" #tens "0,%" #tens "1,%" #tens "2,%" #tens "3,%" #tens "4,%" #tens "5,%" #tens "6,%" #tens "7,%" #tens "8,%" #tens "9,"
#define SEVENTY TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6)
#define FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define THIRTY_TWO(i) SIXTEEN(i), SIXTEEN(i + 16)
#define WGMMA(types)                                                                                                  \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %130, 0; wgmma.mma_async.sync.aligned.m64n256k16.f32." types " {"       \
               SEVENTY TEN(7) TEN(8) TEN(9) TEN(10) TEN(11)                                                           \
               "%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129, p, 1, 1, %131, %132;}"                          \
               : THIRTY_TWO(0), THIRTY_TWO(32), THIRTY_TWO(64), THIRTY_TWO(96)                                        \
               : "l"(a), "l"(b), "r"(int(adds)), "n"(int(!A_ALONG_K)), "n"(int(!B_ALONG_K)))

// d[64 x 256] (+)= a[64 x 16] b[16 x 256]. A warp has 16 rows of d, each 8 columns laid out as `mma` has them.
template <bool IS_BF16, bool A_ALONG_K, bool B_ALONG_K>
__device__ inline void warpgroup_mma(float (&d)[128], u64 a, u64 b, bool adds) {
  if constexpr (IS_BF16) WGMMA("bf16.bf16");
  else WGMMA("f16.f16");
}

#define WGMMA_FROM_REGISTERS(n, sums, operands, adds_is, turned_is, ...)                                              \
  asm volatile("{.reg .pred p; setp.ne.b32 p, " adds_is ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" \
               sums "}, " operands ", p, 1, 1, " turned_is ";}"                                                       \
               : __VA_ARGS__ : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(int(adds)), "n"(int(!B_ALONG_K)))

// d[64 x 2 * SUMS] (+)= a b in bf16. Each warp holds its 16 rows of a as `mma` takes them.
template <bool B_ALONG_K = true, int SUMS>
__device__ inline void warpgroup_mma(float (&d)[SUMS], uint4 a, u64 b, bool adds) {
  static_assert(SUMS == 12 || (SUMS % (SUMS < 64 ? 8 : 16) == 0 && SUMS <= 128));
  if constexpr (SUMS == 8) WGMMA_FROM_REGISTERS(16, "%0,%1,%2,%3,%4,%5,%6,%7", "{%8,%9,%10,%11}, %12", "%13", "%14", FOUR(0), FOUR(4));
  if constexpr (SUMS == 12) WGMMA_FROM_REGISTERS(24, TEN() "%10,%11", "{%12,%13,%14,%15}, %16", "%17", "%18", FOUR(0), FOUR(4), FOUR(8));
  if constexpr (SUMS == 16) WGMMA_FROM_REGISTERS(32, TEN() "%10,%11,%12,%13,%14,%15", "{%16,%17,%18,%19}, %20", "%21", "%22", SIXTEEN(0));
  if constexpr (SUMS == 24) WGMMA_FROM_REGISTERS(48, TEN() TEN(1) "%20,%21,%22,%23", "{%24,%25,%26,%27}, %28", "%29", "%30", SIXTEEN(0), FOUR(16), FOUR(20));
  if constexpr (SUMS == 32) WGMMA_FROM_REGISTERS(64, TEN() TEN(1) TEN(2) "%30,%31", "{%32,%33,%34,%35}, %36", "%37", "%38", THIRTY_TWO(0));
  if constexpr (SUMS == 40)
    WGMMA_FROM_REGISTERS(80, TEN() TEN(1) TEN(2) "%30,%31,%32,%33,%34,%35,%36,%37,%38,%39", "{%40,%41,%42,%43}, %44", "%45", "%46", THIRTY_TWO(0), FOUR(32), FOUR(36));
  if constexpr (SUMS == 48)
    WGMMA_FROM_REGISTERS(96, TEN() TEN(1) TEN(2) TEN(3) "%40,%41,%42,%43,%44,%45,%46,%47", "{%48,%49,%50,%51}, %52", "%53", "%54", THIRTY_TWO(0), SIXTEEN(32));
  if constexpr (SUMS == 56)
    WGMMA_FROM_REGISTERS(112, TEN() TEN(1) TEN(2) TEN(3) TEN(4) "%50,%51,%52,%53,%54,%55", "{%56,%57,%58,%59}, %60", "%61", "%62", THIRTY_TWO(0), SIXTEEN(32), FOUR(48), FOUR(52));
  if constexpr (SUMS == 64)
    WGMMA_FROM_REGISTERS(128, TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60,%61,%62,%63", "{%64,%65,%66,%67}, %68", "%69", "%70", THIRTY_TWO(0), THIRTY_TWO(32));
  if constexpr (SUMS == 80)
    WGMMA_FROM_REGISTERS(160, SEVENTY "%70,%71,%72,%73,%74,%75,%76,%77,%78,%79", "{%80,%81,%82,%83}, %84", "%85", "%86", THIRTY_TWO(0), THIRTY_TWO(32), SIXTEEN(64));
  if constexpr (SUMS == 96)
    WGMMA_FROM_REGISTERS(192, SEVENTY TEN(7) TEN(8) "%90,%91,%92,%93,%94,%95", "{%96,%97,%98,%99}, %100", "%101", "%102", THIRTY_TWO(0), THIRTY_TWO(32), THIRTY_TWO(64));
  if constexpr (SUMS == 112)
    WGMMA_FROM_REGISTERS(224, SEVENTY TEN(7) TEN(8) TEN(9) TEN(10) "%110,%111", "{%112,%113,%114,%115}, %116", "%117", "%118", THIRTY_TWO(0), THIRTY_TWO(32), THIRTY_TWO(64), SIXTEEN(96));
  if constexpr (SUMS == 128)
    WGMMA_FROM_REGISTERS(256, SEVENTY TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127", "{%128,%129,%130,%131}, %132", "%133", "%134",
                         THIRTY_TWO(0), THIRTY_TWO(32), THIRTY_TWO(64), THIRTY_TWO(96));
}

#undef TEN
#undef SEVENTY
#undef FOUR
#undef SIXTEEN
#undef THIRTY_TWO
#undef WGMMA
#undef WGMMA_FROM_REGISTERS

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int STILL_RUNNING>
__device__ inline void wait_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}

// Keeps the compiler from moving a use of the sums across the instruction before or after.
template <int SUMS>
__device__ inline void pin(float (&d)[SUMS]) {
#pragma unroll
  for (float& sum : d) asm volatile("" : "+f"(sum)::"memory");
}

// Words sent between the blocks of a cluster. They need no fence: each counts on a barrier where it lands.

__device__ inline void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

__device__ inline void arrive_and_expect_words(u32 barrier, u32 words) { mbarrier_arrive_and_expect(barrier, 4 * words); }

__device__ inline void send_word(u32 block, u32 target, u32 word, u32 barrier) {
  asm volatile("{.reg .b32 there, its; mapa.shared::cluster.u32 there, %1, %0; mapa.shared::cluster.u32 its, %3, %0;"
               " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [there], %2, [its];}"
               ::"r"(block), "r"(target), "r"(word), "r"(barrier) : "memory");
}

__device__ inline void send_words(u32 block, u32 target, uint4 words, u32 barrier, bool condition) {
  asm volatile("{.reg .b32 there, its; .reg .pred p; setp.ne.u32 p, %7, 0;"
               " mapa.shared::cluster.u32 there, %1, %0; mapa.shared::cluster.u32 its, %2, %0;"
               " @p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [there], {%3, %4, %5, %6}, [its];}"
               ::"r"(block), "r"(target), "r"(barrier), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(u32(condition)) : "memory");
}

}  // namespace ptx
