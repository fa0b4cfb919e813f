/* A pool of threads. Workers start when they are first needed, spin between kernels, and then sleep. */

#include <stdatomic.h>
#include <time.h>

#define KILN_WORKER_STACK_BYTES (1 << 21) /* room for unoptimised builds, and for sanitizers */

/* What the pool asks of the system: threads, and a monitor, which is a lock with a condition variable. */
#ifdef _WIN32
#include <process.h>

/* <windows.h> would take names such as `min` and `near`. These agree with it, so a program may include both. */
#ifdef __clang__ /* MinGW's own declarations of some of them lack the attribute */
#pragma clang diagnostic ignored "-Wdll-attribute-on-redeclaration"
#endif
struct _RTL_SRWLOCK;
struct _RTL_CONDITION_VARIABLE;
__declspec(dllimport) void __stdcall AcquireSRWLockExclusive(struct _RTL_SRWLOCK *);
__declspec(dllimport) void __stdcall ReleaseSRWLockExclusive(struct _RTL_SRWLOCK *);
__declspec(dllimport) void __stdcall WakeAllConditionVariable(struct _RTL_CONDITION_VARIABLE *);
__declspec(dllimport) int __stdcall SleepConditionVariableSRW(struct _RTL_CONDITION_VARIABLE *, struct _RTL_SRWLOCK *,
                                                              unsigned long, unsigned long);
__declspec(dllimport) unsigned long __stdcall WaitForSingleObject(void *, unsigned long);
__declspec(dllimport) int __stdcall CloseHandle(void *);
__declspec(dllimport) int __stdcall SwitchToThread(void);

#define KILN_FOR_EVER 0xFFFFFFFFul
#define KILN_THREAD_FUNCTION(name) unsigned __stdcall name(void *argument)
typedef void *kiln_thread;
typedef struct {
  void *lock, *condition;
} kiln_monitor;

static void kiln_open_monitor(kiln_monitor *m) { m->lock = m->condition = NULL; }
static inline void kiln_close_monitor(kiln_monitor *m) { (void)m; }
static void kiln_lock(kiln_monitor *m) { AcquireSRWLockExclusive((void *)&m->lock); }
static void kiln_unlock(kiln_monitor *m) { ReleaseSRWLockExclusive((void *)&m->lock); }
static void kiln_notify_all(kiln_monitor *m) { WakeAllConditionVariable((void *)&m->condition); }
static void kiln_await(kiln_monitor *m) {
  SleepConditionVariableSRW((void *)&m->condition, (void *)&m->lock, KILN_FOR_EVER, 0);
}

static void kiln_yield(void) { SwitchToThread(); }
static inline void kiln_join(kiln_thread thread) { WaitForSingleObject(thread, KILN_FOR_EVER), CloseHandle(thread); }

static int kiln_start_thread(kiln_thread *thread, KILN_THREAD_FUNCTION(function), void *argument) {
  enum { only_reserve_the_stack = 0x10000 };
  *thread = (void *)_beginthreadex(NULL, KILN_WORKER_STACK_BYTES, function, argument, only_reserve_the_stack, NULL);
  return *thread != NULL;
}
#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>

#define KILN_THREAD_FUNCTION(name) void *name(void *argument)
typedef pthread_t kiln_thread;
typedef struct {
  pthread_mutex_t lock;
  pthread_cond_t condition;
} kiln_monitor;

static void kiln_open_monitor(kiln_monitor *m) { pthread_mutex_init(&m->lock, NULL), pthread_cond_init(&m->condition, NULL); }
static inline void kiln_close_monitor(kiln_monitor *m) { pthread_cond_destroy(&m->condition), pthread_mutex_destroy(&m->lock); }
static void kiln_lock(kiln_monitor *m) { pthread_mutex_lock(&m->lock); }
static void kiln_unlock(kiln_monitor *m) { pthread_mutex_unlock(&m->lock); }
static void kiln_notify_all(kiln_monitor *m) { pthread_cond_broadcast(&m->condition); }
static void kiln_await(kiln_monitor *m) { pthread_cond_wait(&m->condition, &m->lock); }

