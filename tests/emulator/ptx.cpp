// An asynchronous copy ruins its target at once and lands as late as it may. Follows machine.cpp.
#include "ptx.cuh"

namespace machine {
namespace {

Copy begin_copy(u32 target, const void* source, u32 bytes) {
  REQUIRE((size_t(source) | bytes) % (bytes == 4 || bytes == 8 ? bytes : 16) == 0 && bytes > 0);
  std::memset(shared_at(target, bytes), 0xff, bytes);
  return {target, source, bytes};
}

void land(const std::vector<Copy>& copies) {
  for (const auto& copy : copies) std::memcpy(shared_at(copy.target, copy.bytes), copy.source, copy.bytes);
}

Mbarrier& state_of(u32 barrier) { return block().mbarriers.at(barrier); }

void count(u32 barrier, int arrived, int expected_bytes) {
  Mbarrier& state = state_of(barrier);
  REQUIRE(arrived <= state.pending);
  state.pending -= arrived, state.bytes += expected_bytes;
  if (!state.pending && !state.bytes) state.pending = state.arrivals, state.phase ^= 1, wake(state.sleepers);
}

void when_awaited(u32 barrier, std::function<void()> copy) {
  Mbarrier& state = state_of(barrier);
  if (state.copies.empty() && !state.sleepers.empty()) ready.push_back(state.sleepers.back()), state.sleepers.pop_back();
  state.copies.push_back(std::move(copy));
}

void widen(u32 pair, double& low, double& high) { low = __uint_as_float(pair << 16), high = __uint_as_float(pair & 0xffff0000); }

// One step of a tensor core's sums, for every instruction alike.
template <int COLUMNS>
void tensor_step(double (&sums)[COLUMNS], const double (&row)[16], const double (&columns)[16][COLUMNS]) {
  for (int k = 0; k < 16; ++k)
    for (int c = 0; c < COLUMNS; ++c) sums[c] += row[k] * columns[k][c];
}

}  // namespace
}  // namespace machine

namespace ptx {
using namespace machine;

char* dynamic_shared() { return shared_at(0, 0); }
u64 nanoseconds() { return (3ull << 62) + now; }  // a card's clock has any origin

bool meet_at(int id, int threads, bool vote) { return meet(block().barriers[id], threads, vote); }
void arrive_at(int id, int threads) { arrive(block().barriers[id], threads); }

template <class Word>
static Word poll(const Word* word) {
  sleep_among(self->polled == word && self->seen == *word ? pollers : ready);
  return self->polled = word, self->seen = *word;
}

u32 load_acquire(const u32* word) { return poll(word); }
u64 load_acquire(const u64* word) { return poll(word); }
void add_relaxed(u64* word, u64 value) { wake(pollers), *word += value; }
u64 load_relaxed(const u64* word) { return yield(), *static_cast<const volatile u64*>(word); }
u32 load_from_host(const u32* word) { return yield(), *static_cast<const volatile u32*>(word); }
u32 add_acquire_release(u32* word, u32 value) { return wake(pollers), atomicAdd(word, value); }

void mbarrier_init(u32 barrier, int arrivals) { block().mbarriers[barrier] = {arrivals, arrivals}; }
void mbarrier_arrive(u32 barrier, int arrivals) { count(barrier, arrivals, 0); }
void mbarrier_arrive_and_expect(u32 barrier, u32 bytes) { count(barrier, 1, bytes); }

void mbarrier_arrive_after_copies(u32 barrier) {
  when_awaited(barrier, [=, copies = std::exchange(self->copies, {})] { land(copies), count(barrier, 1, 0); });
}

bool mbarrier_try_wait(u32 barrier, u32 parity) {
  auto& state = state_of(barrier);
  if (state.phase != parity) return true;
  sleep_among(state.copies.empty() ? state.sleepers : ready);
  if (!state.copies.empty())
    for (auto& copy : std::exchange(state.copies, {})) copy();
  return false;
}

void mbarrier_wait_or_trap(u32 barrier, u32 parity) {
  for (const u64 start = nanoseconds(); !mbarrier_try_wait(barrier, parity);) REQUIRE(nanoseconds() - start < 100'000'000);
}

void bulk_copy(u32 target, const void* source, int bytes, u32 barrier, u64) {
  when_awaited(barrier, [=, copy = begin_copy(target, source, bytes)] { land({copy}), count(barrier, 0, -bytes); });
}

void copy_async(u32 target, const void* source, int bytes) { self->copies.push_back(begin_copy(target, source, bytes)); }
void end_copy_group() { self->copy_groups.emplace_back().swap(self->copies); }

void land_copy_groups(size_t still_in_flight) {
  for (auto& groups = self->copy_groups; groups.size() > still_in_flight; groups.pop_front()) land(groups.front());
}

float2 load_shared_pair(u32 address) { return reinterpret_cast<float2*>(shared_at(address & ~15, 16))[address / 8 % 2]; }

uint4 load_matrices(u32 row, bool transposed) {
  const auto rows = gather(*reinterpret_cast<uint4*>(shared_at(row, 16)));
  const int quad = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
  const auto word = [&](int matrix) {
    const auto at = [&](int r, int c) -> u32 { return reinterpret_cast<const u16*>(&rows[matrix * 8 + r])[c]; };
    return transposed ? at(pair, quad) | at(pair + 1, quad) << 16 : at(quad, pair) | at(quad, pair + 1) << 16;
  };
  return {word(0), word(1), word(2), word(3)};
}

void mma(float (&c)[4], uint4 a, u32 b0, u32 b1) {
  struct Operands { u32 a[4], b[2]; float* c; };
  gather(Operands{{a.x, a.y, a.z, a.w}, {b0, b1}, c}, [](Operands* lanes) {
    double rows[16][16], columns[16][8], sums[8];
    for (int lane = 0; lane < 32; ++lane) {
      const int quad = lane / 4, pair = lane % 4 * 2;
      for (int i = 0; i < 4; ++i) widen(lanes[lane].a[i], rows[quad + i % 2 * 8][pair + i / 2 * 8], rows[quad + i % 2 * 8][pair + i / 2 * 8 + 1]);
      for (int i = 0; i < 2; ++i) widen(lanes[lane].b[i], columns[pair + i * 8][quad], columns[pair + i * 8 + 1][quad]);
    }
    for (int r = 0; r < 16; ++r) {
      const auto at = [&](int c) -> float& { return lanes[r % 8 * 4 + c / 2].c[r / 8 * 2 + c % 2]; };
      for (int c = 0; c < 8; ++c) sums[c] = at(c);
      tensor_step(sums, rows[r], columns);
      for (int c = 0; c < 8; ++c) at(c) = sums[c];
    }
  });
}

void mma_tf32(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  struct Operands { u32 a[4], b[2]; };
  const auto lanes = gather(Operands{{a[0], a[1], a[2], a[3]}, {b[0], b[1]}});
  const int quad = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    double sum = c[i];
    for (int k = 0; k < 8; ++k) {
      const u32 x = lanes[quad * 4 + k % 4].a[i / 2 + k / 4 * 2], y = lanes[(pair + i % 2) * 4 + k % 4].b[k / 4];
      sum += double(__uint_as_float(x & ~0x1fffu)) * __uint_as_float(y & ~0x1fffu);
    }
    c[i] = std::abs(float(sum)) > std::abs(sum) ? std::nextafter(float(sum), 0.f) : sum;  // toward zero
  }
}

