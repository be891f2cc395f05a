#ifndef OPFORGE_ACTIVATIONS
#define OPFORGE_ACTIVATIONS

// Each passes NaN on and gives none otherwise. The smooth ones are within 2^-20 (1 + |y|) in f32, and branch-free,
// since on a small problem their latency adds straight to the kernel's.
namespace opforge {

// Both are good to 2 units in the last place, and flush subnormals.
OPFORGE_INLINE float fast_exp2(float x) {
#ifdef OPFORGE_HOST
  return exp2f(x);
#else
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#endif
}
OPFORGE_INLINE float fast_reciprocal(float x) {
#ifdef OPFORGE_HOST
  return 1 / x;
#else
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#endif
}

// x times a gate that is 0 long before x reaches -1000; the limit keeps -inf from giving NaN.
template <class T>
OPFORGE_INLINE T gated(T x, T gate) { return multiply(at_least(x, T(-1000)), gate); }

template <class T>
OPFORGE_INLINE T relu(T x) { return at_least(x, T(0)); }
template <class T>
OPFORGE_INLINE T srelu(T x) { return multiply(relu(x), relu(x)); }
template <class T>
OPFORGE_INLINE T leaky_relu(T x, T slope) { return x < 0 ? multiply(x, slope) : x; }
template <class T>
OPFORGE_INLINE T clamp(T x, T low, T high) { return at_most(at_least(x, low), high); }
template <class T>
OPFORGE_INLINE T hardswish(T x) { return gated(x, multiply(clamp(add(x, T(3)), T(0), T(6)), T(1) / 6)); }

OPFORGE_INLINE float sigmoid(float x) { return fast_reciprocal(add(1.0f, fast_exp2(multiply(x, -1.44269504f)))); }
OPFORGE_INLINE double sigmoid(double x) { return 1 / add(1.0, exp(-x)); }

template <class T>
OPFORGE_INLINE T silu(T x) { return gated(x, sigmoid(x)); }
template <class T>
OPFORGE_INLINE T qgelu(T x) { return gated(x, sigmoid(multiply(x, T(1.702)))); }

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
template <class T>
OPFORGE_INLINE T gelu_tanh(T x) {
  return gated(x, sigmoid(multiply(x, multiply_add(multiply(x, x), T(0.07135481627260025), T(1.5957691216057308)))));
}

// gelu(x) = relu(x) - |x| Phi(-|x|). The polynomial is a weighted minimax fit of log2 Phi(-t), which underflows by 14.5.
OPFORGE_INLINE float gelu(float x) {
  constexpr float kFit[] = {4.24502177e-05f, -7.9173065e-04f, 8.05938803e-03f, -5.32745123e-02f, -0.458933145f, -1.15113616f, -1};
  const float t = fminf(fabsf(x), 14.5f);
  float log2_tail = -9.15742419e-07f;
#pragma unroll
  for (const float coefficient : kFit) log2_tail = multiply_add(log2_tail, t, coefficient);
  return multiply_add(-t, fast_exp2(log2_tail), relu(x));
}
OPFORGE_INLINE double gelu(double x) { return gated(x, multiply(0.5, erfc(multiply(x, -0.70710678118654752)))); }

}  // namespace opforge
#endif
