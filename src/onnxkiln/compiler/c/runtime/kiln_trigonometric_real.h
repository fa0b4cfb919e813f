/* The part of kiln_trigonometric.h that depends on KILN_WIDTH. */

/* For |x| = n pi / 2 + r: the sine and cosine of r, and n in the low bits of `turns`. */
KILN_INLINE void KILN_V(reduced_sincos)(const KILN_REALS *x, int count, KILN_REALS *sine, KILN_REALS *cosine,
                                        KILN_BITS *turns) {
  KILN_REALS r[KILN_ABREAST], square[KILN_ABREAST];
  KILN_EACH r[i] = KILN_V(reduce_angle)(KILN_V(abs)(x[i]), &turns[i]), square[i] = r[i] * r[i];
  KILN_SERIES(sine, square, sin);
  KILN_EACH sine[i] = KILN_V(fma)(r[i] * square[i], sine[i], r[i]);
  KILN_SERIES(cosine, square, cos);
  KILN_EACH cosine[i] = KILN_V(fma)(square[i], cosine[i], KILN_ALL(1));
}

/* The sine of an angle that is some quarter turns past one with this sine and cosine. */
KILN_INLINE KILN_REALS KILN_V(turned_sine)(KILN_REALS sine, KILN_REALS cosine, KILN_BITS turns) {
  const KILN_REALS y = KILN_V(where)((KILN_MASK)-(turns & 1), cosine, sine);
  return KILN_V(times_sign)(y, (KILN_REALS)(turns << (KILN_WIDTH - 2)));
}

static KILN_NOINLINE void KILN_V(ask_libm)(KILN_REALS *y, const KILN_REALS *x, KILN_NUMBER function(KILN_NUMBER)) {
  KILN_EACH_LANE(KILN_NUMBER) if (fabs((*x)[lane]) > KILN_LARGEST_ANGLE) (*y)[lane] = function((*x)[lane]);
}

/* Replace x with y, or with what libm's function gives in the lanes where the angle is too large. */
KILN_INLINE void KILN_V(finish_angles)(KILN_REALS *x, const KILN_REALS *y, int count,
                                       KILN_NUMBER function(KILN_NUMBER)) {
  KILN_EACH {
    if (KILN_RARELY(KILN_V(any)(KILN_V(abs)(x[i]) > KILN_ALL(KILN_LARGEST_ANGLE)))) {
      KILN_REALS angles = x[i], results = y[i]; /* copies, so that x and y can stay in registers */
      KILN_V(ask_libm)(&results, &angles, function);
      x[i] = results;
    } else {
      x[i] = y[i];
    }
  }
}

KILN_INLINE void KILN_V(sin_each)(KILN_REALS *x, int count) {
  KILN_REALS sine[KILN_ABREAST], cosine[KILN_ABREAST], y[KILN_ABREAST];
  KILN_BITS turns[KILN_ABREAST];
  KILN_V(reduced_sincos)(x, count, sine, cosine, turns);
  KILN_EACH y[i] = KILN_V(times_sign)(KILN_V(turned_sine)(sine[i], cosine[i], turns[i]), x[i]);
  KILN_V(finish_angles)(x, y, count, KILN_CHOOSE(sinf, sin));
}

KILN_INLINE void KILN_V(cos_each)(KILN_REALS *x, int count) {
  KILN_REALS sine[KILN_ABREAST], cosine[KILN_ABREAST], y[KILN_ABREAST];
  KILN_BITS turns[KILN_ABREAST];
  KILN_V(reduced_sincos)(x, count, sine, cosine, turns);
  KILN_EACH y[i] = KILN_V(turned_sine)(sine[i], cosine[i], turns[i] + 1);
  KILN_V(finish_angles)(x, y, count, KILN_CHOOSE(cosf, cos));
}

