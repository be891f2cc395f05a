#ifndef OPFORGE_STAGE_FOUND_SCALE
#define OPFORGE_STAGE_FOUND_SCALE

// The rules that take a block's largest magnitude to its scale. That is NaN if the whole block is, and counts as 0.
namespace opforge {

template <class Stored>
struct FoundScale {
  float factor;   // The block is multiplied by this,
  Stored stored;  // and this goes into scale_inv.
};

// The factor takes `largest` to `limit`. It is 1 for zeros and infinities, and `greatest` where it would overflow.
// `mask` is all ones, or keeps the exponent alone.
struct Ratio {
  using Stored = float;
  float limit, greatest, epsilon;
  int mask;

  OPFORGE_INLINE FoundScale<float> operator()(float largest) const {
    const float infinity = __int_as_float(0x7f800000);
    largest = fmaxf(largest, epsilon);
    if (mask != -1 && largest > 1e-30f && largest < infinity) {
      // No quotient of these limits rounds up to a power of two, so a difference of bits has the quotient's exponent.
      const int factor = __float_as_int(limit) - __float_as_int(largest) + 0x3f800000 & mask;
      return {__int_as_float(factor), __int_as_float(0x7f000000 - factor)};
    }
    if (largest == 0 || largest == infinity) return {1, 1};
    const float quotient = __fdiv_rn(limit, largest);
    const float factor = __int_as_float(__float_as_int(quotient == infinity ? greatest : quotient) & mask);
    return {factor, __frcp_rn(factor)};
  }
};

// A power of two, stored as its biased exponent. It is found from the bits, since log2 errs just above a power of two.
struct Exponent {
  using Stored = unsigned char;
  float inverse_limit;
  int limit_exponent;
  bool rounds_up;

  OPFORGE_INLINE FoundScale<unsigned char> operator()(float largest) const {
    constexpr int kLeast = 0x00400000, kInfinity = 0x7f800000;  // The first is 2^-127.
    largest = fmaxf(largest, 0);
    const int ratio = __float_as_int(multiply(largest, inverse_limit));
    const int up = ratio <= kLeast ? 0 : ratio + 0x007fffff >> 23;
    const int down = at_least((__float_as_int(largest) >> 23) - limit_exponent, 0);
    const int biased = ratio == kInfinity ? 254 : rounds_up ? up : down;
    return {__int_as_float(at_least(254 - biased << 23, kLeast)), (unsigned char)biased};
  }
};

// A scale in e4m3, under a positive one for the whole tensor.
struct TwoLevel {
  using Stored = unsigned char;
  float over_six, inverse;

  OPFORGE_INLINE explicit TwoLevel(float tensor_scale) : over_six(multiply(tensor_scale, 1 / 6.0f)), inverse(__frcp_rn(tensor_scale)) {}

  template <class TwoE4m3 = __nv_fp8x2_e4m3>
  OPFORGE_INLINE unsigned char code(float largest) const { return two_fp8<TwoE4m3>(multiply(fmaxf(largest, 0), over_six), 0); }

  OPFORGE_INLINE float factor(unsigned code) const {
    // With its exponent in an f32's, an e4m3 is 2^120 too small, whether it is subnormal or not.
    const float scale = multiply(__int_as_float(code << 20 & 0x07f00000 | code << 24 & 0x80000000), 0x1p120f);
    return fminf(__frcp_rn(multiply(scale, inverse)), 3.40282347e+38f);
  }

  template <class TwoE4m3 = __nv_fp8x2_e4m3>
  OPFORGE_INLINE FoundScale<unsigned char> operator()(float largest) const {
    const unsigned char stored = code<TwoE4m3>(largest);
    return {factor(stored), stored};
  }
};

// Where a matrix's scale lies. `steps` go to the next line, block, 32 lines, 128 lines and 4 blocks; only scales of one
// byte are ever swizzled, and so need the last three.
template <class T>
OPFORGE_INLINE T* scale_at(T* scales, const long long (&steps)[5], unsigned long long line, unsigned long long block) {
  if constexpr (sizeof(T) > 1) return scales + (long long)line * steps[0] + (long long)block * steps[1];
  scales += int(line % 32) * steps[0] + int(line / 32 % 4) * steps[2] + (long long)(line / 128) * steps[3];
  return scales + int(block % 4) * steps[1] + (long long)(block / 4) * steps[4];
}

}  // namespace opforge
#endif
