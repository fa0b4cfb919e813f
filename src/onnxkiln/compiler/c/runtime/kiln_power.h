/* pow. The largest error, in units in the last place, is 1 for float32 and 2 for float64. A power that the
   type can hold, such as 3 to the 20th in float64, comes out exactly: a cast to an integer relies on that.

   The functions work in place on `count` bases, with an exponent for each. */

/* 2 atanh(s) / (s ln(2)) in powers of s^2, for |s| <= 3 - sqrt(8), to 37 bits. */
static const double kiln_short_log2_series[] = {
    0.34074617993078626, 0.41167191081947274, 0.5770835972923941, 0.9617966732841771, 2.8853900817901255};
/* (2^r - 1) / r, for |r| <= 1/2, to 34 bits. */
static const double kiln_short_exp2_series[] = {
    1.5165811795962002e-05, 0.00015466918102001313, 0.0013334079942130944, 0.009618037520310393,
    0.05550410157850253, 0.2402265107197923, 0.6931471807889881};

/* Replace a with a^y, for finite operands and a > 0. Doubles have the bits that the product y log2(a) needs. */
KILN_INLINE void kiln_positive_pow_vf32(kiln_vf32 *a, const kiln_vf32 *y, int vectors) {
  KILN_UNROLL(2) for (int first = 0; first < vectors; first += KILN_ABREAST / 2) {
    const int count = vectors - first < KILN_ABREAST / 2 ? 2 * (vectors - first) : KILN_ABREAST;
    const kiln_vf64 rounder = kiln_splat_vf64(0x1.8p52 + 1023);
    kiln_vf64 t[KILN_ABREAST], power[KILN_ABREAST], n[KILN_ABREAST], square[KILN_ABREAST], series[KILN_ABREAST];
    KILN_EACH if (i % 2 == 0) kiln_widen(t + i, a[first + i / 2]), kiln_widen(power + i, y[first + i / 2]);
    KILN_EACH t[i] = (kiln_vf64)((kiln_vu64)t[i] - kiln_exponent_vf64(t[i], &n[i]));
    KILN_EACH t[i] = (t[i] - 1) / (t[i] + 1), square[i] = t[i] * t[i];
    KILN_HORNER(f64, series, square, kiln_short_log2_series);
    KILN_EACH t[i] = kiln_clamp_vf64(power[i] * kiln_fma_vf64(t[i], series[i], n[i]), -200, 200);
    KILN_EACH n[i] = t[i] + rounder, t[i] -= n[i] - rounder;
    KILN_HORNER(f64, series, t, kiln_short_exp2_series);
    KILN_EACH t[i] = kiln_fma_vf64(t[i], series[i], kiln_splat_vf64(1)) * (kiln_vf64)((kiln_vu64)n[i] << 52);
    KILN_EACH if (i % 2 == 0) a[first + i / 2] = kiln_narrow(t + i);
  }
}

/* (atanh(s) - s - s^3 / 3) / s^5 in powers of s^2, for |s| <= 3 - sqrt(8). */
static const double kiln_log_tail_series[] = {
    0.05999672319944842, 0.05836735779939539, 0.06668195091941263, 0.07692277385673549, 0.09090909452507559,
    0.1111111110860554, 0.14285714285723347, 0.19999999999999987};
/* (exp(r) - 1 - r - r^2 / 2) / r^3, for |r| <= ln(2) / 2. */
static const double kiln_exp_tail_series[] = {
    2.0921746450514524e-09, 2.511271681988834e-08, 2.755725187960932e-07, 2.7557232721529935e-06,
    2.480158734915305e-05, 0.00019841269898777635, 0.0013888888888873296, 0.008333333333315925,
    0.041666666666666685, 0.16666666666666685};

/* log(a) as `high + low`, to about 63 bits, of which `high` has 26. With a = 2^n (1 + f) and s = f / (f + 2),
   it is n ln(2) + 2 s + 2 s^3 / 3 + a tail. The first terms are taken exactly, from a short head of s. */