static void kiln_yield(void) { sched_yield(); }
static inline void kiln_join(kiln_thread thread) { pthread_join(thread, NULL); }

/* The thread inherits a mask that leaves signals to the program's own threads, which may be waiting for them. */
static int kiln_start_thread(kiln_thread *thread, KILN_THREAD_FUNCTION(function), void *argument) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, KILN_WORKER_STACK_BYTES);
#if defined(SIG_SETMASK) && defined(SIGBUS) /* ISO C mode hides masks, unless -pthread is given */
  static const int faults[] = {SIGBUS, SIGFPE, SIGILL, SIGSEGV}; /* POSIX leaves blocking these undefined */
  sigset_t blocked, before;
  sigfillset(&blocked);
  for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) sigdelset(&blocked, faults[i]);
  pthread_sigmask(SIG_SETMASK, &blocked, &before);
  const int error = pthread_create(thread, &attributes, function, argument);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
#else
  const int error = pthread_create(thread, &attributes, function, argument);
#endif
  pthread_attr_destroy(&attributes);
  return !error;
}
#endif

#define KILN_SPINS 1000 /* before the core is offered to other threads */
/* Waking a virtual CPU can take milliseconds, so a worker must not fall asleep in the middle of a run. */
#define KILN_AWAKE_NANOSECONDS 10000000
#define KILN_MOST_THREADS 64
#define KILN_PIECES_PER_THREAD 4 /* more pieces than threads, so that a delayed one holds nobody up */

struct kiln_pool {
  struct kiln_crew crew;
  /* A piece is claimed by counting `unclaimed` down. The job stays as it is until `unfinished` is 0,
     so whoever has a claim may read it. */
  _Alignas(64) atomic_long unclaimed;
  _Alignas(64) atomic_long unfinished;
  _Alignas(64) kiln_kernel *kernel;
  const kiln_arg *arg;
  int64_t tasks, shares;
  uint64_t float_mode;
  /* Each thread starts on its own share of the pieces, whose inputs it most likely made itself.
     The first is the caller. */
  struct kiln_member {
    _Alignas(64) atomic_int taken;
    struct kiln_pool *pool;
    kiln_thread thread;
  } member[KILN_MOST_THREADS];
  atomic_int taken, wanted, sleepers, closing;
  int members;
  kiln_monitor monitor;
};

static inline void kiln_pause(void) {
#if defined(__x86_64__) || defined(__i386__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

/* The direction of rounding, and whether subnormal numbers are flushed to zero. Each thread has its own.
   <fenv.h> would take hundreds of cycles for each piece. */
static inline uint64_t kiln_float_mode(void) {
  uint64_t mode = 0;
#if defined(__SSE__)
  mode = __builtin_ia32_stmxcsr() & ~0x3Fu; /* the low bits only record exceptions */
#elif defined(__aarch64__)
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
#endif
  return mode;
}

static inline void kiln_adopt_float_mode(uint64_t mode) {
  if (mode == kiln_float_mode()) return;
#if defined(__SSE__)
  __builtin_ia32_ldmxcsr((unsigned)mode);
#elif defined(__aarch64__)
  __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
#endif
}

static void kiln_work(struct kiln_pool *pool, int thread) {
  long left = atomic_load(&pool->unclaimed);
  while (left > 0) {
    if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1)) continue;
    const int64_t tasks = pool->tasks, pieces = pool->shares * KILN_PIECES_PER_THREAD;
    int64_t share = thread % pool->shares, piece;
    while ((piece = atomic_fetch_add(&pool->member[share].taken, 1)) >= KILN_PIECES_PER_THREAD)
      share = (share + 1) % pool->shares;
    piece += share * KILN_PIECES_PER_THREAD;
    const int64_t first = tasks * piece / pieces, last = tasks * (piece + 1) / pieces;
    kiln_adopt_float_mode(pool->float_mode);
    if (first < last) pool->kernel(pool->arg, first, last);
    atomic_fetch_sub(&pool->unfinished, 1);
    left = atomic_load(&pool->unclaimed);
  }
}

