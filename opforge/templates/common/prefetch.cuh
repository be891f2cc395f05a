#ifndef OPFORGE_PREFETCH
#define OPFORGE_PREFETCH

namespace opforge {

// Starts to bring the sector at `address` into L2.
OPFORGE_INLINE void prefetch(const void* address) {
#ifdef OPFORGE_HOST
  emulator::check_read(address, 1);
#else
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

}  // namespace opforge
#endif
