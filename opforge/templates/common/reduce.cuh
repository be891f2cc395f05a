#ifndef OPFORGE_REDUCE
#define OPFORGE_REDUCE

// Warp and block reductions: warp_reduce<Sum>(x), block_reduce<Max>(buffer, offset, count), and so on. Needs C++17.
//
// The operators are Sum, Prod, Max, Min, AbsMax, Mean, ArgMax, ArgMin, All and Any. __half and __nv_bfloat16 are
// reduced in float and give float; ArgMax and ArgMin give the first such index, as a long long. Max, Min and AbsMax
// pass NaN on, integer sums and products wrap, and the order of the arithmetic is fixed.
namespace opforge {
#define OPFORGE_PART static __device__ __forceinline__

template <class T> struct Arithmetic {
  static_assert(sizeof(T) == 2 && __is_class(T), "use bool, int, long long, __half, __nv_bfloat16, float or double");
  using Wide = float;
};
template <> struct Arithmetic<bool> { using Wide = bool; };
template <> struct Arithmetic<float> {
  using Wide = float;
  using Wrapping = float;
  OPFORGE_PART float highest() { return __int_as_float(0x7f800000); }
  OPFORGE_PART float lowest() { return -highest(); }
  OPFORGE_PART float magnitude(float x) { return fabsf(x); }
};
template <> struct Arithmetic<double> : Arithmetic<float> {
  using Wide = double;
  using Wrapping = double;
  OPFORGE_PART double magnitude(double x) { return fabs(x); }
};
template <class T, class Unsigned> struct IntegerArithmetic {
  using Wide = T;
  using Wrapping = Unsigned;
  OPFORGE_PART T highest() { return T(Unsigned(-1) >> 1); }
  OPFORGE_PART T lowest() { return -highest() - 1; }
  // That of lowest() does not fit, and saturates.
  OPFORGE_PART T magnitude(T x) { return x == lowest() ? highest() : x < 0 ? -x : x; }
};
template <> struct Arithmetic<int> : IntegerArithmetic<int, unsigned> {};
template <> struct Arithmetic<long> : IntegerArithmetic<long, unsigned long> {};
template <> struct Arithmetic<long long> : IntegerArithmetic<long long, unsigned long long> {};

// An operator lifts each element to a State, merges States, and finishes the last one.
template <class T> struct OnValues {
  using State = T;
  OPFORGE_PART T lift(T value, long long) { return value; }
  OPFORGE_PART T finish(T state, long long) { return state; }
};
template <class T> struct Sum : OnValues<T> {
  OPFORGE_PART T identity() { return 0; }
  OPFORGE_PART T merge(T a, T b) { return typename Arithmetic<T>::Wrapping(a) + b; }
};
template <class T> struct Prod : OnValues<T> {
  OPFORGE_PART T identity() { return 1; }
  OPFORGE_PART T merge(T a, T b) { return typename Arithmetic<T>::Wrapping(a) * b; }
};
template <class T> struct Mean : Sum<T> {
  static_assert(T(1) / 2 > 0, "Mean needs a floating type");
  OPFORGE_PART T finish(T state, long long count) { return state / T(count); }
};
template <class T> struct All : OnValues<T> {
  OPFORGE_PART T identity() { return true; }
  OPFORGE_PART T merge(T a, T b) { return bool(a) & bool(b); }
};
template <class T> struct Any : OnValues<T> {
  OPFORGE_PART T identity() { return false; }
  OPFORGE_PART T merge(T a, T b) { return bool(a) | bool(b); }
};

template <class T, bool kMax> struct Extreme : OnValues<T> {
  OPFORGE_PART T identity() { return kMax ? Arithmetic<T>::lowest() : Arithmetic<T>::highest(); }
  OPFORGE_PART bool beats(T a, T b) { return (kMax ? a > b : a < b) || (a != a && b == b); }
  OPFORGE_PART T merge(T a, T b) {
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(T) == 4 && T(1) / 2 > 0) {  // One instruction, which keeps max as fast as sum.
      if constexpr (kMax) asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
      else asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
      return a;
    } else
#endif
      return beats(b, a) ? b : a;
  }
};
template <class T> struct Max : Extreme<T, true> {};
template <class T> struct Min : Extreme<T, false> {};
template <class T> struct AbsMax : Max<T> {
  OPFORGE_PART T identity() { return 0; }
  OPFORGE_PART T lift(T value, long long) { return Arithmetic<T>::magnitude(value); }
};

template <class T, bool kMax> struct ArgExtreme {
  using Order = Extreme<T, kMax>;
  struct alignas(16) State { T value; long long index; };
  OPFORGE_PART State identity() { return {Order::identity(), Arithmetic<long long>::highest()}; }
  OPFORGE_PART State lift(T value, long long index) { return {value, index}; }
  OPFORGE_PART State merge(State a, State b) {
    const bool second = Order::beats(b.value, a.value) || (!Order::beats(a.value, b.value) && b.index < a.index);
    return {second ? b.value : a.value, second ? b.index : a.index};
  }
  OPFORGE_PART long long finish(State state, long long) { return state.index; }
};
template <class T> struct ArgMax : ArgExtreme<T, true> {};
template <class T> struct ArgMin : ArgExtreme<T, false> {};

