/* The part of kiln_exponential.h that depends on KILN_WIDTH. */

/* expm1(x) / 4, which is finite wherever sinh(x) is. With x = n ln(2) + r, it is s expm1(r) + s - 1/4
   for s = 2^(n - 2). */
KILN_INLINE void KILN_V(quarter_expm1)(KILN_REALS *x, int count) {
  const KILN_REALS rounder = KILN_ALL(KILN_ROUNDER + KILN_BIAS - 2);
  KILN_REALS shifted[KILN_ABREAST], r[KILN_ABREAST];
  KILN_EACH x[i] = KILN_V(clamp)(x[i], -40, KILN_CHOOSE(89.5f, 710.6));
  KILN_EACH shifted[i] = KILN_V(fma)(x[i], KILN_ALL(1.4426950408889634), rounder);
  KILN_EACH r[i] = KILN_V(fma)(rounder - shifted[i], KILN_ALL(KILN_LN2_HIGH), x[i]);
  KILN_EACH r[i] = KILN_V(fma)(rounder - shifted[i], KILN_ALL(KILN_LN2_LOW), r[i]);
  KILN_SERIES(x, r, expm1);
  KILN_EACH x[i] = KILN_V(fma)(r[i] * r[i], x[i], r[i]);
  KILN_EACH {
    const KILN_REALS s = (KILN_REALS)((KILN_BITS)shifted[i] << KILN_MANTISSA_BITS);
    x[i] = KILN_V(fma)(s, x[i], s - KILN_ALL(0.25));
  }
}

/* For a function y that rounds to x near 0. This keeps the sign of a zero, and all bits of a subnormal. */
KILN_INLINE KILN_REALS KILN_V(unless_tiny)(KILN_REALS x, KILN_REALS y) {
  return KILN_V(where)(KILN_V(abs)(x) < KILN_ALL(0x1p-60), x, y);
}

KILN_INLINE void KILN_V(expm1_each)(KILN_REALS *x, int count) {
  KILN_REALS q[KILN_ABREAST];
  KILN_EACH q[i] = x[i];
  KILN_V(quarter_expm1)(q, count);
  KILN_EACH x[i] = KILN_V(unless_tiny)(x[i], 4 * q[i]);
}

/* 2 sinh(x) = t + t / (t + 1), for t = expm1(x). */
KILN_INLINE void KILN_V(sinh_each)(KILN_REALS *x, int count) {
  KILN_REALS q[KILN_ABREAST];
  KILN_EACH q[i] = KILN_V(abs)(x[i]);
  KILN_V(quarter_expm1)(q, count);
  KILN_EACH q[i] = KILN_V(fma)(q[i] / (q[i] + KILN_ALL(0.25)), KILN_ALL(0.5), q[i] + q[i]);
  KILN_EACH x[i] = KILN_V(unless_tiny)(x[i], KILN_V(times_sign)(q[i], x[i]));
}

KILN_INLINE void KILN_V(cosh_each)(KILN_REALS *x, int count) {
  KILN_EACH x[i] = KILN_V(abs)(x[i]);
  KILN_V(quarter_expm1)(x, count);
  KILN_EACH x[i] += KILN_ALL(0.25);
  KILN_EACH x[i] = (x[i] + x[i]) + KILN_ALL(0.125) / x[i];
}

/* Replace f with log(2^n (1 + f)), for 1 + f within a factor sqrt(2) of 1. log(1 + f) = 2 atanh(f / (f + 2)). */
KILN_INLINE void KILN_V(reduced_log)(KILN_REALS *f, const KILN_REALS *n, int count) {
  KILN_REALS s[KILN_ABREAST], square[KILN_ABREAST], y[KILN_ABREAST];
  KILN_EACH s[i] = f[i] / (f[i] + 2), square[i] = s[i] * s[i];
  KILN_SERIES(y, square, log);
  KILN_EACH y[i] = KILN_V(fma)(s[i], KILN_V(fma)(square[i], y[i], -f[i]), n[i] * KILN_ALL(KILN_LN2_LOW));
  KILN_EACH f[i] = KILN_V(fma)(n[i], KILN_ALL(KILN_LN2_HIGH), f[i] + y[i]);
}

