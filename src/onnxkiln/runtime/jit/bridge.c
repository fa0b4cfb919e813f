/* One function that calls any compiled model from Python: it checks the feeds, allocates the outputs
   and releases the interpreter's lock. A table describes the model.

   Many machines lack Python's headers, so the few declarations needed are written out here. They are
   all part of CPython's stable ABI or of NumPy 2's. KILN_OBJECT_SIZE is sizeof(PyObject). */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

_Static_assert(sizeof(void *) == 8, "the native engine needs a 64-bit Python");

typedef struct object {
  char counts[KILN_OBJECT_SIZE - sizeof(void *)];
  struct object *type;
} object;

typedef struct {
  object head;
  object *scalar_type;
  char kind, letter, byte_order, former_flags;
  int number;
  uint64_t flags;
  intptr_t item_size;
} dtype;

typedef struct {
  object head;
  char *data;
  int rank;
  intptr_t *shape, *strides;
  object *base;
  dtype *dtype;
  int flags;
} array;

typedef struct {
  const char *name;
  object *(*function)(object *self, object *argument);
  int flags;
  const char *doc;
} method;

#ifdef _WIN32
__declspec(dllimport)
#endif
extern object PyDict_Type, PyList_Type;
void Py_IncRef(void *), Py_DecRef(void *), PyErr_Clear(void), *PyEval_SaveThread(void), PyEval_RestoreThread(void *);
object *PyObject_GetItem(object *, object *), *PySequence_GetItem(object *, intptr_t), *PyList_New(intptr_t);
object *PyTuple_GetItem(object *, intptr_t), *Py_BuildValue(const char *, ...);
object *PyCFunction_NewEx(method *, object *, object *);
intptr_t PyDict_Size(object *);
object *PyDict_Copy(object *), *PyFloat_FromDouble(double), *PyObject_CallNoArgs(object *);
int PyList_SetItem(object *, intptr_t, void *), PyDict_SetItem(object *, object *, object *);
unsigned long long PyLong_AsUnsignedLongLongMask(object *);
void *PyCapsule_GetPointer(object *, const char *);

enum { ONE_ARGUMENT = 0x8, CONTIGUOUS_AND_ALIGNED = 0x101, NUMPY_ABI = 0x2000000 };
enum { ABI_SLOT = 0, ARRAY_TYPE_SLOT = 2, NEW_ARRAY_SLOT = 94 };
enum { NEEDS_CONVERTING = -2, RAISED = -3, POLL_MILLISECONDS = 100, MOST_PORTS_ON_STACK = 32 };
enum { LEAST_PLACED_BYTES = 1 << 20 }; /* below this, a copy is cheaper than a wait for the interpreter's lock */

static object *array_type, *check_for_stop, *run_number;
static array *(*new_array)(object *type, dtype *, int rank, const intptr_t *shape, void *, void *, int, void *);
static _Atomic uint64_t seed;
static struct kiln_pool pool; /* one serves the process */

typedef struct {
  object *name;
  dtype *dtype;
  int64_t rank;
} port;

typedef struct {
  int (*run)(kiln_context *, const kiln_tensor *, kiln_tensor *, size_t *workspace_size);
  void (*release)(kiln_context *);
  const char *weights;
  int64_t threads, memory_limit, inputs, outputs;
  _Atomic(kiln_context *) idle; /* kept between runs, with its working memory */
  port ports[];
} model;

typedef struct {
  kiln_context context;
  void *thread;   /* Python's, while it is released */
  int64_t polled; /* when, in milliseconds; 0 before a run's first loop */
  int64_t limit, output_bytes;
  const port *outputs;
  array **made;
} runner;

static int admit(kiln_context *context, int64_t bytes) {
  const runner *r = (runner *)context;
  if (bytes <= r->limit - r->output_bytes) return KILN_OK;
  snprintf(context->message, sizeof context->message, "the run is too large: it needs %lld bytes, and the memory_limit is %lld",
           (long long)(bytes + r->output_bytes), (long long)r->limit);
  return KILN_OUT_OF_MEMORY;
}

/* Each iteration of a loop asks, so this is the system's cheapest clock. */
#ifdef _WIN32
__declspec(dllimport) unsigned long long GetTickCount64(void);
static int64_t milliseconds(void) { return (int64_t)GetTickCount64(); }
#else
#ifndef CLOCK_MONOTONIC_COARSE
#define CLOCK_MONOTONIC_COARSE CLOCK_MONOTONIC
#endif
static int64_t milliseconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}
#endif

/* Now and then, let Python handle signals and look at the run's options. Either may raise. */
static int poll_python(kiln_context *context) {
  runner *r = (runner *)context;
  const int64_t now = 1 + milliseconds();
  if (!r->polled) r->polled = now;
  if (now - r->polled < POLL_MILLISECONDS) return KILN_OK;
  r->polled = now;
  PyEval_RestoreThread(r->thread);
  object *result = PyObject_CallNoArgs(check_for_stop);
  Py_DecRef(result);
  r->thread = PyEval_SaveThread();
  return result ? KILN_OK : RAISED;
}

