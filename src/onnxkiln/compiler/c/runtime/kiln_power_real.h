/* The part of kiln_power.h that depends on KILN_WIDTH: signs, zeros, infinities and NaN. */

/* For x >= 0. Infinity counts as whole. */
KILN_INLINE KILN_MASK KILN_V(is_whole)(KILN_REALS x) {
  const KILN_REALS all_whole = KILN_ALL(KILN_CHOOSE(0x1p23, 0x1p52));
  return (x >= all_whole) | (x + all_whole - all_whole == x);
}

KILN_INLINE void KILN_V(pow_each)(KILN_REALS *x, const KILN_REALS *y, int count) {
  /* Beyond this exponent, every power overflows, vanishes or is 1. */
  const KILN_NUMBER largest = 0x1p70f;
  KILN_REALS z[KILN_ABREAST], finite[KILN_ABREAST];
  KILN_EACH z[i] = KILN_V(abs)(x[i]), finite[i] = KILN_V(clamp)(y[i], -largest, largest);
  KILN_V(positive_pow)(z, finite, count);
  KILN_EACH {
    const KILN_REALS a = KILN_V(abs)(x[i]), b = KILN_V(abs)(y[i]);
    const KILN_MASK whole = KILN_V(is_whole)(b), odd = whole & ~KILN_V(is_whole)(b * KILN_ALL(0.5));
    const KILN_MASK extreme = (a == 0) | (a == INFINITY);
    const KILN_MASK undefined = (a != a) | (b != b) | ((x[i] < 0) & ~extreme & ~whole);
    z[i] = KILN_V(where)(extreme, KILN_V(only)((a == 0) ^ (y[i] > 0), KILN_ALL(INFINITY)), z[i]);
    z[i] = KILN_V(where)(undefined, KILN_ALL(NAN), KILN_V(times_sign)(z[i], KILN_V(only)(odd, x[i])));
    x[i] = KILN_V(where)((x[i] == 1) | (b == 0), KILN_ALL(1), z[i]);
  }
}

KILN_INLINE KILN_REALS KILN_V(pow)(KILN_REALS x, KILN_REALS y) {
  KILN_V(pow_each)(&x, &y, 1);
  return x;
}

static KILN_NUMBER KILN_JOIN(kiln_pow_f, KILN_WIDTH)(KILN_NUMBER x, KILN_NUMBER y) {
  return KILN_V(pow)(KILN_ALL(x), KILN_ALL(y))[0];
}