/* 1 + x = 2^n (1 + f). The rounded sum gives only n, and f = x / 2^n + (1 / 2^n - 1) keeps the low bits of x. */
KILN_INLINE void KILN_V(log1p_each)(KILN_REALS *x, int count) {
  KILN_REALS n[KILN_ABREAST], y[KILN_ABREAST];
  KILN_EACH {
    const KILN_BITS exponent = KILN_V(exponent)(x[i] + 1, &n[i]);
    const KILN_REALS four_scaled = (KILN_REALS)((KILN_BITS)KILN_ALL(4) - exponent); /* 1 / 2^n may be subnormal */
    y[i] = (KILN_REALS)((KILN_BITS)x[i] - exponent) + KILN_V(fma)(four_scaled, KILN_ALL(0.25), KILN_ALL(-1));
  }
  KILN_V(reduced_log)(y, n, count);
  KILN_EACH {
    y[i] = KILN_V(where)((x[i] < INFINITY) & (x[i] != 0), y[i], x[i]);
    y[i] = KILN_V(where)(x[i] == -1, KILN_ALL(-INFINITY), y[i]);
    x[i] = KILN_V(where)(x[i] < -1, KILN_ALL(NAN), y[i]);
  }
}

/* Replace t with log1p(t), where t stands for x + sqrt(x^2 + 1) - 1 or x + sqrt(x^2 - 1) - 1. For a large x
   the square may have overflowed, and both logarithms round to log(x) + ln(2). */
KILN_INLINE void KILN_V(log1p_of_root)(KILN_REALS *t, const KILN_REALS *x, int count) {
  const KILN_REALS large = KILN_ALL(0x1p28);
  KILN_EACH t[i] = KILN_V(where)(x[i] > large, x[i] - 1, t[i]);
  KILN_V(log1p_each)(t, count);
  KILN_EACH t[i] += KILN_V(only)(x[i] > large, KILN_ALL(0.6931471805599453));
}

KILN_INLINE void KILN_V(asinh_each)(KILN_REALS *x, int count) {
  KILN_REALS a[KILN_ABREAST], t[KILN_ABREAST];
  KILN_EACH a[i] = KILN_V(abs)(x[i]), t[i] = a[i] * a[i];
  KILN_EACH t[i] = a[i] + t[i] / (1 + KILN_V(sqrt)(1 + t[i]));
  KILN_V(log1p_of_root)(t, a, count);
  KILN_EACH x[i] = KILN_V(times_sign)(t[i], x[i]);
}

KILN_INLINE void KILN_V(acosh_each)(KILN_REALS *x, int count) {
  KILN_REALS t[KILN_ABREAST];
  KILN_EACH t[i] = x[i] - 1;
  KILN_EACH t[i] += KILN_V(sqrt)(KILN_V(fma)(t[i], t[i], t[i] + t[i]));
  KILN_V(log1p_of_root)(t, x, count);
  KILN_EACH x[i] = KILN_V(where)(x[i] < 1, KILN_ALL(NAN), t[i]);
}

/* 2 atanh(x) = log1p(2 x / (1 - x)). */
KILN_INLINE void KILN_V(atanh_each)(KILN_REALS *x, int count) {
  KILN_REALS t[KILN_ABREAST];
  KILN_EACH t[i] = KILN_V(abs)(x[i]), t[i] = 2 * (t[i] / (1 - t[i]));
  KILN_V(log1p_each)(t, count);
  KILN_EACH x[i] = KILN_V(times_sign)(t[i] * KILN_ALL(0.5), x[i]);
}

KILN_SINGLY_REAL(expm1)
KILN_SINGLY_REAL(log1p)
KILN_SINGLY_REAL(sinh)
KILN_SINGLY_REAL(cosh)
KILN_SINGLY_REAL(asinh)
KILN_SINGLY_REAL(acosh)
KILN_SINGLY_REAL(atanh)
