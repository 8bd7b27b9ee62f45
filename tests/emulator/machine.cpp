// Every thread is a fiber, and the next one to run is drawn at random, so a missing barrier shows as a
// wrong result. Memory ordering is not modelled.
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <numeric>
#include <utility>
#include <vector>

#include "machine.h"

Index threadIdx, blockIdx, gridDim;

namespace machine {
namespace {

struct Thread;
using Threads = std::vector<Thread*>;
using Work = std::vector<std::function<void()>>;
struct Copy { unsigned target; const void* source; unsigned bytes; };

struct Meeting {
  Threads waiting;
  unsigned arrived = 0;
  bool any = false;
};

struct Mbarrier {
  int arrivals, pending, bytes = 0;
  unsigned phase = 0;
  Work copies;  // they land when somebody waits
  Threads sleepers;
};

struct Warp {
  Meeting meeting;
  alignas(16) char posted[2][32 * 32];  // two sets, so that one meeting serves an exchange
};

struct Block {
  unsigned index, threads, alive;
  std::vector<uint4> shared;
  Meeting barriers[16];
  Warp warps[32];
  std::map<unsigned, Mbarrier> mbarriers;
};

struct Thread {
  void* resume[5];
  unsigned block, index, exchanges;
  bool vote;
  const void* polled;  // the word that it last read, unless it has met others since
  unsigned long long seen;
  std::vector<Copy> copies;
  std::deque<std::vector<Copy>> copy_groups;
  Work open_products;
  std::deque<Work> products, stores;
};

std::vector<Block> blocks;
Threads fibers, ready, pollers;
Thread host, *self;
void (*body)(const void*);
const void* body_arguments;
unsigned long long now, alive, chance = 1;

Block& block() { return blocks[self->block]; }
Warp& warp() { return block().warps[self->index / 32]; }

void wake(Threads& sleepers) { ready.insert(ready.end(), sleepers.begin(), sleepers.end()), sleepers.clear(); }

// Threads sleep where the card's would spin. If all do, time passes and they look again, so deadlines expire.
void pass_time() {
  now += 100'000, wake(pollers);
  for (Block& each : blocks)
    for (auto& [address, state] : each.mbarriers) wake(state.sleepers);
}

[[gnu::noinline]] void jump_to(Thread* thread) { __builtin_longjmp(thread->resume, 1); }

[[gnu::noinline]] void suspend() {
  if (__builtin_setjmp(self->resume)) return;
  if (ready.empty() && alive) pass_time();
  if (ready.empty()) jump_to(&host);
  chance = chance * 6364136223846793005 + 1442695040888963407;
  std::swap(ready[(chance >> 32) * ready.size() >> 32], ready.back());
  self = ready.back(), ready.pop_back(), ++now;
  threadIdx.x = self->index, blockIdx.x = block().index;
  jump_to(self);
}

void sleep_among(Threads& sleepers) { sleepers.push_back(self), suspend(); }
void yield() { sleep_among(ready); }

// Fibers serve launch after launch, since starting one takes system calls.
void serve() {
  if (!__builtin_setjmp(fibers.back()->resume)) jump_to(&host);
  for (;;) body(body_arguments), --alive, --block().alive, suspend();
}

[[gnu::noinline]] void add_fiber() {
  static ucontext_t start;
  const size_t size = (128 << 10) + fibers.size() % 64 * 448;  // uneven, or all stacks would share a few sets of the cache
  fibers.push_back(new Thread);
  getcontext(&start);
  start.uc_stack = {.ss_sp = std::malloc(size), .ss_size = size};
  makecontext(&start, serve, 0);
  if (!__builtin_setjmp(host.resume)) setcontext(&start);
}

void arrive(Meeting& meeting, unsigned count) {
  if (++meeting.arrived < count) return;
  if (meeting.any)
    for (Thread* thread : meeting.waiting) thread->vote = true;
  wake(meeting.waiting), meeting.arrived = 0, meeting.any = false;
}

bool meet(Meeting& meeting, unsigned count, bool vote = false) {
  meeting.any |= vote, self->vote = false, self->polled = nullptr;
  meeting.waiting.push_back(self);
  arrive(meeting, count);
  suspend();
  return self->vote;
}

// Posts this lane's value, and returns those of its warp. The last lane to come first runs `work` on them.
template <class T, class ForAll = void (*)(T*)>
const T* gather(T value, ForAll work = [](T*) {}) {
  static_assert(32 * sizeof(T) <= sizeof Warp::posted[0]);
  Warp& own = warp();
  T* lanes = reinterpret_cast<T*>(own.posted[self->exchanges++ % 2]);
  lanes[self->index % 32] = value;
  if (own.meeting.arrived == 31) work(lanes);
  meet(own.meeting, 32);
  return lanes;
}

char* shared_at(unsigned address, unsigned bytes) {
  REQUIRE(address % (bytes == 4 || bytes == 8 ? bytes : 16) == 0 && address + size_t(bytes) <= block().shared.size() * 16);
  return reinterpret_cast<char*>(block().shared.data()) + address;
}

}  // namespace

void fail(const char* file, int line, const char* condition) {
  std::fprintf(stderr, "emulator: %s:%d: %s\n", file, line, condition), std::abort();
}

void run(unsigned first, unsigned grid, unsigned threads, unsigned shared_bytes, void (*kernel)(const void*), const void* arguments) {
  body = kernel, body_arguments = arguments, alive = grid * threads;
  blocks.resize(grid);
  for (Block& each : blocks) {
    each.index = first++, each.threads = each.alive = threads, each.mbarriers.clear();
    each.shared.assign(shared_bytes / 16, {~0u, ~0u, ~0u, ~0u});
    for (Meeting& barrier : each.barriers) barrier.arrived = 0, barrier.any = false;
  }
  while (fibers.size() < alive) add_fiber();
  for (unsigned i = 0; i < alive; ++i) {
    Thread& thread = *fibers[i];
    thread.block = i / threads, thread.index = i % threads, thread.exchanges = 0, thread.polled = nullptr;
    thread.copies.clear(), thread.copy_groups.clear(), thread.open_products.clear(), thread.products.clear(), thread.stores.clear();
    ready.push_back(&thread);
  }
  self = &host, suspend();
  REQUIRE(alive == 0);  // else some threads wait at a barrier that the others never reach
}

const unsigned long long* exchange(unsigned long long word) { return gather(word); }

}  // namespace machine

void __syncthreads() { machine::meet(machine::block().barriers[0], machine::block().threads); }
void __syncwarp() { machine::meet(machine::warp().meeting, 32); }

unsigned __ballot_sync(unsigned, bool vote) {
  const auto votes = machine::gather(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes[lane]) << lane;
  return bits;
}

unsigned __reduce_max_sync(unsigned, unsigned value) {
  const auto values = machine::gather(value);
  for (int lane = 0; lane < 32; ++lane) value = std::max(value, values[lane]);
  return value;
}

unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}
