/* Winograd's convolution of channel-last images, in tiles of 4 outputs along each axis that has several taps.

   An output's rounding error follows the size of its whole tile's inputs. So a tile is summed directly unless
   every window in it has a fair share of that size. A hole of zeros, an outlier or a NaN fails that test. */

enum {
  KILN_WINOGRAD_LANES = KILN_VECTOR_BYTES / 4,
  KILN_WINOGRAD_ROWS = 6,
  KILN_WINOGRAD_SPREAD = 256, /* between the largest and the smallest sum of squares in a tile that passes */
  KILN_WINOGRAD_FILLED = 3,   /* the lanes of a block that are not zero, on average, in a tile that passes */
  KILN_WINOGRAD_TILES = 72    /* the most in a block */
};

#define KILN_FOR(i, count) KILN_UNROLL(8) for (int i = 0, i##_end = (count); i < i##_end; i++)

/* The constants of one variant. All that takes them is inlined, so that they fold. */
typedef struct {
  int high, wide; /* taps */
  int vectors;    /* in a panel of weights */
} kiln_winograd_form;

KILN_INLINE int kiln_tile_outputs(int taps) { return taps == 1 ? 1 : 4; }
KILN_INLINE int kiln_tile_span(int taps) { return taps == 1 ? 1 : taps + 3; }

/* The points are 0, then each of these and its negative, then infinity. */
KILN_INLINE float kiln_point(int taps, int pair) {
  return taps == 3 ? (pair ? 1.5f : 0.625f) : pair == 0 ? 0.5f : pair == 1 ? 1.0f : 2.0f;
}

KILN_INLINE kiln_vf32 kiln_add_scaled(kiln_vf32 sum, float factor, kiln_vf32 x) {
  return factor == 1 ? sum + x : factor == -1 ? sum - x : kiln_fma_vf32(kiln_splat_vf32(factor), x, sum);
}

/* In place. Each point's value is the inputs times the polynomial that is 0 at all the other points. */
KILN_INLINE void kiln_to_points(kiln_vf32 *x, int taps) {
  const int pairs = taps == 1 ? 0 : (taps + 1) / 2, span = kiln_tile_span(taps);
  kiln_vf32 in[8];
  KILN_FOR(i, span) in[i] = x[i];
  KILN_FOR(pair, pairs) {
    kiln_vf32 e[8];
    KILN_FOR(i, span) e[i] = in[i];
    KILN_FOR(other, pairs - 1) {
      const float root = kiln_point(taps, other + (other >= pair));
      KILN_FOR(i, span - 2 - 2 * other) e[i] = kiln_add_scaled(e[i + 2], -root * root, e[i]);
    }
    const float p = kiln_point(taps, pair);
    x[1 + 2 * pair] = kiln_add_scaled(e[2], p, e[1]), x[2 + 2 * pair] = kiln_add_scaled(e[2], -p, e[1]);
    if (pair == 0) x[0] = kiln_add_scaled(e[2], -p * p, e[0]), x[span - 1] = kiln_add_scaled(e[3], -p * p, e[1]);
  }
}

/* In place, the taps' values at the points. Each is divided by the denominator of Lagrange's polynomial. */
KILN_INLINE void kiln_taps_to_points(kiln_vf32 *w, int taps) {
  if (taps == 1) return;
  const int pairs = (taps + 1) / 2;
  float at_zero = 1;
  kiln_vf32 in[5];
  KILN_FOR(i, taps) in[i] = w[i];
  KILN_FOR(pair, pairs) {
    const float p = kiln_point(taps, pair);
    float denominator = 2 * p * p;
    KILN_FOR(other, pairs) if (other != pair) denominator *= p * p - kiln_point(taps, other) * kiln_point(taps, other);
    kiln_vf32 even = kiln_add_scaled(in[taps - 3], p * p, in[taps - 1]), odd = in[taps - 2];
    if (taps == 5) even = kiln_add_scaled(in[0], p * p, even), odd = kiln_add_scaled(in[1], p * p, odd);
    even *= 1 / denominator, at_zero *= -p * p;
    w[1 + 2 * pair] = kiln_add_scaled(even, p / denominator, odd);
    w[2 + 2 * pair] = kiln_add_scaled(even, -p / denominator, odd);
  }
  w[0] = in[0] * (1 / at_zero), w[taps + 2] = in[taps - 1];
}

