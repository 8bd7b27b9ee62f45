// Stands in for the runtime's hopper.cuh. Copies, products and stores all happen as late as they may.
#pragma once
#include <ptx.cuh>

#define __cluster_dims__(...)

struct alignas(64) TensorMap {
  i64 address, sizes[4], strides[3], box_rows, unused[7];
};

namespace machine {

inline std::map<Thread*, std::deque<Work>> products, stores;
inline std::map<Thread*, Work> open_products;
inline Meeting cluster;

inline void finish(std::deque<Work>& groups, size_t left) {
  for (; groups.size() > left; groups.pop_front())
    for (auto& work : groups.front()) work();
}

// Runs `work` as a thread of another block of the cluster.
inline void as_block(unsigned other, std::function<void()> work) {
  std::swap(self->block, other), work(), std::swap(self->block, other);
}

inline u16& swizzled_element(u32 address) {
  address ^= address >> 3 & 0x70;
  return reinterpret_cast<u16*>(shared_at(address & ~15, 16))[address % 16 / 2];
}

inline void move_box(const TensorMap& map, i64 x, i64 y, u64 z, u64 w, u32 box, bool stores) {
  REQUIRE(box % 1024 == 0 && (map.address | map.strides[0] | map.strides[1] | map.strides[2] | 2 * x) % 16 == 0);
  for (int i = 0; i < 64 * map.box_rows; ++i) {
    const u64 column = x + i % 64, row = y + i / 64;
    const bool inside = column < map.sizes[0] && row < map.sizes[1] && z < map.sizes[2] && w < map.sizes[3];
    u16 &near = swizzled_element(box + 2 * i), *far = reinterpret_cast<u16*>(map.address + row * map.strides[0] + z * map.strides[1] + w * map.strides[2]) + column;
    if (!stores) near = inside ? *far : 0;
    else if (inside) *far = near;
  }
}

}  // namespace machine

namespace ptx {

struct Corner {
  int x, y, z, w;
};

inline void cluster_barrier() { machine::meet(machine::cluster, machine::blocks.size() * machine::block().threads); }
inline void publish_mbarriers() {}
inline void fence_shared_for_async() {}

inline void mbarrier_arrive_in(u32 block, u32 barrier) {
  machine::as_block(block, [=] { mbarrier_arrive(barrier, 1); });
}

inline void bulk_copy_for_pair(u32 target, const void* source, u32 bytes, u32 barrier) {
  for (unsigned block : {0, 1}) machine::as_block(block, [&] { bulk_copy(target, source, bytes, barrier, 0); });
}

inline void load_box(u32 target, const TensorMap& map, Corner at, u32 barrier) {
  std::memset(machine::shared_at(target, 128 * map.box_rows), 0xff, 128 * map.box_rows);
  state_of(barrier).copies.push_back([=] { machine::move_box(map, at.x, at.y, at.z, at.w, target, false), state_of(barrier).count(0, -128 * map.box_rows); });
}

inline void load_box_for_pair(u32 target, const TensorMap& map, Corner at, u32 barrier) {
  for (unsigned block : {0, 1}) machine::as_block(block, [&] { load_box(target, map, at, barrier); });
}

inline void store_box(const TensorMap& map, Corner at, u32 source) {
  machine::stores[machine::self].push_back({[=] { machine::move_box(map, at.x, at.y, at.z, at.w, source, true); }});
}

template <int STILL_READING>
void wait_box_stores() { machine::finish(machine::stores[machine::self], STILL_READING); }

inline void store_matrices(u32 row, uint4 m) {
  const auto rows = machine::exchange(row);
  const u32 words[] = {m.x, m.y, m.z, m.w};
  for (int i = 0; i < 4; ++i) reinterpret_cast<u32*>(machine::shared_at(rows(8 * i + threadIdx.x % 32 / 4), 16))[threadIdx.x % 4] = words[i];
}

inline float unpack_fp16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
inline u32 pack_fp16(float low, float high) { return __builtin_bit_cast(u16, _Float16(low)) | __builtin_bit_cast(u16, _Float16(high)) << 16; }
inline u64 describe_operand(u32 address, u32 next_box) { return u64(next_box) << 32 | address >> 4; }

template <bool IS_BF16, bool A_ALONG_K, bool B_ALONG_K>
void warpgroup_mma(float (&d)[128], u64 a, u64 b, bool adds) {
  const auto read = [](u64 operand, bool along_k, int index, float (&values)[16]) {
    for (int k = 0; k < 16; ++k) {
      const u32 offset = along_k ? 128 * index + 2 * k : 128 * k + index % 64 * 2 + index / 64 * (operand >> 32);
      const u16 bits = machine::swizzled_element(u32(operand) * 16 + offset);
      values[k] = IS_BF16 ? __uint_as_float(bits << 16) : unpack_fp16(bits);
    }
  };
  machine::open_products[machine::self].push_back([=, &d] {
    float rows[2][16], column[16];
    for (int r = 0; r < 2; ++r) read(a, A_ALONG_K, threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * r, rows[r]);
    for (int c = 0; c < 64; ++c) {
      read(b, B_ALONG_K, c / 2 * 8 + threadIdx.x % 4 * 2 + c % 2, column);
      for (int r = 0; r < 2; ++r) {
        float& sum = d[c / 2 * 4 + 2 * r + c % 2];
        sum = std::inner_product(column, column + 16, rows[r], adds ? sum : 0.f);
      }
    }
  });
}

template <int SUMS>
void warpgroup_mma(float (&d)[SUMS], uint4 a, u64 b, bool adds) {
  const auto lanes = machine::exchange(a);
  u32 rows[2][8];
  for (int k = 0; k < 4; ++k) {
    const uint4 theirs = lanes(threadIdx.x / 4 * 4 + k);
    rows[0][k] = theirs.x, rows[1][k] = theirs.y, rows[0][k + 4] = theirs.z, rows[1][k + 4] = theirs.w;
  }
  machine::open_products[machine::self].push_back([=, &d] {
    for (int i = 0; i < SUMS; ++i) {
      const u32 column = u32(b) * 16 + 128 * (i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2);
      const u32* halves[] = {reinterpret_cast<u32*>(&machine::swizzled_element(column)), reinterpret_cast<u32*>(&machine::swizzled_element(column + 16))};
      d[i] = tensor_step(adds ? d[i] : 0, [&](int k) { return rows[i / 2 % 2][k]; }, [&](int k) { return halves[k / 4][k % 4]; });
    }
  });
}

inline void begin_products() { __syncwarp(); }
inline void end_products() { machine::products[machine::self].push_back(std::exchange(machine::open_products[machine::self], {})); }
template <int SUMS> void pin(float (&)[SUMS]) {}

template <int STILL_RUNNING>
void wait_products() { machine::finish(machine::products[machine::self], STILL_RUNNING), __syncwarp(); }

inline void cluster_arrive_relaxed() {}
inline void cluster_wait() { cluster_barrier(); }

// Words may land before they are expected, so only a balance of zero means that both have happened.
inline void arrive_and_expect_words(u32 barrier, int words) {
  static std::map<std::pair<unsigned, u32>, int> owed;
  if (!(owed[{machine::self->block, barrier}] += words)) mbarrier_arrive(barrier, 1);
}

inline void send_word(u32 block, u32 target, u32 word, u32 barrier) {
  machine::as_block(block, [=] { std::memcpy(machine::shared_at(target, 4), &word, 4), arrive_and_expect_words(barrier, -1); });
}

}  // namespace ptx
