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

/* The taps that fall on a position are evenly spaced, and so are their windows. `start` and `step` are in elements. */
typedef struct {
  int64_t count, start, step, window, window_step;
} kiln_overlap_taps;

/* Unless they must `exist`, windows before the first and after the last count too. */
KILN_INLINE kiln_overlap_taps kiln_taps_at(const kiln_overlap_axis *axis, int64_t position, int exist) {
  kiln_overlap_taps found = {0, 0, 0, 0, 0};
  for (int64_t t = 0; t < axis->taps; t++) {
    const int64_t distance = position + axis->crop - t * axis->dilation;
    const int64_t i = axis->stride <= 2 ? distance >> (axis->stride - 1) : distance / axis->stride;
    if (i * axis->stride != distance || (exist && (i < 0 || i >= axis->windows))) continue;
    const int64_t at = t * axis->tap_step + i * axis->window_step;
    if (found.count == 0) found.start = at, found.window = i;
    if (found.count++ == 1) found.step = at - found.start, found.window_step = i - found.window;
  }
  return found;
}

/* Whether to go position by position: not if most taps would find no window there, or 32 bits could not count them. */
KILN_INLINE int kiln_is_covered(const kiln_overlap_axis *axis) {
  const int64_t reach = axis->length + axis->crop + axis->taps * axis->dilation + axis->windows;
  return axis->length <= 4 * axis->windows * axis->stride && reach < 1 << 30;
}

enum { KILN_OVERLAP_VECTORS = KILN_VECTOR_BYTES == 64 ? 2 : 4 }; /* that go through a tap together */

