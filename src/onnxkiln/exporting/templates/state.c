
/* The state. The programs take the caller's inputs, then each carried value, then the stores; they give the
   caller's outputs, and then the next of each value that changes. They write only where no value lies, and
   what they give is adopted once they have succeeded. So a run that fails changes nothing. */

#define KILN_FED ${name}_INPUT_COUNT
#define KILN_SHOWN ${name}_OUTPUT_COUNT
#define KILN_CARRIED ${name}_STATE_COUNT
#define KILN_STATE_BYTES $state_bytes /* 0 if there is no bound: each value then has heap blocks of its own */

enum kiln_kind {
  KILN_CONSTANT,
  KILN_REPLACED, /* the next one is written to a spare buffer, and the two change places */
  KILN_STORED,   /* it grows or slides in a store, and is passed as the shape [start, length, 0] */
  KILN_COUNTED   /* one integer that sizes depend on, so it is passed as the shape [count, 0] */
};

struct kiln_axis {
  int64_t fixed;                      /* its length, or -1 for any */
  int64_t first_length, first_stride; /* in the first value */
  int fed_input, fed_axis;            /* where the first call gives that length, if the input is not -1 */
  int position;                       /* among the buffer's axes */
};

static const struct kiln_carry {
  enum kiln_kind kind;
  int rank, item_size;
  int buffer, next; /* the programs' input that has its elements, and the output that follows it */
  int axis, group;  /* the axis that grows; a group's stores share their start and their capacity */
  int first;        /* the weight that has its first value, or -1 for zeros */
  int block;        /* the first of its two heap blocks */
  int64_t offset;   /* its place in a bounded state */
  int64_t room;     /* there: a store's capacity, or the bytes before a spare buffer */
  const struct kiln_axis *axes;
} kiln_carries[] = {
$carries
  {0},
};

struct kiln_state {
  kiln_tensor in[KILN_INPUTS + 1], out[KILN_OUTPUTS];
  struct {
    char *spare;
    unsigned char is_set; /* otherwise it is at its first value, whose shape the next call may decide */
    unsigned char turn;   /* which of its heap blocks it is in */
  } values[KILN_CARRIED + 1];
  int is_ready; /* whether all are set, and each group's stores are even */
};
_Static_assert(sizeof(struct kiln_state) <= $head_bytes, "the values would overlap the record of them");

static struct kiln_state *kiln_state_of(const kiln_context *context) { return context->carried; }

/* Elements at any strides, which are in bytes. */
struct kiln_view {
  char *data;
  int64_t shape[KILN_MAX_RANK], strides[KILN_MAX_RANK];
};

static void kiln_copy_elements(const struct kiln_carry *carry, const struct kiln_view *to, char *at,
                               const struct kiln_view *from, const char *source, int axis) {
  int64_t run = carry->item_size;
  int outer = carry->rank;
  while (outer > axis && to->strides[outer - 1] == run && from->strides[outer - 1] == run) run *= to->shape[--outer];
  if (outer == axis) {
    if (run) memcpy(at, source, (size_t)run);
    return;
  }
  for (int64_t i = 0; i < to->shape[axis]; i++)
    kiln_copy_elements(carry, to, kiln_offset(at, i * to->strides[axis]), from,
                       kiln_offset(source, i * from->strides[axis]), axis + 1);
}

/* Returns the bytes of a dense array of this shape. */
static int64_t kiln_dense_strides(const struct kiln_carry *carry, const int64_t *shape, int64_t *strides) {
  int64_t bytes = carry->item_size;
  for (int axis = carry->rank; axis-- > 0; bytes = kiln_times(bytes, shape[axis])) strides[axis] = bytes;
  return bytes;
}

static struct kiln_view kiln_view_of_tensor(const struct kiln_carry *carry, const kiln_tensor *tensor) {
  struct kiln_view view = {.data = tensor->data};
  memcpy(view.shape, tensor->shape, sizeof view.shape);
  kiln_dense_strides(carry, view.shape, view.strides);
  return view;
}

