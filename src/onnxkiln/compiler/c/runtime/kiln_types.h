#ifndef KILN_TYPES_1
#define KILN_TYPES_1

#include <stddef.h>
#include <stdint.h>

#define KILN_MAX_RANK 16

enum {
  KILN_OK,
  KILN_BAD_ARGUMENT,  /* a shape, a buffer or the weights are not what the model expects */
  KILN_BAD_OPERAND,   /* a node cannot compute with these inputs, such as an index out of range */
  KILN_OUT_OF_MEMORY,
  KILN_FULL           /* the state has no room for this call, since its capacity is used up */
};

/* A dense row-major array. Its type and rank are the model's. */
typedef struct kiln_tensor {
  void *data;
  int64_t shape[KILN_MAX_RANK];
} kiln_tensor;

typedef union kiln_arg {
  void *p;
  int64_t i;
} kiln_arg;

typedef void kiln_kernel(const kiln_arg *arg, int64_t first, int64_t last);

struct kiln_context;
struct kiln_crew {
  void (*share)(struct kiln_crew *crew, kiln_kernel *kernel, const kiln_arg *arg, int64_t tasks, int threads);
  int (*poll)(struct kiln_context *context); /* if set, called in long loops: any status ends the run */
  int (*admit)(struct kiln_context *context, int64_t bytes); /* if set, asked before the heap grows to this */
  void *(*place)(struct kiln_context *context, int output, const int64_t *shape); /* see kiln_place_output */
};

/* What one run at a time works with. Start with every field zero. All the exports in a program share this
   type, whenever they were made, so a new field takes its bytes from the message. */
typedef struct kiln_context {
  void *workspace; /* if NULL, working memory comes from the heap and is kept for the next run */
  size_t workspace_size;
  uint64_t seed; /* for random operators that have no seed; each draw advances it */
  char message[504 - 3 * sizeof(void *)]; /* why the last call failed */
  void *carried;                          /* private */
  void *state; /* memory for the values that a model carries from run to run; if NULL, it comes from the heap */
  size_t state_size;
  uint64_t run; /* for random operators that have a seed; each run advances it by one */

  /* The rest is private. */
  const char *weights;
  struct kiln_allocation *allocations;
  int allocation_count, threads;
  struct kiln_crew *crew;
} kiln_context;

#endif