static uint64_t kiln_nanoseconds(void) {
  struct timespec now = {0};
  timespec_get(&now, TIME_UTC);
  return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static int kiln_is_called(struct kiln_pool *pool, int thread) {
  return atomic_load(&pool->closing) ||
         (atomic_load(&pool->unclaimed) > 0 && thread < atomic_load(&pool->wanted));
}

static int kiln_spin_until_called(struct kiln_pool *pool, int thread) {
  for (int spins = 0; spins < KILN_SPINS; spins++, kiln_pause())
    if (kiln_is_called(pool, thread)) return 1;
  return 0;
}

static void kiln_wait_until_called(struct kiln_pool *pool, int thread) {
  if (kiln_spin_until_called(pool, thread)) return;
  for (const uint64_t start = kiln_nanoseconds(); kiln_nanoseconds() - start < KILN_AWAKE_NANOSECONDS;) {
    kiln_yield();
    if (kiln_spin_until_called(pool, thread)) return;
  }
  kiln_lock(&pool->monitor);
  atomic_fetch_add(&pool->sleepers, 1);
  if (!kiln_is_called(pool, thread)) kiln_await(&pool->monitor);
  atomic_fetch_sub(&pool->sleepers, 1);
  kiln_unlock(&pool->monitor);
}

static KILN_THREAD_FUNCTION(kiln_worker) {
  struct kiln_member *member = argument;
  struct kiln_pool *pool = member->pool;
  const int thread = (int)(member - pool->member);
  for (; !atomic_load(&pool->closing); kiln_wait_until_called(pool, thread))
    if (kiln_is_called(pool, thread)) kiln_work(pool, thread);
  return 0;
}

static void kiln_hire(struct kiln_pool *pool, int count) {
  for (; pool->members < count; pool->members++) {
    struct kiln_member *member = &pool->member[pool->members];
    member->pool = pool;
    if (!kiln_start_thread(&member->thread, kiln_worker, member)) break;
  }
}

static void kiln_wake(struct kiln_pool *pool) {
  kiln_lock(&pool->monitor);
  kiln_notify_all(&pool->monitor);
  kiln_unlock(&pool->monitor);
}

/* Run a kernel's tasks on up to `threads` threads, this one among them. If the pool is busy with another
   kernel, this thread does them all. */
static void kiln_share(struct kiln_crew *crew, kiln_kernel *kernel, const kiln_arg *arg, int64_t tasks, int threads) {
  struct kiln_pool *pool = (struct kiln_pool *)crew;
  if (atomic_load(&pool->taken) || atomic_exchange(&pool->taken, 1)) {
    kernel(arg, 0, tasks);
    return;
  }
  const int shares = threads < KILN_MOST_THREADS ? threads : KILN_MOST_THREADS;
  if (pool->members < shares) kiln_hire(pool, shares);
  pool->kernel = kernel, pool->arg = arg, pool->float_mode = kiln_float_mode();
  pool->tasks = tasks, pool->shares = shares;
  for (int share = 0; share < shares; share++) atomic_store(&pool->member[share].taken, 0);
  atomic_store(&pool->wanted, shares);
  atomic_store(&pool->unfinished, shares * KILN_PIECES_PER_THREAD);
  atomic_store(&pool->unclaimed, shares * KILN_PIECES_PER_THREAD);
  if (atomic_load(&pool->sleepers)) kiln_wake(pool);
  kiln_work(pool, 0);
  for (long waited = 0; atomic_load(&pool->unfinished); waited++) {
    if (waited < KILN_SPINS) kiln_pause();
    else kiln_yield();
  }
  atomic_store(&pool->taken, 0);
}

static void kiln_open_pool(struct kiln_pool *pool) {
  *pool = (struct kiln_pool){.crew = {.share = kiln_share}, .members = 1};
  kiln_open_monitor(&pool->monitor);
}

static inline void kiln_close_pool(struct kiln_pool *pool) {
  atomic_store(&pool->closing, 1);
  kiln_wake(pool);
  while (pool->members > 1) kiln_join(pool->member[--pool->members].thread);
  kiln_close_monitor(&pool->monitor);
}