KILN_INLINE void KILN_V(tan_each)(KILN_REALS *x, int count) {
  KILN_REALS sine[KILN_ABREAST], cosine[KILN_ABREAST], y[KILN_ABREAST];
  KILN_BITS turns[KILN_ABREAST];
  KILN_V(reduced_sincos)(x, count, sine, cosine, turns);
  KILN_EACH {
    const KILN_MASK odd = (KILN_MASK)-(turns[i] & 1);
    y[i] = KILN_V(where)(odd, -cosine[i], sine[i]) / KILN_V(where)(odd, sine[i], cosine[i]);
    y[i] = KILN_V(times_sign)(y[i], x[i]);
  }
  KILN_V(finish_angles)(x, y, count, KILN_CHOOSE(tanf, tan));
}

/* Above 1, atan(x) = pi / 2 - atan(1 / x). */
KILN_INLINE void KILN_V(atan_each)(KILN_REALS *x, int count) {
  KILN_REALS t[KILN_ABREAST], square[KILN_ABREAST], y[KILN_ABREAST];
  KILN_EACH {
    const KILN_REALS a = KILN_V(abs)(x[i]);
    t[i] = KILN_V(at_most)(KILN_ALL(1), a) / KILN_V(at_least)(KILN_ALL(1), a), square[i] = t[i] * t[i];
  }
  KILN_SERIES(y, square, atan);
  KILN_EACH y[i] = KILN_V(fma)(t[i] * square[i], y[i], t[i]);
  KILN_EACH y[i] = KILN_V(where)(KILN_V(abs)(x[i]) > 1, KILN_ALL(KILN_HALF_PI) - y[i], y[i]);
  KILN_EACH x[i] = KILN_V(times_sign)(y[i], x[i]);
}

/* y is asin(|x|) where `central`, which is below 1/2. Elsewhere it is acos(|x|) = 2 asin(sqrt((1 - |x|) / 2)). */
KILN_INLINE void KILN_V(reduced_arc)(const KILN_REALS *x, int count, KILN_REALS *y, KILN_MASK *central) {
  KILN_REALS t[KILN_ABREAST], square[KILN_ABREAST];
  KILN_EACH {
    const KILN_REALS a = KILN_V(abs)(x[i]);
    central[i] = a < KILN_ALL(0.5);
    square[i] = KILN_V(where)(central[i], a * a, (1 - a) * KILN_ALL(0.5));
    t[i] = KILN_V(where)(central[i], a, 2 * KILN_V(sqrt)(square[i]));
  }
  KILN_SERIES(y, square, asin);
  KILN_EACH y[i] = KILN_V(fma)(t[i] * square[i], y[i], t[i]);
}

KILN_INLINE void KILN_V(asin_each)(KILN_REALS *x, int count) {
  KILN_REALS y[KILN_ABREAST];
  KILN_MASK central[KILN_ABREAST];
  KILN_V(reduced_arc)(x, count, y, central);
  KILN_EACH x[i] = KILN_V(times_sign)(KILN_V(where)(central[i], y[i], KILN_ALL(KILN_HALF_PI) - y[i]), x[i]);
}

KILN_INLINE void KILN_V(acos_each)(KILN_REALS *x, int count) {
  KILN_REALS y[KILN_ABREAST];
  KILN_MASK central[KILN_ABREAST];
  KILN_V(reduced_arc)(x, count, y, central);
  KILN_EACH {
    const KILN_REALS arc = KILN_V(times_sign)(y[i], x[i]), start = KILN_V(only)(x[i] < 0, KILN_ALL(2 * KILN_HALF_PI));
    x[i] = KILN_V(where)(central[i], KILN_ALL(KILN_HALF_PI) - arc, start + arc);
  }
}

KILN_SINGLY_REAL(sin)
KILN_SINGLY_REAL(cos)
KILN_SINGLY_REAL(tan)
KILN_SINGLY_REAL(asin)
KILN_SINGLY_REAL(acos)
KILN_SINGLY_REAL(atan)