/* In place. Output i is the sum of each point's value times the point to the power i. */
KILN_INLINE void kiln_from_points(kiln_vf32 *x, int taps) {
  if (taps == 1) return;
  kiln_vf32 y[4] = {x[0], {0}, {0}, x[taps + 2]};
  const int pairs = (taps + 1) / 2;
  KILN_FOR(pair, pairs) {
    const float p = kiln_point(taps, pair);
    const kiln_vf32 even = x[1 + 2 * pair] + x[2 + 2 * pair], odd = x[1 + 2 * pair] - x[2 + 2 * pair];
    y[0] += even, y[3] = kiln_add_scaled(y[3], p * p * p, odd);
    y[1] = pair ? kiln_add_scaled(y[1], p, odd) : p * odd;
    y[2] = pair ? kiln_add_scaled(y[2], p * p, even) : p * p * even;
  }
  KILN_FOR(i, 4) x[i] = y[i];
}

/* The tile is cut in blocks of 2 along each axis, so that every window holds a whole one. It also fails if
   its squares may have underflowed, if the transforms could overflow, or if it is as sparse as one-hot codes are:
   then all the terms of a window may have small weights by chance. */
KILN_INLINE int kiln_is_even_tile(const float *x, int64_t line, int64_t channels, const float *importance,
                                  kiln_winograd_form form) {
  const int rows = kiln_tile_span(form.high), columns = kiln_tile_span(form.wide);
  kiln_vf32 blocks[3][4] = {0};
  for (int64_t next = 0; next < channels; next += KILN_WINOGRAD_LANES) {
    const int64_t c = kiln_min(next, channels - KILN_WINOGRAD_LANES);
    KILN_FOR(i, rows) KILN_FOR(j, columns / 2) {
      const float *const at = x + i * line + 2 * j * channels + c;
      const kiln_vf32 a = kiln_load_vf32(at), b = kiln_load_vf32(at + channels);
      blocks[i / 2][j] = kiln_fma_vf32(kiln_fma_vf32(a, a, b * b), kiln_load_vf32(importance + c), blocks[i / 2][j]);
    }
  }
  float least = INFINITY, most = 0, total = 0;
  kiln_vf32 filled = {0};
  KILN_FOR(i, (rows + 1) / 2) KILN_FOR(j, columns / 2) {
    filled += kiln_where_vf32(blocks[i][j] > 0, kiln_splat_vf32(1), kiln_splat_vf32(0));
    const float size = kiln_reduce_add_vf32(blocks[i][j]);
    least = size < least ? size : least, most = size > most ? size : most, total += size;
  }
  const int is_dense = kiln_reduce_add_vf32(filled) >= (float)(KILN_WINOGRAD_FILLED * ((rows + 1) / 2) * (columns / 2));
  return is_dense && most <= KILN_WINOGRAD_SPREAD * least && least > 0x1p-100f && total < 0x1p100f;
}

/* The last vector of channels may overlap the one before it. */
KILN_INLINE void kiln_transform_tile(float *points, int64_t pitch, const float *x, int64_t line, int64_t channels,
                                     kiln_winograd_form form) {
  const int rows = kiln_tile_span(form.high), columns = kiln_tile_span(form.wide);
  for (int64_t next = 0; next < channels; next += KILN_WINOGRAD_LANES) {
    const int64_t c = kiln_min(next, channels - KILN_WINOGRAD_LANES);
    kiln_vf32 tile[8][6], row[8];
    KILN_UNROLL(1) for (int i = 0; i < rows; i++) {
      KILN_FOR(j, columns) row[j] = kiln_load_vf32(x + i * line + j * channels + c);
      kiln_to_points(row, form.wide);
      KILN_FOR(j, columns) tile[j][i] = row[j];
    }
    KILN_FOR(j, columns) {
      kiln_to_points(tile[j], form.high);
      KILN_FOR(i, rows) kiln_store_vf32(points + (i * columns + j) * pitch + c, tile[j][i]);
    }
  }
}

