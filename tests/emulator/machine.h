// Enough of CUDA to run a kernel on one CPU core. Every kernel is compiled with this header, so what
// takes long to compile or to run is only declared here, and built once from the .cpp files.
#pragma once
#include <cmath>
#include <cstring>

#define __device__
#define __forceinline__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define REQUIRE(condition) \
  if (!(condition)) machine::fail(__FILE__, __LINE__, #condition)

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct Index { unsigned x; };
extern Index threadIdx, blockIdx, gridDim;

namespace machine {

[[noreturn]] void fail(const char* file, int line, const char* condition);

// Some consecutive blocks of the grid, side by side.
void run(unsigned first, unsigned grid, unsigned threads, unsigned shared_bytes, void (*kernel)(const void*), const void* arguments);

// Posts this lane's word, and returns those of its warp.
const unsigned long long* exchange(unsigned long long word);

template <class T>
T value_of_lane(T value, unsigned lane) {
  unsigned long long word = 0;
  static_assert(sizeof value <= sizeof word);
  std::memcpy(&word, &value, sizeof value);
  std::memcpy(&value, exchange(word) + lane % 32, sizeof value);
  return value;
}

}  // namespace machine

inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
inline unsigned long long __float2ull_rn(float value) { return value > 0 ? std::llrint(value) : 0; }
inline unsigned long long __double2ull_ru(double value) { return std::ceil(value); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
using std::fabs, std::fma, std::sqrt;
inline double rsqrt(double value) { return 1 / std::sqrt(value); }
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
inline float min(float a, float b) { return std::fmin(a, b); }
inline float max(float a, float b) { return std::fmax(a, b); }
template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
template <class T> T __ldg(const T* at) { REQUIRE(size_t(at) % alignof(T) == 0); return *at; }
template <class T> T __ldcg(const T* at) { return __ldg(at); }
template <class T> T atomicAdd(T* at, T value) { return (*at += value) - value; }
template <class T> T atomicMax(T* at, T value) { const T old = *at; *at = max(old, value); return old; }
template <class T> void atomicCAS(T* at, T expected, T value) { if (*at == expected) *at = value; }

void __syncthreads();
void __syncwarp();
template <class T> T __shfl_sync(unsigned, T value, int lane) { return machine::value_of_lane(value, lane); }
template <class T> T __shfl_xor_sync(unsigned, T value, int mask) { return machine::value_of_lane(value, threadIdx.x ^ mask); }
template <class T> T __shfl_up_sync(unsigned, T value, unsigned by) {
  return machine::value_of_lane(value, threadIdx.x - (threadIdx.x % 32 >= by ? by : 0));
}
unsigned __ballot_sync(unsigned, bool vote);
inline bool __any_sync(unsigned lanes, bool vote) { return __ballot_sync(lanes, vote); }
unsigned __reduce_max_sync(unsigned, unsigned value);
unsigned __byte_perm(unsigned low, unsigned high, unsigned selector);
