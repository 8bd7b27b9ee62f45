// Copies, products and stores all happen as late as they may. Follows ptx.cpp.
#include "hopper.cuh"

namespace machine {
namespace {

Meeting cluster;

void finish(std::deque<Work>& groups, size_t left) {
  for (; groups.size() > left; groups.pop_front())
    for (auto& work : groups.front()) work();
}

// Runs `work` as a thread of another block of the cluster.
void as_block(unsigned other, std::function<void()> work) {
  REQUIRE(blocks[other].alive);
  std::swap(self->block, other), work(), std::swap(self->block, other);
}

u16& swizzled_element(u32 address) {
  address ^= address >> 3 & 0x70;
  return reinterpret_cast<u16*>(shared_at(address & ~15, 16))[address % 16 / 2];
}

void move_box(const TensorMap& map, i64 x, i64 y, u64 z, u64 w, u32 box, bool stores) {
  REQUIRE(box % 1024 == 0 && (map.address | map.strides[0] | map.strides[1] | map.strides[2] | 2 * x) % 16 == 0);
  for (int i = 0; i < 64 * map.box_rows; ++i) {
    const u64 column = x + i % 64, row = y + i / 64;
    const bool inside = column < map.sizes[0] && row < map.sizes[1] && z < map.sizes[2] && w < map.sizes[3];
    u16 &near = swizzled_element(box + 2 * i), *far = reinterpret_cast<u16*>(map.address + row * map.strides[0] + z * map.strides[1] + w * map.strides[2]) + column;
    if (!stores) near = inside ? *far : 0;
    else if (inside) *far = near;
  }
}

}  // namespace
}  // namespace machine

namespace ptx {

void cluster_barrier() { meet(cluster, blocks.size() * block().threads); }

void mbarrier_arrive_in(u32 block, u32 barrier, bool condition) {
  if (condition) as_block(block, [=] { mbarrier_arrive(barrier, 1); });
}

void bulk_copy_for_pair(u32 target, const void* source, u32 bytes, u32 barrier) {
  for (unsigned block : {0, 1}) as_block(block, [&] { bulk_copy(target, source, bytes, barrier, 0); });
}

void load_box(u32 target, const TensorMap& map, Corner at, u32 barrier) {
  std::memset(shared_at(target, 128 * map.box_rows), 0xff, 128 * map.box_rows);
  when_awaited(barrier, [=] { move_box(map, at.x, at.y, at.z, at.w, target, false), count(barrier, 0, -128 * map.box_rows); });
}

void load_box_for_pair(u32 target, const TensorMap& map, Corner at, u32 barrier) {
  for (unsigned block : {0, 1}) as_block(block, [&] { load_box(target, map, at, barrier); });
}

void store_box(const TensorMap& map, Corner at, u32 source) {
  self->stores.push_back({[=] { move_box(map, at.x, at.y, at.z, at.w, source, true); }});
}

void finish_box_stores(size_t still_reading) { finish(self->stores, still_reading); }

void store_matrices(u32 row, uint4 m) {
  const auto rows = gather(row);
  const u32 words[] = {m.x, m.y, m.z, m.w};
  for (int i = 0; i < 4; ++i) reinterpret_cast<u32*>(shared_at(rows[8 * i + threadIdx.x % 32 / 4], 16))[threadIdx.x % 4] = words[i];
}

void multiply_shared(float* d, u64 a, u64 b, bool adds, bool is_bf16, bool a_along_k, bool b_along_k) {
  const auto read = [=](u64 operand, bool along_k, int index, float (&values)[16]) {
    for (int k = 0; k < 16; ++k) {
      const u32 offset = along_k ? 128 * index + 2 * k : 128 * k + index % 64 * 2 + index / 64 * (operand >> 32);
      const u16 bits = swizzled_element(u32(operand) * 16 + offset);
      values[k] = is_bf16 ? __uint_as_float(bits << 16) : unpack_fp16(bits);
    }
  };
  self->open_products.push_back([=] {
    float rows[2][16], column[16];
    for (int r = 0; r < 2; ++r) read(a, a_along_k, threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * r, rows[r]);
    for (int c = 0; c < 64; ++c) {
      read(b, b_along_k, c / 2 * 8 + threadIdx.x % 4 * 2 + c % 2, column);
      for (int r = 0; r < 2; ++r) {
        float& sum = d[c / 2 * 4 + 2 * r + c % 2];
        sum = std::inner_product(column, column + 16, rows[r], adds ? sum : 0.f);
      }
    }
  });
}

void multiply_registers(float* d, int count, uint4 a, u64 b, bool adds, bool b_along_k) {
  const auto lanes = gather(a);
  uint4 quad[4];
  std::copy_n(lanes + threadIdx.x % 32 / 4 * 4, 4, quad);
  self->open_products.push_back([=] {
    double rows[16][2], column[16];
    for (int k = 0; k < 8; k += 2) {
      const uint4 theirs = quad[k / 2];
      widen(theirs.x, rows[k][0], rows[k + 1][0]), widen(theirs.z, rows[k + 8][0], rows[k + 9][0]);
      widen(theirs.y, rows[k][1], rows[k + 1][1]), widen(theirs.w, rows[k + 8][1], rows[k + 9][1]);
    }
    for (int c = 0; c < count / 2; ++c) {
      const u32 start = u32(b) * 16, step_in_k = u16(b >> 32), step_in_n = b >> 48, n = threadIdx.x % 4 * 2 + c % 2;
      for (int half = 0; half < 2; ++half) {
        const u16* values = step_in_n ? reinterpret_cast<u16*>(shared_at(start + c / 2 * step_in_n + half * step_in_k, 128)) + n * (b_along_k ? 8 : 1)
                                      : &swizzled_element(start + 128 * (c / 2 * 8 + n) + 16 * half);
        for (int k = 0; k < 8; ++k) column[8 * half + k] = __uint_as_float(values[k * (b_along_k ? 1 : 8)] << 16);
      }
      float* const own = d + c / 2 * 4 + c % 2;
      double sums[] = {adds ? own[0] : 0, adds ? own[2] : 0};
      tensor_step(sums, column, rows);
      own[0] = sums[0], own[2] = sums[1];
    }
  });
}

void end_products() { self->products.push_back(std::exchange(self->open_products, {})); }
void finish_products(size_t still_running) { finish(self->products, still_running); }

// Words may land before they are expected, so only a balance of zero means that both have happened.
void arrive_and_expect_words(u32 barrier, int words) {
  static std::map<std::pair<unsigned, u32>, int> owed;
  if (!(owed[{self->block, barrier}] += words)) mbarrier_arrive(barrier, 1);
}

void send_word(u32 block, u32 target, u32 word, u32 barrier) {
  as_block(block, [=] { std::memcpy(shared_at(target, 4), &word, 4), arrive_and_expect_words(barrier, -1); });
}

void send_words(u32 block, u32 target, uint4 words, u32 barrier, bool condition) {
  if (condition) as_block(block, [=] { std::memcpy(shared_at(target, 16), &words, 16), arrive_and_expect_words(barrier, -4); });
}

}  // namespace ptx
