// What generated CUDA source needs ahead of it to build for the host. It is precompiled, so it includes the headers
// of every element type.
#define OPFORGE_HOST
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
// GCC would instantiate the Bessel functions and their kind in every build, which takes as long as a kernel.
#undef _GLIBCXX_USE_STD_SPEC_FUNCS
#include <math.h>
#include <vector_functions.h>

#include "runtime.h"

#undef __forceinline__
#undef __shared__
#undef __launch_bounds__
#define __forceinline__ inline
#define __shared__ static thread_local
#define __launch_bounds__(...)
#define __syncthreads() emulator::barrier(__LINE__)
#define __syncthreads_or(vote) emulator::any_of(blockDim.x * blockDim.y * blockDim.z, vote)
#define __shfl_sync emulator::shuffle

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  static_assert(sizeof(T) == 4, "the emulator shuffles 32-bit values");
  unsigned word;
  memcpy(&word, &value, 4);
  word = emulator::shuffle_xor(mask, word, distance);
  memcpy(&value, &word, 4);
  return value;
}

inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double __fma_rn(double a, double b, double c) { return fma(a, b, c); }
inline int __float_as_int(float x) { int bits; memcpy(&bits, &x, 4); return bits; }
inline float __int_as_float(int bits) { float x; memcpy(&x, &bits, 4); return x; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned bits) {
  return ((unsigned long long)high << 32 | low) >> bits % 32;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned picked = 0;
  for (int i = 0; i < 4; ++i) picked |= unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return picked;
}
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (__uint128_t)a * b >> 64; }

// CUDA's own functions that an activation is likely to use. The C library has reserved some of the names.
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __tanhf tanhf
#define __fdividef(a, b) (float(a) / float(b))
#define __frcp_rn(x) (1 / float(x))
#define __saturatef(x) fminf(fmaxf(x, 0), 1)
#define rsqrtf(x) (1 / sqrtf(x))
#define rsqrt(x) (1 / sqrt(x))
#define normcdff(x) (erfcf(-0.70710678f * (x)) / 2)
template <class A, class B> auto max(A a, B b) { return a < b || a != a ? b : a; }
template <class A, class B> auto min(A a, B b) { return a > b || a != a ? b : a; }
// The C library's pass a signalling NaN on, and a GPU's do not.
#define fmaxf(a, b) ::max(float(a), float(b))
#define fminf(a, b) ::min(float(a), float(b))

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

namespace emulator {

template <class Parameters>
inline void invoke(void (*entry)(Parameters), const void* packed) {
  Parameters parameters;
  memcpy(&parameters, packed, sizeof(parameters));
  entry(parameters);
}

}  // namespace emulator

#define OPFORGE_EXPORT(symbol)                                                                                 \
  extern "C" __attribute__((visibility("default"))) const char* emulate_##symbol(const emulator::Request* r) { \
    return emulator::run([](const void* packed) { emulator::invoke(symbol, packed); }, r);                     \
  }