static struct kiln_view kiln_view_of_value(struct kiln_state *state, int index) {
  const struct kiln_carry *carry = &kiln_carries[index];
  kiln_tensor *window = &state->in[KILN_FED + index];
  if (carry->kind == KILN_COUNTED) return (struct kiln_view){(char *)window->shape, {1}, {sizeof(int64_t)}};
  const struct kiln_view buffer = kiln_view_of_tensor(carry, &state->in[carry->buffer]);
  struct kiln_view view = buffer;
  for (int axis = 0; axis < carry->rank; axis++) {
    view.shape[axis] = buffer.shape[carry->axes[axis].position];
    view.strides[axis] = buffer.strides[carry->axes[axis].position];
  }
  if (carry->kind == KILN_STORED) {
    view.data = kiln_offset(view.data, window->shape[0] * view.strides[carry->axis]);
    view.shape[carry->axis] = window->shape[1];
  }
  return view;
}

/* With no inputs, the lengths that they would decide are 1. */
static struct kiln_view kiln_view_of_first(const kiln_context *context, int index, const kiln_tensor *inputs) {
  static const int64_t zero = 0;
  const struct kiln_carry *carry = &kiln_carries[index];
  struct kiln_view view = {.data = carry->first < 0 ? (char *)&zero : KILN_WEIGHT(carry->first)};
  for (int i = 0; i < carry->rank; i++) {
    const struct kiln_axis *axis = &carry->axes[i];
    const int is_fed = inputs && axis->fed_input >= 0;
    view.shape[i] = is_fed ? inputs[axis->fed_input].shape[axis->fed_axis] : axis->first_length;
    view.strides[i] = axis->first_stride;
  }
  return view;
}

static int kiln_full(kiln_context *context, int index, int64_t steps) {
  return kiln_fail(context, KILN_FULL, "the state is full: value \001 needs room for \001 steps, and has \001",
                   (const int64_t[]){index, steps, kiln_carries[index].room});
}

static int kiln_open_state(kiln_context *context) {
  if (context->carried) return KILN_OK;
  char *memory = NULL;
  if (!context->state)
    KILN_TRY(kiln_reserve(context, $state_block, &memory, kiln_max(KILN_STATE_BYTES, $head_bytes), 0));
  else if (!KILN_STATE_BYTES)
    return kiln_misuse(context, "the state has no bound, so context->state cannot hold it; export with a capacity", 0, 0);
  else if (context->state_size < (uint64_t)KILN_STATE_BYTES + KILN_ALIGNMENT)
    return kiln_misuse(context, "context->state has \001 bytes; it needs \001", (int64_t)context->state_size,
                       (int64_t)KILN_STATE_BYTES + KILN_ALIGNMENT);
  else
    memory = kiln_aligned(context->state);
  context->carried = memset(memory, 0, sizeof(struct kiln_state));
  return KILN_OK;
}

/* Give a value these contents. If that fails, it keeps those that it has. */
static int kiln_load_value(kiln_context *context, int index, const struct kiln_view *from) {
  const struct kiln_carry *carry = &kiln_carries[index];
  struct kiln_state *state = context->carried;
  kiln_tensor buffer = {(char *)state + carry->offset, {0}};
  for (int axis = 0; axis < carry->rank; axis++) {
    const int64_t length = from->shape[axis], fixed = carry->axes[axis].fixed;
    const int is_bounded = KILN_STATE_BYTES && axis == carry->axis;
    if (length < 0 || (fixed >= 0 && length != fixed))
      return kiln_fail(context, KILN_BAD_ARGUMENT, "axis \001 of the carried value \001 cannot have length \001",
                       (const int64_t[]){axis, index, length});
    if (is_bounded && length > carry->room) return kiln_full(context, index, length);
    buffer.shape[carry->axes[axis].position] = is_bounded ? carry->room : length;
  }
  if (KILN_STATE_BYTES) {
    state->values[index].spare = (char *)buffer.data + (carry->kind == KILN_REPLACED ? carry->room : 0);
  } else if (carry->kind != KILN_COUNTED) {
    char *memory = NULL;
    const int64_t bytes = kiln_bytes(&buffer, &(struct kiln_port){carry->rank, carry->item_size, 0});
    KILN_TRY(kiln_reserve(context, carry->block + state->values[index].turn, &memory, bytes, 0));
    buffer.data = memory;
  }
  if (carry->kind == KILN_STORED) state->in[KILN_FED + index] = (kiln_tensor){NULL, {0, from->shape[carry->axis]}};
  if (carry->kind != KILN_COUNTED) state->in[carry->buffer] = buffer;
  if (carry->kind == KILN_REPLACED) state->out[carry->next] = buffer;
  const struct kiln_view to = kiln_view_of_value(state, index);
  kiln_copy_elements(carry, &to, to.data, from, from->data, 0);
  return KILN_OK;
}