/* The weights are float32, float16 or bfloat16: of kind 0, 1 or 2. */
KILN_INLINE kiln_vf32 kiln_load_weights(const void *w, int64_t at, int64_t kind) {
  const uint16_t *const halves = (const uint16_t *)w + at;
  if (kind == 0) return kiln_load_vf32((const float *)w + at);
  return kind == 1 ? kiln_expand_float16(halves) : kiln_expand_bfloat16(halves);
}

/* From [taps, count] to [points, pitch]. This is done in each run, so that the weights take no more memory. */
KILN_INLINE void kiln_transform_panel(float *points, int64_t pitch, const void *w, int64_t count, int64_t kind,
                                      kiln_winograd_form form) {
  const int rows = kiln_tile_span(form.high), columns = kiln_tile_span(form.wide);
  for (int64_t at = 0; at < count; at += KILN_WINOGRAD_LANES) {
    kiln_vf32 filter[5][6], row[8];
    KILN_FOR(j, form.wide) {
      KILN_FOR(i, form.high) filter[j][i] = kiln_load_weights(w, (i * form.wide + j) * count + at, kind);
      kiln_taps_to_points(filter[j], form.high);
    }
    KILN_UNROLL(1) for (int i = 0; i < rows; i++) {
      KILN_FOR(j, form.wide) row[j] = filter[j][i];
      kiln_taps_to_points(row, form.wide);
      KILN_FOR(j, columns) kiln_store_vf32(points + (i * columns + j) * pitch + at, row[j]);
    }
  }
}

KILN_INLINE void kiln_store_features(float *y, kiln_vf32 x, int64_t count) {
  if (KILN_RARELY(count < KILN_WINOGRAD_LANES)) kiln_store_part_vf32(y, x, count);
  else kiln_store_vf32(y, x);
}

/* Where a tile is. The last along an axis starts early, and its first outputs belong to its neighbour. */
typedef struct {
  const float *x;
  float *y;
  int top, left, is_direct;
} kiln_tile;

/* `sums` is [points, a panel]. `count` features are wanted, from `y` on. */
KILN_INLINE void kiln_finish_tile(float *y, int64_t line, int64_t features, int64_t count, const float *sums,
                                  const kiln_tile *place, kiln_winograd_form form) {
  const int rows = kiln_tile_span(form.high), columns = kiln_tile_span(form.wide);
  const int width = form.vectors * KILN_WINOGRAD_LANES;
  for (int c = 0; c < width && c < count; c += KILN_WINOGRAD_LANES) {
    kiln_vf32 tile[4][8], column[6];
    KILN_FOR(j, columns) {
      KILN_FOR(i, rows) column[i] = kiln_load_vf32(sums + (i * columns + j) * width + c);
      kiln_from_points(column, form.high);
      KILN_FOR(i, kiln_tile_outputs(form.high)) tile[i][j] = column[i];
    }
    KILN_UNROLL(1) for (int i = place->top; i < kiln_tile_outputs(form.high); i++) {
      kiln_vf32 row[8];
      KILN_FOR(j, columns) row[j] = tile[i][j];
      kiln_from_points(row, form.wide);
      KILN_FOR(j, 4) if (j >= place->left) kiln_store_features(y + i * line + j * features + c, row[j], count - c);
    }
  }
}

/* Rows of `a` times a panel. Meanwhile the next panel is fetched, from `ahead` on, `pace` bytes at a step. */
KILN_INLINE void kiln_multiply_rows(float *sums, int64_t pitch, const float *a, const float *w, int64_t depth,
                                    uintptr_t ahead, uintptr_t pace, int rows, int vectors) {
  kiln_vf32 c[KILN_WINOGRAD_ROWS][4] = {0}, b[4];
  KILN_UNROLL(2) for (int64_t k = 0; k < depth; k++, w += vectors * KILN_WINOGRAD_LANES, ahead += pace) {
    __builtin_prefetch((const void *)ahead, 0, 2);
    KILN_FOR(v, vectors) b[v] = kiln_load_vf32(w + v * KILN_WINOGRAD_LANES);
    KILN_FOR(r, rows) KILN_FOR(v, vectors) c[r][v] = kiln_fma_vf32(kiln_splat_vf32(a[r * depth + k]), b[v], c[r][v]);
  }
  KILN_FOR(r, rows) KILN_FOR(v, vectors) kiln_store_vf32(sums + r * pitch + v * KILN_WINOGRAD_LANES, c[r][v]);
}

