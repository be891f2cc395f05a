#ifndef OPFORGE_TEAM
#define OPFORGE_TEAM

// A team's memory, and the barrier between its ranks.
namespace opforge {

// The accesses that cross GPUs.
OPFORGE_INLINE void store_release(unsigned long long* address, unsigned long long value) {
#ifdef OPFORGE_HOST
  __atomic_store_n(address, value, __ATOMIC_RELEASE);
#else
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
#endif
}
OPFORGE_INLINE unsigned long long load_acquire(const unsigned long long* address) {
#ifdef OPFORGE_HOST
  return __atomic_load_n(address, __ATOMIC_ACQUIRE);
#else
  unsigned long long value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
#endif
}

// Between two tries of a spin: gives the time in nanoseconds.
OPFORGE_INLINE unsigned long long spin_once() {
#ifdef OPFORGE_HOST
  return emulator::spin_once();
#else
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
#endif
}

enum class Scope { kThread, kWarp, kWarpgroup, kBlock };

OPFORGE_INLINE unsigned thread_in_block() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }

template <Scope kScope>
OPFORGE_INLINE unsigned threads_of() {
  if constexpr (kScope == Scope::kBlock) return blockDim.x * blockDim.y * blockDim.z;
  return kScope == Scope::kThread ? 1 : kScope == Scope::kWarp ? 32 : 128;
}

// A barrier among the threads of a scope, which tells each whether any of them voted. Warpgroups use barriers 8 to 15.
template <Scope kScope>
OPFORGE_INLINE bool any_of(bool vote) {
  if constexpr (kScope == Scope::kThread) return vote;
#ifdef OPFORGE_HOST
  return emulator::any_of(threads_of<kScope>(), vote);
#else
  if constexpr (kScope == Scope::kWarp) return __syncwarp(), __any_sync(0xffffffffu, vote);
  if constexpr (kScope == Scope::kBlock) return __syncthreads_or(vote);
  unsigned any = vote;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; barrier.red.or.pred p, %1, 128, p; selp.u32 %0, 1, 0, p; }"
               : "+r"(any) : "r"(8 + thread_in_block() / 128) : "memory");
  return any;
#endif
}

// One rank's part of a team, at the address `team.handle`. Mirrored by generator/team.py and runtime/peers.py.
struct Team {
  static constexpr int kMostRanks = 8, kMostGroups = 4096, kBufferOffset = 1 << 20;
  enum Fault : unsigned { kAbsent = 1, kDisagreement, kTooManyGroups, kBadRoot, kOutsideBuffer, kInPlace, kNoRoom };

  Team* members[kMostRanks];
  unsigned long long patience_ns;
  volatile unsigned* report;  // In host memory, where Python sees it without waiting.
  long long buffer_bytes;
  int rank, ranks;
  volatile unsigned fault;  // Its kind, the rank that found it and the rank that it is about, a byte each.

  // A flag holds its sender's epoch, and below that a hash of the call. Phases alternate, and no rank gets two barriers
  // ahead of another, so a flag is never overwritten before it has been read.
  struct alignas(32) Meeting {
    unsigned long long flags[2][kMostRanks];
    unsigned epoch;
  } meetings[kMostGroups];

  template <class T>
  OPFORGE_INLINE T* buffer() { return reinterpret_cast<T*>(reinterpret_cast<char*>(this) + kBufferOffset); }

  // The same place in another rank's buffer.
  template <class T>
  OPFORGE_INLINE T* on_rank(int other, T* own) const {
    return reinterpret_cast<T*>(size_t(own) - size_t(this) + size_t(members[other]));
  }

  // Tells every rank, so that none waits out its own deadline or blames the wrong one.
  OPFORGE_INLINE void fail(Fault kind, int about) {
    if (!fault) {
#pragma unroll 1
      for (int other = 0; other < ranks; ++other) members[other]->fault = kind << 16 | rank << 8 | about;
    }
    *report = fault;
  }
};
static_assert(sizeof(Team) <= Team::kBufferOffset, "the buffer follows the flags");

// Threads that call a collective together. Each meets the group of the same number on every other rank.
template <Scope kScope>
struct Group {
  Team* const team;
  const unsigned number, lane = thread_in_block() % threads_of<kScope>();
  const int rank = team->rank, ranks = team->ranks;
  unsigned epoch = team->meetings[number % Team::kMostGroups].epoch;
  bool failed = team->fault;

