/* The discrete Fourier transform, of any length, in time n log n.
 *
 * A length with only small prime factors takes one pass of Stockham's algorithm for each factor. Any other is
 * made a convolution of a longer length that has small factors (Bluestein's algorithm). A complex array is
 * all its real parts and then, a pitch further on, its imaginary parts. Several frames may be interleaved,
 * sample by sample, to fill the vectors. onnxkiln.compiler.plan.numerics reserves the memory.
 */

enum {
  KILN_LARGEST_RADIX = 31,
  KILN_FOURIER_SLACK = 16, /* elements after each array, that a vector may overhang into */
  KILN_FINE_ROOTS = 64
};

typedef struct { double re, im; } kiln_root;

/* exp(-2 pi i k / n). Whole quarter turns are taken out first, which is exact. */
static kiln_root kiln_unit_root(int64_t k, int64_t n) {
  const int64_t quarters = (4 * k + n / 2) / n;
  const double angle = 1.5707963267948966 * (double)(4 * k - quarters * n) / (double)n;
  const double c = cos(angle), s = sin(angle);
  switch (quarters & 3) {
    case 0: return (kiln_root){c, -s};
    case 1: return (kiln_root){-s, -c};
    case 2: return (kiln_root){-c, s};
    default: return (kiln_root){s, c};
  }
}

/* The factor of n that the next pass takes, or 0 if none is small enough. */
static int kiln_radix(int64_t n) {
  if (n % 4 == 0) return 4;
  for (int radix = 2; radix <= KILN_LARGEST_RADIX; radix++)
    if (n % radix == 0) return radix;
  return 0;
}

/* The length that the passes run on: n itself, or one from 2n - 1 up to 5n / 2. */
static int64_t kiln_passes_length(int64_t n) {
  int64_t rest = n;
  for (int radix; (radix = kiln_radix(rest)) != 0;) rest /= radix;
  if (rest == 1) return n;
  static const int multiples[] = {8, 9, 10, 12, 15};
  for (int64_t power = 1;; power *= 2)
    for (int i = 0; i < 5; i++)
      if (multiples[i] * power >= 2 * n - 1) return multiples[i] * power;
}

#define KILN_FOURIER_REAL float
#define KILN_FOURIER(name) kiln_##name##f32
#include "kiln_fourier_real.h"

#define KILN_FOURIER_REAL double
#define KILN_FOURIER(name) kiln_##name##f64
#include "kiln_fourier_real.h"
