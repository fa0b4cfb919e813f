/* Sizes, errors, memory and kernel calls: what a model's main function is made of. */

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Generated code states some things that it does not use, and some that are always true. */
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-variable"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#pragma GCC diagnostic ignored "-Wtautological-compare"
#pragma GCC diagnostic ignored "-Wtype-limits"
#pragma GCC diagnostic ignored "-Wpsabi"
#ifndef __clang__ /* GCC follows a size that has saturated past the allocation that then fails */
#pragma GCC diagnostic ignored "-Wrestrict"
#pragma GCC diagnostic ignored "-Wstringop-overflow"
#pragma GCC diagnostic ignored "-Warray-bounds"
#endif

#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || __FINITE_MATH_ONLY__
#error "-ffast-math and its parts would give wrong results: the kernels rely on exact rounding, NaN and infinity"
#elif __FLT_EVAL_METHOD__ == 2
#error "the x87's extra precision would give wrong results: build with -msse2 -mfpmath=sse"
#elif __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the weights are little-endian"
#endif
#if defined(__clang__) && __clang_major__ >= 13 /* no macro tells whether it may regroup sums */
#pragma clang fp reassociate(off)
#endif

#define KILN_INLINE static inline __attribute__((always_inline))
#define KILN_NOINLINE __attribute__((noinline))
#define KILN_RARELY(condition) __builtin_expect((condition), 0)
#define KILN_PRAGMA(text) _Pragma(#text)
#define KILN_UNROLL(count) KILN_PRAGMA(GCC unroll count)

/* For the main function of a large model, whose few microseconds are not worth seconds of compiling. */
#ifdef __clang__
#define KILN_UNOPTIMISED __attribute__((optnone, noinline))
#else
#define KILN_UNOPTIMISED __attribute__((optimize("O0"), noinline))
#endif

#define KILN_LINKAGE static
#define KILN_FUNCTION KILN_LINKAGE KILN_NOINLINE
#define KILN_KERNEL(name) KILN_FUNCTION void name(const kiln_arg *arg, int64_t first, int64_t last)
#define KILN_TRY(call)                      \
  do {                                      \
    const int status = (call);              \
    if (KILN_RARELY(status)) return status; \
  } while (0)

/* Not an error: the inputs break an assumption of this function, so the general one must run. */
#define KILN_GUARD_FAILED (-1)

#define KILN_ALIGNMENT 64
#define KILN_MOST_BYTES ((int64_t)(SIZE_MAX >> 2))
#define KILN_SHARED_CYCLES 100000 /* below this, handing work to another thread costs more than it saves */

static inline int64_t kiln_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t kiln_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t kiln_broadcast(int64_t a, int64_t b) { return a == 1 ? b : a; }

static inline int64_t kiln_plus(int64_t a, int64_t b) {
  int64_t sum;
  return __builtin_add_overflow(a, b, &sum) ? (a < 0 ? INT64_MIN : INT64_MAX) : sum;
}

static inline int64_t kiln_times(int64_t a, int64_t b) {
  int64_t product;
  return __builtin_mul_overflow(a, b, &product) ? ((a ^ b) < 0 ? INT64_MIN : INT64_MAX) : product;
}

static inline int64_t kiln_floor_mod(int64_t a, int64_t b) {
  const int64_t rest = b == 0 || b == -1 ? 0 : a % b;
  return rest != 0 && (rest ^ b) < 0 ? rest + b : rest;
}

static inline int64_t kiln_floor_div(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return kiln_times(a, b);
  return a / b - (a % b != 0 && (a ^ b) < 0);
}

/* For indices: 0 <= a < 2^51, where this is exact. The reciprocal moves out of loops; a division cannot. */
KILN_INLINE int64_t kiln_quotient(int64_t a, int64_t b) {
  return (int64_t)(((double)a + 0.5) * (1.0 / (double)kiln_max(b, 1)));
}
KILN_INLINE int64_t kiln_remainder(int64_t a, int64_t b) { return a - kiln_quotient(a, b) * b; }
KILN_INLINE int64_t kiln_quotient_by_constant(int64_t a, int64_t b) { return (int64_t)((uint64_t)a / b); }
KILN_INLINE int64_t kiln_remainder_by_constant(int64_t a, int64_t b) { return (int64_t)((uint64_t)a % b); }