/* An even number of rows. Each height is a function of its own, which has all the registers to itself. */
#define KILN_MULTIPLY_ROWS(rows, vectors)                                                                     \
  KILN_FUNCTION void kiln_multiply_##rows##_by##vectors(float *sums, int64_t pitch, const float *a, const float *w, \
                                                        int64_t depth, uintptr_t ahead, uintptr_t pace) {     \
    kiln_multiply_rows(sums, pitch, a, w, depth, ahead, pace, rows, vectors);                                 \
  }
#define KILN_MULTIPLY(vectors)                                                                                \
  KILN_MULTIPLY_ROWS(2, vectors) KILN_MULTIPLY_ROWS(4, vectors) KILN_MULTIPLY_ROWS(6, vectors)                \
  KILN_INLINE void kiln_multiply_by##vectors(float *sums, int64_t pitch, const float *a, const float *w,      \
                                             int64_t depth, int64_t count, uintptr_t ahead, uintptr_t pace) { \
    for (int64_t rows; count > 0; count -= rows, sums += rows * pitch, a += rows * depth) {                   \
      rows = count == 8 ? 4 : kiln_min(count, KILN_WINOGRAD_ROWS);                                            \
      if (rows == 6) kiln_multiply_6_by##vectors(sums, pitch, a, w, depth, ahead, pace);                      \
      else if (rows == 4) kiln_multiply_4_by##vectors(sums, pitch, a, w, depth, ahead, pace);                 \
      else kiln_multiply_2_by##vectors(sums, pitch, a, w, depth, ahead, pace);                                \
      ahead += pace * (uintptr_t)depth;                                                                       \
    }                                                                                                         \
  }
KILN_MULTIPLY(1)
KILN_MULTIPLY(2)
KILN_MULTIPLY(4)

KILN_INLINE void kiln_multiply(float *sums, int64_t pitch, const float *a, const float *w, int64_t depth, int64_t rows,
                               uintptr_t ahead, uintptr_t pace, int vectors) {
  if (vectors == 1) kiln_multiply_by1(sums, pitch, a, w, depth, rows, ahead, pace);
  else if (vectors == 2) kiln_multiply_by2(sums, pitch, a, w, depth, rows, ahead, pace);
  else kiln_multiply_by4(sums, pitch, a, w, depth, rows, ahead, pace);
}

KILN_INLINE void kiln_sum_tile(float *y, int64_t y_line, int64_t features, int64_t count, const float *w, int64_t line,
                               int64_t channels, const kiln_tile *place, kiln_winograd_form form) {
  const int width = form.vectors * KILN_WINOGRAD_LANES;
  for (int i = place->top; i < kiln_tile_outputs(form.high); i++) {
    kiln_vf32 sums[4 * 4] = {0}, terms[4 * 4];
    KILN_UNROLL(1) for (int tap = 0; tap < form.high * form.wide; tap++) {
      const float *const a = place->x + (i + tap / form.wide) * line + tap % form.wide * channels;
      kiln_multiply((float *)terms, width, a, w + tap * channels * width, channels, 4, (uintptr_t)w, 0, form.vectors);
      for (int v = 0; v < 4 * form.vectors; v++) sums[v] += terms[v];
    }
    for (int j = place->left; j < 4; j++)
      memcpy(y + i * y_line + j * features, sums + j * form.vectors, (size_t)kiln_min(count, width) * sizeof *y);
  }
}

/* A task is a share of the tiles and of the panels, which it takes a block of tiles at a time. Its scratch
   has room for `kept` panels at the points: all of them, or one. */
