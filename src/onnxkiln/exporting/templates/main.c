/* Runs the model "$name" on .npy files: the inputs in order, and then the outputs in order.

     cc -std=c11 -O2 -march=native -fwrapv -fno-math-errno $name.c ${name}_main.c -o $name -lm
     ./$name IN.npy... OUT.npy...

   More inputs and outputs may follow, for more calls. The model's state goes on from one to the next. */

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

$implementation#include "$name.h"

#if KILN_PORTS_OF_$name != $mark
#error "this harness was made for other inputs or outputs; export it again"
#endif

enum { INPUTS = ${name}_INPUT_COUNT, PORTS = INPUTS + ${name}_OUTPUT_COUNT, MOST_HEADER_BYTES = 10000 };

static const struct port {
  const char *name, *descr; /* NumPy's name for the element type */
  int rank;
  size_t item_size;
} ports[PORTS] = {
$ports
};

static void *buffers[PORTS], *weights;
static kiln_context context;

static void free_buffers(void) {
  free(context.workspace);
  context.workspace = NULL;
  for (int i = 0; i < PORTS; i++) free(buffers[i]);
  memset(buffers, 0, sizeof buffers);
}

static void clean_up(void) {
  ${name}_release(&context);
  free_buffers();
  free(context.state);
  free(weights);
}

__attribute__((format(printf, 1, 2))) static _Noreturn void fail(const char *format, ...) {
  va_list details;
  va_start(details, format);
  fputs("error: ", stderr);
  vfprintf(stderr, format, details);
  fputc('\n', stderr);
  va_end(details);
  exit(EXIT_FAILURE);
}

static void check(int status) {
  if (status != KILN_OK) fail("%s", context.message);
}

static void *allocate(size_t bytes) {
  void *memory = malloc(bytes ? bytes : 1);
  if (!memory) fail("cannot allocate %zu bytes", bytes);
  return memory;
}

static size_t bytes_of(const kiln_tensor *tensor, const struct port *port) {
  size_t bytes = port->item_size;
  for (int axis = 0; axis < port->rank; axis++)
    if (__builtin_mul_overflow(bytes, tensor->shape[axis], &bytes)) fail("'%s' is too large", port->name);
  return bytes;
}

static FILE *open_in(const char *folder, size_t length) {
  char path[4096];
  const int written = snprintf(path, sizeof path, "%.*s/$name.weights", (int)length, folder);
  return written > 0 && (size_t)written < sizeof path ? fopen(path, "rb") : NULL;
}

/* They are beside the program, which was started by its path or else found through PATH. */
static size_t read_weights(const char *program) {
  const char *slash = strrchr(program, '/');
  FILE *file = slash ? open_in(program, (size_t)(slash - program)) : NULL;
  for (const char *at = slash ? NULL : getenv("PATH"); at && *at && !file; at += strspn(at, ":")) {
    file = open_in(at, strcspn(at, ":"));
    at += strcspn(at, ":");
  }
  if (!file) fail("cannot open $name.weights, which belongs beside %s", program);
  const size_t room = (size_t)${name}_WEIGHTS_SIZE + 1; /* so that a file that is too long is noticed */
  const size_t size = fread(weights = allocate(room), 1, room, file);
  fclose(file);
  return size;
}

static void read_header(FILE *file, const char *path, char *header) {
  unsigned char start[12] = {0};
  if (fread(start, 1, 10, file) != 10 || memcmp(start, "\223NUMPY", 6) != 0) fail("%s is not a .npy file", path);
  if (start[6] < 1 || start[6] > 3) fail("%s has the unknown .npy version %d", path, start[6]);
  if (start[6] > 1 && fread(start + 10, 1, 2, file) != 2) fail("%s is cut short", path);
  const size_t length = start[8] | (size_t)start[9] << 8 | (size_t)start[10] << 16 | (size_t)start[11] << 24;
  if (length >= MOST_HEADER_BYTES) fail("%s has a damaged header", path);
  if (fread(header, 1, length, file) != length) fail("%s is cut short", path);
  header[length] = '\0';
}

/* The header is a Python dictionary. */
static const char *value_of(const char *key, const char *header, const char *path) {
  const char *at = strstr(header, key);
  if (!at || !(at = strchr(at, ':'))) fail("%s has a damaged header", path);
  return at + 1 + strspn(at + 1, " ");
}

