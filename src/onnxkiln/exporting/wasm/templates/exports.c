/* What @name.js calls. An instance has one context, and a tensor for each input, for each output, and last for
   any carried value that is copied in or out. */

#include "@name.c"

#define EXPORT(type, function) __attribute__((export_name(#function))) type kiln_export_##function

enum { INPUTS = @{name}_INPUT_COUNT, CARRIED = INPUTS + @{name}_OUTPUT_COUNT, PORTS };

static kiln_context context;
static kiln_tensor tensors[PORTS];
static struct {
  void *memory;
  size_t capacity;
} buffers[PORTS];

EXPORT(void *, allocate)(size_t bytes) { return malloc(bytes); }

/* Give a tensor a buffer, which is kept for the next run. */
EXPORT(void *, reserve)(int port, size_t bytes) {
  if (!buffers[port].memory || bytes > buffers[port].capacity) {
    free(buffers[port].memory);
    buffers[port].memory = malloc(buffers[port].capacity = bytes);
  }
  return tensors[port].data = buffers[port].memory;
}

EXPORT(void *, data)(int port) { return tensors[port].data; }
EXPORT(int64_t *, shape)(int port) { return tensors[port].shape; }
EXPORT(const char *, message)(void) { return context.message; }
EXPORT(uint64_t, onnxkiln_mark)(void) { return @mark; }

EXPORT(int, init)(const void *weights, size_t size, uint64_t seed) {
  const int status = @{name}_init(&context, weights, size);
  context.seed = seed;
  return status;
}

EXPORT(int, plan)(void) { return @{name}_plan(&context, tensors, tensors + INPUTS, NULL); }
EXPORT(int, run)(void) { return @{name}_run(&context, tensors, tensors + INPUTS); }
EXPORT(void, reset)(void) { @{name}_reset(&context); }

#if @{name}_STATE_COUNT
EXPORT(int, get_state)(int index) { return @{name}_get_state(&context, index, &tensors[CARRIED]); }
EXPORT(int, set_state)(int index) { return @{name}_set_state(&context, index, &tensors[CARRIED]); }
EXPORT(int, measure_state)(int index) {
  tensors[CARRIED].data = NULL;
  return kiln_export_get_state(index);
}
#endif