/* Writes at most 20 characters, and returns their end. printf would bring a heap with it. */
static char *kiln_print_number(char *at, int64_t number) {
  const uint64_t magnitude = number < 0 ? -(uint64_t)number : (uint64_t)number;
  uint64_t unit = 1;
  if (number < 0) *at++ = '-';
  while (magnitude / unit >= 10) unit *= 10;
  for (; unit; unit /= 10) *at++ = (char)('0' + magnitude / unit % 10);
  return at;
}

/* Each \001 in the text stands for the next number. */
static KILN_NOINLINE int kiln_fail(kiln_context *context, int status, const char *text, const int64_t *numbers) {
  char *at = context->message, *end = at + sizeof context->message - 24;
  for (; *text && at < end; text++) {
    if (*text == '\001' && numbers)
      at = kiln_print_number(at, *numbers++);
    else
      *at++ = *text;
  }
  *at = '\0';
  return status;
}

/* `expected` is -1 for an axis that may have any length. */
static KILN_NOINLINE int kiln_bad_length(kiln_context *context, int input, int axis, int64_t length, int64_t expected) {
  const char *text = expected < 0 ? "axis \001 of input \001 has length \001"
                                  : "axis \001 of input \001 has length \001; expected \001";
  return kiln_fail(context, KILN_BAD_ARGUMENT, text, (const int64_t[]){axis, input, length, expected});
}

static int kiln_no_memory(kiln_context *context, int64_t bytes) {
  return kiln_fail(context, KILN_OUT_OF_MEMORY, "cannot allocate \001 bytes", &bytes);
}

/* An empty tensor's pointer may be NULL, to which C lets nothing be added. */
static inline void *kiln_offset(const void *start, int64_t bytes) { return (void *)((uintptr_t)start + (uintptr_t)bytes); }

KILN_INLINE char *kiln_aligned(void *memory) {
  return (char *)memory + (-(uintptr_t)memory & (KILN_ALIGNMENT - 1));
}

/* Kernels stride across megabytes, and with small pages they would wait on address translation. */
static void kiln_ask_for_huge_pages(void *memory, int64_t bytes) {
#ifdef __linux__
  extern int madvise(void *, size_t, int); /* ISO C mode hides it */
  enum { page = 1 << 16, huge_page = 1 << 21, advise_huge = 14 };
  const uintptr_t skipped = -(uintptr_t)memory % page;
  if (bytes >= 2 * huge_page) madvise((char *)memory + skipped, (size_t)bytes - skipped - page, advise_huge);
#endif
}

struct kiln_allocation {
  void *memory;
  int64_t capacity;
};

/* Make an allocation at least `bytes` long, preserving the first `kept` of them. */
static KILN_NOINLINE int kiln_reserve(kiln_context *context, int id, char **start, int64_t bytes, int64_t kept) {
#ifdef KILN_NO_HEAP
  return kiln_fail(context, KILN_OUT_OF_MEMORY, "the build has no heap, and the run needs \001 bytes of it", &bytes);
#else
  if (bytes < 0 || bytes > KILN_MOST_BYTES / 2) return kiln_no_memory(context, bytes);
  if (id >= context->allocation_count) {
    struct kiln_allocation *allocations = realloc(context->allocations, (size_t)(id + 1) * sizeof *allocations);
    if (!allocations) return kiln_no_memory(context, bytes);
    while (context->allocation_count <= id) allocations[context->allocation_count++] = (struct kiln_allocation){NULL, -1};
    context->allocations = allocations;
  }
  struct kiln_allocation *allocation = &context->allocations[id];
  if (bytes > allocation->capacity) {
    const int64_t capacity = bytes + kept; /* an allocation that is being appended to doubles */
    int64_t held = capacity;
    for (int other = 0; other < context->allocation_count; other++)
      held += other == id ? 0 : context->allocations[other].capacity;
    if (context->crew && context->crew->admit) KILN_TRY(context->crew->admit(context, held));
    void *memory = malloc((size_t)capacity + KILN_ALIGNMENT);
    if (!memory) return kiln_no_memory(context, bytes);
    kiln_ask_for_huge_pages(memory, capacity);
    if (kept) memcpy(kiln_aligned(memory), kiln_aligned(allocation->memory), (size_t)kept);
    free(allocation->memory);
    *allocation = (struct kiln_allocation){memory, capacity};
  }
  *start = kiln_aligned(allocation->memory);
  return KILN_OK;
#endif
}

