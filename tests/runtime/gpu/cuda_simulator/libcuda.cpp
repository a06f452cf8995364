// The library's one entry point, which asks Python for the others, and the running of a grid.
// A block's threads are coroutines. Each runs until it must wait for the others.
// Blocks and threads go last first. PoCL goes the other way, so one of the two meets a race.

#include <string.h>
#include <ucontext.h>

#include "cuda.h"

namespace {
constexpr unsigned MOST_THREADS = 1024, LANES = 32, STACK_BYTES = 1 << 17, POOL_BYTES = 256 << 10;
enum State { AT_BLOCK = BLOCK, AT_WARP = WARP, READY, DONE };

struct Thread {
  ucontext_t context;
  State state;
  unsigned exchanges;
} threads[MOST_THREADS];
char stacks[MOST_THREADS][STACK_BYTES];
unsigned passed[2][MOST_THREADS][6];
ucontext_t scheduler;
unsigned current;
bool has_failed;
void (*entry)(void**);
void** arguments;

void start() {
  entry(arguments);
  threads[current].state = DONE;
}

void become(unsigned number, Index block) {
  current = number;
  threadIdx = {number % block.x, number / block.x % block.y, number / block.x / block.y};
}

// Lets some threads go on, if all of them wait in this way.
bool release(unsigned first, unsigned count, State waiting) {
  for (unsigned n = first; n < first + count; ++n)
    if (threads[n].state != waiting) return false;
  for (unsigned n = first; n < first + count; ++n) threads[n].state = READY;
  return true;
}

// A barrier that only some threads reach is a failure.
void run_together(Index block, unsigned count) {
  for (unsigned n = 0; n < count; ++n) {
    Thread& thread = threads[n];
    getcontext(&thread.context);
    thread.context.uc_stack = {stacks[n], 0, STACK_BYTES};
    thread.context.uc_link = &scheduler;
    makecontext(&thread.context, start, 0);
    thread.state = READY, thread.exchanges = 0;
  }
  do {
    for (unsigned end = count, first; end; end = first) {
      first = (end - 1) / LANES * LANES;
      do {
        for (unsigned n = end; n-- > first;)
          become(n, block), swapcontext(&scheduler, &threads[n].context);
      } while (end - first == LANES && release(first, LANES, AT_WARP));
    }
  } while (release(0, count, AT_BLOCK));
  if (!release(0, count, DONE)) fault();
}
}  // namespace

extern "C" {
Index blockIdx, threadIdx;
alignas(16) unsigned char pool[POOL_BYTES];
void* (*resolve)(const char* name, int version);

int cuGetProcAddress_v2(const char* name, void** function, int version, unsigned long, int*) {
  *function = strcmp(name, "cuGetProcAddress") ? resolve(name, version) : (void*)cuGetProcAddress_v2;
  return 0;
}

void fault() { has_failed = true; }
unsigned lane_number() { return current % LANES; }

void meet(Scope scope) {
  threads[current].state = State(scope);
  swapcontext(&threads[current].context, &scheduler);
}

const unsigned (*exchange(const unsigned (&own)[6]))[6] {
  const auto turn = passed[threads[current].exchanges++ % 2];
  memcpy(turn[current], own, sizeof own);
  meet(WARP);
  return turn + current / LANES * LANES;
}

// `shape` has the blocks along each axis, the threads along each, and the bytes of shared memory.
bool run_grid(void (*kernel)(void**), void** given, const unsigned* shape, bool waits) {
  const Index block = {shape[3], shape[4], shape[5]};
  const unsigned count = block.x * block.y * block.z, shared = shape[6], margin = 1024;
  entry = kernel, arguments = given, has_failed = false;
  for (blockIdx.z = shape[2]; blockIdx.z--;)
    for (blockIdx.y = shape[1]; blockIdx.y--;)
      for (blockIdx.x = shape[0]; blockIdx.x--;) {
        memset(pool, 0xFF, shared + margin);
        if (waits) run_together(block, count);
        else for (unsigned n = count; n--;) become(n, block), entry(arguments);
        for (unsigned at = shared; at < shared + margin; ++at) has_failed |= pool[at] != 0xFF;
      }
  return !has_failed;
}
}
