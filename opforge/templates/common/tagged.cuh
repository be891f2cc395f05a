#ifndef OPFORGE_TAGGED
#define OPFORGE_TAGGED

// Data that crosses GPUs with no fence. An 8-byte word arrives whole, so 4 bytes of it can vouch for the other 4.
namespace opforge {

// One instruction moves both, but as two accesses, which may land in either order.
struct alignas(16) TwoWords {
  unsigned long long low, high;

  OPFORGE_INLINE void store_if(bool valid, TwoWords* address) const {
#ifdef OPFORGE_HOST
    if (!valid) return;
    emulator::check_write(address, sizeof(*this));
    __atomic_store_n(&address->low, low, __ATOMIC_RELAXED), __atomic_store_n(&address->high, high, __ATOMIC_RELAXED);
#else
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.relaxed.sys.global.v2.u64 [%1], {%2, %3}; }"
                 :: "r"(int(valid)), "l"(address), "l"(low), "l"(high) : "memory");
#endif
  }

  OPFORGE_INLINE void load_if(bool valid, const TwoWords* address) {
#ifdef OPFORGE_HOST
    if (!valid) return;
    emulator::check_read(address, sizeof(*this));
    low = __atomic_load_n(&address->low, __ATOMIC_RELAXED), high = __atomic_load_n(&address->high, __ATOMIC_RELAXED);
#else
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.relaxed.sys.global.v2.u64 {%0, %1}, [%3]; }"
                 : "+l"(low), "+l"(high) : "r"(int(valid)), "l"(address) : "memory");
#endif
  }
};

// 16 bytes of data in four tagged words. In memory its halves lie kPitch apart, so a warp's accesses are contiguous.
template <int kPitch>
struct Letter {
  TwoWords first, second;

  static OPFORGE_INLINE Letter of(uint4 data, unsigned tag) {
    const unsigned long long above = (unsigned long long)tag << 32;
    return {{above | data.x, above | data.y}, {above | data.z, above | data.w}};
  }
  OPFORGE_INLINE void store_if(bool valid, TwoWords* box) const { first.store_if(valid, box), second.store_if(valid, box + kPitch); }
  OPFORGE_INLINE void load_if(bool valid, const TwoWords* box) { first.load_if(valid, box), second.load_if(valid, box + kPitch); }

  OPFORGE_INLINE uint4 data() const { return {unsigned(first.low), unsigned(first.high), unsigned(second.low), unsigned(second.high)}; }
  // Zero if all four words bear the tag.
  OPFORGE_INLINE unsigned mismatch(unsigned tag) const {
    const auto of = [&](unsigned long long word) { return unsigned(word >> 32) ^ tag; };
    return of(first.low) | of(first.high) | of(second.low) | of(second.high);
  }
};

}  // namespace opforge
#endif