/* Move a value to the start of its store, and widen that. A store has a row for each index of its outer axes. */
static int kiln_move_value(kiln_context *context, int index, int64_t capacity) {
  const struct kiln_carry *carry = &kiln_carries[index];
  kiln_tensor *store = &kiln_state_of(context)->in[carry->buffer];
  int64_t *window = kiln_state_of(context)->in[KILN_FED + index].shape, rows = 1, step = carry->item_size;
  const int position = carry->axes[carry->axis].position;
  for (int axis = 0; axis < carry->rank; axis++) {
    if (axis < position) rows = kiln_times(rows, store->shape[axis]);
    if (axis > position) step = kiln_times(step, store->shape[axis]);
  }
  const int64_t pitch = kiln_times(store->shape[position], step), wider = kiln_times(capacity, step);
  const size_t held = (size_t)kiln_times(window[1], step);
  char *data = store->data;
  for (int64_t row = 0; window[0] && held && row < rows; row++)
    memmove(data + row * pitch, data + row * pitch + window[0] * step, held);
  window[0] = 0;
  if (!KILN_STATE_BYTES && wider > pitch) {
    KILN_TRY(kiln_reserve(context, carry->block, &data, kiln_times(rows, wider), rows * pitch));
    for (int64_t row = rows; held && row-- > 1;) memmove(data + row * wider, data + row * pitch, held);
  }
  store->data = data;
  store->shape[position] = capacity;
  return KILN_OK;
}

/* For so many more steps in each store of a value's group. On the heap they get as much again to spare. */
static int kiln_make_room(kiln_context *context, int index, int64_t steps) {
  struct kiln_state *state = context->carried;
  const int group = kiln_carries[index].group;
  int64_t needed = 0, capacity = 0;
  for (int i = group; i < KILN_CARRIED; i++) {
    const struct kiln_carry *carry = &kiln_carries[i];
    if (carry->group != group) continue;
    needed = kiln_max(needed, kiln_plus(state->in[KILN_FED + i].shape[1], steps));
    capacity = kiln_max(capacity, state->in[carry->buffer].shape[carry->axes[carry->axis].position]);
  }
  if (KILN_STATE_BYTES && needed > capacity) return kiln_full(context, index, needed);
  if (needed > KILN_MOST_BYTES) return kiln_no_memory(context, needed);
  if (!KILN_STATE_BYTES) capacity = kiln_max(capacity, needed + kiln_max(needed, 64));
  int status = KILN_OK;
  for (int i = group; i < KILN_CARRIED && status == KILN_OK; i++)
    if (kiln_carries[i].group == group) status = kiln_move_value(context, i, capacity);
  state->is_ready &= status == KILN_OK;
  return status;
}

/* A program whose store is too short fails with the message "room: INDEX STEPS". */
static int kiln_wants_room(const char *message, int64_t *numbers) {
  if (memcmp(message, "room: ", 6) != 0) return 0;
  for (message += 6; *message; message++) {
    if (*message == ' ') numbers++;
    else *numbers = *numbers * 10 + (*message - '0');
  }
  return 1;
}

