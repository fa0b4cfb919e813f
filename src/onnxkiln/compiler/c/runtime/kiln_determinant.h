/* Determinants, by Gaussian elimination with partial pivoting in float64.
 *
 * Columns are cleared a panel at a time, so that the rest of the matrix is read and written once for each
 * panel. Every row takes the same operations in the same order, so two equal rows give exactly 0.
 */

enum { KILN_DET_PANEL = 4, KILN_DET_LANES = KILN_VECTOR_BYTES / sizeof(double) };

/* From the columns after the panel, subtracts its first `count` rows, times the factors in the row's panel. */
KILN_INLINE void kiln_subtract_rows(double *row, const double *panel, int64_t pitch, int64_t columns, int count) {
  kiln_vf64 factors[KILN_DET_PANEL];
  KILN_UNROLL(4) for (int k = 0; k < count; k++) factors[k] = kiln_splat_vf64(-row[k]);
  for (int64_t j = KILN_DET_PANEL; j < columns; j += KILN_DET_LANES) {
    kiln_vf64 x = kiln_load_vf64(row + j);
    KILN_UNROLL(4) for (int k = 0; k < count; k++) x = kiln_fma_vf64(factors[k], kiln_load_vf64(panel + k * pitch + j), x);
    kiln_store_vf64(row + j, x);
  }
}

/* Clears column k of a panel, and leaves the factors there. Gives the pivot, negated if rows were exchanged. */
KILN_INLINE double kiln_clear_column(double *a, int64_t pitch, int64_t n, int k) {
  double *const top = a + k * pitch, *best = top;
  uint64_t largest = 0;
  for (double *row = top; row < a + n * pitch; row += pitch) {
    uint64_t bits; /* without the sign they order magnitudes, with NaN above all */
    memcpy(&bits, row + k, sizeof bits);
    if (bits << 1 > largest) largest = bits << 1, best = row;
  }
  for (int64_t j = 0; best != top && j < n; j += KILN_DET_LANES) {
    const kiln_vf64 x = kiln_load_vf64(top + j);
    kiln_store_vf64(top + j, kiln_load_vf64(best + j)), kiln_store_vf64(best + j, x);
  }
  kiln_subtract_rows(top, a, pitch, n, k);
  const double pivot = top[k], divisor = pivot == 0 ? 1 : pivot;
  for (double *row = top + pitch; row < a + n * pitch; row += pitch) {
    const double factor = row[k] /= divisor;
    KILN_UNROLL(4) for (int j = k + 1; j < KILN_DET_PANEL; j++) row[j] -= factor * top[j];
  }
  return best == top ? pivot : -pivot;
}

/* Each row is followed by at least a vector of elements that do not matter. */
KILN_FUNCTION double kiln_eliminate(double *a, int64_t pitch, int64_t n) {
  double product = 1;
  for (;; n -= KILN_DET_PANEL, a += KILN_DET_PANEL * (pitch + 1)) {
    KILN_UNROLL(4) for (int k = 0; k < KILN_DET_PANEL; k++)
      if (k < n) product *= kiln_clear_column(a, pitch, n, k);
    if (n <= KILN_DET_PANEL) return product;
    for (int64_t i = KILN_DET_PANEL; i < n; i++) kiln_subtract_rows(a + i * pitch, a, pitch, n, KILN_DET_PANEL);
  }
}

/* A task is a share of the matrices, and has room for a copy of one. */
#define KILN_DETERMINANT(S, T)                                                           \
  KILN_KERNEL(kiln_determinant_##S) {                                                    \
    const int64_t count = arg[3].i, n = arg[4].i, pitch = arg[5].i, tasks = arg[6].i;    \
    double *const a = (double *)arg[2].p + first * n * pitch;                            \
    for (int64_t item = count * first / tasks; item < count * last / tasks; item++) {    \
      const T *const in = (const T *)arg[1].p + item * n * n;                            \
      memset(a, 0, (size_t)(n * pitch) * sizeof *a);                                     \
      for (int64_t i = 0; i < n; i++)                                                    \
        KILN_UNROLL(4) for (int64_t j = 0; j < n; j++) a[i * pitch + j] = in[i * n + j]; \
      ((double *)arg[0].p)[item] = kiln_eliminate(a, pitch, n);                          \
    }                                                                                    \
  }
KILN_DETERMINANT(f32, float)
KILN_DETERMINANT(f64, double)
