/* A stopwatch for each kernel call in the program, for profiling. KILN_TIMERS is their number. */

#include <time.h>

struct {
  double calls, seconds, operations, bytes;
} kiln_timers[KILN_TIMERS + 1];

static void kiln_stop_timer(int timer, struct timespec started, int64_t operations, int64_t bytes) {
  struct timespec now;
  timespec_get(&now, TIME_UTC);
  kiln_timers[timer].calls += 1;
  kiln_timers[timer].seconds += (double)(now.tv_sec - started.tv_sec) + 1e-9 * (double)(now.tv_nsec - started.tv_nsec);
  kiln_timers[timer].operations += (double)operations;
  kiln_timers[timer].bytes += (double)bytes;
}

/* `copies` threads are doing such a call side by side. With 0, another of them keeps the time. */
#define KILN_TIME(timer, copies, operations, bytes, call)                                       \
  do {                                                                                          \
    struct timespec started;                                                                    \
    timespec_get(&started, TIME_UTC);                                                           \
    call;                                                                                       \
    if (copies) kiln_stop_timer(timer, started, (copies) * (operations), (copies) * (bytes));   \
  } while (0)
