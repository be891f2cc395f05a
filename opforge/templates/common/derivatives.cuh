#ifndef OPFORGE_DERIVATIVES
#define OPFORGE_DERIVATIVES

// The activations that have a backward pass. Each passes NaN on, and takes its limit at an infinity.
namespace opforge {

OPFORGE_INLINE float drelu(float x) { return x > 0 ? 1.0f : x <= 0 ? 0.0f : x; }
OPFORGE_INLINE float dsrelu(float x) { return multiply(2.0f, relu(x)); }

// The smooth ones have f'(x) = 1 - f'(-x), so they are worked out at -t = -|x|, where nothing cancels against 1.
OPFORGE_INLINE float distance_from_zero(float x) { return at_most(fabsf(x), 1000.0f); }
OPFORGE_INLINE float mirrored(float x, float at_minus_t) { return x < 0 ? at_minus_t : add(1.0f, -at_minus_t); }

// The slope of x * sigmoid(u(x)) at -t, given u(t) * log2(e) and t * u'(t).
OPFORGE_INLINE float gated_slope(float exponent, float t_du) {
  const float odds = fast_exp2(-exponent), rest = fast_reciprocal(add(1.0f, odds));
  return multiply(multiply(odds, rest), multiply_add(-t_du, rest, 1.0f));
}

OPFORGE_INLINE float dsilu(float x) {
  const float t = distance_from_zero(x);
  return mirrored(x, gated_slope(multiply(t, 1.44269504f), t));
}

OPFORGE_INLINE float dqgelu(float x) {
  const float t = distance_from_zero(x);
  return mirrored(x, gated_slope(multiply(t, 2.45546696f), multiply(t, 1.702f)));
}

OPFORGE_INLINE float dgelu_tanh(float x) {
  const float t = distance_from_zero(x), square = multiply(t, t);
  return mirrored(x, gated_slope(multiply(t, multiply_add(square, 0.102943240f, 2.30220820f)),
                                 multiply(t, multiply_add(square, 0.214064449f, 1.59576912f))));
}

// Phi(-t) - t phi(t). Phi(-t) / phi(t) is a polynomial in 1 / (1 + t / 4), a minimax fit.
OPFORGE_INLINE float dgelu(float x) {
  constexpr float kFit[] = {0.85919912f, -0.67405709f, 0.70875461f, 0.06047197f, 0.28158251f, 0.24767541f, 0};
  const float t = distance_from_zero(x), u = fast_reciprocal(multiply_add(t, 0.25f, 1.0f));
  float ratio = -0.2303124f;
#pragma unroll
  for (const float coefficient : kFit) ratio = multiply_add(ratio, u, coefficient);
  const float density = fast_exp2(multiply_add(multiply(t, t), -0.721347520f, -1.32574806f));
  return mirrored(x, multiply(density, add(ratio, -t)));
}

}  // namespace opforge
#endif
