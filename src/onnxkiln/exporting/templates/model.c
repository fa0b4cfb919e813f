/* The model "$name", exported by onnxkiln. $name.h describes the functions at the end of this file. */

#include "$name.h"

#if KILN_CODE_OF_$name != $mark
#error "$name.c and $name.h come from different exports"
#endif

/* Where each weight starts among them all. */
__attribute__((unused)) static const size_t kiln_weight_offsets[] = {
$offsets
};
#define KILN_WEIGHT(number) ((char *)context->weights + kiln_weight_offsets[number])

$code
/* The entry points. kiln_first may assume what is usual: that no axis is empty, that axes with one name
   have one length. Where that turns out false, KILN_SECOND takes over. */

#define KILN_SECOND $second
#define KILN_MAY_TURN_BACK $may_turn_back /* whether it may turn out false only in the middle of a run */
#define KILN_INPUTS $input_count
#define KILN_OUTPUTS $output_count

typedef int kiln_program(kiln_context *, const kiln_tensor *, kiln_tensor *, size_t *workspace_size);

/* The inputs and then the outputs. An output that the caller has no buffer for may need a heap block. */
static const struct kiln_port {
  int rank, item_size, block;
} kiln_ports[] = {
$ports
};

/* The weights or, if they have a file, the header that it must start with. */
enum { KILN_MAGIC, KILN_FORMAT, KILN_HEADER_BYTES = 64 };
static _Alignas(KILN_ALIGNMENT) const uint64_t kiln_known[] = {
$known
};

static int kiln_misuse(kiln_context *context, const char *text, int64_t a, int64_t b) {
  return kiln_fail(context, KILN_BAD_ARGUMENT, text, (const int64_t[]){a, b});
}

static int kiln_refuse(kiln_context *context, const kiln_tensor *in, kiln_tensor *out, size_t *workspace_size) {
  return kiln_misuse(context, "the export does not cover these inputs: an axis is empty, lengths that "
                              "share a name differ, or a size is not what is usual for its node", 0, 0);
}

static int64_t kiln_bytes(const kiln_tensor *tensor, const struct kiln_port *port) {
  int64_t bytes = port->item_size;
  for (int axis = 0; axis < port->rank; axis++) bytes = kiln_times(bytes, tensor->shape[axis]);
  return bytes;
}

static int kiln_is_planned(const kiln_tensor *output, const struct kiln_port *port) {
  return port->rank == 0 || output->shape[0] >= 0;
}

static int kiln_check_context(kiln_context *context) {
  if (!context) return KILN_BAD_ARGUMENT;
  return context->weights ? KILN_OK : kiln_misuse(context, "${name}_init has not succeeded on this context", 0, 0);
}

static int kiln_check_call(kiln_context *context, const kiln_tensor *in, const kiln_tensor *out) {
  KILN_TRY(kiln_check_context(context));
  if (!out || (${name}_INPUT_COUNT && !in)) return kiln_misuse(context, "the inputs or the outputs are NULL", 0, 0);
  return KILN_OK;
}

/* Declares a zeroed tensor for each output. Many would fill a small stack, so they take a heap block,
   unless the export has promised to need none. */
