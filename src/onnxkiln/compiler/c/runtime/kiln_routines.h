/* Kernels whose loops carry state from element to element. The first argument is the result. */

/* Check indices, and count negative ones from the end. The report is whether one failed, and which. */
KILN_KERNEL(kiln_bound) {
  int64_t *restrict out = arg[0].p, *report = arg[2].p;
  const int64_t *restrict in = arg[1].p, count = arg[3].i, length = arg[4].i;
  int64_t failed = 0;
  for (int64_t i = 0; i < count; i++) {
    out[i] = in[i] < 0 ? in[i] + length : in[i];
    failed |= (uint64_t)out[i] >= (uint64_t)length;
  }
  report[0] = failed, report[1] = 0;
  for (int64_t i = count - 1; failed && i >= 0; i--)
    if ((uint64_t)out[i] >= (uint64_t)length) report[1] = in[i];
}

KILN_KERNEL(kiln_nonzero) {
  int64_t *out = arg[0].p, *report = arg[2].p, found = 0;
  const uint8_t *mask = arg[1].p;
  for (int64_t i = 0; i < arg[3].i; i++) {
    out[found] = i;
    found += mask[i] != 0;
  }
  *report = found;
}

/* W is the type of a running result: one that wraps around, or one that does not drift. A task is a row. */
#define KILN_ROW_ROUTINES(S, T, W)                                                                  \
  KILN_KERNEL(kiln_cumulate_##S) {                                                                  \
    const int64_t length = arg[2].i, combiner = arg[3].i; /* add, mul, min, max */                  \
    for (int64_t row = first; row < last && length > 0; row++) {                                    \
      T *out = (T *)arg[0].p + row * length;                                                        \
      const T *in = (const T *)arg[1].p + row * length;                                             \
      W total = (W)(out[0] = in[0]);                                                                \
      for (int64_t i = 1; i < length; i++) {                                                        \
        const T x = in[i];                                                                          \
        if (combiner < 2)                                                                           \
          total = combiner == 0 ? total + (W)x : total * (W)x;                                      \
        else if (x != x || (combiner == 2 ? x < (T)total : x > (T)total))                           \
          total = (W)x;                                                                             \
        out[i] = (T)total;                                                                          \
      }                                                                                             \
    }                                                                                               \
  }                                                                                                 \
                                                                                                    \
  /* A merge sort, which is stable. NaN is larger than any number. */                               \
  KILN_KERNEL(kiln_argsort_##S) {                                                                   \
    const int64_t length = arg[3].i, descending = arg[4].i;                                         \
    for (int64_t row = first; row < last; row++) {                                                  \
      const T *keys = (const T *)arg[1].p + row * length;                                           \
      int64_t *out = (int64_t *)arg[0].p + row * length;                                            \
      int64_t *from = out, *to = (int64_t *)arg[2].p + row * length;                                \
      for (int64_t i = 0; i < length; i++) out[i] = i;                                              \
      for (int64_t width = 1; width < length; width *= 2) {                                         \
        for (int64_t at = 0; at < length;) {                                                        \
          const int64_t middle = kiln_min(at + width, length), end = kiln_min(middle + width, length); \
          for (int64_t left = at, right = middle; at < end; at++) {                                 \
            int overtakes = left == middle;                                                         \
            if (left < middle && right < end) {                                                     \
              const T a = keys[from[descending ? left : right]], b = keys[from[descending ? right : left]]; \
              overtakes = a < b || (b != b && a == a);                                              \
            }                                                                                       \
            to[at] = overtakes ? from[right++] : from[left++];                                      \
          }                                                                                         \
        }                                                                                           \
        int64_t *merged = to;                                                                       \
        to = from, from = merged;                                                                   \
      }                                                                                             \
      if (from != out) memcpy(out, from, (size_t)length * sizeof *out);                             \
    }                                                                                               \
  }
KILN_ROW_ROUTINES(f32, float, double)
KILN_ROW_ROUTINES(f64, double, double)
KILN_ROW_ROUTINES(i8, int8_t, uint32_t)
KILN_ROW_ROUTINES(u8, uint8_t, uint32_t)
KILN_ROW_ROUTINES(i16, int16_t, uint32_t)
KILN_ROW_ROUTINES(u16, uint16_t, uint32_t)
KILN_ROW_ROUTINES(i32, int32_t, uint32_t)
KILN_ROW_ROUTINES(u32, uint32_t, uint32_t)
KILN_ROW_ROUTINES(i64, int64_t, uint64_t)
KILN_ROW_ROUTINES(u64, uint64_t, uint64_t)
