/* Transcendental functions on vectors. NaN, infinities and signed zeros come out as from libm.
   The largest errors, in units in the last place: exp 2, log 2, sigmoid 3, erf 5, tanh 7.
   The coefficients are minimax fits for relative error, except where they are Taylor's.

   Each function works in place on `count` vectors, a constant of at most KILN_ABREAST. Their steps are
   interleaved, since one vector's steps mostly wait for each other. */

#define KILN_ABREAST 4
#define KILN_EACH KILN_UNROLL(KILN_ABREAST) for (int i = 0; i < count; i++)

#define KILN_POLYNOMIALS(S, T)                                                                          \
  KILN_INLINE void kiln_horner_v##S(kiln_v##S *y, const kiln_v##S *x, int count, const T *c, int terms) { \
    KILN_EACH y[i] = kiln_splat_v##S(c[0]);                                                             \
    KILN_UNROLL(16) for (int k = 1; k < terms; k++) {                                                   \
      KILN_EACH y[i] = kiln_fma_v##S(y[i], x[i], kiln_splat_v##S(c[k]));                                \
    }                                                                                                   \
  }                                                                                                     \
  KILN_INLINE kiln_v##S kiln_clamp_v##S(kiln_v##S x, T low, T high) {                                   \
    return kiln_at_least_v##S(kiln_splat_v##S(low), kiln_at_most_v##S(kiln_splat_v##S(high), x));       \
  }
KILN_POLYNOMIALS(f32, float)
KILN_POLYNOMIALS(f64, double)
#define KILN_HORNER(S, y, x, highest_first) \
  kiln_horner_v##S(y, x, count, highest_first, sizeof highest_first / sizeof *highest_first)

static const float kiln_exp_series_f32[] = {1.39017867e-3f, 8.3631545e-3f, 4.16668491e-2f, 0.166665772f, 0.5f, 1, 1};
static const double kiln_exp_series_f64[] = {
    1. / 6227020800, 1. / 479001600, 1. / 39916800, 1. / 3628800, 1. / 362880, 1. / 40320, 1. / 5040,
    1. / 720,        1. / 120,       1. / 24,       1. / 6,       1. / 2,      1,          1};

/* x times 2^n, where `shifted` has n, plus twice the exponent's bias, in its low bits. Without an instruction for
   that, the power is applied in two halves, so that results overflow and turn subnormal by the usual rules. */
#ifdef KILN_AVX512
#define KILN_SCALE(S, U, kind, mantissa_bits, x, n, shifted) x = __builtin_ia32_scalef##kind##512_mask(x, n, x, KILN_ALL_##kind, 4)
#else
#define KILN_SCALE(S, U, kind, mantissa_bits, x, n, shifted) \
  const kiln_v##U both = (kiln_v##U)shifted, half = both >> 1; \
  x = x * (kiln_v##S)(half << mantissa_bits) * (kiln_v##S)((both - half) << mantissa_bits)
#endif

/* exp(x) = 2^n exp(r) with |r| <= ln(2) / 2. Adding `round` finds n. ln(2) is `high + low`, where n times `high`
   is exact. */
#define KILN_EXP(S, T, U, kind, mantissa_bits, round, least, most, high, low)                         \
  KILN_INLINE void kiln_exp_each_v##S(kiln_v##S *x, int count) {                                      \
    kiln_v##S shifted[KILN_ABREAST], r[KILN_ABREAST];                                                 \
    KILN_EACH x[i] = kiln_clamp_v##S(x[i], least, most);                                              \
    KILN_EACH shifted[i] = kiln_fma_v##S(x[i], kiln_splat_v##S((T)1.4426950408889634), kiln_splat_v##S(round)); \
    KILN_EACH r[i] = kiln_fma_v##S(shifted[i] - round, kiln_splat_v##S(-high), x[i]);                 \
    KILN_EACH r[i] = kiln_fma_v##S(shifted[i] - round, kiln_splat_v##S(-low), r[i]);                  \
    KILN_HORNER(S, x, r, kiln_exp_series_##S);                                                        \
    KILN_EACH { KILN_SCALE(S, U, kind, mantissa_bits, x[i], shifted[i] - round, shifted[i]); }        \
  }                                                                                                   \
  KILN_INLINE void kiln_sigmoid_each_v##S(kiln_v##S *x, int count) {                                  \
    KILN_EACH x[i] = -x[i];                                                                           \
    kiln_exp_each_v##S(x, count);                                                                     \
    KILN_EACH x[i] = 1 / (1 + x[i]);                                                                  \
  }
KILN_EXP(f32, float, u32, ps, 23, (0x1.8p23f + 254), -104, 89, 0x1.62e4p-1f, 0x1.7f7d1cp-20f)
KILN_EXP(f64, double, u64, pd, 52, (0x1.8p52 + 2046), -746, 710, 0x1.62e42feep-1, 0x1.a39ef35793c76p-33)