static int kiln_run_with_room(kiln_context *context) {
  for (;;) {
    const int status = kiln_run(context, kiln_state_of(context)->in, kiln_state_of(context)->out);
    int64_t request[2] = {0, 0};
    if (status != KILN_BAD_OPERAND || !kiln_wants_room(context->message, request)) return status;
    KILN_TRY(kiln_make_room(context, (int)request[0], request[1]));
  }
}

static int kiln_prepare_state(kiln_context *context, const kiln_tensor *inputs) {
  KILN_TRY(kiln_open_state(context));
  struct kiln_state *state = context->carried;
  for (int i = 0; i < KILN_FED; i++) state->in[i] = inputs[i];
  if (state->is_ready) return KILN_OK;
  for (int i = 0; i < KILN_CARRIED; i++) {
    if (state->values[i].is_set) continue;
    const struct kiln_view first = kiln_view_of_first(context, i, inputs);
    KILN_TRY(kiln_load_value(context, i, &first));
  }
  for (int i = 0; i < KILN_CARRIED; i++)
    if (kiln_carries[i].group == i) KILN_TRY(kiln_make_room(context, i, 0));
  return KILN_OK;
}

/* Make a value's spare buffer large enough for the shape that its next one has. */
static int kiln_fit_spare(kiln_context *context, int index) {
  const struct kiln_carry *carry = &kiln_carries[index];
  struct kiln_state *state = context->carried;
  const int64_t bytes = kiln_bytes(&state->out[carry->next], &kiln_ports[KILN_INPUTS + carry->next]);
  if (KILN_STATE_BYTES) return bytes <= carry->room ? KILN_OK : kiln_no_memory(context, bytes);
  return kiln_reserve(context, carry->block + !state->values[index].turn, &state->values[index].spare, bytes, 0);
}

/* Point the outputs at the spare buffers. In a bounded state they have their shapes already. */
static int kiln_place_next_values(kiln_context *context) {
  struct kiln_state *state = context->carried;
  size_t unused;
  int is_planned = KILN_STATE_BYTES != 0;
  for (int i = 0; i < KILN_CARRIED; i++) {
    if (kiln_carries[i].kind != KILN_REPLACED) continue;
    if (!is_planned++) KILN_TRY(kiln_plan(context, state->in, state->out, &unused));
    kiln_tensor *next = &state->out[kiln_carries[i].next];
    if (kiln_is_planned(next, &kiln_ports[KILN_INPUTS + kiln_carries[i].next])) KILN_TRY(kiln_fit_spare(context, i));
    next->data = state->values[i].spare;
  }
  return KILN_OK;
}

/* A value whose shape depends on data is left in working memory, which the next run would overwrite. */
static int kiln_rescue_next_values(kiln_context *context) {
  struct kiln_state *state = context->carried;
  for (int i = 0; i < KILN_CARRIED; i++) {
    const int position = kiln_carries[i].next;
    if (kiln_carries[i].kind != KILN_REPLACED || state->out[position].data == state->values[i].spare) continue;
    KILN_TRY(kiln_fit_spare(context, i));
    const int64_t bytes = kiln_bytes(&state->out[position], &kiln_ports[KILN_INPUTS + position]);
    if (bytes) memcpy(state->values[i].spare, state->out[position].data, (size_t)bytes);
    state->out[position].data = state->values[i].spare;
  }
  return KILN_OK;
}

static void kiln_adopt_next_values(struct kiln_state *state) {
  for (int i = 0; i < KILN_CARRIED; i++) {
    kiln_tensor *value = &state->in[KILN_FED + i];
    state->values[i].is_set = 1;
    if (kiln_carries[i].kind == KILN_REPLACED) {
      state->values[i].spare = value->data;
      state->values[i].turn ^= 1;
      *value = state->out[kiln_carries[i].next];
    } else if (kiln_carries[i].kind != KILN_CONSTANT) {
      memcpy(value->shape, state->out[kiln_carries[i].next].shape, 2 * sizeof(int64_t));
    }
  }
  state->is_ready = 1;
}