OPFORGE_PART int thread_rank() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
OPFORGE_PART int block_threads() { return blockDim.x * blockDim.y * blockDim.z; }
OPFORGE_PART int warp_lanes() { return thread_rank() / 32 < block_threads() / 32 ? 32 : block_threads() % 32; }

// Lane `from`'s state, in a warp of `lanes` lanes.
template <class State>
OPFORGE_PART State state_of_lane(State state, int from, int lanes) {
  unsigned words[(sizeof(State) + 3) / 4] = {};
  memcpy(words, &state, sizeof(State));
#pragma unroll
  for (unsigned& word : words) word = __shfl_sync(0xffffffffu >> (32 - lanes), word, from);
  memcpy(&state, words, sizeof(State));
  return state;
}

// Within each group of `width` lanes, merges the lanes that are `stride` apart into the first `stride` of them.
template <class Op, class State>
OPFORGE_PART State merge_lanes(State state, int lane, int stride, int width, int lanes = 32) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    if (distance < stride || distance >= width) continue;
    const bool exists = lanes == 32 || lane + distance < lanes;
    const State merged = Op::merge(state, state_of_lane(state, exists ? lane + distance : lane, lanes));
    if (exists) state = merged;
  }
  return state;
}

template <class Op, class State>
OPFORGE_PART State merge_warp(State state) {
  return state_of_lane(merge_lanes<Op>(state, thread_rank() % 32, 1, 32, warp_lanes()), 0, warp_lanes());
}

template <class Op, class State>
OPFORGE_PART State merge_block(State state, int rank, int threads) {
  __shared__ State of_warp[32];
  state = merge_lanes<Op>(state, rank % 32, 1, 32, threads % 32 && rank / 32 == threads / 32 ? threads % 32 : 32);
  if (rank % 32 == 0) of_warp[rank / 32] = state;
  __syncthreads();
  state = of_warp[0];
  for (int warp = 1; warp * 32 < threads; ++warp) state = Op::merge(state, of_warp[warp]);
  __syncthreads();  // The next call writes of_warp again.
  return state;
}

template <class T>
OPFORGE_PART auto read_wide(const T* address) { return typename Arithmetic<T>::Wide(*address); }
// Any byte but 0 is true, where the compiler takes a bool to hold 0 or 1.
OPFORGE_PART bool read_wide(const bool* address) { return *reinterpret_cast<const unsigned char*>(address) != 0; }

// Elements first, first + step, ... below count, where element i is at buffer[i * stride].
template <class Op, class T>
OPFORGE_PART auto merge_elements(const T* buffer, long long first, long long step, long long count, long long stride = 1) {
  auto state = Op::identity();
  for (long long i = first; i < count; i += step) {
    state = Op::merge(state, Op::lift(read_wide(buffer + i * stride), i));
  }
  return state;
}

// Every lane of the warp calls these, and gets the result. An index is a lane, or a place counted from `offset`.
template <template <class> class Operator, class T, class Op = Operator<typename Arithmetic<T>::Wide>>
OPFORGE_PART auto warp_reduce(T value) {
  return Op::finish(merge_warp<Op>(Op::lift(typename Arithmetic<T>::Wide(value), thread_rank() % 32)), warp_lanes());
}
template <template <class> class Operator, class T, class Op = Operator<typename Arithmetic<T>::Wide>>
OPFORGE_PART auto warp_reduce(const T* buffer, long long offset, long long count) {
  return Op::finish(merge_warp<Op>(merge_elements<Op>(buffer + offset, thread_rank() % 32, warp_lanes(), count)), count);
}

// Every thread of the block calls these, and gets the result. The block has any shape, and up to 1024 threads.
template <template <class> class Operator, class T, class Op = Operator<typename Arithmetic<T>::Wide>>
OPFORGE_PART auto block_reduce(T value) {
  const auto state = Op::lift(typename Arithmetic<T>::Wide(value), thread_rank());
  return Op::finish(merge_block<Op>(state, thread_rank(), block_threads()), block_threads());
}
template <template <class> class Operator, class T, class Op = Operator<typename Arithmetic<T>::Wide>>
OPFORGE_PART auto block_reduce(const T* buffer, long long offset, long long count) {
  const auto state = merge_elements<Op>(buffer + offset, thread_rank(), block_threads(), count);
  return Op::finish(merge_block<Op>(state, thread_rank(), block_threads()), count);
}

// Thread t < stride gets column t of a [length / stride, stride] array; an index is a row. It holds no barrier.
template <template <class> class Operator, class T, class Op = Operator<typename Arithmetic<T>::Wide>>
OPFORGE_PART auto strided_fold(const T* buffer, long long length, int stride) {
  const long long rows = thread_rank() < stride ? length / stride : 0;
  return Op::finish(merge_elements<Op>(buffer + thread_rank(), 0, 1, rows, stride), rows);
}

#undef OPFORGE_PART
}  // namespace opforge
#endif