/* x = 2^n m with m near 1, and log(m) = 2 atanh((m - 1) / (m + 1)). */
KILN_INLINE void kiln_log_each_vf32(kiln_vf32 *x, int count) {
  static const float series[] = {2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3};
  kiln_vf32 n[KILN_ABREAST], f[KILN_ABREAST], s[KILN_ABREAST], square[KILN_ABREAST], y[KILN_ABREAST];
  KILN_EACH {
    const kiln_mf32 subnormal = x[i] < 0x1p-126f;
    const kiln_vu32 bits = (kiln_vu32)kiln_where_vf32(subnormal, x[i] * 0x1p24f, x[i]);
    const kiln_mf32 power = (kiln_mf32)(bits - 0x3F3504F3u) >> 23;
    n[i] = __builtin_convertvector(power - (subnormal & 24), kiln_vf32);
    f[i] = (kiln_vf32)(bits - ((kiln_vu32)power << 23)) - 1;
  }
  KILN_EACH s[i] = f[i] / (f[i] + 2), square[i] = s[i] * s[i];
  KILN_HORNER(f32, y, square, series);
  KILN_EACH y[i] = kiln_fma_vf32(s[i], kiln_fma_vf32(square[i], y[i], -f[i]), f[i]);
  KILN_EACH y[i] = kiln_fma_vf32(n[i], kiln_splat_vf32(0x1.7f7d1cp-20f), y[i]);
  KILN_EACH y[i] = kiln_fma_vf32(n[i], kiln_splat_vf32(0x1.62e4p-1f), y[i]);
  KILN_EACH {
    y[i] = kiln_where_vf32(x[i] == 0, kiln_splat_vf32(-INFINITY), y[i]);
    x[i] = kiln_where_vf32(x[i] < 0, kiln_splat_vf32(NAN), kiln_where_vf32(x[i] < INFINITY, y[i], x[i]));
  }
}

/* x p(x^2) / q(x^2). Just past the fit's end the ratio exceeds 1, so clamping makes the tails exact. */
KILN_INLINE void kiln_tanh_each_vf32(kiln_vf32 *x, int count) {
  static const float p[] = {1.33546544e-8f, 2.06090764e-5f, 3.49558772e-3f, 0.133810253f, 1};
  static const float q[] = {7.7765552e-7f, 3.28563419e-4f, 2.58769806e-2f, 0.467143409f, 1};
  kiln_vf32 square[KILN_ABREAST], y[KILN_ABREAST];
  KILN_EACH x[i] = kiln_clamp_vf32(x[i], -11, 11), square[i] = x[i] * x[i];
  KILN_HORNER(f32, y, square, p);
  KILN_EACH x[i] *= y[i];
  KILN_HORNER(f32, y, square, q);
  KILN_EACH x[i] = kiln_clamp_vf32(x[i] / y[i], -1, 1);
}

/* erf(t) = u / (1 + u), where 1 + u is a polynomial's 16th power. Squaring u itself keeps the result
   accurate near 0. Near 1, where GELU cancels it, errors in u hardly show. */
KILN_INLINE void kiln_erf_each_vf32(kiln_vf32 *x, int count) {
  static const float p[] = {3.11817859e-6f, -1.77039899e-5f, 7.61966859e-5f, 2.5968068e-4f,
                            1.36291983e-4f, 9.2905585e-3f,   4.22753147e-2f, 7.05237006e-2f};
  kiln_vf32 t[KILN_ABREAST], u[KILN_ABREAST];
  KILN_EACH t[i] = kiln_at_most_vf32(kiln_splat_vf32(4.2f), kiln_abs_vf32(x[i]));
  KILN_HORNER(f32, u, t, p);
  KILN_EACH u[i] *= t[i];
  KILN_UNROLL(4) for (int k = 0; k < 4; k++) {
    KILN_EACH u[i] = kiln_fma_vf32(u[i], u[i], u[i] + u[i]);
  }
  KILN_EACH u[i] /= u[i] + 1;
  KILN_EACH x[i] = (kiln_vf32)((kiln_mf32)u[i] | ((kiln_mf32)x[i] & (kiln_mf32)kiln_splat_vf32(-0.0f)));
}

/* One vector, and one element, which gets the same result as it would in a vector. */
#define KILN_SINGLY(name, S, T)                           \
  KILN_INLINE kiln_v##S kiln_##name##_v##S(kiln_v##S x) { \
    kiln_##name##_each_v##S(&x, 1);                       \
    return x;                                             \
  }                                                       \
  static T kiln_##name##_##S(T x) { return kiln_##name##_v##S(kiln_splat_v##S(x))[0]; }
KILN_SINGLY(exp, f32, float)
KILN_SINGLY(log, f32, float)
KILN_SINGLY(tanh, f32, float)
KILN_SINGLY(erf, f32, float)
KILN_SINGLY(sigmoid, f32, float)
KILN_SINGLY(exp, f64, double)
KILN_SINGLY(sigmoid, f64, double)
