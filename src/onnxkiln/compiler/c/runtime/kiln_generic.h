/* What the further mathematical headers share. They follow the conventions of kiln_math.h, and their stated
   errors hold with or without fused multiply-add. Each series is a least-squares fit at Chebyshev nodes,
   weighted for the relative error of the function's result, with the highest power first.

   A file that ends in _real.h is included once for each KILN_WIDTH, 32 and 64, which these names follow. */

#define KILN_PASTE(a, b) a##b
#define KILN_JOIN(a, b) KILN_PASTE(a, b)
#define KILN_REALS KILN_JOIN(kiln_vf, KILN_WIDTH)
#define KILN_MASK KILN_JOIN(kiln_mf, KILN_WIDTH)
#define KILN_BITS KILN_JOIN(kiln_vu, KILN_WIDTH)
#define KILN_V(name) KILN_JOIN(kiln_##name##_vf, KILN_WIDTH)
#define KILN_CHOOSE_32(for_float, for_double) for_float
#define KILN_CHOOSE_64(for_float, for_double) for_double
#define KILN_CHOOSE(for_float, for_double) KILN_JOIN(KILN_CHOOSE_, KILN_WIDTH)(for_float, for_double)
#define KILN_NUMBER KILN_CHOOSE(float, double)
#define KILN_ALL(x) KILN_V(splat)((KILN_NUMBER)(x))
#define KILN_SERIES(y, x, name) \
  KILN_CHOOSE(KILN_HORNER(f32, y, x, kiln_##name##_series_f32), KILN_HORNER(f64, y, x, kiln_##name##_series_f64))
#define KILN_SINGLY_REAL(name) KILN_CHOOSE(KILN_SINGLY(name, f32, float), KILN_SINGLY(name, f64, double))

#define KILN_MANTISSA_BITS KILN_CHOOSE(23, 52)
#define KILN_BIAS KILN_CHOOSE(127, 1023)
/* ln(2) in two parts. The first times any exponent is exact. */
#define KILN_LN2_HIGH KILN_CHOOSE(0x1.62e4p-1, 0x1.62e42feep-1)
#define KILN_LN2_LOW KILN_CHOOSE(0x1.7f7d1cp-20, 0x1.a39ef35793c76p-33)
/* Adding this rounds a number to a whole one, and leaves that in the low bits. */
#define KILN_ROUNDER KILN_CHOOSE(0x1.8p23, 0x1.8p52)

#define KILN_WIDTH 32
#include "kiln_generic_real.h"
#undef KILN_WIDTH
#define KILN_WIDTH 64
#include "kiln_generic_real.h"
#undef KILN_WIDTH

/* A vector of floats is two vectors of doubles. */
typedef double kiln_wide __attribute__((vector_size(2 * KILN_VECTOR_BYTES)));

KILN_INLINE void kiln_widen(kiln_vf64 *halves, kiln_vf32 x) {
  const union { kiln_wide all; kiln_vf64 half[2]; } wide = {__builtin_convertvector(x, kiln_wide)};
  halves[0] = wide.half[0], halves[1] = wide.half[1];
}

KILN_INLINE kiln_vf32 kiln_narrow(const kiln_vf64 *halves) {
  const union { kiln_vf64 half[2]; kiln_wide all; } wide = {{halves[0], halves[1]}};
  return __builtin_convertvector(wide.all, kiln_vf32);
}

/* The first `bits` significant bits. Products of such short numbers are exact. */
KILN_INLINE kiln_vf64 kiln_leading_bits(kiln_vf64 x, int bits) {
  return (kiln_vf64)((kiln_vu64)x & (UINT64_MAX << (53 - bits)));
}

/* The m in x = 2^n m, with sqrt(1/2) <= m < sqrt(2). A positive x may be subnormal. */
KILN_INLINE kiln_vf64 kiln_mantissa_vf64(kiln_vf64 x, kiln_vf64 *n) {
  const kiln_mf64 subnormal = x < 0x1p-1022;
  x = kiln_where_vf64(subnormal, x * 0x1p54, x);
  const kiln_vu64 exponent = kiln_exponent_vf64(x, n);
  *n -= kiln_only_vf64(subnormal, kiln_splat_vf64(54));
  return (kiln_vf64)((kiln_vu64)x - exponent);
}
