/* Transposition of 32-bit elements, in blocks of 4 by 4. Several of those lie side by side in a wide register, so
   that no shuffle crosses its quarters and a store can fill a cache line. */

typedef uint32_t kiln_quad __attribute__((vector_size(16), aligned(1), may_alias));
#define KILN_QUAD(p) *(const kiln_quad *)(p)

/* `LOAD` takes an element's run from every fourth source row. `EACH` repeats four indices for each quarter. */
#define KILN_TRANSPOSE_BLOCK(name, V, n, LOAD, EACH)                                                              \
  KILN_INLINE void name(uint32_t *to, int64_t to_pitch, const uint32_t *from, int64_t pitch) {                    \
    const V a = LOAD(from, 4 * pitch), b = LOAD(from + pitch, 4 * pitch);                                         \
    const V c = LOAD(from + 2 * pitch, 4 * pitch), d = LOAD(from + 3 * pitch, 4 * pitch);                         \
    const V ab_low = KILN_SHUFFLE(V, a, b, EACH(0, n, 1, n + 1)), ab_high = KILN_SHUFFLE(V, a, b, EACH(2, n + 2, 3, n + 3)); \
    const V cd_low = KILN_SHUFFLE(V, c, d, EACH(0, n, 1, n + 1)), cd_high = KILN_SHUFFLE(V, c, d, EACH(2, n + 2, 3, n + 3)); \
    *(V *)to = KILN_SHUFFLE(V, ab_low, cd_low, EACH(0, 1, n, n + 1));                                             \
    *(V *)(to + to_pitch) = KILN_SHUFFLE(V, ab_low, cd_low, EACH(2, 3, n + 2, n + 3));                            \
    *(V *)(to + 2 * to_pitch) = KILN_SHUFFLE(V, ab_high, cd_high, EACH(0, 1, n, n + 1));                          \
    *(V *)(to + 3 * to_pitch) = KILN_SHUFFLE(V, ab_high, cd_high, EACH(2, 3, n + 2, n + 3));                      \
  }
#define KILN_ONE_QUAD(p, step) KILN_QUAD(p)
#define KILN_ONCE(a, b, c, d) a, b, c, d
KILN_TRANSPOSE_BLOCK(kiln_transpose_block, kiln_quad, 4, KILN_ONE_QUAD, KILN_ONCE)

/* Older versions of GCC cannot join vectors. */
#if (defined(KILN_AVX2) || defined(KILN_AVX512)) && (defined(__clang__) || __GNUC__ >= 12)
#define KILN_TWO_QUADS(p, step) __builtin_shufflevector(KILN_QUAD(p), KILN_QUAD(p + step), 0, 1, 2, 3, 4, 5, 6, 7)
#define KILN_TWICE(a, b, c, d) a, b, c, d, a + 4, b + 4, c + 4, d + 4
#define KILN_FOUR_QUADS(p, step)                                                                                  \
  __builtin_shufflevector(KILN_TWO_QUADS(p, step), KILN_TWO_QUADS(p + 2 * step, step), KILN_FOUR_TIMES(0, 1, 2, 3))
#define KILN_FOUR_TIMES(a, b, c, d) KILN_TWICE(a, b, c, d), KILN_TWICE(a + 8, b + 8, c + 8, d + 8)
enum { KILN_WIDE_BLOCK = KILN_VECTOR_BYTES / 4 };
#ifdef KILN_AVX512
KILN_TRANSPOSE_BLOCK(kiln_transpose_wide_block, kiln_loose_u32, 16, KILN_FOUR_QUADS, KILN_FOUR_TIMES)
#else
KILN_TRANSPOSE_BLOCK(kiln_transpose_wide_block, kiln_loose_u32, 8, KILN_TWO_QUADS, KILN_TWICE)
#endif
#else
enum { KILN_WIDE_BLOCK = 4 };
#define kiln_transpose_wide_block kiln_transpose_block
#endif

/* Write `rows` rows of `columns` elements. Sixteen columns at a time fill whole cache lines, and the last
   block of an axis overlaps the one before it. */
KILN_FUNCTION void kiln_transpose(
    void *target, int64_t to_pitch, const void *source, int64_t from_pitch, int64_t rows, int64_t columns) {
  uint32_t *to = target;
  const uint32_t *from = source;
  if (rows < 4 || columns < 4) {
    for (int64_t column = 0; column < columns; column++)
      for (int64_t row = 0; row < rows; row++)
        memcpy(to + row * to_pitch + column, from + column * from_pitch + row, sizeof *to);
    return;
  }
  for (int64_t left = 0; left < columns; left += 16)
    for (int64_t top = 0; top < rows; top += 4) {
      const int64_t row = kiln_min(top, rows - 4), right = kiln_min(left + 16, columns);
      int64_t next = left;
      for (; next + KILN_WIDE_BLOCK <= right; next += KILN_WIDE_BLOCK)
        kiln_transpose_wide_block(to + row * to_pitch + next, to_pitch, from + next * from_pitch + row, from_pitch);
      for (; next < right; next += 4) {
        const int64_t column = kiln_min(next, columns - 4);
        kiln_transpose_block(to + row * to_pitch + column, to_pitch, from + column * from_pitch + row, from_pitch);
      }
    }
}

/* Store a product's block with its columns apart. Row `i` starts at `places[i]`, and rows whose places
   follow one another go together. */
KILN_FUNCTION void kiln_store_transposed(
    void *target, const int64_t *places, int64_t step, const void *block, int64_t pitch, int64_t rows, int64_t columns) {
  for (int64_t first = 0, last = 1; first < rows; first = last++) {
    while (last < rows && places[last] == places[last - 1] + 1) last++;
    const uint32_t *from = (const uint32_t *)block + first * pitch;
    kiln_transpose((uint32_t *)target + places[first], step, from, pitch, columns, last - first);
  }
  /* The next block continues each column, and those are more streams than the CPU follows by itself. */
  for (int64_t column = 0; column < columns; column++)
    for (int64_t ahead = 16; ahead <= rows; ahead += 16)
      __builtin_prefetch(kiln_offset(target, 4 * (places[rows - 1] + column * step + ahead)), 1, 2);
}
