/* Adding windows back into the image that they lie on. Each sum takes its taps in row-major order. */

/* One axis. Tap t of window i lies at `i * stride + t * dilation - crop`. The steps are in elements. */
typedef struct {
  int64_t length, taps, windows, stride, dilation, crop;
  int64_t image_step, tap_step, window_step;
} kiln_overlap_axis;

enum { KILN_OVERLAP_AXES = 32 }; /* a tensor has at most 64 axes, and the windows have two for each of these */

/* From six arguments for each. An axis of length 1 comes first, whose steps are those of a whole image. */
static void kiln_overlap_axes(kiln_overlap_axis *axes, const kiln_arg *arg, int64_t rank) {
  int64_t image = 1, taps = 1, windows = 1;
  for (int64_t i = rank; i > 0; i--) {
    const kiln_arg *const own = arg + 6 * (i - 1);
    axes[i] = (kiln_overlap_axis){own[0].i, own[1].i, own[2].i, own[3].i, own[4].i, own[5].i, image, taps, windows};
    image *= own[0].i, taps *= own[1].i, windows *= own[2].i;
  }
  axes[0] = (kiln_overlap_axis){1, 1, 1, 1, 1, 0, image, taps, windows};
  for (int64_t i = 0; i <= rank; i++) axes[i].tap_step *= windows;
}

/* How many windows put a tap before the position that is this far from the first window's. */
KILN_INLINE int64_t kiln_windows_before(const kiln_overlap_axis *axis, int64_t distance) {
  if (distance <= 0) return 0;
  if (distance > (axis->windows - 1) * axis->stride) return axis->windows;
  return axis->stride == 1 ? distance : (distance - 1) / axis->stride + 1;
}

/* T is the type of the windows, and W that of the sums. */
#define KILN_OVERLAP_ADD(S, T, W)                                                                                      \
  /* The last axis. The positions from `low` up to `high` have every tap, and are summed in vectors. */                \
  KILN_INLINE void kiln_add_row_##S(W *image, const T *in, const kiln_overlap_axis row) {                              \
    typedef T taps __attribute__((vector_size(KILN_VECTOR_BYTES / sizeof(W) * sizeof(T))));                            \
    typedef W sums __attribute__((vector_size(KILN_VECTOR_BYTES)));                                                    \
    const int64_t lanes = KILN_VECTOR_BYTES / sizeof(W);                                                               \
    const int64_t low = kiln_min(kiln_max((row.taps - 1) * row.dilation - row.crop, 0), row.length);                   \
    const int64_t end = row.stride == 1 ? kiln_min(row.windows - row.crop, row.length) : 0;                            \
    int64_t high = low;                                                                                                \
    for (; high + lanes <= end; high += lanes) {                                                                       \
      sums total;                                                                                                      \
      memcpy(&total, image + high, sizeof total);                                                                      \
      for (int64_t t = 0; t < row.taps; t++) {                                                                         \
        taps x;                                                                                                        \
        memcpy(&x, in + (high + row.crop + t * (row.tap_step - row.dilation)), sizeof x);                              \
        total += __builtin_convertvector(x, sums);                                                                     \
      }                                                                                                                \
      memcpy(image + high, &total, sizeof total);                                                                      \
    }                                                                                                                  \
    for (int64_t t = 0; t < row.taps; t++, in += row.tap_step) {                                                       \
      const int64_t offset = t * row.dilation - row.crop, last = kiln_windows_before(&row, row.length - offset);       \
      int64_t i = kiln_windows_before(&row, -offset);                                                                  \
      if (high > low) {                                                                                                \
        for (; i < low - offset; i++) image[i + offset] += in[i];                                                      \
        i = high - offset;                                                                                             \
      }                                                                                                                \
      for (; i < last; i++) image[i * row.stride + offset] += in[i];                                                   \
    }                                                                                                                  \
  }                                                                                                                    \
                                                                                                                       \
  /* An axis, and the `inner` ones after it. */                                                                        \
  static void kiln_add_axis_##S(W *image, const T *in, const kiln_overlap_axis *axis, int64_t inner) {                 \
    for (int64_t t = 0; t < axis->taps; t++, in += axis->tap_step) {                                                   \
      const int64_t offset = t * axis->dilation - axis->crop, last = kiln_windows_before(axis, axis->length - offset); \
      for (int64_t i = kiln_windows_before(axis, -offset); i < last; i++) {                                            \
        W *const to = image + (i * axis->stride + offset) * axis->image_step;                                          \
        if (inner == 1) kiln_add_row_##S(to, in + i * axis->window_step, axis[1]);                                     \
        else kiln_add_axis_##S(to, in + i * axis->window_step, axis + 1, inner - 1);                                   \
      }                                                                                                                \
    }                                                                                                                  \
  }                                                                                                                    \
                                                                                                                       \
  /* A task is one image. */                                                                                           \
  KILN_KERNEL(kiln_overlap_add_##S) {                                                                                  \
    kiln_overlap_axis axes[KILN_OVERLAP_AXES];                                                                         \
    kiln_overlap_axes(axes, arg + 3, arg[2].i);                                                                        \
    for (int64_t item = first; item < last && axes->image_step > 0; item++) {                                          \
      W *const image = (W *)arg[0].p + item * axes->image_step;                                                        \
      memset(image, 0, (size_t)axes->image_step * sizeof *image);                                                      \
      if (axes->tap_step > 0) kiln_add_axis_##S(image, (const T *)arg[1].p + item * axes->tap_step, axes, arg[2].i);   \
    }                                                                                                                  \
  }
KILN_OVERLAP_ADD(f32_f32, float, float)
KILN_OVERLAP_ADD(f32_f64, float, double)
KILN_OVERLAP_ADD(f64_f64, double, double)
KILN_OVERLAP_ADD(i64_i64, uint64_t, uint64_t)
