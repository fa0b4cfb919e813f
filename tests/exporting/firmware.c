/* Runs the export "net" once on one of QEMU's Cortex-M boards, which lends it the host's files.

   The file `in` has, for each input and then each output, its size in bytes, and for an input its shape and data.
   The file `out` gets a `report` and each output's data. */

#include "net.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define PAINT 0xA5C3A5C3u
enum { OPEN = 1, PRINT = 4, WRITE = 5, READ = 6, EXIT = 0x18, SUCCESS = 0x20026, CALIBRATION = 1000000 };

extern uint32_t free_start[], stack_top[];
static char *unused;

static int host(int operation, const void *argument) {
  register int r0 __asm__("r0") = operation;
  register const void *r1 __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
  return r0;
}

static int call(int operation, uintptr_t a, const void *b, uintptr_t c) {
  return host(operation, (uintptr_t[]){a, (uintptr_t)b, c});
}

static void fail(const char *reason) {
  host(PRINT, reason);
  host(EXIT, 0);
}

static void fault(void) { fail("a fault"); }

/* A word of paint follows, to show a write past the end. */
static void *take(uint32_t bytes) {
  char *start = unused;
  unused += (bytes + 7) / 8 * 8 + 8;
  if (unused + 1024 > (char *)__builtin_frame_address(0)) fail("the board has too little memory");
  return start;
}

static void check_end(const void *start, uint32_t bytes) {
  if (((const uint32_t *)start)[(bytes + 3) / 4] != PAINT) fail("a write past the end of a buffer");
}

/* SysTick counts down. With -icount, the board's time is a count of instructions. */
static uint32_t now(void) { return -REGISTER(0xE000E018); }

static __attribute__((noinline)) void run(void) {
  struct { uint32_t ticks, calibration_ticks, stack, workspace, context; } report;
  kiln_context context;
  kiln_tensor tensors[net_INPUT_COUNT + net_OUTPUT_COUNT], *outputs = tensors + net_INPUT_COUNT;
  uint32_t sizes[net_INPUT_COUNT + net_OUTPUT_COUNT], *bottom;
  __asm__ volatile("mov %0, sp" : "=r"(bottom));
  for (volatile uint32_t *word = free_start; word < bottom; word++) *word = PAINT;
  unused = (char *)free_start;

  const int in = call(OPEN, (uintptr_t)"in", (void *)1, 2), out = call(OPEN, (uintptr_t)"out", (void *)5, 3);
  for (int i = 0; i < net_INPUT_COUNT + net_OUTPUT_COUNT; i++) {
    call(READ, in, &sizes[i], sizeof *sizes);
    tensors[i].data = take(sizes[i]);
    if (i >= net_INPUT_COUNT) continue;
    call(READ, in, tensors[i].shape, sizeof tensors[i].shape);
    call(READ, in, tensors[i].data, sizes[i]);
  }
  if (net_init(&context, NULL, 0) || net_plan(&context, tensors, outputs, &context.workspace_size)) fail(context.message);
  context.workspace = take(context.workspace_size);

  REGISTER(0xE000E014) = 0xFFFFFF, REGISTER(0xE000E018) = 0, REGISTER(0xE000E010) = 5;
  uint32_t start = now(), steps = CALIBRATION / 2;
  __asm__ volatile(".syntax unified\n1: subs %0, #1\nbne 1b" : "+l"(steps) : : "cc");
  report.calibration_ticks = (now() - start) & 0xFFFFFF;
  start = now();
  if (net_run(&context, tensors, outputs)) fail(context.message);
  report.ticks = (now() - start) & 0xFFFFFF;

  const uint32_t *deepest = (const uint32_t *)unused;
  while (*deepest == PAINT) deepest++;
  report.stack = 4 * (uint32_t)(bottom - deepest), report.workspace = context.workspace_size, report.context = sizeof context;
  check_end(context.workspace, context.workspace_size);
  call(WRITE, out, &report, sizeof report);
  for (int i = 0; i < net_OUTPUT_COUNT; i++) {
    check_end(outputs[i].data, sizes[net_INPUT_COUNT + i]);
    call(WRITE, out, outputs[i].data, sizes[net_INPUT_COUNT + i]);
  }
}

void reset(void) {
#ifdef __ARM_FP
  REGISTER(0xE000ED88) |= 0xF << 20;
  __asm__ volatile("dsb\nisb" : : : "memory");
#endif
  run();
  host(EXIT, (void *)SUCCESS);
}

__attribute__((section(".vectors"), used)) static void *const vectors[] = {stack_top, reset, fault, fault};
