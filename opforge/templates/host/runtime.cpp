// Runs a kernel on the host: one block at a time, each thread a fiber, each access checked.
#include <sched.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <ucontext.h>

#include "runtime.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace emulator {

constexpr int kMostThreads = 1024, kMostCopies = 256, kMostSharedBytes = 256 << 10, kLineBytes = 16;
// A power of two would put the tops of all the stacks in the same few sets of the processor's cache.
constexpr int kStackBytes = (64 << 10) + 576;

// Mirrored by runtime/emulator.py.
struct Span { const char *low, *high; long long writable; };
struct Request {
  const void* parameters;
  const Span* spans;
  long long span_count, grid[3], block[3], shared_bytes, must_wait, backwards;
  long long only_x;  // Or -1. A team's ranks each run on a thread, in a copy of this library.
};

struct Copy { void* to; const void* from; int bytes, group; };
enum class State { kReady, kAtBarrier, kAtShuffle, kAtVote, kDone };
struct Thread {
  State state;
  int barrier_line, voters, first_copy, end_copy, group;
  bool has_waited;
  unsigned shuffle_mask, shuffle_lane, offered, received;
  jmp_buf context;
  Copy copies[kMostCopies];
};
// Where a fiber begins. It is kept from block to block, since making one takes two system calls.
struct Fiber {
  bool is_made;
  jmp_buf start;
};

static Request request;
static void (*kernel)(const void*);
static Thread threads[kMostThreads];
static Fiber fibers[kMostThreads];
static Thread* current;
static int thread_count, started;
static long long block_number;
// ucontext only makes a fiber: it makes a system call on every switch, and _longjmp does not.
static jmp_buf scheduler;
static char fault[256];
alignas(16) static char stacks[kMostThreads][kStackBytes];
alignas(kLineBytes) char shared[kMostSharedBytes];
// A bit for each byte of shared memory. An aligned access stays within one line.
static unsigned short written[kMostSharedBytes / kLineBytes];

__attribute__((noinline)) static void switch_from(jmp_buf here, jmp_buf there) {
  if (!_setjmp(here)) _longjmp(there, 1);
}

// The fiber is abandoned.
[[noreturn]] static void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const int length = vsnprintf(fault, sizeof(fault), format, arguments);
  va_end(arguments);
  snprintf(fault + length, sizeof(fault) - length, " (block %lld, thread %d)", block_number, int(current - threads));
  _longjmp(scheduler, 1);
}

static unsigned short& written_line(const void* address) {
  return written[size_t(static_cast<const char*>(address) - shared) / kLineBytes];
}

static unsigned bits_in_line(const void* address, int bytes) {
  return ((1u << bytes) - 1) << size_t(address) % kLineBytes;
}

static inline void check(const void* pointer, int bytes, bool writes) {
  const char* address = static_cast<const char*>(pointer);
  const char* access = writes ? "write" : "read";
  if (size_t(address) & (bytes - 1)) fail("misaligned %s of %d bytes", access, bytes);
  if (address >= shared && address < shared + kMostSharedBytes) {
    if (address + bytes > shared + request.shared_bytes) fail("%s past the end of shared memory", access);
    const unsigned bits = bits_in_line(address, bytes);
    if (writes) written_line(address) |= bits;
    if (bits & ~written_line(address)) fail("read of unwritten shared memory: is a barrier or a wait missing?");
    return;
  }
  if (!current->has_waited) fail("%s of global memory before wait_for_producer()", access);
  for (const Span* span = request.spans; span < request.spans + request.span_count; ++span) {
    if (address >= span->low && address + bytes <= span->high && (span->writable || !writes)) return;
  }
  fail("out-of-bounds %s of %d bytes", access, bytes);
}

void check_read(const void* address, int bytes) { check(address, bytes, false); }
void check_write(const void* address, int bytes) { check(address, bytes, true); }
void wait_for_producer() { current->has_waited = true; }

// A copy spoils its destination at once and lands as late as it may, which exposes a read on either side of it.
void copy_async(void* to, const void* from, int bytes) {
  if (bytes > kLineBytes) fail("an asynchronous copy of %d bytes, where a GPU's takes 16 at most", bytes);
  if (from) check_read(from, bytes);
  check_write(to, bytes);
  written_line(to) &= ~bits_in_line(to, bytes);
  if (current->end_copy - current->first_copy == kMostCopies) fail("more than %d copies in flight", kMostCopies);
  current->copies[current->end_copy++ % kMostCopies] = {to, from, bytes, current->group};
}

void commit_copies() { ++current->group; }

void wait_for_copies(int pending) {
  for (; current->first_copy < current->end_copy; ++current->first_copy) {
    const Copy& copy = current->copies[current->first_copy % kMostCopies];
    if (copy.group >= current->group - pending) break;
    written_line(copy.to) |= bits_in_line(copy.to, copy.bytes);
    copy.from ? memcpy(copy.to, copy.from, copy.bytes) : memset(copy.to, 0, copy.bytes);
  }
}

void barrier(int line) {
  current->state = State::kAtBarrier;
  current->barrier_line = line;
  switch_from(current->context, scheduler);
}

unsigned shuffle(unsigned mask, unsigned value, int lane) {
  Thread* const self = current;
  if (!(mask >> (self - threads) % 32 & 1) || !(mask >> lane % 32 & 1)) fail("a shuffle's lane is outside its mask");
  self->state = State::kAtShuffle, self->shuffle_mask = mask, self->shuffle_lane = lane % 32, self->offered = value;
  switch_from(self->context, scheduler);
  return self->received;
}