/* The output's slot, which stays untouched, has already counted towards the memory limit. */
static void *place_output(kiln_context *context, int output, const int64_t *shape) {
  runner *r = (runner *)context;
  const port *p = &r->outputs[output];
  size_t bytes = (size_t)p->dtype->item_size;
  for (int axis = 0; axis < p->rank; axis++) bytes *= (size_t)shape[axis];
  if (bytes < LEAST_PLACED_BYTES) return NULL;
  PyEval_RestoreThread(r->thread);
  Py_IncRef(p->dtype);
  array *made = new_array(array_type, p->dtype, (int)p->rank, (const intptr_t *)shape, NULL, NULL, 0, NULL);
  if (!made) PyErr_Clear();
  r->made[output] = made, r->thread = PyEval_SaveThread();
  return made ? made->data : NULL;
}

static void discard(model *m, kiln_context *context) {
  if (context) m->release(context);
  free(context);
}

/* A boolean view of other bytes may hold more than 0 and 1. */
static int has_stray_bits(const array *x) {
  size_t count = 1;
  char bits = 0;
  for (int axis = 0; axis < x->rank; axis++) count *= (size_t)x->shape[axis];
  for (size_t i = 0; i < count; i++) bits |= x->data[i];
  return bits & ~1;
}

/* A list holds feeds that Python has checked. A dict is taken only if it is exactly right.
   `held` owns what it gets, since other threads may empty the dict meanwhile. */
static int take_feeds(const model *m, object *feeds, kiln_tensor *in, array **held) {
  const int checked = feeds->type == &PyList_Type;
  if (!checked && (feeds->type != &PyDict_Type || PyDict_Size(feeds) != m->inputs)) return 0;
  for (int64_t i = 0; i < m->inputs; i++) {
    const port *p = &m->ports[i];
    array *x = held[i] = (array *)(checked ? PySequence_GetItem(feeds, i) : PyObject_GetItem(feeds, p->name));
    if (!x) PyErr_Clear();
    if (!x || x->head.type != array_type || x->rank != p->rank) return 0;
    if ((x->flags & CONTIGUOUS_AND_ALIGNED) != CONTIGUOUS_AND_ALIGNED) return 0;
    if (!checked && (x->dtype->scalar_type != p->dtype->scalar_type || x->dtype->byte_order == '>')) return 0;
    if (!checked && x->dtype->kind == 'b' && has_stray_bits(x)) return 0;
    in[i].data = x->data;
    for (int axis = 0; axis < x->rank; axis++) in[i].shape[axis] = x->shape[axis];
  }
  return 1;
}

/* Allocate the outputs whose shapes have become known. After the run, that includes copying them. */
static int make_outputs(const model *m, kiln_context *context, kiln_tensor *out, array **made) {
  for (int64_t i = 0; i < m->outputs; i++) {
    const port *p = &m->ports[m->inputs + i];
    if (made[i] || (p->rank > 0 && out[i].shape[0] < 0)) continue;
    size_t bytes = (size_t)p->dtype->item_size;
    for (int axis = 0; axis < p->rank; axis++) bytes *= (size_t)out[i].shape[axis];
    if (admit(context, (int64_t)bytes)) return KILN_OUT_OF_MEMORY;
    ((runner *)context)->output_bytes += (int64_t)bytes;
    Py_IncRef(p->dtype);
    made[i] = new_array(array_type, p->dtype, (int)p->rank, (intptr_t *)out[i].shape, NULL, NULL, 0, NULL);
    if (!made[i]) {
      PyErr_Clear();
      strcpy(context->message, "an output is too large to allocate");
      return KILN_OUT_OF_MEMORY;
    }
    if (out[i].data) memcpy(made[i]->data, out[i].data, bytes);
    out[i].data = made[i]->data;
  }
  return KILN_OK;
}

static int run(const model *m, kiln_context *context, kiln_tensor *in, array **made) {
  kiln_tensor *out = in + m->inputs;
  size_t workspace_size;
  runner *r = (runner *)context;
  r->limit = m->memory_limit, r->output_bytes = 0, r->outputs = m->ports + m->inputs, r->made = made;
  for (int64_t i = 0; i < m->outputs; i++) out[i].data = NULL;
  int status = m->run(context, in, out, &workspace_size);
  if (status || (status = make_outputs(m, context, out, made))) return status;
  r->polled = 0, r->thread = PyEval_SaveThread();
  status = m->run(context, in, out, NULL);
  PyEval_RestoreThread(r->thread);
  return status ? status : make_outputs(m, context, out, made);
}

