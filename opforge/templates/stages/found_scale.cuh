#ifndef OPFORGE_STAGE_FOUND_SCALE
#define OPFORGE_STAGE_FOUND_SCALE

namespace opforge {

// The scale that takes `largest` to `limit`. It is 1 for zeros and infinities, and `most` where it would overflow.
// `mask` is all ones, or keeps the exponent alone.
OPFORGE_INLINE float found_scale(float largest, float epsilon, float limit, float most, int mask) {
  const float infinity = __int_as_float(0x7f800000);
  largest = fmaxf(largest, epsilon);
  if (largest == 0 || largest == infinity) return 1;
  const float scale = __fdiv_rn(limit, largest);
  return __int_as_float(__float_as_int(scale == infinity ? most : scale) & mask);
}

}  // namespace opforge
#endif
