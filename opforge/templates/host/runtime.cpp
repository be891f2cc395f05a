// Runs a kernel on the host: one cluster of blocks at a time, each thread a fiber, each access checked.
#include <link.h>
#include <sched.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <ucontext.h>

#include "runtime.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace emulator {

constexpr int kMostThreads = 1024, kMostCopies = 256, kMostSharedBytes = 256 << 10, kLineBytes = 16;
constexpr int kMostStaticBytes = 48 << 10;
// A power of two would put the tops of all the stacks in the same few sets of the processor's cache.
constexpr int kStackBytes = (64 << 10) + 576;

struct Block;

// Mirrored by runtime/emulator.py.
struct Span { const char *low, *high; long long writable, readable_early; };
struct Request {
  const void* parameters;
  const Span* spans;
  long long span_count, grid[3], block[3], shared_bytes, cluster, must_wait, backwards;
  long long only_x;  // Or -1. A team's ranks each run on a thread, in a copy of this library.
  Block** blocks;    // One for each place in the cluster, lent for this launch. A null one is made here.
};

struct Copy { void* to; const void* from; int bytes, group; };
enum class State { kReady, kAtBarrier, kAtShuffle, kAtVote, kAtClusterWait, kDone };
struct Thread {
  State state;
  int barrier_line, voters, first_copy, end_copy, group;
  int arrivals, waits, last_release;  // At the cluster's barriers, which are counted from 1.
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
// One place in a cluster. Few of its pages are ever touched.
struct Block {
  const void* last_user;  // The library whose code the fibers begin in.
  long long number;
  bool has_exited;
  Thread threads[kMostThreads];
  Fiber fibers[kMostThreads];
  alignas(16) char stacks[kMostThreads][kStackBytes];
  alignas(kLineBytes) char shared[kMostSharedBytes];
  // A bit for each byte of shared memory. An aligned access stays within one line.
  unsigned short written[kMostSharedBytes / kLineBytes];
  // For each float that another block has written, the thread that must release it, and at which barrier or later.
  struct { const Thread* writer; int barrier; } in_flight[kMostSharedBytes / sizeof(float)];
  char saved_statics[kMostStaticBytes];
};

static Request request;
static void (*kernel)(const void*);
static Block** cluster;
static Block* block;
static Thread* threads;
static Thread* current;
static int thread_count, started;
// ucontext only makes a fiber: it makes a system call on every switch, and _longjmp does not.
static jmp_buf scheduler;
static char fault[256];
char* shared;
// A kernel's `__shared__` variables are thread_local, which gathers them in one stretch of memory with this one.
static thread_local char among_statics;
static struct { char* start; size_t bytes; } statics;

__attribute__((noinline)) static void switch_from(jmp_buf here, jmp_buf there) {
  if (!_setjmp(here)) _longjmp(there, 1);
}

// The fiber is abandoned.
[[noreturn]] static void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const int length = vsnprintf(fault, sizeof(fault), format, arguments);
  va_end(arguments);
  snprintf(fault + length, sizeof(fault) - length, " (block %lld, thread %d)", block->number, int(current - threads));
  _longjmp(scheduler, 1);
}