  OPFORGE_INLINE Group(Team* team, unsigned number) : team(team), number(number) {
    refuse_if(number >= Team::kMostGroups, Team::kTooManyGroups);
  }

  OPFORGE_INLINE void refuse_if(bool wrong, Team::Fault kind) {
    if (wrong) team->fail(kind, rank), failed = true;
  }

  // Afterwards every rank's earlier accesses are visible, unless it gives false: then the team has failed for good.
  OPFORGE_INLINE bool barrier(unsigned call) { return arrive(call), wait(call); }

  // The barrier's two halves, for work that no other rank depends on to go between them.
  OPFORGE_INLINE void arrive(unsigned call) {
    Team* receiver = team->members[lane % Team::kMostRanks];
    failed = any_of<kScope>(failed);
    if (failed) return;
    const unsigned long long flag = (unsigned long long)++epoch << 32 | call;
    for (int other = lane; other < ranks; other += threads_of<kScope>()) {
      if (other != lane) receiver = team->members[other];
      store_release(&receiver->meetings[number].flags[epoch % 2][rank], flag);
    }
    if (lane == 0) team->meetings[number].epoch = epoch;
  }

  OPFORGE_INLINE bool wait(unsigned call) {
    for (int other = lane; other < ranks && !failed; other += threads_of<kScope>()) failed = !wait_for(other, call);
    failed = any_of<kScope>(failed);
    if (failed && lane == 0 && team->fault) *team->report = team->fault;
    return !failed;
  }

 private:
  OPFORGE_INLINE bool wait_for(int other, unsigned call) const {
    unsigned long long flag, deadline = 0;
    for (unsigned tries = 1;; ++tries) {
      flag = load_acquire(&team->meetings[number].flags[epoch % 2][other]);
      if (int(unsigned(flag >> 32) - epoch) >= 0) break;  // By their difference, since epochs wrap.
      const unsigned long long now = spin_once();
      if (tries % 16) continue;
      if (!deadline) deadline = now + team->patience_ns;
      if (team->fault || now > deadline) return team->fail(Team::kAbsent, other), false;
    }
    if (unsigned(flag) != call) return team->fail(Team::kDisagreement, other), false;
    return true;
  }
};

// Ranks' values are merged in rank order, in f32. A NaN is passed on, and of two zeros max and min keep the first.
struct RankSum {
  static constexpr unsigned kTag = 1;
  static OPFORGE_INLINE float start(float first) { return add(0.0f, first); }
  static OPFORGE_INLINE float merge(float held, float next) { return add(held, next); }
};
template <bool kMax>
struct RankExtreme {
  static constexpr unsigned kTag = 2 + kMax;
  static OPFORGE_INLINE float start(float first) { return first; }
  static OPFORGE_INLINE float merge(float held, float next) { return (kMax ? next > held : next < held) || next != next ? next : held; }
};
using RankMax = RankExtreme<true>;
using RankMin = RankExtreme<false>;

template <class Op, class T, int N>
OPFORGE_INLINE Pack<T, N> merge_packs(int ranks, const Pack<T, N> (&packs)[Team::kMostRanks]) {
  float merged[N] = {};
  unrolled<Team::kMostRanks>([&](int rank) {
    if (rank >= ranks) return;
    unrolled<N>([&](int v) { merged[v] = rank ? Op::merge(merged[v], float(packs[rank][v])) : Op::start(float(packs[0][v])); });
  });
  T values[N];
  unrolled<N>([&](int v) { values[v] = T(merged[v]); });
  return Pack<T, N>::of(values);
}

// `address(rank)` is where that rank's pack is. The loads are never of the read-only kind, whose cache no barrier clears.
template <class Op, class T, int N, class Address>
OPFORGE_INLINE Pack<T, N> merge_ranks(int ranks, const Address& address) {
  Pack<T, N> packs[Team::kMostRanks];
  unrolled<Team::kMostRanks>([&](int rank) { packs[rank] = load_pack_if<N>(rank < ranks, address(rank)); });
  return merge_packs<Op>(ranks, packs);
}

}  // namespace opforge
#endif