static int kiln_plan_with_state(kiln_context *context, const kiln_tensor *in, kiln_tensor *out,
                                size_t *workspace_size) {
  KILN_TRY(kiln_prepare_state(context, in));
  struct kiln_state *state = context->carried;
  KILN_TRY(kiln_plan(context, state->in, state->out, workspace_size));
  for (int i = 0; i < KILN_SHOWN; i++)
    memcpy(out[i].shape, state->out[i].shape, (size_t)kiln_ports[KILN_INPUTS + i].rank * sizeof(int64_t));
  return KILN_OK;
}

static int kiln_run_with_state(kiln_context *context, const kiln_tensor *in, kiln_tensor *out) {
  KILN_TRY(kiln_prepare_state(context, in));
  KILN_TRY(kiln_place_next_values(context));
  struct kiln_state *state = context->carried;
  for (int i = 0; i < KILN_SHOWN; i++) state->out[i] = out[i];
  KILN_TRY(kiln_run_with_room(context));
  KILN_TRY(kiln_rescue_next_values(context));
  for (int i = 0; i < KILN_SHOWN; i++) out[i] = state->out[i];
  kiln_adopt_next_values(state);
  return KILN_OK;
}

static int kiln_check_access(kiln_context *context, int index, const kiln_tensor *value) {
  KILN_TRY(kiln_check_context(context));
  if (index < 0 || index >= KILN_CARRIED)
    return kiln_misuse(context, "there is no carried value \001; the model has \001", index, KILN_CARRIED);
  return value ? KILN_OK : kiln_misuse(context, "the value is NULL", 0, 0);
}

static int kiln_is_set(const kiln_context *context, int index) {
  return context->carried && kiln_state_of(context)->values[index].is_set;
}

static int kiln_set_value(kiln_context *context, int index, const struct kiln_view *from) {
  KILN_TRY(kiln_open_state(context));
  KILN_TRY(kiln_load_value(context, index, from));
  kiln_state_of(context)->values[index].is_set = 1;
  kiln_state_of(context)->is_ready = 0;
  return KILN_OK;
}

int ${name}_get_state(kiln_context *context, int index, kiln_tensor *value) {
  KILN_TRY(kiln_check_access(context, index, value));
  const struct kiln_carry *carry = &kiln_carries[index];
  const struct kiln_view from = kiln_is_set(context, index) ? kiln_view_of_value(context->carried, index)
                                                            : kiln_view_of_first(context, index, NULL);
  const size_t shape_bytes = (size_t)carry->rank * sizeof(int64_t);
  if (!value->data) {
    memcpy(value->shape, from.shape, shape_bytes);
    return KILN_OK;
  }
  if (memcmp(value->shape, from.shape, shape_bytes) != 0)
    return kiln_misuse(context, "the buffer does not have the shape of the carried value \001", index, 0);
  const struct kiln_view to = kiln_view_of_tensor(carry, value);
  kiln_copy_elements(carry, &to, to.data, &from, from.data, 0);
  return KILN_OK;
}

int ${name}_set_state(kiln_context *context, int index, const kiln_tensor *value) {
  KILN_TRY(kiln_check_access(context, index, value));
  const struct kiln_carry *carry = &kiln_carries[index];
  if (!value->data && kiln_bytes(value, &(struct kiln_port){carry->rank, carry->item_size, 0}) > 0)
    return kiln_misuse(context, "the value has no data", 0, 0);
  const struct kiln_view from = kiln_view_of_tensor(carry, value);
  return kiln_set_value(context, index, &from);
}

int ${name}_copy_state(kiln_context *context, const kiln_context *from) {
  KILN_TRY(kiln_check_context(context));
  if (!from) return kiln_misuse(context, "the context to copy from is NULL", 0, 0);
  if (from == context) return KILN_OK;
  int status = KILN_OK;
  ${name}_reset(context);
  for (int i = 0; i < KILN_CARRIED && status == KILN_OK; i++) {
    if (!kiln_is_set(from, i)) continue;
    const struct kiln_view value = kiln_view_of_value(from->carried, i);
    status = kiln_set_value(context, i, &value);
  }
  if (status != KILN_OK) ${name}_reset(context);
  return status;
}
