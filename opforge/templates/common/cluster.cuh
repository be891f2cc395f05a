#ifndef OPFORGE_CLUSTER
#define OPFORGE_CLUSTER

// The blocks of a cluster (Entry.cluster) run at the same time, and can write one another's shared memory.
// Before sm_90 these functions compile, and trap.
namespace opforge {

OPFORGE_INLINE unsigned cluster_rank() {
  unsigned rank = 0;
#ifdef OPFORGE_HOST
  rank = emulator::cluster_rank();
#elif __CUDA_ARCH__ >= 900
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
#else
  __trap();
#endif
  return rank;
}

// Every thread of every block arrives and then waits, and may work in between. What a thread wrote before it arrived
// is seen by all after their wait. A warp calls these together, outside any branch that parts it.
OPFORGE_INLINE void cluster_arrive() {
#ifdef OPFORGE_HOST
  emulator::cluster_arrive(true);
#elif __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory");
#else
  __trap();
#endif
}

// Publishes no write, and so waits for none. It is enough to show that a block has started.
OPFORGE_INLINE void cluster_arrive_relaxed() {
#ifdef OPFORGE_HOST
  emulator::cluster_arrive(false);
#elif __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
#else
  __trap();
#endif
}

OPFORGE_INLINE void cluster_wait() {
#ifdef OPFORGE_HOST
  emulator::cluster_wait();
#elif __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait.acquire.aligned;" ::: "memory");
#else
  __trap();
#endif
}

// Writes the same place of shared_memory() in the block of this rank. One barrier must come before, so that the block
// has started, and one after, so that it has not exited.
OPFORGE_INLINE void store_in_block(unsigned rank, float* own_shared_address, float value) {
#ifdef OPFORGE_HOST
  emulator::store_in_block(rank, own_shared_address, value);
#elif __CUDA_ARCH__ >= 900
  const unsigned own = __cvta_generic_to_shared(own_shared_address);
  unsigned theirs;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(theirs) : "r"(own), "r"(rank));
  asm volatile("st.shared::cluster.f32 [%0], %1;" :: "r"(theirs), "f"(value) : "memory");
#else
  __trap();
#endif
}

}  // namespace opforge
#endif