bool any_of(int voters, bool vote) {
  Thread* const self = current;
  self->state = State::kAtVote, self->voters = voters, self->offered = vote;
  switch_from(self->context, scheduler);
  return self->received;
}

unsigned long long spin_once() {
  current->state = State::kReady;
  switch_from(current->context, scheduler);
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ull + now.tv_nsec;
}

// Gives whether a thread can now go on: after a vote that all of its run have come to, or in a spin.
static bool release_votes() {
  bool released = false, spins = false;
  for (int t = 0; t < thread_count; ++t) {
    spins |= threads[t].state == State::kReady;
    const int voters = threads[t].voters;
    if (threads[t].state != State::kAtVote || t % voters || t + voters > thread_count) continue;
    int arrived = 0;
    unsigned any = 0;
    for (Thread* each = threads + t; each < threads + t + voters; ++each) {
      arrived += each->state == State::kAtVote && each->voters == voters, any |= each->offered;
    }
    if (arrived < voters) continue;
    for (Thread* each = threads + t; each < threads + t + voters; ++each) each->received = any, each->state = State::kReady;
    released = true, t += voters - 1;
  }
  if (spins && !released) sched_yield();
  return released || spins;
}

// Lets each warp go on whose masked lanes have all come to a shuffle; gives whether there was one.
static bool release_shuffles() {
  bool released = false;
  for (int t = 0; t < thread_count; ++t) {
    if (threads[t].state != State::kAtShuffle) continue;
    Thread* const warp = threads + t / 32 * 32;
    unsigned arrived = 0;
    for (int lane = 0; lane < 32 && warp + lane < threads + thread_count; ++lane) {
      if (warp[lane].state == State::kAtShuffle && warp[lane].shuffle_mask == threads[t].shuffle_mask) arrived |= 1u << lane;
    }
    if (arrived != threads[t].shuffle_mask) continue;
    for (int lane = 0; lane < 32; ++lane) {
      if (arrived >> lane & 1) warp[lane].received = warp[warp[lane].shuffle_lane].offered, warp[lane].state = State::kReady;
    }
    released = true;
  }
  return released;
}

static uint3 unflatten(long long number, dim3 extents) {
  if (number < extents.x) return {unsigned(number), 0, 0};
  return {unsigned(number % extents.x), unsigned(number / extents.x % extents.y), unsigned(number / extents.x / extents.y)};
}

static void select(int turn) {
  const int number = request.backwards ? thread_count - 1 - turn : turn;
  threadIdx = unflatten(number, blockDim);
  current = threads + number;
}

// One fiber runs thread after thread until one of them blocks, so a kernel with no barrier never switches.
static void run_new_threads() {
  fibers[started].is_made = true;
  _setjmp(fibers[started].start);
  while (started < thread_count) {
    select(started++);
    current->first_copy = current->end_copy = current->group = 0;
    current->has_waited = !request.must_wait;
    kernel(request.parameters);
    current->state = State::kDone;
  }
  _longjmp(scheduler, 1);
}

static void start_fiber() {
  if (fibers[started].is_made) return switch_from(scheduler, fibers[started].start);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[started];
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, run_new_threads, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Whether any thread can go on.
static bool release_barrier() {
  if (release_votes() | release_shuffles()) return true;
  for (int t = 0; t < thread_count; ++t) {
    if (threads[t].state == State::kAtShuffle) {
      snprintf(fault, sizeof(fault), "divergent shuffle: thread %d of block %lld waits for a lane", t, block_number);
      return false;
    }
    const bool waits = threads[t].state == State::kAtBarrier;
    if (threads[t].state != threads[0].state || threads[t].state == State::kAtVote || (waits && threads[t].barrier_line != threads[0].barrier_line)) {
      snprintf(fault, sizeof(fault), "divergent barrier: threads 0 and %d of block %lld part ways", t, block_number);
      return false;
    }
  }
  if (threads[0].state == State::kDone) return false;
  for (int t = 0; t < thread_count; ++t) threads[t].state = State::kReady;
  return true;
}

static void run_block() {
  const long long lines = (request.shared_bytes + kLineBytes - 1) / kLineBytes;
  memset(written, 0, lines * sizeof(*written));
  memset(shared, 0xff, request.shared_bytes);
  for (started = 0; started < thread_count && !*fault;) start_fiber();
  while (!*fault && release_barrier()) {
    for (int turn = 0; turn < thread_count && !*fault; ++turn) {
      select(turn);
      if (current->state == State::kReady) switch_from(scheduler, current->context);
    }
  }
}

const char* run(void (*body)(const void*), const Request* asked) {
  request = *asked;
  kernel = body;
  *fault = 0;
  blockDim = dim3(request.block[0], request.block[1], request.block[2]);
  gridDim = dim3(request.grid[0], request.grid[1], request.grid[2]);
  thread_count = blockDim.x * blockDim.y * blockDim.z;
  const long long blocks = request.grid[0] * request.grid[1] * request.grid[2];
  for (long long turn = 0; turn < blocks && !*fault; ++turn) {
    // Ranks wait for their twins of the same block, so they take blocks in one order.
    block_number = request.backwards && request.only_x < 0 ? blocks - 1 - turn : turn;
    blockIdx = unflatten(block_number, gridDim);
    if (request.only_x < 0 || request.only_x == blockIdx.x) run_block();
  }
  return fault;
}

}  // namespace emulator
