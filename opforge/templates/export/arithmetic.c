/* Python's arithmetic, for plans. The limit leaves room for their sums. */
#define MOST_PRODUCT 2.8e17

static inline int64_t outgrown(struct call* call) {
  call->fits = 0;
  return 1;
}

static inline int64_t times(struct call* call, int64_t a, int64_t b) {
  const double product = (double)a * (double)b;
  return product < MOST_PRODUCT && product > -MOST_PRODUCT ? a * b : outgrown(call);
}

static inline int64_t floor_divided(struct call* call, int64_t a, int64_t b) {
  return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : outgrown(call);
}

static inline int64_t floor_remainder(struct call* call, int64_t a, int64_t b) { return a - floor_divided(call, a, b) * b; }

static inline int64_t shifted_left(struct call* call, int64_t a, int64_t bits) {
  return bits >= 0 && bits < 62 ? times(call, a, (int64_t)1 << bits) : outgrown(call);
}

static inline int64_t shifted_right(struct call* call, int64_t a, int64_t bits) {
  return bits >= 0 ? floor_divided(call, a, (int64_t)1 << (bits < 62 ? bits : 62)) : outgrown(call);
}

static inline int64_t magnitude(int64_t a) { return a < 0 ? -a : a; }

static inline int64_t bit_length(int64_t a) {
  int64_t length = 0;
  for (a = magnitude(a); a; a >>= 1) ++length;
  return length;
}

/* 2^(bits - 1 + shift) / divisor, rounded up, by long division. It may need all 64 bits. */
static inline int64_t multiplier_of(struct call* call, int64_t divisor, int64_t bits) {
  if (divisor <= 0) return outgrown(call);
  const uint64_t by = (uint64_t)divisor, top = (uint64_t)1 << (bits - 1);
  uint64_t quotient = top / by, remainder = top % by;
  for (int64_t shift = bit_length(divisor - 1); shift; --shift) {
    const int goes = 2 * remainder >= by;
    quotient = 2 * quotient + (uint64_t)goes;
    remainder = 2 * remainder - (goes ? by : 0);
  }
  return (int64_t)(quotient + (remainder != 0));
}

static inline uint64_t bits_of(double x) {
  uint64_t bits;
  memcpy(&bits, &x, sizeof(bits));
  return bits;
}

static inline int is_same(double a, double b) { return bits_of(a) == bits_of(b) || (isnan(a) && isnan(b)); }

/* To nearest even, in a type of so many fraction bits. Adding a large power of two pushes the others out. */
static inline double rounded(double x, int fraction_bits, int least_exponent) {
  int64_t exponent = (int64_t)(bits_of(x) >> 52 & 0x7ff) - 1023;
  if (exponent > 200) return x;
  exponent = exponent < least_exponent ? least_exponent : exponent;
  const uint64_t power_bits = (uint64_t)(exponent + 52 - fraction_bits + 1023) << 52;
  double power;
  memcpy(&power, &power_bits, sizeof(power));
  const volatile double sum = (signbit(x) ? -x : x) + power;
  return signbit(x) ? -(sum - power) : sum - power;
}

static inline double as_f16(double x) { return rounded(x, 10, -14); }
static inline double as_f32(double x) { return rounded(x, 23, -126); }
static inline double as_bf16(double x) { return rounded(as_f32(x), 7, -126); } /* By way of f32, as in NumPy. */
static inline int is_within(double x, double limit) { return !isfinite(x) || (x <= limit && x >= -limit); }
