/* The little that an export needs of a C library. WASI's would take half a minute to build. */

#include <stddef.h>
#include <stdint.h>

/* The module gets these from JavaScript, whose numbers are doubles. */
#define FROM_JAVASCRIPT(function) __attribute__((import_module("math"), import_name(#function)))
#define UNARY(function)                                            \
  FROM_JAVASCRIPT(function) double imported_##function(double);    \
  double function(double x) { return imported_##function(x); }     \
  float function##f(float x) { return (float)imported_##function(x); }
UNARY(sin)
UNARY(cos)
UNARY(tan)
FROM_JAVASCRIPT(fmod) double imported_fmod(double, double);
double fmod(double a, double b) { return imported_fmod(a, b); }
float fmodf(float a, float b) { return (float)imported_fmod(a, b); }
void sincos(double x, double *sine, double *cosine) { *sine = sin(x), *cosine = cos(x); }
void sincosf(float x, float *sine, float *cosine) { *sine = sinf(x), *cosine = cosf(x); }

int memcmp(const void *a, const void *b, size_t count) {
  for (const unsigned char *x = a, *y = b; count; count--, x++, y++)
    if (*x != *y) return *x - *y;
  return 0;
}

/* The compiler calls this to see whether a product of int64s overflows. */
__uint128_t __multi3(__uint128_t a, __uint128_t b) {
  const uint64_t x = (uint64_t)a, y = (uint64_t)b, x0 = (uint32_t)x, x1 = x >> 32, y0 = (uint32_t)y, y1 = y >> 32;
  volatile const uint64_t first = x1 * y0 + (x0 * y0 >> 32); /* or it knows the formula, and calls this function */
  const uint64_t second = x0 * y1 + (uint32_t)first;
  const uint64_t high = x1 * y1 + (first >> 32) + (second >> 32) + (uint64_t)(a >> 64) * y + (uint64_t)(b >> 64) * x;
  return (__uint128_t)high << 64 | x * y;
}

/* The heap is a row of blocks, each a header and then its contents. A model has a few large ones, which it keeps
   from run to run, so the first fit will do. Lengths count headers, whose size is the alignment of the contents. */
struct block {
  _Alignas(64) size_t length;
  int is_used;
};

extern char __heap_base;
static struct block *heap, *heap_end;

static int make_room(const struct block *block, size_t length) {
  enum { PAGE = 1 << 16 };
  const uint64_t end = (uintptr_t)block + (uint64_t)length * sizeof *block;
  const size_t pages = (size_t)(end / PAGE + 1), held = __builtin_wasm_memory_size(0);
  return pages <= held || __builtin_wasm_memory_grow(0, pages - held) != SIZE_MAX;
}

void *malloc(size_t bytes) {
  const size_t length = bytes / sizeof(struct block) + 2;
  if (!heap) heap = heap_end = (struct block *)(((uintptr_t)&__heap_base | (sizeof *heap - 1)) + 1);
  struct block *block = heap;
  for (; block < heap_end; block += block->length) {
    if (block->is_used) continue;
    while (block + block->length < heap_end && !block[block->length].is_used)
      block->length += block[block->length].length;
    if (block + block->length == heap_end) heap_end = block;
    if (block == heap_end || block->length >= length) break;
  }
  if (block == heap_end) {
    if (!make_room(block, length)) return NULL;
    heap_end += length;
  } else if (block->length > length) {
    block[length] = (struct block){block->length - length, 0};
  }
  *block = (struct block){length, 1};
  return block + 1;
}

void free(void *memory) {
  if (memory) ((struct block *)memory - 1)->is_used = 0;
}

void *realloc(void *memory, size_t bytes) {
  const size_t held = memory ? (((struct block *)memory - 1)->length - 1) * sizeof(struct block) : 0;
  if (memory && bytes <= held) return memory;
  void *larger = malloc(bytes);
  if (!larger || !memory) return larger;
  __builtin_memcpy(larger, memory, held);
  free(memory);
  return larger;
}
