/* Stable sorting and selection. A line is the elements along the sorted axis, and lies `stride` apart. */
#ifndef KILN_SORT
#define KILN_SORT

#define KILN_FEW_WORDS 40  /* up to here, comparing all pairs beats a radix sort */
#define KILN_SKIPPED 32    /* how many elements a scan rules out with one branch */
#define KILN_FEW_PLACES 32 /* the most places that are kept in order by insertion */
#define KILN_LINES ((int)(KILN_VECTOR_BYTES / sizeof(float)))

typedef struct kiln_line {
  const void *data;
  int64_t length, stride, descending;
  /* The keys of the elements at these positions: unsigned numbers that ascend in the order wanted. */
  void (*keys)(const struct kiln_line *line, const uint64_t *positions, int64_t count, uint64_t *keys);
} kiln_line;

static inline int kiln_bit_length(uint64_t x) { return x ? 64 - __builtin_clzll(x) : 0; }

/* Sort distinct words by their highest bits, from `low` to `high`, and give whichever array has the result.
   Two that are equal in those bits and in ascending order stay so. */
static KILN_NOINLINE uint64_t *kiln_sort_words(uint64_t *from, uint64_t *to, int64_t count, int low, int high) {
  if (count <= KILN_FEW_WORDS) {
    for (int64_t i = 0; i < count; i++) {
      int64_t rank = 0;
      for (int64_t j = 0; j < count; j++) rank += from[j] < from[i];
      to[rank] = from[i];
    }
    return to;
  }
  for (int shift = low; shift < high; shift += 8) {
    int64_t starts[256] = {0}, total = 0;
    for (int64_t i = 0; i < count; i++) starts[from[i] >> shift & 255]++;
    for (int digit = 0; digit < 256; digit++) {
      const int64_t size = starts[digit];
      starts[digit] = total, total += size;
    }
    for (int64_t i = 0; i < count; i++) to[starts[from[i] >> shift & 255]++] = from[i];
    uint64_t *sorted = to;
    to = from, from = sorted;
  }
  return from;
}

/* Put positions in the order of their elements. Those of equal elements must ascend, and will.
   A word holds a position under the leading bits of its key. Where those tie, a further round sorts by the rest. */
static void kiln_order(const kiln_line *line, uint64_t *positions, uint64_t *spare, int64_t count) {
  uint64_t least = UINT64_MAX, most = 0;
  line->keys(line, positions, count, spare);
  for (int64_t i = 0; i < count; i++) {
    least = spare[i] < least ? spare[i] : least;
    most = spare[i] > most ? spare[i] : most;
  }
  if (least >= most) return;
  const int low = kiln_bit_length((uint64_t)line->length - 1), bits = kiln_bit_length(most - least);
  const int leading = (int)kiln_min(bits, kiln_min(32, 64 - low)), rest = bits - leading;
  const uint64_t mask = ((uint64_t)1 << low) - 1;
  for (int64_t i = 0; i < count; i++) positions[i] |= (spare[i] - least) >> rest << low;
  const uint64_t *words = kiln_sort_words(positions, spare, count, low, low + leading);
  if (rest == 0) {
    for (int64_t i = 0; i < count; i++) positions[i] = words[i] & mask;
    return;
  }
  for (int64_t start = 0, end = 0; start < count; start = end) {
    for (const uint64_t tie = words[start] >> low; end < count && words[end] >> low == tie; end++)
      positions[end] = words[end] & mask;
    if (end - start > 1) kiln_order(line, positions + start, spare + start, end - start);
  }
}

/* The bits of a float as an integer in the same order. The zeros are equal, and so are all NaNs. */
#define KILN_ORDINAL(S, T, I, highest, infinity)                  \
  KILN_INLINE I kiln_ordinal_##S(T x) {                           \
    I bits;                                                       \
    memcpy(&bits, &x, sizeof bits);                               \
    const I size = bits & highest, sign = -(I)(bits < 0);         \
    return size > infinity ? infinity + 1 : (size ^ sign) - sign; \
  }
KILN_ORDINAL(f32, float, int32_t, INT32_MAX, 0x7f800000)
KILN_ORDINAL(f64, double, int64_t, INT64_MAX, 0x7ff0000000000000)

