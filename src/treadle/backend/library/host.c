/* What the process has: its processor's extensions, its cores, and the library's thread pool. */

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "program.h"

#define MOST_THREADS 256

void treadle_pool_reset_v1(void);
void treadle_pool_resize_v1(int64_t threads);

#ifdef __x86_64__
#include <cpuid.h>

static bool cpuid_bit(unsigned leaf, unsigned subleaf, unsigned word, unsigned bit) {
  unsigned words[4];
  return __get_cpuid_count(leaf, subleaf, &words[0], &words[1], &words[2], &words[3]) &&
         words[word] >> bit & 1;
}

/* Leaf 0 stands for XCR0, which tells the registers that the system preserves. */
static bool has(const Extension *it) {
  if (it->leaf) return cpuid_bit(it->leaf, it->subleaf, it->word, it->bit);
  unsigned preserved = 0;
  if (cpuid_bit(1, 0, 2, 27)) __asm__ volatile("xgetbv" : "=a"(preserved) : "c"(0) : "edx");
  return preserved >> it->bit & 1;
}
#else
#include <sys/auxv.h>

static bool has(const Extension *it) { return getauxval(it->leaf) >> it->bit & 1; }
#endif

static void read_numbers(const char *path, long *first, long *second) {
  FILE *file = fopen(path, "re");
  if (!file) return;
  if (fscanf(file, "%ld %ld", first, second) < 1) *first = 0;
  fclose(file);
}

static long usable_cores(void) {
  cpu_set_t mask;
  long cores = sched_getaffinity(0, sizeof mask, &mask) ? MOST_THREADS : CPU_COUNT(&mask);
  long quota = 0, period = 0;
  read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", &quota, &period);
  read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_period_us", &period, &period);
  read_numbers("/sys/fs/cgroup/cpu.max", &quota, &period);
  long granted = quota > 0 && period > 0 ? (quota + period - 1) / period : cores;
  return granted < cores ? granted : cores;
}

static atomic_bool is_sized;

static const char *resize_pool(long threads) {
  if (threads < 1 || threads > MOST_THREADS) return "the number of threads must be from 1 to 256";
  treadle_pool_resize_v1(threads);
  is_sized = true;
  return NULL;
}

static const char *size_pool_once(void) {
  if (is_sized) return NULL;
  char *text = getenv("TREADLE_NUM_THREADS"), *end;
  if (text && *text) {
    long threads = strtol(text, &end, 10);
    return *end || resize_pool(threads) ? "TREADLE_NUM_THREADS must be from 1 to 256" : NULL;
  }
  long cores = usable_cores();
  return resize_pool(cores < MOST_THREADS ? cores : MOST_THREADS);
}

/* The name of an extension that is missing, if any is. CPUID is slow under a hypervisor. */
static const char *missing_extension(const Extension *needed) {
  static atomic_bool has_all;
  for (; !has_all && needed->name; needed++)
    if (!has(needed)) return needed->name;
  if (!has_all) has_all = true;
  return NULL;
}

__attribute__((constructor)) static void prepare_pool(void) {
  treadle_pool_reset_v1();
  pthread_atfork(NULL, NULL, treadle_pool_reset_v1);
}
