/* Running results along the middle axis of [outer, length, columns]. A task is a block of columns. */

#define KILN_RUNNING_COLUMNS 1024 /* the most in a block */
enum { KILN_RUNNING_ADD, KILN_RUNNING_MUL, KILN_RUNNING_MIN, KILN_RUNNING_MAX };

/* W is the type of a running result: one that wraps around, or one that does not drift. */
#define KILN_CUMULATION(S, T, W)                                                                             \
  KILN_INLINE W kiln_running_##S(int64_t combiner, W total, T x) {                                           \
    if (combiner == KILN_RUNNING_ADD) return total + (W)x;                                                   \
    if (combiner == KILN_RUNNING_MUL) return total * (W)x;                                                   \
    return x != x || (combiner == KILN_RUNNING_MIN ? x < (T)total : x > (T)total) ? (W)x : total;            \
  }                                                                                                          \
                                                                                                             \
  /* Sums and products go a vector at a time, and through two rows for each load and store of totals. */     \
  KILN_INLINE void kiln_two_rows_##S(int adds, T *out, const T *in, W *totals, int64_t width, int64_t columns) {\
    enum { lanes = KILN_VECTOR_BYTES == 64 ? 8 : 4 };                                                        \
    typedef T narrow __attribute__((vector_size(lanes * sizeof(T)), aligned(1), may_alias));                 \
    typedef W wide __attribute__((vector_size(lanes * sizeof(W)), aligned(1), may_alias));                   \
    int64_t j = 0;                                                                                           \
    for (; j + lanes <= width; j += lanes) {                                                                 \
      const wide a = __builtin_convertvector(*(const narrow *)(in + j), wide);                               \
      const wide b = __builtin_convertvector(*(const narrow *)(in + columns + j), wide);                     \
      const wide upper = adds ? *(wide *)(totals + j) + a : *(wide *)(totals + j) * a;                       \
      const wide lower = adds ? upper + b : upper * b;                                                       \
      *(narrow *)(out + j) = __builtin_convertvector(upper, narrow);                                         \
      *(narrow *)(out + columns + j) = __builtin_convertvector(lower, narrow);                               \
      *(wide *)(totals + j) = lower;                                                                         \
    }                                                                                                        \
    for (const int64_t combiner = adds ? KILN_RUNNING_ADD : KILN_RUNNING_MUL; j < width; j++) {              \
      const W upper = kiln_running_##S(combiner, totals[j], in[j]);                                          \
      out[j] = (T)upper, out[columns + j] = (T)(totals[j] = kiln_running_##S(combiner, upper, in[columns + j]));\
    }                                                                                                        \
  }                                                                                                          \
                                                                                                             \
  KILN_KERNEL(kiln_cumulate_##S) {                                                                           \
    const int64_t length = arg[2].i, columns = arg[3].i, blocks = arg[4].i, combiner = arg[5].i;             \
    _Alignas(64) W totals[KILN_RUNNING_COLUMNS];                                                             \
    if (columns == 1 && length > 0) {                                                                        \
      T *out = (T *)arg[0].p + first * length;                                                               \
      const T *in = (const T *)arg[1].p + first * length;                                                    \
      for (int64_t task = first; task < last; task++, out += length, in += length) {                         \
        W total = (W)(out[0] = in[0]);                                                                       \
        KILN_UNROLL(1)                                                                                       \
        for (int64_t i = 1; i < length; i++) out[i] = (T)(total = kiln_running_##S(combiner, total, in[i])); \
      }                                                                                                      \
      return;                                                                                                \
    }                                                                                                        \
    for (int64_t task = first; task < last && length > 0; task++) {                                          \
      const int64_t outer = blocks == 1 ? task : task / blocks;                                              \
      const int64_t left = (task - outer * blocks) * KILN_RUNNING_COLUMNS;                                   \
      const int64_t width = kiln_min(columns - left, KILN_RUNNING_COLUMNS), end = length * columns;          \
      T *out = (T *)arg[0].p + outer * end + left;                                                           \
      const T *in = (const T *)arg[1].p + outer * end + left;                                                \
      for (int64_t j = 0; j < width; j++) totals[j] = (W)(out[j] = in[j]);                                   \
      int64_t at = columns;                                                                                  \
      for (; combiner == KILN_RUNNING_ADD && at + columns < end; at += 2 * columns)                          \
        kiln_two_rows_##S(1, out + at, in + at, totals, width, columns);                                     \
      for (; combiner == KILN_RUNNING_MUL && at + columns < end; at += 2 * columns)                          \
        kiln_two_rows_##S(0, out + at, in + at, totals, width, columns);                                     \
      for (; at < end; at += columns)                                                                        \
        for (int64_t j = 0; j < width; j++)                                                                  \
          out[at + j] = (T)(totals[j] = kiln_running_##S(combiner, totals[j], in[at + j]));                  \
    }                                                                                                        \
  }
KILN_CUMULATION(f32, float, double)
KILN_CUMULATION(f64, double, double)
KILN_CUMULATION(i8, int8_t, uint32_t)
KILN_CUMULATION(u8, uint8_t, uint32_t)
KILN_CUMULATION(i16, int16_t, uint32_t)
KILN_CUMULATION(u16, uint16_t, uint32_t)
KILN_CUMULATION(i32, int32_t, uint32_t)
KILN_CUMULATION(u32, uint32_t, uint32_t)
KILN_CUMULATION(i64, int64_t, uint64_t)
KILN_CUMULATION(u64, uint64_t, uint64_t)
