#ifndef OPFORGE_QUANTISE
#define OPFORGE_QUANTISE

namespace opforge {

// Rounds to nearest even and saturates, infinities too. NaN stays NaN in FP8, whose constructors do all this.
template <class T>
OPFORGE_INLINE T saturate(float x) { return T(x); }
template <>
OPFORGE_INLINE signed char saturate(float x) { return x != x ? 0 : int(rintf(fminf(fmaxf(x, -128.0f), 127.0f))); }

template <class T>
OPFORGE_INLINE T quantised(float x, float scale) { return saturate<T>(multiply(x, scale)); }

template <class Params>
OPFORGE_INLINE float given_scale(const Params& p) { return p.scale_pointer ? load(p.scale_pointer) : p.scale; }
template <class Params>
OPFORGE_INLINE float earlier_amax(const Params& p) { return p.amax ? load(p.amax) : 0; }

// Raises *amax to `magnitude`, which is not negative or NaN.
OPFORGE_INLINE void raise_alone(float* amax, float magnitude) {
  const int bits = __float_as_int(magnitude);
#ifdef OPFORGE_HOST
  // A team's ranks run on threads of their own, and may share an amax.
  emulator::check_write(amax, sizeof(float));
  int* const word = reinterpret_cast<int*>(amax);
  int held = __atomic_load_n(word, __ATOMIC_RELAXED);
  while (bits > held && !__atomic_compare_exchange_n(word, &held, bits, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
#else
  atomicMax(reinterpret_cast<int*>(amax), bits);
#endif
}

// The same, where a warp shares an amax. `seen` is any earlier value of it: going by that spares nearly all of the
// atomics, which would queue at the one address.
OPFORGE_INLINE void raise_amax(float* amax, float seen, float magnitude) {
  int bits = __float_as_int(magnitude);
  if (bits <= __float_as_int(seen)) return;
#if __CUDA_ARCH__ >= 800
  const unsigned lanes = __activemask();
  bits = __reduce_max_sync(lanes, bits);
  if (threadIdx.x % 32 != __ffs(lanes) - 1) return;
#endif
  raise_alone(amax, __int_as_float(bits));
}

}  // namespace opforge
#endif