/* `in` goes on with room for the outputs. `made` starts as NULLs. */
static object *outputs_for(model *m, kiln_tensor *in, array **made) {
  object *number = PyObject_CallNoArgs(run_number);
  if (!number) return NULL;
  const uint64_t run_count = PyLong_AsUnsignedLongLongMask(number);
  Py_DecRef(number);
  kiln_context *context = atomic_exchange(&m->idle, NULL);
  if (!context && !(context = calloc(1, sizeof(runner))))
    return Py_BuildValue("(iy)", KILN_OUT_OF_MEMORY, "cannot allocate a context");
  context->weights = m->weights, context->threads = (int)m->threads, context->crew = &pool.crew;
  context->run = run_count;
  context->seed = atomic_fetch_add_explicit(&seed, 0xD1342543DE82EF95u, memory_order_relaxed);

  const int status = run(m, context, in, made);
  object *result = NULL;
  if (status != RAISED) result = status ? Py_BuildValue("(iy)", status, context->message) : PyList_New(m->outputs);
  for (int64_t i = 0; i < m->outputs; i++) {
    if (result && !status) PyList_SetItem(result, i, made[i]);
    else Py_DecRef(made[i]);
  }
  discard(m, atomic_exchange(&m->idle, context));
  return result;
}

/* Returns a list of outputs, or a tuple of a status and a message. */
static object *call(object *self, object *feeds) {
  model *m = (model *)((array *)PyTuple_GetItem(self, 0))->data;
  const size_t ports = (size_t)(m->inputs + m->outputs);
  kiln_tensor few_tensors[MOST_PORTS_ON_STACK], *tensors = few_tensors;
  array *few_arrays[MOST_PORTS_ON_STACK], **arrays = few_arrays;
  if (ports > MOST_PORTS_ON_STACK) {
    if (!(tensors = malloc(ports * (sizeof *tensors + sizeof *arrays))))
      return Py_BuildValue("(iy)", KILN_OUT_OF_MEMORY, "cannot allocate the list of inputs and outputs");
    arrays = (array **)(tensors + ports);
  }
  for (size_t i = 0; i < ports; i++) arrays[i] = NULL;
  object *result = take_feeds(m, feeds, tensors, arrays) ? outputs_for(m, tensors, arrays + m->inputs)
                                                         : Py_BuildValue("(iy)", NEEDS_CONVERTING, "");
  for (int64_t i = 0; i < m->inputs; i++) Py_DecRef(arrays[i]);
  if (tensors != few_tensors) free(tensors);
  return result;
}

/* `self` is a tuple: the table as an array, and then whatever the table points to. */
object *kiln_bind(object *self) {
  static method definition = {"call", call, ONE_ARGUMENT, NULL};
  return PyCFunction_NewEx(&definition, self, NULL);
}

void kiln_close(model *m) { discard(m, atomic_exchange(&m->idle, NULL)); }

/* A list with a dictionary for each row of a matrix. `blank` has the keys already, so copying it is quick. */
object *kiln_dictionaries(object *keys, object *blank, array *matrix) {
  const intptr_t rows = matrix->shape[0], columns = matrix->shape[1];
  const int is_double = matrix->dtype->item_size == sizeof(double);
  object *list = PyList_New(rows);
  for (intptr_t row = 0, at = 0; list && row < rows; row++) {
    object *dictionary = PyDict_Copy(blank);
    int failed = !dictionary || PyList_SetItem(list, row, dictionary);
    for (intptr_t column = 0; !failed && column < columns; column++, at++) {
      object *score = PyFloat_FromDouble(is_double ? ((double *)matrix->data)[at] : ((float *)matrix->data)[at]);
      failed = !score || PyDict_SetItem(dictionary, PyTuple_GetItem(keys, column), score);
      Py_DecRef(score);
    }
    if (failed) Py_DecRef(list), list = NULL;
  }
  return list;
}

static void open_pool(void) {
  kiln_open_pool(&pool);
  pool.crew.poll = poll_python, pool.crew.admit = admit, pool.crew.place = place_output;
}

/* Returns whether NumPy's objects are as declared here. Runs may be under way, from an earlier call. */
int kiln_start(object *numpy_api, object *check, object *number, uint64_t entropy) {
  static atomic_int is_claimed, is_open; /* a Python without the lock may have several threads here */
  if (!atomic_exchange(&is_claimed, 1)) open_pool(), is_open = 1;
  while (!is_open) kiln_yield();
  void **slots = PyCapsule_GetPointer(numpy_api, NULL);
  unsigned (*abi)(void);
  memcpy(&abi, &slots[ABI_SLOT], sizeof abi);
  array_type = slots[ARRAY_TYPE_SLOT];
  memcpy(&new_array, &slots[NEW_ARRAY_SLOT], sizeof new_array);
  seed = entropy;
  check_for_stop = check, run_number = number;
  return abi() == NUMPY_ABI;
}

/* The child of a fork has none of its parent's threads. */
void kiln_forked(uint64_t entropy) {
  seed = entropy;
  open_pool();
}