static unsigned short& written_line(const void* address) {
  return block->written[size_t(static_cast<const char*>(address) - shared) / kLineBytes];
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
  for (const Span* span = request.spans; span < request.spans + request.span_count; ++span) {
    const bool is_allowed = writes ? span->writable && current->has_waited : span->readable_early || current->has_waited;
    if (address >= span->low && address + bytes <= span->high && is_allowed) return;
  }
  if (!current->has_waited) fail("%s of global memory before wait_for_producer()", access);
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

unsigned shuffle(unsigned mask, unsigned value, int lane, int width) {
  Thread* const self = current;
  lane = (self - threads) % 32 / width * width + lane % width;
  if (!(mask >> (self - threads) % 32 & 1) || !(mask >> lane & 1)) fail("a shuffle's lane is outside its mask");
  self->state = State::kAtShuffle, self->shuffle_mask = mask, self->shuffle_lane = lane, self->offered = value;
  switch_from(self->context, scheduler);
  return self->received;
}

unsigned shuffle_xor(unsigned mask, unsigned value, int distance) {
  return shuffle(mask, value, (current - threads) % 32 ^ distance);
}

unsigned cluster_rank() { return (request.only_x < 0 ? blockIdx.x : blockIdx.y) % request.cluster; }

void cluster_arrive(bool releases) {
  if (current->arrivals > current->waits) fail("divergent cluster barrier: a second arrival with no wait between");
  ++current->arrivals;
  if (releases) current->last_release = current->arrivals;
}

void cluster_wait() {
  if (current->arrivals == current->waits) fail("divergent cluster barrier: a wait with no arrival");
  ++current->waits;
  current->state = State::kAtClusterWait;
  switch_from(current->context, scheduler);
}

// Like a copy, it spoils its destination at once and lands as late as it may.
void store_in_block(unsigned rank, float* own_address, float value) {
  const size_t offset = reinterpret_cast<char*>(own_address) - shared;
  if (rank >= request.cluster) fail("write to block %u of a cluster of %lld", rank, request.cluster);
  if (offset % sizeof(float)) fail("misaligned write to another block");
  if (offset >= request.shared_bytes / sizeof(float) * sizeof(float)) fail("write to another block outside shared_memory()");
  Block* const target = cluster[rank];
  if (target == block) {
    check_write(own_address, sizeof(float));
  } else {
    if (!current->waits) fail("write to a block that may not have started: is a cluster barrier missing?");
    if (target->has_exited) fail("write to a block that has exited: is a cluster barrier missing?");
    target->written[offset / kLineBytes] &= ~bits_in_line(own_address, sizeof(float));
    target->in_flight[offset / sizeof(float)] = {current, current->arrivals + 1};
  }
  memcpy(target->shared + offset, &value, sizeof(float));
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
  block->fibers[started].is_made = true;
  _setjmp(block->fibers[started].start);
  while (started < thread_count) {
    select(started++);
    current->first_copy = current->end_copy = current->group = 0;
    current->arrivals = current->waits = current->last_release = 0;
    current->has_waited = !request.must_wait;
    kernel(request.parameters);
    if (current->arrivals > current->waits) fail("divergent cluster barrier: an arrival with no wait");
    current->state = State::kDone;
  }
  _longjmp(scheduler, 1);
}

static void start_fiber() {
  if (block->fibers[started].is_made) return switch_from(scheduler, block->fibers[started].start);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = block->stacks[started];
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, run_new_threads, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Whether any of the block's threads can go on without the other blocks.
static bool release_barrier() {
  if (release_votes() | release_shuffles()) return true;
  for (int t = 0; t < thread_count; ++t) {
    if (threads[t].state == State::kAtShuffle) {
      snprintf(fault, sizeof(fault), "divergent shuffle: thread %d of block %lld waits for a lane", t, block->number);
      return false;
    }
    const bool waits = threads[t].state == State::kAtBarrier;
    if (threads[t].state != threads[0].state || threads[t].state == State::kAtVote || (waits && threads[t].barrier_line != threads[0].barrier_line)) {
      snprintf(fault, sizeof(fault), "divergent barrier: threads 0 and %d of block %lld part ways", t, block->number);
      return false;
    }
  }
  if (threads[0].state != State::kAtBarrier) return false;
  for (int t = 0; t < thread_count; ++t) threads[t].state = State::kReady;
  return true;
}

static void enter(Block* next) {
  block = next;
  threads = next->threads;
  shared = next->shared;
  blockIdx = unflatten(next->number, gridDim);
}

// Until its threads have all exited, or all wait for the cluster.
static void run_block() {
  while (!*fault && release_barrier()) {
    for (int turn = 0; turn < thread_count && !*fault; ++turn) {
      select(turn);
      if (current->state == State::kReady) switch_from(scheduler, current->context);
    }
  }
  block->has_exited = threads[0].state == State::kDone;
  if (!block->has_exited) memcpy(block->saved_statics, statics.start, statics.bytes);
}

static void start_block() {
  const long long lines = (request.shared_bytes + kLineBytes - 1) / kLineBytes;
  memset(block->written, 0, lines * sizeof(*block->written));
  if (request.cluster > 1) memset(block->in_flight, 0, request.shared_bytes / sizeof(float) * sizeof(*block->in_flight));
  memset(shared, 0xff, request.shared_bytes);
  for (started = 0; started < thread_count && !*fault;) start_fiber();
}

static void resume_block() {
  memcpy(statics.start, block->saved_statics, statics.bytes);
  for (int t = 0; t < thread_count; ++t) threads[t].state = State::kReady;
}

static void land_released_writes(Block* target) {
  for (size_t offset = 0; offset + sizeof(float) <= request.shared_bytes; offset += sizeof(float)) {
    auto& write = target->in_flight[offset / sizeof(float)];
    if (!write.writer || write.writer->last_release < write.barrier) continue;
    target->written[offset / kLineBytes] |= bits_in_line(target->shared + offset, sizeof(float));
    write.writer = nullptr;
  }
}

// Whether the blocks go on, all having come to a cluster barrier.
static bool release_cluster() {
  for (int rank = 1; rank < request.cluster; ++rank) {
    if (cluster[rank]->has_exited == cluster[0]->has_exited) continue;
    snprintf(fault, sizeof(fault), "divergent cluster barrier: blocks %lld and %lld part ways", cluster[0]->number, cluster[rank]->number);
    return false;
  }
  if (cluster[0]->has_exited) return false;
  if (request.cluster > 1) {
    for (int rank = 0; rank < request.cluster; ++rank) land_released_writes(cluster[rank]);
  }
  return true;
}

// Ranks wait for their twins of the same block, so they all take blocks in one order.
static long long in_turn(long long turn, long long count) { return request.backwards && request.only_x < 0 ? count - 1 - turn : turn; }

// Each block runs as far ahead of the others as it can.
static void run_each_block(void (*prepare)()) {
  for (int turn = 0; turn < request.cluster && !*fault; ++turn) {
    enter(cluster[in_turn(turn, request.cluster)]);
    prepare();
    run_block();
  }
}

static void run_cluster(long long number) {
  for (int rank = 0; rank < request.cluster; ++rank) {
    const long long own = number * request.cluster + rank;
    cluster[rank]->number = request.only_x < 0 ? own : own * request.grid[0] + request.only_x;
  }
  run_each_block(start_block);
  while (!*fault && release_cluster()) run_each_block(resume_block);
}

static int find_statics(dl_phdr_info* library, size_t, void* known_address) {
  char* const start = static_cast<char*>(library->dlpi_tls_data);
  for (int i = 0; start && i < library->dlpi_phnum; ++i) {
    const auto& segment = library->dlpi_phdr[i];
    if (segment.p_type != PT_TLS || known_address < start || known_address >= start + segment.p_memsz) continue;
    statics = {start, segment.p_memsz};
    return true;
  }
  return false;
}

static bool claim(Block*& place) {
  if (!place) place = static_cast<Block*>(calloc(1, sizeof(Block)));
  if (!place) return false;
  if (place->last_user != &request) memset(place->fibers, 0, sizeof(place->fibers));
  place->last_user = &request;
  return true;
}

const char* run(void (*body)(const void*), const Request* asked) {
  request = *asked;
  kernel = body;
  *fault = 0;
  blockDim = dim3(request.block[0], request.block[1], request.block[2]);
  gridDim = dim3(request.grid[0], request.grid[1], request.grid[2]);
  thread_count = blockDim.x * blockDim.y * blockDim.z;
  cluster = request.blocks;
  for (int rank = 0; rank < request.cluster; ++rank) {
    if (!claim(cluster[rank])) return "the host has no room for a block's stacks";
  }
  statics = {&among_statics, 0};
  if (request.cluster > 1) dl_iterate_phdr(find_statics, &among_statics);
  if (statics.bytes > kMostStaticBytes) return "over 48 KiB of `__shared__` variables";
  const long long clusters = (request.only_x < 0 ? request.grid[0] : 1) * request.grid[1] * request.grid[2] / request.cluster;
  for (long long turn = 0; turn < clusters && !*fault; ++turn) run_cluster(in_turn(turn, clusters));
  return fault;
}

}  // namespace emulator
