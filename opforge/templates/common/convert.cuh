#ifndef OPFORGE_CONVERT
#define OPFORGE_CONVERT

struct __nv_fp8x2_e4m3;

namespace opforge {

template <class Two> constexpr bool kIsE4m3 = false;
template <> constexpr bool kIsE4m3<__nv_fp8x2_e4m3> = true;

// Two values as FP8, in the low 16 bits. `Two` is the pair type, whose constructor is one instruction from sm_89.
template <class Two>
OPFORGE_INLINE unsigned two_fp8(float low, float high) {
#if __CUDA_ARCH__ >= 890
  return Two(make_float2(low, high)).__x;
#else
  // CUDA's own stand-in branches and goes through double, which is slow and spills.
  constexpr int kFraction = kIsE4m3<Two> ? 3 : 2, kBias = kFraction == 3 ? 7 : 15, kDropped = 23 - kFraction;
  const auto code = [](float x) -> unsigned {
    const float magnitude = fminf(fabsf(x), kFraction == 3 ? 448.0f : 57344.0f);
    // Adding this number leaves a subnormal's code, rounded, in the sum's last bits.
    const int bits = __float_as_int(magnitude), rounder = 128 - kBias + kDropped << 23;
    const int subnormal = __float_as_int(add(magnitude, __int_as_float(rounder))) - rounder;
    const int normal = bits - (127 - kBias << 23) + (1 << kDropped - 1) - 1 + (bits >> kDropped & 1) >> kDropped;
    return x != x ? 0x7f : (bits < 128 - kBias << 23 ? subnormal : normal) | (__float_as_int(x) >> 24 & 0x80);
  };
  return code(low) | code(high) << 8;
#endif
}

// Two values as f16s that can be rounded to e2m1 on their bits: bit 15 is the sign, bits 9 to 11 are the code toward
// zero, and bit 8 says whether to add one. Times 2^-14, e2m1's subnormals are f16's, so those bits would do but for ties.
// Stretched by 513/512, each tie of e2m1 is a tie of f16 that breaks the same way, and the conversion decides it
// exactly. Shrinking by 2043/2048 then puts the first f16 past each tie where bit 8 turns on.
OPFORGE_INLINE unsigned two_halves_for_e2m1(float low, float high) {
  constexpr unsigned kShrink = 0x3bfb3bfb;
  const auto stretched = [](float x) {
#if __CUDA_ARCH__ < 860
    x = fmaxf(fminf(x, 6.0f), -6.0f);
#endif
    return multiply(x, 0x1.008p-14f);
  };
  unsigned two;
#ifdef OPFORGE_HOST
  const __half shrink = __half_raw{(unsigned short)kShrink};
  const __half halves[] = {__hmul_rn(__half(stretched(low)), shrink), __hmul_rn(__half(stretched(high)), shrink)};
  memcpy(&two, halves, sizeof(two));
#else
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(two) : "f"(stretched(low)), "f"(stretched(high)));
#else
  asm("{ .reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }" : "=r"(two) : "f"(stretched(low)), "f"(stretched(high)));
#endif
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(two) : "r"(kShrink));
#if __CUDA_ARCH__ >= 860
  // To 6 at most, keeping the sign. The NaN that arithmetic gives has none.
  asm("min.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(two) : "r"(0x0e000e00));
#endif
#endif
  return two;
}

OPFORGE_INLINE unsigned select_bits(unsigned mask, unsigned if_set, unsigned if_clear) {
#ifdef OPFORGE_HOST
  return if_set & mask | if_clear & ~mask;
#else
  // Left to itself, the compiler merges the masks of nested selections, and needs more instructions.
  asm("lop3.b32 %0, %1, %0, %2, 0xca;" : "+r"(if_set) : "r"(mask), "r"(if_clear));
  return if_set;
#endif
}

// Two values as e2m1, the first in the low half; or four, or eight. It rounds to nearest even and saturates, and NaN
// becomes +6. Without the instruction, eight take 3.5 instructions each; CUDA's own stand-in goes through double.
template <int N, class Value>
OPFORGE_INLINE Pack<unsigned char, N / 2> to_e2m1(const Value& value) {
  unsigned word = 0;
#if defined(__CUDA_ARCH_FAMILY_SPECIFIC__) && __CUDA_ARCH__ >= 1000
  unrolled<N / 2>([&](int i) {
    unsigned two;
    asm("{ .reg .b8 two; cvt.rn.satfinite.e2m1x2.f32 two, %2, %1; cvt.u32.u8 %0, two; }" : "=r"(two) : "f"(value(2 * i)), "f"(value(2 * i + 1)));
    word |= two << 8 * i;
  });
#else
  // The codes of every other value, each in the high half of a byte.
  const auto alternate = [&](int first) {
    const unsigned front = two_halves_for_e2m1(value(first), N > 2 ? value(first + 2) : 0.0f);
    const unsigned back = N > 4 ? two_halves_for_e2m1(value(first + 4), value(first + 6)) : 0;
    const unsigned bytes = __byte_perm(front, back, 0x7531);
    return select_bits(0x80808080, bytes, bytes * 8 + 0x08080808);
  };
  word = select_bits(0xf0f0f0f0, alternate(1), alternate(0) >> 4);
#endif
  return {{typename Pack<unsigned char, N / 2>::Word(word)}};
}

// Two values to an instruction. FP8 saturates; 16-bit types overflow to infinity.
template <class T, class Two, int N, class Value>
OPFORGE_INLINE Pack<T, N> convert(const Value& value) {
  if constexpr (sizeof(T) == 1 && N == 1) {
    return {{(unsigned char)two_fp8<Two>(value(0), 0)}};
  } else if constexpr (N == 1 || sizeof(T) == 4) {
    T values[N];
    unrolled<N>([&](int i) { values[i] = T(value(i)); });
    return Pack<T, N>::of(values);
  } else {
    Pack<T, N> pack;
    unsigned words[N * sizeof(T) / 4];
    unrolled<N * sizeof(T) / 4>([&](int w) {
      if constexpr (sizeof(T) == 1) {
        words[w] = two_fp8<Two>(value(4 * w), value(4 * w + 1)) | two_fp8<Two>(value(4 * w + 2), value(4 * w + 3)) << 16;
      } else {
        const Two two(T(value(2 * w)), T(value(2 * w + 1)));
        memcpy(words + w, &two, 4);
      }
    });
    memcpy(&pack, words, sizeof(pack));
    return pack;
  }
}

// The largest of a whole warp's values.
OPFORGE_INLINE int warp_largest(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(0xffffffffu, value);
#else
  for (int distance = 16; distance > 0; distance /= 2) value = max(value, __shfl_xor_sync(0xffffffffu, value, distance));
  return value;
#endif
}
// For magnitudes, which are not negative or NaN.
OPFORGE_INLINE float warp_largest(float magnitude) { return __int_as_float(warp_largest(__float_as_int(magnitude))); }

}  // namespace opforge
#endif
