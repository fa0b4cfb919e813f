/* The model "$name", exported by onnxkiln. Build $name.c with GCC or Clang, and link with -lm:

     cc -std=c11 -O2 -march=native -fwrapv -fno-math-errno -c $name.c

   Call ${name}_init once, ${name}_plan whenever the inputs' shapes change, ${name}_run for each set of
   inputs, and ${name}_release at the end. The first three return KILN_OK, or another status with the
   reason in context->message. Nothing is global: threads may run at once, each with its own context. */

#ifndef KILN_MODEL_${name}_H
#define KILN_MODEL_${name}_H

$types
$arguments

/* These keep a file that is left from an earlier export from being built with this header. */
#define KILN_PORTS_OF_$name $ports
#define KILN_CODE_OF_$name $code

#define ${name}_INPUT_COUNT $input_count
#define ${name}_OUTPUT_COUNT $output_count

/* The values that each run carries to the next, in its context. A run that fails leaves them as they were.
   They may decide the outputs' shapes and the workspace's size: plan before each run, unless those are fixed. */
#define ${name}_STATE_COUNT $state_count

/* The size of the file $name.weights; 0 if the weights are in $name.c and there is no such file. */
#define ${name}_WEIGHTS_SIZE $weights_size

/* The threads that one run uses. With more than 1, build and link with -pthread. */
#define ${name}_THREADS $threads
$workspace$state_size$stack
#ifdef __cplusplus
extern "C" {
#endif

/* Clear the context and give it the contents of $name.weights, or NULL and 0 if there is no such file.
   The contents are not copied: they must outlive the context, and contexts may share them. Their
   address must be a multiple of 8; a multiple of 64 is fastest. Foreign or damaged ones are refused. */
int ${name}_init(kiln_context *context, const void *weights, size_t size);

/* From the inputs' shapes alone, set the outputs' shapes and the bytes of workspace that a run needs.
   An output whose shape depends on the inputs' values gets -1 for every length. */
int ${name}_plan(kiln_context *context, const kiln_tensor *inputs, kiln_tensor *outputs, size_t *workspace_size);

/* Compute the outputs. Each needs its planned shape, and a buffer that overlaps no other. For one that
   was planned as -1 the run sets both `shape` and `data`, which then points into the workspace or the
   context's own memory, and is valid until the next run or the release.

   To keep a run off the heap, set context->workspace and context->workspace_size after ${name}_init.
   Only what the plan cannot foresee, because it depends on the inputs' values, is then allocated. */
int ${name}_run(kiln_context *context, const kiln_tensor *inputs, kiln_tensor *outputs);

/* Put the carried values, if there are any, back to their first ones. */
void ${name}_reset(kiln_context *context);

/* Reset, free what runs have allocated, and end their threads. The context stays usable. */
void ${name}_release(kiln_context *context);
$state_functions$lookups
#ifdef __cplusplus
}
#endif

#endif