KILN_INLINE void kiln_winograd_task(const kiln_arg *arg, int64_t task, kiln_winograd_form form) {
  const float *const importance = arg[3].p;
  const int64_t kind = arg[6].i, tiles = arg[7].i, height = arg[8].i, length = arg[9].i, channels = arg[10].i;
  const int64_t features = arg[11].i, block = arg[12].i, kept = arg[13].i, splits = arg[14].i, shares = arg[15].i / splits;
  const int tall = kiln_tile_outputs(form.high), width = form.vectors * KILN_WINOGRAD_LANES;
  const int points = kiln_tile_span(form.high) * kiln_tile_span(form.wide), taps = form.high * form.wide;
  const int64_t across = (length + 3) / 4, down = (height + tall - 1) / tall, panels = (features + width - 1) / width;
  const int64_t line = (length + form.wide - 1) * channels, y_line = length * features;
  const int64_t pitch = block * channels + 16, w_pitch = channels * width + 16;
  const int64_t panel_bytes = taps * channels * width * (kind ? 2 : 4), share = task / splits, split = task % splits;
  float *const inputs = (float *)arg[4].p + task * arg[5].i, *const sums = inputs + points * pitch;
  float *const transformed = sums + points * block * width, *const plain = transformed + kept * points * w_pitch;

  const int64_t start = tiles * share / shares, end = tiles * (share + 1) / shares;
  for (int64_t next = start; next < end;) {
    kiln_tile places[KILN_WINOGRAD_TILES];
    const int64_t blocks = (end - next + block - 1) / block, fair = (end - next + blocks - 1) / blocks;
    const int64_t count = kiln_min(kiln_min(fair + 5 - (fair + 5) % KILN_WINOGRAD_ROWS, block), end - next);
    int64_t even = 0;
    for (kiln_tile *place = places; place < places + count; place++, next++) {
      const int64_t image = next / across / down, i = next / across % down * tall, j = next % across * 4;
      const int64_t top = kiln_min(i, height - tall), left = kiln_min(j, length - 4);
      place->x = (const float *)arg[1].p + (image * (height + form.high - 1) + top) * line + left * channels;
      place->y = (float *)arg[0].p + (image * height + top) * y_line + left * features;
      place->top = (int)(i - top), place->left = (int)(j - left);
      place->is_direct = !kiln_is_even_tile(place->x, line, channels, importance, form);
      if (!place->is_direct) kiln_transform_tile(inputs + even++ * channels, pitch, place->x, line, channels, form);
    }
    for (int point = 0; point < points && even % 2; point++)
      memset(inputs + point * pitch + even * channels, 0, (size_t)channels * sizeof *inputs);
    const int is_fresh = kept < panels || next == start + count;
    const int64_t groups = kiln_max(even / KILN_WINOGRAD_ROWS, 1);

    for (int64_t panel = panels * split / splits; panel < panels * (split + 1) / splits; panel++) {
      const char *const stored = (const char *)arg[2].p + panel * panel_bytes;
      float *const w = transformed + panel % kept * points * w_pitch;
      if (is_fresh) kiln_transform_panel(w, w_pitch, stored, channels * width, kind, form);
      for (int64_t at = 0; even < count && at < taps * channels * width; at += KILN_WINOGRAD_LANES)
        kiln_store_vf32(plain + at, kiln_load_weights(stored, at, kind));
      for (int point = 0; point < points; point++) {
        const uintptr_t ahead = is_fresh ? (uintptr_t)stored + (uintptr_t)(panel_bytes + panel_bytes / points * point)
                                         : (uintptr_t)(w + (point + 1) * w_pitch);
        const int64_t pace = (is_fresh ? panel_bytes / points / channels : width * 4) / groups + 1;
        kiln_multiply(sums + point * width, points * width, inputs + point * pitch, w + point * w_pitch, channels,
                      even + even % 2, ahead, (uintptr_t)pace, form.vectors);
      }
      const int64_t first = panel * width;
      const float *own = sums;
      for (const kiln_tile *place = places; place < places + count; place++) {
        if (place->is_direct) {
          kiln_sum_tile(place->y + first, y_line, features, features - first, plain, line, channels, place, form);
        } else {
          kiln_finish_tile(place->y + first, y_line, features, features - first, own, place, form);
          own += points * width;
        }
      }
    }
  }
}

#define KILN_WINOGRAD(high, wide, vectors)                                       \
  KILN_KERNEL(kiln_winograd_##high##x##wide##_by##vectors) {                     \
    for (int64_t task = first; task < last; task++)                              \
      kiln_winograd_task(arg, task, (kiln_winograd_form){high, wide, vectors}); \
  }
#define KILN_WINOGRADS(high, wide) KILN_WINOGRAD(high, wide, 1) KILN_WINOGRAD(high, wide, 2) KILN_WINOGRAD(high, wide, 4)
KILN_WINOGRADS(3, 3)
KILN_WINOGRADS(1, 3)
KILN_WINOGRADS(1, 5)
