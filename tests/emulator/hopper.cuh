// Stands in for the runtime's hopper.cuh.
#pragma once
#include <ptx.cuh>

#define __cluster_dims__(...)

struct alignas(64) TensorMap {
  i64 address, sizes[4], strides[3], box_rows, unused[7];
};

namespace ptx {

struct Corner {
  int x, y, z, w;
};

inline bool elect_one() { return threadIdx.x % 32 == 0; }

void cluster_barrier();
inline void cluster_arrive_relaxed() {}
inline void cluster_wait() { cluster_barrier(); }
inline void publish_mbarriers() {}
inline void fence_shared_for_async() {}

void mbarrier_arrive_in(u32 block, u32 barrier, bool condition = true);
void arrive_and_expect_words(u32 barrier, int words);
void send_word(u32 block, u32 target, u32 word, u32 barrier);
void send_words(u32 block, u32 target, uint4 words, u32 barrier, bool condition);

void bulk_copy_for_pair(u32 target, const void* source, u32 bytes, u32 barrier);
void load_box(u32 target, const TensorMap& map, Corner at, u32 barrier);
void load_box_for_pair(u32 target, const TensorMap& map, Corner at, u32 barrier);
void store_box(const TensorMap& map, Corner at, u32 source);
void finish_box_stores(size_t still_reading);
template <int STILL_READING> void wait_box_stores() { finish_box_stores(STILL_READING); }
void store_matrices(u32 row, uint4 m);

inline float unpack_fp16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
inline u32 pack_fp16(float low, float high) { return __builtin_bit_cast(u16, _Float16(low)) | __builtin_bit_cast(u16, _Float16(high)) << 16; }
inline u64 describe_operand(u32 address, u32 next_box) { return u64(next_box) << 32 | address >> 4; }
inline u64 describe_matrices(u32 address, u32 step_in_k, u32 step_in_n) { return u64(step_in_n) << 48 | u64(step_in_k) << 32 | address >> 4; }

void multiply_shared(float* d, u64 a, u64 b, bool adds, bool is_bf16, bool a_along_k, bool b_along_k);
void multiply_registers(float* d, int sums, uint4 a, u64 b, bool adds, bool b_along_k);

template <bool IS_BF16, bool A_ALONG_K, bool B_ALONG_K>
void warpgroup_mma(float (&d)[128], u64 a, u64 b, bool adds) { multiply_shared(d, a, b, adds, IS_BF16, A_ALONG_K, B_ALONG_K); }

template <bool B_ALONG_K = true, int SUMS>
void warpgroup_mma(float (&d)[SUMS], uint4 a, u64 b, bool adds) { multiply_registers(d, SUMS, a, b, adds, B_ALONG_K); }

inline void begin_products() { __syncwarp(); }
void end_products();
void finish_products(size_t still_running);
template <int STILL_RUNNING> void wait_products() { finish_products(STILL_RUNNING), __syncwarp(); }
template <int SUMS> void pin(float (&)[SUMS]) {}

}  // namespace ptx