/* A vector of short lines at once, one in each lane. Every element passes down the best so far with no branch. */
typedef int32_t kiln_keys __attribute__((vector_size(KILN_VECTOR_BYTES)));
static KILN_NOINLINE void kiln_insert_lines_f32(int64_t *out, const float *in, const kiln_line *line, int64_t count,
                                                int64_t first, int64_t last) {
  const int64_t length = line->length, stride = line->stride;
  int64_t outer = first / stride, inner = first % stride, from[KILN_LINES], to[KILN_LINES];
  kiln_keys keys[KILN_FEW_PLACES], positions[KILN_FEW_PLACES];
  for (int64_t next = first; next < last;) {
    KILN_EACH_LANE(float) { /* lanes past the end repeat the last line */
      from[lane] = outer * length * stride + inner, to[lane] = outer * count * stride + inner;
      if (++next < last && ++inner == stride) inner = 0, outer++;
    }
    int adjacent = 1;
    KILN_EACH_LANE(float) adjacent &= from[lane] == from[0] + lane;
    for (int64_t i = 0; i < length; i++) {
      const float *row = in + i * stride;
      kiln_vf32 x = {0};
      if (adjacent)
        x = kiln_load_vf32(row + from[0]);
      else
        KILN_UNROLL(16) KILN_EACH_LANE(float) x[lane] = row[from[lane]];
      const kiln_keys size = (kiln_keys)x & INT32_MAX, sign = (kiln_keys)x >> 31, is_nan = size > 0x7f800000;
      const kiln_keys key = ((((size ^ sign) - sign) & ~is_nan) | (is_nan & INT32_MAX)) ^ -(int32_t)line->descending;
      kiln_keys moving = key, position = (int32_t)i + (kiln_keys){0};
      const int64_t filled = kiln_min(i, count);
      for (int64_t place = 0; place < filled; place++) {
        const kiln_keys wins = key < keys[place];
        const kiln_keys key_swap = (keys[place] ^ moving) & wins, position_swap = (positions[place] ^ position) & wins;
        keys[place] ^= key_swap, moving ^= key_swap;
        positions[place] ^= position_swap, position ^= position_swap;
      }
      if (i < count) keys[i] = moving, positions[i] = position;
    }
    for (int64_t place = 0; place < count; place++)
      KILN_UNROLL(16) KILN_EACH_LANE(float) out[to[lane] + place * stride] = positions[place][lane];
  }
}

/* Its time grows with the product of the length and the count, while a scan mostly skips a long line. */
static inline int kiln_suits_insertion(const kiln_line *line, int64_t count, int64_t lines) {
  const int is_short = line->length <= (count <= 8 ? 1024 : 256);
  const int is_scattered = line->stride > 1 && count <= 8 && line->length <= INT32_MAX;
  return count <= KILN_FEW_PLACES && lines >= KILN_LINES / 2 && (is_short || is_scattered);
}

/* Append to the `held` candidates the positions from `*next` on that may beat the one at `bar`, up to `room`. */
typedef int64_t kiln_scan(const kiln_line *line, uint64_t bar, int64_t *next, uint64_t *candidates, int64_t held,
                          int64_t room);

/* Leave the first `count` positions of the order in `candidates`. Each time that its `room` is full, the
   candidates are sorted and cut to `count`, and the last of those is the bar for the elements that follow. */
static void kiln_select(const kiln_line *line, kiln_scan *scan, int64_t count, uint64_t *candidates,
                        uint64_t *spare, int64_t room) {
  for (int64_t i = 0; i < room; i++) candidates[i] = (uint64_t)i;
  kiln_order(line, candidates, spare, room);
  for (int64_t next = room; next < line->length;) {
    const int64_t held = scan(line, candidates[count - 1], &next, candidates, count, room);
    if (held > count) kiln_order(line, candidates, spare, held);
  }
}

/* A task is one of `pieces` ranges of lines, and has two arrays of `room` words. Where the result is
   whole lines with no stride, it serves as the first of them, and the task has only the other. */
