#ifndef OPFORGE_MEMORY
#define OPFORGE_MEMORY

// Memory access. On the host emulator each access made through these functions is checked.
namespace opforge {

template <int kBytes> struct WordOf { using Type = uint4; };
template <> struct WordOf<8> { using Type = uint2; };
template <> struct WordOf<4> { using Type = unsigned; };
template <> struct WordOf<2> { using Type = unsigned short; };
template <> struct WordOf<1> { using Type = unsigned char; };

// N adjacent elements. They stay raw words until used, since unpacking right after a load would wait for it.
template <class T, int N>
struct Pack {
  using Word = typename WordOf<N * sizeof(T)>::Type;
  static constexpr int kWords = N * sizeof(T) / sizeof(Word);
  Word words[kWords];

  OPFORGE_INLINE T operator[](int i) const {
    T values[N];
    memcpy(values, words, sizeof(words));
    return values[i];
  }
  static OPFORGE_INLINE Pack of(const T (&values)[N]) {
    Pack pack;
    memcpy(pack.words, values, sizeof(values));
    return pack;
  }
};

// From global or shared memory; the address is aligned to the pack's size, or to 16 bytes.
template <int N, class T>
OPFORGE_INLINE Pack<T, N> load_pack(const T* address) {
  Pack<T, N> pack;
  const auto* words = reinterpret_cast<const typename Pack<T, N>::Word*>(address);
#pragma unroll
  for (int i = 0; i < pack.kWords; ++i) {
#ifdef OPFORGE_HOST
    emulator::check_read(words + i, sizeof(words[i]));
#endif
    pack.words[i] = words[i];
  }
  return pack;
}

// kStreaming marks lines as the first to be evicted. Neither uses the read-only path, whose loads the compiler may
// move ahead of wait_for_producer().
enum class Caching { kNormal, kStreaming };

#define OPFORGE_LOAD_IF(type, operands, ...)                                                    \
  if constexpr (kCaching == Caching::kStreaming) {                                              \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, " operands(".cs" type) "; }" : __VA_ARGS__ : "r"(int(valid)), "l"(address)); \
  } else {                                                                                      \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, " operands(type) "; }" : __VA_ARGS__ : "r"(int(valid)), "l"(address)); \
  }
#define OPFORGE_ONE(suffix) "%1, 0; @p ld.global" suffix " %0, [%2]"
#define OPFORGE_TWO(suffix) "%2, 0; @p ld.global" suffix " {%0, %1}, [%3]"
#define OPFORGE_FOUR(suffix) "%4, 0; @p ld.global" suffix " {%0, %1, %2, %3}, [%5]"

// A pack from global memory if `valid`, else zeros. Behind an ordinary `if`, the compiler moves the unpacking
// next to the load, and a run of loads then waits for each in turn.
template <int N, Caching kCaching = Caching::kNormal, class T>
OPFORGE_INLINE Pack<T, N> load_pack_if(bool valid, const T* address) {
  Pack<T, N> pack = {};
#ifdef OPFORGE_HOST
  if (valid) pack = load_pack<N>(address);
#else
  auto& word = pack.words[0];
  if constexpr (sizeof(word) == 16) {
#pragma unroll
    for (uint4& word : pack.words) {
      OPFORGE_LOAD_IF(".v4.u32", OPFORGE_FOUR, "+r"(word.x), "+r"(word.y), "+r"(word.z), "+r"(word.w))
      address += 16 / sizeof(T);
    }
  } else if constexpr (sizeof(word) == 8) {
    OPFORGE_LOAD_IF(".v2.u32", OPFORGE_TWO, "+r"(word.x), "+r"(word.y))
  } else {
    unsigned whole = 0;
    if constexpr (sizeof(word) == 4) { OPFORGE_LOAD_IF(".u32", OPFORGE_ONE, "+r"(whole)) }
    if constexpr (sizeof(word) == 2) { OPFORGE_LOAD_IF(".u16", OPFORGE_ONE, "+r"(whole)) }
    if constexpr (sizeof(word) == 1) { OPFORGE_LOAD_IF(".u8", OPFORGE_ONE, "+r"(whole)) }
    word = whole;
  }
#endif
  return pack;
}

template <class T, int N>
OPFORGE_INLINE void store_pack(T* address, const Pack<T, N>& pack) {
  auto* words = reinterpret_cast<typename Pack<T, N>::Word*>(address);
#pragma unroll
  for (int i = 0; i < pack.kWords; ++i) {
#ifdef OPFORGE_HOST
    emulator::check_write(words + i, sizeof(words[i]));
#else
    // The compiler splits an ordinary store of two doubles.
    if constexpr (sizeof(words[i]) == 16) {
      if (__isGlobal(address)) {
        const uint4 word = pack.words[i];
        asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                     :: "l"(words + i), "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w) : "memory");
        continue;
      }
    }
#endif
    words[i] = pack.words[i];
  }
}

template <class T>
OPFORGE_INLINE T load(const T* address) { return load_pack<1>(address)[0]; }

template <class T>
OPFORGE_INLINE void store(T* address, T value) { store_pack(address, Pack<T, 1>::of({value})); }

// The block's shared memory, of the size that the plan gives.
template <class T>
OPFORGE_INLINE T* shared_memory() {
#ifdef OPFORGE_HOST
  return reinterpret_cast<T*>(emulator::shared);
#else
  extern __shared__ uint4 opforge_shared[];
  return reinterpret_cast<T*>(opforge_shared);
#endif
}

// Starts a copy from global to shared memory, of zeros unless `valid`. It has landed once wait_for_copies() covers it.
template <int N, Caching kCaching = Caching::kNormal, class T>
OPFORGE_INLINE void copy_async(T* shared, const T* global, bool valid) {
  constexpr int kBytes = N * sizeof(T);
#ifdef OPFORGE_HOST
  emulator::copy_async(shared, valid ? global : nullptr, kBytes);
#else
  // cp.async needs sm_80 and four bytes or more.
#if __CUDA_ARCH__ >= 800
  if constexpr (kBytes >= 4) {
    const unsigned to = __cvta_generic_to_shared(shared), bytes = valid ? kBytes : 0;
    if constexpr (kBytes == 16 && kCaching == Caching::kStreaming) {
      unsigned long long policy;
      asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
      asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;"
                   :: "r"(to), "l"(global), "r"(bytes), "l"(policy) : "memory");
    } else if constexpr (kBytes == 16) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(global), "r"(bytes) : "memory");
    } else {
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                   :: "r"(to), "l"(global), "n"(kBytes), "r"(bytes) : "memory");
    }
  } else
#endif
    store_pack(shared, load_pack_if<N, kCaching>(valid, global));
#endif
}

OPFORGE_INLINE void commit_copies() {
#ifdef OPFORGE_HOST
  emulator::commit_copies();
#elif __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for this thread's groups, all but the latest kPending.
template <int kPending>
OPFORGE_INLINE void wait_for_copies() {
#ifdef OPFORGE_HOST
  emulator::wait_for_copies(kPending);
#elif __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// Under programmatic dependent launch a kernel starts before the one ahead of it has finished, so this comes before
// the first access to global memory.
OPFORGE_INLINE void wait_for_producer() {
#ifdef OPFORGE_HOST
  emulator::wait_for_producer();
#elif __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace opforge
#endif