static void kiln_release(kiln_context *context) {
#ifndef KILN_NO_HEAP
  while (context->allocation_count) free(context->allocations[--context->allocation_count].memory);
  free(context->allocations);
  context->allocations = NULL;
#endif
}

KILN_INLINE int kiln_planned(kiln_context *context, size_t *workspace_size, int64_t bytes) {
  if (bytes < 0 || bytes > KILN_MOST_BYTES) return kiln_no_memory(context, bytes);
  *workspace_size = (size_t)bytes + KILN_ALIGNMENT;
  return KILN_OK;
}

KILN_INLINE int kiln_arena(kiln_context *context, char **arena, int64_t bytes) {
  size_t needed = 0;
  if (!context->workspace) return kiln_reserve(context, 0, arena, bytes, 0);
  KILN_TRY(kiln_planned(context, &needed, bytes));
  *arena = kiln_aligned(context->workspace);
  if (needed <= context->workspace_size) return KILN_OK;
  const int64_t sizes[] = {(int64_t)context->workspace_size, (int64_t)needed};
  return kiln_fail(context, KILN_BAD_ARGUMENT, "the workspace has \001 bytes; it needs \001", sizes);
}

static int kiln_fit_output(kiln_context *context, kiln_tensor *output, int rank, const int64_t *shape,
                           int64_t bytes, int running) {
  if (bytes > KILN_MOST_BYTES) return kiln_no_memory(context, bytes);
  int fits = bytes == 0 || output->data;
  for (int axis = 0; axis < rank; axis++) {
    if (!running) output->shape[axis] = shape[axis];
    fits &= shape[axis] < 0 || output->shape[axis] == shape[axis];
  }
  if (!running || fits) return KILN_OK;
  return kiln_fail(context, KILN_BAD_ARGUMENT, "an output has no buffer, or not the planned shape", NULL);
}

/* When planning, set an output's shape; when running, check that the caller kept to it. -1 is not known yet. */
KILN_INLINE int kiln_output(kiln_context *context, kiln_tensor *output, int rank, const int64_t *shape,
                            int64_t bytes, int running) {
  return running && rank && shape[0] < 0 ? KILN_OK : kiln_fit_output(context, output, rank, shape, bytes, running);
}

/* An output whose shape has just become known is best written where the caller wants it, and else to its slot. */
static KILN_NOINLINE char *kiln_place_output(kiln_context *context, int output, const int64_t *shape, char *slot) {
  char *const given = context->crew && context->crew->place ? context->crew->place(context, output, shape) : NULL;
  return given ? given : slot;
}

/* SplitMix64. */
static uint64_t kiln_draw(kiln_context *context) {
  uint64_t x = context->seed += 0x9E3779B97F4A7C15u;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
  x = (x ^ x >> 27) * 0x94D049BB133111EBu;
  return x ^ x >> 31;
}

static KILN_NOINLINE void kiln_launch(kiln_context *context, kiln_kernel *kernel, int64_t tasks, int64_t cycles,
                                      const kiln_arg *arg) {
  if (context->threads > 1 && tasks > 1 && cycles > KILN_SHARED_CYCLES)
    context->crew->share(context->crew, kernel, arg, tasks, context->threads);
  else if (tasks > 0)
    kernel(arg, 0, tasks);
}

static inline int kiln_poll(kiln_context *context) {
  return context->crew && context->crew->poll ? context->crew->poll(context) : KILN_OK;
}

/* The loops that a matrix product sums over: their lengths, and their steps through the operands. */
typedef struct {
  int64_t count, a, b;
} kiln_depth;

typedef struct {
  int64_t panel, pitch; /* the distances between panels of the weights, and between rows of the sums */
  const kiln_depth *loop;
} kiln_product;
