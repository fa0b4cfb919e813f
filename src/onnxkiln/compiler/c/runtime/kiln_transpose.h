/* Transposition of 32-bit elements, in blocks of 4 by 4. Wider shuffles cross the halves of a register and
   gain nothing, since memory sets the pace. */

typedef uint32_t kiln_quad __attribute__((vector_size(16), aligned(1), may_alias));

KILN_INLINE void kiln_transpose_block(uint32_t *to, int64_t to_pitch, const uint32_t *from, int64_t from_pitch) {
  const kiln_quad a = *(const kiln_quad *)from, b = *(const kiln_quad *)(from + from_pitch);
  const kiln_quad c = *(const kiln_quad *)(from + 2 * from_pitch), d = *(const kiln_quad *)(from + 3 * from_pitch);
  const kiln_quad ab_low = KILN_SHUFFLE(kiln_quad, a, b, 0, 4, 1, 5), ab_high = KILN_SHUFFLE(kiln_quad, a, b, 2, 6, 3, 7);
  const kiln_quad cd_low = KILN_SHUFFLE(kiln_quad, c, d, 0, 4, 1, 5), cd_high = KILN_SHUFFLE(kiln_quad, c, d, 2, 6, 3, 7);
  *(kiln_quad *)to = KILN_SHUFFLE(kiln_quad, ab_low, cd_low, 0, 1, 4, 5);
  *(kiln_quad *)(to + to_pitch) = KILN_SHUFFLE(kiln_quad, ab_low, cd_low, 2, 3, 6, 7);
  *(kiln_quad *)(to + 2 * to_pitch) = KILN_SHUFFLE(kiln_quad, ab_high, cd_high, 0, 1, 4, 5);
  *(kiln_quad *)(to + 3 * to_pitch) = KILN_SHUFFLE(kiln_quad, ab_high, cd_high, 2, 3, 6, 7);
}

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
      for (int64_t next = left; next < right; next += 4) {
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