/* T is the type of the windows, W that of the sums, and U an unsigned integer as wide as W. */
#define KILN_OVERLAP_ADD(S, T, W, U)                                                                                   \
  typedef W kiln_sums_##S __attribute__((vector_size(KILN_VECTOR_BYTES)));                                             \
                                                                                                                       \
  /* Add one tap of the windows from the `i`th on, as far as they exist. Only `size` elements of `in` may be read. */  \
  KILN_INLINE void kiln_add_tap_##S(kiln_sums_##S *totals, const T *in, int64_t at, int64_t size, int64_t i,           \
                                    int64_t windows) {                                                                 \
    enum { lanes = KILN_VECTOR_BYTES / sizeof(W), width = KILN_OVERLAP_VECTORS * lanes };                              \
    typedef T taps __attribute__((vector_size(lanes * sizeof(T)), aligned(1), may_alias));                             \
    typedef U bits __attribute__((vector_size(KILN_VECTOR_BYTES)));                                                    \
    T copy[width];                                                                                                     \
    const T *from = copy;                                                                                              \
    if (KILN_RARELY(at < 0 || at + width > size)) {                                                                    \
      const int64_t low = kiln_max(-i, 0), high = kiln_min(windows - i, width);                                        \
      memset(copy, 0, sizeof copy);                                                                                    \
      if (low < high) memcpy(copy + low, in + (at + low), (size_t)(high - low) * sizeof(T));                           \
    } else {                                                                                                           \
      from = in + at;                                                                                                  \
    }                                                                                                                  \
    bits index = {0};                                                                                                  \
    KILN_UNROLL(16) KILN_EACH_LANE(W) index[lane] = (U)lane;                                                           \
    KILN_UNROLL(4) for (int v = 0; v < KILN_OVERLAP_VECTORS; v++) {                                                    \
      const kiln_sums_##S x = __builtin_convertvector(*(const taps *)(from + v * lanes), kiln_sums_##S);               \
      totals[v] += (kiln_sums_##S)((bits)x & (bits)(index + (U)(v * lanes) + (U)i < (U)windows));                      \
    }                                                                                                                  \
  }                                                                                                                    \
                                                                                                                       \
  /* The last two axes, where the last has a stride of 1 or 2. Each phase of it is summed in vectors of its own. */    \
  KILN_INLINE void kiln_add_plane_##S(W *image, const T *in, const kiln_overlap_axis *axis, int stride, int is_new) {  \
    enum { lanes = KILN_VECTOR_BYTES / sizeof(W), width = KILN_OVERLAP_VECTORS * lanes };                              \
    const int64_t length = axis[1].length, windows = axis[1].windows, block = stride * width;                          \
    const int64_t size = axis->taps * axis->tap_step - axis[1].tap_step + axis->windows * windows;                     \
    const kiln_overlap_taps phases[2] = {kiln_taps_at(axis + 1, 0, 0), kiln_taps_at(axis + 1, stride - 1, 0)};         \
    for (int64_t y = 0; y < axis->length; y++, image += length) {                                                      \
      const kiln_overlap_taps rows = kiln_taps_at(axis, y, 1);                                                         \
      for (int64_t x = 0, i = 0; x < length; x += block, i += width) {                                                 \
        /* A new image's later rows are still to be written, so a block may run into them. */                          \
        const int is_whole = x + block <= (is_new ? (axis->length - y) * length : length);                             \
        W part[2 * width], *const out = is_whole ? image + x : part;                                                   \
        kiln_sums_##S totals[2][KILN_OVERLAP_VECTORS] = {{{0}}};                                                       \
        if (!is_new && !is_whole) {                                                                                    \
          memset(part, 0, sizeof part);                                                                                \
          memcpy(part, image + x, (size_t)(length - x) * sizeof(W));                                                   \
        }                                                                                                              \
        KILN_UNROLL(8) for (int v = 0; v < stride * KILN_OVERLAP_VECTORS; v++) {                                       \
          if (is_new) continue;                                                                                        \
          KILN_UNROLL(16) KILN_EACH_LANE(W)                                                                            \
            totals[v % stride][v / stride][lane] = out[(v / stride * lanes + lane) * stride + v % stride];             \
        }                                                                                                              \
        for (int64_t r = 0, row = rows.start + i; r < rows.count; r++, row += rows.step) {                             \
          KILN_UNROLL(2) for (int phase = 0; phase < stride; phase++) {                                                \
            const kiln_overlap_taps taps = phases[phase];                                                              \
            int64_t at = row + taps.start, window = i + taps.window;                                                   \
            for (int64_t t = 0; t < taps.count; t++, at += taps.step, window += taps.window_step)                      \
              kiln_add_tap_##S(totals[phase], in, at, size, window, windows);                                          \
          }                                                                                                            \
        }                                                                                                              \
        KILN_UNROLL(8) for (int v = 0; v < stride * KILN_OVERLAP_VECTORS; v++) {                                       \
          kiln_sums_##S woven = {0};                                                                                   \
          KILN_UNROLL(16) KILN_EACH_LANE(W)                                                                            \
            woven[lane] = totals[lane % stride][v / stride][(v % stride * lanes + lane) / stride];                     \
          memcpy(out + v * lanes, &woven, sizeof woven);                                                               \
        }                                                                                                              \
        if (!is_whole) memcpy(image + x, part, (size_t)(length - x) * sizeof(W));                                      \
      }                                                                                                                \
    }                                                                                                                  \
  }                                                                                                                    \
                                                                                                                       \
  KILN_INLINE void kiln_add_row_##S(W *image, const T *in, const kiln_overlap_axis row) {                              \
    for (int64_t t = 0; t < row.taps; t++, in += row.tap_step) {                                                       \
      const int64_t offset = t * row.dilation - row.crop, last = kiln_windows_before(&row, row.length - offset);       \
      for (int64_t i = kiln_windows_before(&row, -offset); i < last; i++) image[i * row.stride + offset] += in[i];     \
    }                                                                                                                  \
  }                                                                                                                    \
                                                                                                                       \
  /* An axis, and the `inner` ones after it. A new image holds nothing yet, not even zeros. */                         \
  static void kiln_add_axis_##S(W *image, const T *in, const kiln_overlap_axis *axis, int64_t inner, int is_new) {     \
    if (inner == 1 && axis[1].stride <= 2 && kiln_is_covered(axis) && kiln_is_covered(axis + 1)) {                     \
      if (axis[1].stride == 1) kiln_add_plane_##S(image, in, axis, 1, is_new);                                         \
      else kiln_add_plane_##S(image, in, axis, 2, is_new);                                                             \
      return;                                                                                                          \
    }                                                                                                                  \
    if (is_new) memset(image, 0, (size_t)(axis->length * axis->image_step) * sizeof *image);                           \
    for (int64_t t = 0; t < axis->taps; t++, in += axis->tap_step) {                                                   \
      const int64_t offset = t * axis->dilation - axis->crop, last = kiln_windows_before(axis, axis->length - offset); \
      for (int64_t i = kiln_windows_before(axis, -offset); i < last; i++) {                                            \
        W *const to = image + (i * axis->stride + offset) * axis->image_step;                                          \
        if (inner == 1) kiln_add_row_##S(to, in + i * axis->window_step, axis[1]);                                     \
        else kiln_add_axis_##S(to, in + i * axis->window_step, axis + 1, inner - 1, 0);                                \
      }                                                                                                                \
    }                                                                                                                  \
  }                                                                                                                    \
                                                                                                                       \
  /* A task is one image. */                                                                                           \
  KILN_KERNEL(kiln_overlap_add_##S) {                                                                                  \
    kiln_overlap_axis axes[KILN_OVERLAP_AXES];                                                                         \
    kiln_overlap_axes(axes, arg + 3, arg[2].i);                                                                        \
    const int64_t rank = arg[2].i, skipped = rank > 1;                                                                 \
    for (int64_t item = first; item < last && axes->image_step > 0; item++) {                                          \
      W *const image = (W *)arg[0].p + item * axes->image_step;                                                        \
      if (axes->tap_step == 0) memset(image, 0, (size_t)axes->image_step * sizeof *image);                             \
      else kiln_add_axis_##S(image, (const T *)arg[1].p + item * axes->tap_step, axes + skipped, rank - skipped, 1);   \
    }                                                                                                                  \
  }
KILN_OVERLAP_ADD(f32_f32, float, float, uint32_t)
KILN_OVERLAP_ADD(f32_f64, float, double, uint64_t)
KILN_OVERLAP_ADD(f64_f64, double, double, uint64_t)
KILN_OVERLAP_ADD(i64_i64, uint64_t, uint64_t, uint64_t)
