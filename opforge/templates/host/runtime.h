// What a kernel may ask of runtime.cpp. It is hidden, since each library links a copy of its own.
#include <vector_types.h>

#pragma GCC visibility push(hidden)

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace emulator {

struct Request;
extern char* shared;  // The running block's.

// Gives the first fault, or an empty string.
const char* run(void (*body)(const void*), const Request* asked);

void check_read(const void* address, int bytes);
void check_write(const void* address, int bytes);
void wait_for_producer();

void copy_async(void* to, const void* from, int bytes);
void commit_copies();
void wait_for_copies(int pending);

void barrier(int line);
unsigned shuffle(unsigned mask, unsigned value, int lane, int width = 32);
unsigned shuffle_xor(unsigned mask, unsigned value, int distance);
// A barrier among an aligned run of threads, which tells each whether any voted.
bool any_of(int voters, bool vote);
// Lets the block's other threads and the other ranks run; gives the time in nanoseconds.
unsigned long long spin_once();

unsigned cluster_rank();
void cluster_arrive(bool releases);
void cluster_wait();
void store_in_block(unsigned rank, float* own_address, float value);

}  // namespace emulator

#pragma GCC visibility pop
