#ifndef OPFORGE_NUMERIC
#define OPFORGE_NUMERIC
#define OPFORGE_INLINE __device__ __forceinline__

// Arithmetic with one rounding per call, which no compiler flag can fuse or reorder.
namespace opforge {

template <class T>
struct alignas(2 * sizeof(T)) Complex {
  T re, im;
};

OPFORGE_INLINE float add(float a, float b) { return __fadd_rn(a, b); }
OPFORGE_INLINE float multiply(float a, float b) { return __fmul_rn(a, b); }
OPFORGE_INLINE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }

OPFORGE_INLINE double add(double a, double b) { return __dadd_rn(a, b); }
OPFORGE_INLINE double multiply(double a, double b) { return __dmul_rn(a, b); }
OPFORGE_INLINE double multiply_add(double a, double b, double c) { return __fma_rn(a, b, c); }

// Integers wrap, which C++ defines for unsigned types alone.
OPFORGE_INLINE int add(int a, int b) { return unsigned(a) + unsigned(b); }
OPFORGE_INLINE int multiply(int a, int b) { return unsigned(a) * unsigned(b); }
OPFORGE_INLINE int multiply_add(int a, int b, int c) { return add(multiply(a, b), c); }

template <class T>
OPFORGE_INLINE Complex<T> add(Complex<T> a, Complex<T> b) {
  return {add(a.re, b.re), add(a.im, b.im)};
}
template <class T>
OPFORGE_INLINE Complex<T> multiply(Complex<T> a, Complex<T> b) {
  return {multiply_add(a.re, b.re, multiply(-a.im, b.im)), multiply_add(a.re, b.im, multiply(a.im, b.re))};
}
template <class T>
OPFORGE_INLINE Complex<T> multiply_add(Complex<T> a, Complex<T> b, Complex<T> c) {
  return {multiply_add(a.re, b.re, multiply_add(-a.im, b.im, c.re)),
          multiply_add(a.re, b.im, multiply_add(a.im, b.re, c.im))};
}

template <class T>
OPFORGE_INLINE bool is_zero(T x) { return x == T{}; }
template <class T>
OPFORGE_INLINE bool is_zero(Complex<T> x) { return x.re == 0 && x.im == 0; }

// Unlike fmax and fmin, these pass a NaN in x on.
template <class T>
OPFORGE_INLINE T at_least(T x, T low) { return x < low ? low : x; }
template <class T>
OPFORGE_INLINE T at_most(T x, T high) { return x > high ? high : x; }

// Nested loops of these extents, last fastest, all unrolled so that the arrays they index stay in registers.
template <int kExtent, int... kInner, class Body, class... Outer>
OPFORGE_INLINE void unrolled(const Body& body, Outer... outer) {
#pragma unroll
  for (int i = 0; i < kExtent; ++i) {
    if constexpr (sizeof...(kInner) == 0) {
      body(outer..., i);
    } else {
      unrolled<kInner...>(body, outer..., i);
    }
  }
}

// x / divisor for x below half the type's range; the host derives the multiplier and shift from the divisor.
OPFORGE_INLINE unsigned quotient(unsigned x, unsigned multiplier, unsigned shift) {
  return __umulhi(2 * x, multiplier) >> shift;
}
OPFORGE_INLINE long long quotient(long long x, unsigned long long multiplier, unsigned shift) {
  return __umul64hi(2ull * x, multiplier) >> shift;
}

}  // namespace opforge
#endif

#if defined(__CUDA_FP16_TYPES_EXIST__) && !defined(OPFORGE_NUMERIC_F16)
#define OPFORGE_NUMERIC_F16
namespace opforge {
OPFORGE_INLINE __half add(__half a, __half b) { return __hadd_rn(a, b); }
OPFORGE_INLINE __half multiply(__half a, __half b) { return __hmul_rn(a, b); }
OPFORGE_INLINE __half multiply_add(__half a, __half b, __half c) {
#ifdef OPFORGE_HOST
  return __double2half(double(float(a)) * float(b) + float(c));  // Exact in a double wherever a tie could arise.
#else
  return __hfma(a, b, c);
#endif
}
}  // namespace opforge
#endif