void mma_f64(double (&c)[4], const double (&a)[4], const double (&b)[2]) {
  struct Operands { const double *a, *b; double* c; };
  gather(Operands{a, b, c}, [](Operands* lanes) {
    for (int e = 0; e < 32 * 4; ++e) {
      const int lane = e / 4, i = e % 4;
      for (int k = 0; k < 8; ++k)
        lanes[lane].c[i] += lanes[lane / 4 * 4 + k % 4].a[i / 2 + k / 4 * 2] * lanes[(lane % 4 * 2 + i % 2) * 4 + k % 4].b[k / 4];
    }
  });
}

u32 round_tf32(float value) { return std::isfinite(value) ? __float_as_uint(value) + 0x1000 & ~0x1fffu : __float_as_uint(value); }

u32 pack_bf16(float low, float high) {
  const auto round = [](float value) {
    const u32 bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

// Rounding to an odd float32 first leaves the second rounding the only one that counts.
u32 fma_bf16(u32 a, u32 b, u32 c) {
  const auto one = [](double x, double y, double z) {
    const double product = x * y, sum = product + z, of_z = sum - product;
    const float near = sum;
    const double lost = (sum - near) + ((product - (sum - of_z)) + (z - of_z));
    if (!std::isfinite(near) || lost == 0 || __float_as_uint(near) & 1) return near;
    return std::nextafter(near, lost > 0 ? INFINITY : -INFINITY);
  };
  double x[2], y[2], z[2];
  widen(a, x[0], x[1]), widen(b, y[0], y[1]), widen(c, z[0], z[1]);
  return pack_bf16(one(x[0], y[0], z[0]), one(x[1], y[1], z[1]));
}

float2 unpack_e4m3(u16 pair) {
  const auto one = [](int code) { return std::ldexp((code & 7) + (code & 120 ? 8.f : 0.f), std::max(code >> 3 & 15, 1) - 10) * (code & 128 ? -1 : 1); };
  return {one(pair), one(pair >> 8)};
}

}  // namespace ptx