static void parse_header(const char *header, const char *path, const struct port *port, kiln_tensor *tensor) {
  const char *descr = value_of("descr", header, path), *at = value_of("shape", header, path);
  descr += strspn(descr, "'\"");
  const int length = (int)strcspn(descr, "'\"\n");
  if (length != (int)strlen(port->descr) || strncmp(descr, port->descr, (size_t)length) != 0)
    fail("%s holds the type %.*s; the input '%s' needs %s", path, length, descr, port->name, port->descr);
  if (strncmp(value_of("fortran_order", header, path), "False", 5) != 0)
    fail("%s is in Fortran order; save it in C order", path);
  if (*at++ != '(') fail("%s has a damaged header", path);
  int rank = 0;
  for (char *end; *(at += strspn(at, ", ")) != ')'; at = end, rank++) {
    errno = 0;
    const long long number = strtoll(at, &end, 10);
    if (end == at || number < 0 || errno) fail("%s has a damaged header", path);
    if (rank < port->rank) tensor->shape[rank] = number;
  }
  if (rank != port->rank) fail("%s has %d axes; the input '%s' needs %d", path, rank, port->name, port->rank);
}

static void read_input(const char *path, int position, kiln_tensor *tensor) {
  const struct port *port = &ports[position];
  char header[MOST_HEADER_BYTES];
  FILE *file = fopen(path, "rb");
  if (!file) fail("cannot read %s: %s", path, strerror(errno));
  read_header(file, path, header);
  parse_header(header, path, port, tensor);
  const size_t bytes = bytes_of(tensor, port);
  unsigned char *data = tensor->data = buffers[position] = allocate(bytes);
  if (fread(data, 1, bytes, file) != bytes) fail("%s is cut short: its shape needs %zu bytes", path, bytes);
  if (fgetc(file) != EOF) fail("%s is longer than its shape says", path);
  fclose(file);
  if (port->descr[1] == 'b')
    for (size_t i = 0; i < bytes; i++) data[i] = data[i] != 0;
}

static void write_output(const char *path, const struct port *port, const kiln_tensor *tensor) {
  char header[MOST_HEADER_BYTES];
  int length = sprintf(header, "{'descr': '%s', 'fortran_order': False, 'shape': (", port->descr);
  for (int axis = 0; axis < port->rank; axis++)
    length += sprintf(header + length, "%lld,", (long long)tensor->shape[axis]);
  length += sprintf(header + length, ")}");
  const int padded = (10 + length + 64) / 64 * 64 - 10; /* the elements start at a multiple of 64 */
  const size_t bytes = bytes_of(tensor, port);
  FILE *file = fopen(path, "wb");
  if (!file || fprintf(file, "\223NUMPY%c%c%c%c%-*s\n", 1, 0, padded & 255, padded >> 8, padded - 1, header) < 0 ||
      (bytes && fwrite(tensor->data, 1, bytes, file) != bytes) || fclose(file) != 0)
    fail("cannot write %s: %s", path, strerror(errno));
}

static void call(char **paths) {
  static kiln_tensor tensors[PORTS];
  memset(tensors, 0, sizeof tensors);
  for (int i = 0; i < INPUTS; i++) read_input(paths[i], i, &tensors[i]);
  check(${name}_plan(&context, tensors, tensors + INPUTS, &context.workspace_size));
  context.workspace = allocate(context.workspace_size);
  for (int i = INPUTS; i < PORTS; i++)
    if (tensors[i].shape[0] >= 0) tensors[i].data = buffers[i] = allocate(bytes_of(&tensors[i], &ports[i]));
  check(${name}_run(&context, tensors, tensors + INPUTS));
  for (int i = INPUTS; i < PORTS; i++) write_output(paths[i], &ports[i], &tensors[i]);
  free_buffers();
}

int main(int argc, char **argv) {
  if (argc < PORTS + 1 || (argc - 1) % PORTS) {
    fputs("usage: $name", stderr);
    for (int i = 0; i < PORTS; i++) fprintf(stderr, " %s:%s.npy", i < INPUTS ? "IN" : "OUT", ports[i].name);
    fputs(${name}_STATE_COUNT ? ", and the same for each further call\n" : "\n", stderr);
    return EXIT_FAILURE;
  }
  atexit(clean_up);
  const size_t weights_size = ${name}_WEIGHTS_SIZE ? read_weights(argv[0]) : 0;
  check(${name}_init(&context, weights, weights_size));
  context.seed = (uint64_t)time(NULL) << 32 ^ (uint64_t)clock() ^ (uintptr_t)argv;
#ifdef ${name}_STATE_SIZE
  context.state = allocate(context.state_size = ${name}_STATE_SIZE);
#endif
  for (int first = 1; first < argc; first += PORTS) call(argv + first);
  return EXIT_SUCCESS;
}