static void kiln_argsort(const kiln_arg *arg, int64_t first, int64_t last, kiln_line line, kiln_scan *scan,
                         int64_t item_size, int is_f32) {
  const int64_t lines = arg[3].i, length = arg[4].i, stride = arg[5].i, count = arg[6].i, room = arg[8].i;
  const int64_t pieces = arg[9].i, in_place = count == length && stride == 1;
  if (count == 0 || lines == 0) return;
  const int64_t share = (lines + pieces - 1) / pieces, start = first * share, end = kiln_min(last * share, lines);
  int64_t *out = arg[0].p;
  uint64_t *spare = (uint64_t *)arg[2].p + first * room * (2 - in_place);
  line.length = length, line.stride = stride, line.descending = arg[7].i;
  if (is_f32 && kiln_suits_insertion(&line, count, end - start)) {
    kiln_insert_lines_f32(out, arg[1].p, &line, count, start, end);
    return;
  }
  for (int64_t i = start; i < end; i++) {
    const int64_t outer = i / stride, inner = i % stride;
    int64_t *result = out + outer * count * stride + inner;
    uint64_t *candidates = in_place ? (uint64_t *)result : spare + room;
    line.data = (const char *)arg[1].p + (outer * length * stride + inner) * item_size;
    kiln_select(&line, scan, count, candidates, spare, room);
    for (int64_t place = 0; place < count && !in_place; place++) result[place * stride] = (int64_t)candidates[place];
  }
}

/* `key` is a uint64_t from the element `x`. A comparison with NaN lets a candidate in, and sorting decides. */
#define KILN_SORTING(S, T, key)                                                                                     \
  static void kiln_sort_keys_##S(const kiln_line *line, const uint64_t *positions, int64_t count, uint64_t *keys) { \
    const T *data = line->data;                                                                                     \
    const uint64_t flip = -(uint64_t)line->descending, stride = (uint64_t)line->stride;                             \
    for (int64_t i = 0; i < count; i++) {                                                                           \
      const T x = data[positions[i] * stride];                                                                      \
      keys[i] = (key) ^ flip;                                                                                       \
    }                                                                                                               \
  }                                                                                                                 \
  static int64_t kiln_find_candidates_##S(const kiln_line *line, uint64_t bar, int64_t *next,                       \
                                          uint64_t *candidates, int64_t held, int64_t room) {                       \
    const int64_t length = line->length, stride = line->stride, descending = line->descending;                      \
    const T *data = line->data, worst = data[(int64_t)bar * stride];                                                \
    int64_t i = *next;                                                                                              \
    while (i < length && held < room) {                                                                             \
      for (; stride == 1 && i + KILN_SKIPPED <= length; i += KILN_SKIPPED) {                                        \
        int beaten = 0;                                                                                             \
        if (descending)                                                                                             \
          KILN_UNROLL(1) for (int j = 0; j < KILN_SKIPPED; j++) beaten += data[i + j] <= worst;                     \
        else                                                                                                        \
          KILN_UNROLL(1) for (int j = 0; j < KILN_SKIPPED; j++) beaten += data[i + j] >= worst;                     \
        if (beaten < KILN_SKIPPED) break;                                                                           \
      }                                                                                                             \
      for (const int64_t end = kiln_min(i + KILN_SKIPPED, length); i < end && held < room; i++)                     \
        if (KILN_RARELY(!(descending ? data[i * stride] <= worst : data[i * stride] >= worst)))                     \
          candidates[held++] = (uint64_t)i;                                                                         \
    }                                                                                                               \
    *next = i;                                                                                                      \
    return held;                                                                                                    \
  }                                                                                                                 \
  KILN_KERNEL(kiln_argsort_##S) {                                                                                   \
    const int is_f32 = __builtin_types_compatible_p(T, float);                                                      \
    const kiln_line line = {.keys = kiln_sort_keys_##S};                                                            \
    kiln_argsort(arg, first, last, line, kiln_find_candidates_##S, sizeof(T), is_f32);                              \
  }
#define KILN_SIGNED_KEY(x) ((uint64_t)(int64_t)(x) ^ (uint64_t)1 << 63)
KILN_SORTING(f32, float, KILN_SIGNED_KEY(kiln_ordinal_f32(x)))
KILN_SORTING(f64, double, KILN_SIGNED_KEY(kiln_ordinal_f64(x)))
KILN_SORTING(i8, int8_t, KILN_SIGNED_KEY(x))
KILN_SORTING(i16, int16_t, KILN_SIGNED_KEY(x))
KILN_SORTING(i32, int32_t, KILN_SIGNED_KEY(x))
KILN_SORTING(i64, int64_t, KILN_SIGNED_KEY(x))
KILN_SORTING(u8, uint8_t, (uint64_t)x)
KILN_SORTING(u16, uint16_t, (uint64_t)x)
KILN_SORTING(u32, uint32_t, (uint64_t)x)
KILN_SORTING(u64, uint64_t, x)

#endif