#if KILN_OUTPUTS > 32 && !defined(KILN_NO_HEAP) && !defined(${name}_STATE_SIZE)
#define KILN_OUTPUT_LIST(list, block)                                                       \
  char *list##_memory = NULL;                                                               \
  KILN_TRY(kiln_reserve(context, block, &list##_memory, KILN_OUTPUTS * sizeof(kiln_tensor), 0)); \
  kiln_tensor *list = memset(list##_memory, 0, KILN_OUTPUTS * sizeof(kiln_tensor))
#else
#define KILN_OUTPUT_LIST(list, block) kiln_tensor list[KILN_OUTPUTS] = {{0}}
#endif

/* Choose a program. Where the other may yet take over, a shape is promised only if both agree on it. */
static int kiln_choose(kiln_context *context, const kiln_tensor *in, kiln_tensor *out, size_t *workspace_size,
                       kiln_program **program) {
  const int verdict = (*program = kiln_first)(context, in, out, workspace_size);
  if (verdict == KILN_GUARD_FAILED) return (*program = KILN_SECOND)(context, in, out, workspace_size);
  if (verdict != KILN_OK || !KILN_MAY_TURN_BACK) return verdict;
  KILN_OUTPUT_LIST(other, $attempt_block);
  size_t unused;
  KILN_TRY(KILN_SECOND(context, in, other, &unused));
  for (int i = 0; i < KILN_OUTPUTS; i++) {
    const int rank = kiln_ports[KILN_INPUTS + i].rank;
    if (memcmp(out[i].shape, other[i].shape, (size_t)rank * sizeof(int64_t)) != 0)
      for (int axis = 0; axis < rank; axis++) out[i].shape[axis] = -1;
  }
  return KILN_OK;
}

/* Run a program, finding memory for the outputs that it can plan but that were not promised. */
static int kiln_attempt(kiln_context *context, kiln_program *program, const kiln_tensor *in, kiln_tensor *out,
                        const kiln_tensor *promised) {
  const struct kiln_port *ports = kiln_ports + KILN_INPUTS;
  KILN_OUTPUT_LIST(own, $attempt_block);
  size_t unused;
  KILN_TRY(program(context, in, own, &unused));
  for (int i = 0; i < KILN_OUTPUTS; i++) {
    char *memory = NULL;
    if (kiln_is_planned(&promised[i], &ports[i])) {
      own[i] = out[i];
    } else if (kiln_is_planned(&own[i], &ports[i])) {
      KILN_TRY(kiln_reserve(context, ports[i].block, &memory, kiln_bytes(&own[i], &ports[i]), 0));
      own[i].data = memory;
    }
  }
  KILN_TRY(program(context, in, own, NULL));
  memcpy(out, own, KILN_OUTPUTS * sizeof *own);
  return KILN_OK;
}

static int kiln_run_with_care(kiln_context *context, const kiln_tensor *in, kiln_tensor *out) {
  KILN_OUTPUT_LIST(promised, $promise_block);
  kiln_program *program;
  size_t unused;
  KILN_TRY(kiln_choose(context, in, promised, &unused, &program));
  int verdict = kiln_attempt(context, program, in, out, promised);
  if (verdict != KILN_GUARD_FAILED) return verdict;
  void *workspace = context->workspace; /* it was sized for the first program */
  context->workspace = NULL;
  verdict = kiln_attempt(context, KILN_SECOND, in, out, promised);
  context->workspace = workspace;
  return verdict;
}

static int kiln_plan(kiln_context *context, const kiln_tensor *in, kiln_tensor *out, size_t *workspace_size) {
  kiln_program *program;
  return kiln_choose(context, in, out, workspace_size, &program);
}

static int kiln_run(kiln_context *context, const kiln_tensor *in, kiln_tensor *out) {
  const int verdict = KILN_MAY_TURN_BACK ? kiln_run_with_care(context, in, out) : kiln_first(context, in, out, NULL);
  return verdict == KILN_GUARD_FAILED ? KILN_SECOND(context, in, out, NULL) : verdict;
}
$state
static uint64_t kiln_checksum(const char *bytes, size_t size) {
  uint64_t sum = 0, word;
  for (size_t i = 0; i < size / sizeof word; i++) {
    memcpy(&word, bytes + i * sizeof word, sizeof word);
    sum += (word ^ word >> 29) * (2 * (uint64_t)i + 1);
  }
  return sum;
}

/* A context's threads live from its first run to its release. */
static int kiln_muster(kiln_context *context) {
#if ${name}_THREADS > 1
  char *memory = NULL;
  if (context->crew) return KILN_OK;
  KILN_TRY(kiln_reserve(context, $pool_block, &memory, sizeof(struct kiln_pool), 0));
  kiln_open_pool((struct kiln_pool *)memory);
  context->crew = (struct kiln_crew *)memory;
#endif
  return KILN_OK;
}

int ${name}_init(kiln_context *context, const void *weights, size_t size) {
  if (!context) return KILN_BAD_ARGUMENT;
  *context = (kiln_context){.threads = ${name}_THREADS};
#if ${name}_WEIGHTS_SIZE
  uint64_t header[KILN_HEADER_BYTES / sizeof(uint64_t)] = {0};
  if (!weights) return kiln_misuse(context, "the weights are NULL; expected the contents of $name.weights", 0, 0);
  memcpy(header, weights, size < sizeof header ? size : sizeof header);
  if (header[KILN_MAGIC] != kiln_known[KILN_MAGIC])
    return kiln_misuse(context, "the weights are not an onnxkiln weights file", 0, 0);
  if (size >= sizeof header && header[KILN_FORMAT] != kiln_known[KILN_FORMAT])
    return kiln_misuse(context, "the weights have format version \001; expected \001",
                       (int64_t)header[KILN_FORMAT], (int64_t)kiln_known[KILN_FORMAT]);
  if (size >= sizeof header && memcmp(header, kiln_known, sizeof header) != 0)
    return kiln_misuse(context, "the weights belong to another export than this $name.c", 0, 0);
  if (size != ${name}_WEIGHTS_SIZE)
    return kiln_misuse(context, "the weights have \001 bytes; expected \001", (int64_t)size, ${name}_WEIGHTS_SIZE);
  if ((uintptr_t)weights % 8) return kiln_misuse(context, "the weights' address is not a multiple of 8", 0, 0);
  const char *contents = (const char *)weights + sizeof header;
  if (kiln_checksum(contents, size - sizeof header) != ${checksum}u)
    return kiln_misuse(context, "the weights are damaged: their checksum is wrong", 0, 0);
  context->weights = contents;
#else
  if (size) return kiln_misuse(context, "the weights are part of $name.c, so no others can be given", 0, 0);
  context->weights = (const char *)kiln_known;
#endif
  return KILN_OK;
}

int ${name}_plan(kiln_context *context, const kiln_tensor *inputs, kiln_tensor *outputs, size_t *workspace_size) {
  size_t unused;
  KILN_TRY(kiln_check_call(context, inputs, outputs));
  return kiln_plan$with_state(context, inputs, outputs, workspace_size ? workspace_size : &unused);
}

int ${name}_run(kiln_context *context, const kiln_tensor *inputs, kiln_tensor *outputs) {
  KILN_TRY(kiln_check_call(context, inputs, outputs));
  for (int i = 0; i < ${name}_INPUT_COUNT; i++)
    if (!inputs[i].data && kiln_bytes(&inputs[i], &kiln_ports[i]) > 0)
      return kiln_misuse(context, "input \001 has no data", i, 0);
  KILN_TRY(kiln_muster(context));
  const int verdict = kiln_run$with_state(context, inputs, outputs);
  context->run += verdict != KILN_BAD_ARGUMENT;
  return verdict;
}

void ${name}_reset(kiln_context *context) {
  if (context) context->carried = NULL;
}

void ${name}_release(kiln_context *context) {
  if (!context) return;
  ${name}_reset(context);
#if ${name}_THREADS > 1
  if (context->crew) kiln_close_pool((struct kiln_pool *)context->crew);
  context->crew = NULL;
#endif
  kiln_release(context);
}