KILN_INLINE void kiln_long_log(const kiln_vf64 *a, int count, kiln_vf64 *high, kiln_vf64 *low) {
  kiln_vf64 n[KILN_ABREAST], head[KILN_ABREAST], s[KILN_ABREAST], square[KILN_ABREAST], tail[KILN_ABREAST];
  KILN_EACH {
    const kiln_vf64 f = kiln_mantissa_vf64(a[i], &n[i]) - 1, f_head = kiln_leading_bits(f, 26), inverse = 1 / (f + 2);
    head[i] = kiln_leading_bits(f * inverse, 17);
    low[i] = (f - 2 * head[i] - head[i] * f_head - head[i] * (f - f_head)) * inverse;
    s[i] = head[i] + low[i], square[i] = s[i] * s[i];
  }
  KILN_HORNER(f64, tail, square, kiln_log_tail_series);
  KILN_EACH {
    const kiln_vf64 cube = head[i] * head[i] * head[i], third = kiln_leading_bits(cube * (1. / 3), 26);
    const kiln_vf64 rest_of_cube = cube - 3 * third + low[i] * (3 * head[i] * s[i] + low[i] * low[i]);
    const kiln_vf64 rest = s[i] * square[i] * square[i] * tail[i] + (rest_of_cube * (1. / 3) + low[i]);
    const kiln_vf64 whole = n[i] * 0x1.62e42feep-1, small = 2 * rest + n[i] * 0x1.a39ef35793c76p-33;
    high[i] = kiln_leading_bits(whole + 2 * (head[i] + third) + small, 26);
    low[i] = whole - high[i] + 2 * head[i] + 2 * third + small;
  }
}

/* exp(y log(a)), with the product in two parts too. Only the last addition rounds by as much as half a unit. */
KILN_INLINE void kiln_positive_pow_vf64(kiln_vf64 *a, const kiln_vf64 *y, int count) {
  const kiln_vf64 rounder = kiln_splat_vf64(0x1.8p52 + 2046);
  kiln_vf64 high[KILN_ABREAST], low[KILN_ABREAST], shifted[KILN_ABREAST], r[KILN_ABREAST], tail[KILN_ABREAST];
  kiln_long_log(a, count, high, low);
  KILN_EACH {
    /* The clamps change only results that overflow or vanish anyway. */
    const kiln_vf64 head = kiln_leading_bits(y[i], 26);
    low[i] = kiln_clamp_vf64((y[i] - head) * high[i] + y[i] * low[i], -0.25, 0.25);
    high[i] = kiln_clamp_vf64(head * high[i], -800, 800);
    shifted[i] = kiln_fma_vf64(high[i], kiln_splat_vf64(1.4426950408889634), rounder);
    high[i] += (rounder - shifted[i]) * 0x1.62e42feep-1;
    low[i] += (rounder - shifted[i]) * 0x1.a39ef35793c76p-33;
    r[i] = high[i] + low[i];
  }
  KILN_HORNER(f64, tail, r, kiln_exp_tail_series);
  KILN_EACH {
    /* `head` is a multiple of 2^-25, so 1 + head + head^2 / 2 is exact. */
    const kiln_vf64 head = r[i] + 0x1.8p27 - 0x1.8p27, rest = high[i] - head + low[i];
    const kiln_vf64 small = r[i] * r[i] * r[i] * tail[i] + (rest + rest * (head + 0.5 * rest));
    const kiln_vu64 both = (kiln_vu64)shifted[i], half = both >> 1;
    a[i] = (1 + head + 0.5 * head * head + small) * (kiln_vf64)(half << 52) * (kiln_vf64)((both - half) << 52);
  }
}

#define KILN_WIDTH 32
#include "kiln_power_real.h"
#undef KILN_WIDTH
#define KILN_WIDTH 64
#include "kiln_power_real.h"
#undef KILN_WIDTH
