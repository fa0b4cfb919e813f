/* The relatives of exp and log, and the float64 functions that kiln_math.h has only for float32.
   The largest errors, in units in the last place: expm1 2, log1p 2, sinh 3, cosh 2, asinh 3, acosh 3, atanh 3;
   and in float64, log 1, erf 2, tanh 3. */

/* (expm1(r) - r) / r^2, for |r| <= ln(2) / 2. */
static const float kiln_expm1_series_f32[] = {
    0.0013862153f, 0.008366693f, 0.04166753f, 0.16666542f, 0.49999997f};
static const double kiln_expm1_series_f64[] = {
    2.0886682225859146e-09, 2.5109185537090624e-08, 2.75573617867872e-07, 2.755724377747059e-06,
    2.48015872276155e-05, 0.00019841269886569483, 0.001388888888892834, 0.008333333333321443, 0.0416666666666666,
    0.16666666666666677, 0.5};
/* (2 atanh(s) - 2 s) / s^3 in powers of s^2, for |s| <= 3 - sqrt(8). */
static const float kiln_log_series_f32[] = {
    0.29871237f, 0.39977574f, 0.66666776f};
static const double kiln_log_series_f64[] = {
    0.1479948733844746, 0.15313687520924074, 0.1818357906686337, 0.22222198273544116, 0.28571428745551214,
    0.3999999999939863, 0.6666666666666737};

#define KILN_WIDTH 32
#include "kiln_exponential_real.h"
#undef KILN_WIDTH
#define KILN_WIDTH 64
#include "kiln_exponential_real.h"
#undef KILN_WIDTH

KILN_INLINE void kiln_log_each_vf64(kiln_vf64 *x, int count) {
  kiln_vf64 n[KILN_ABREAST], y[KILN_ABREAST];
  KILN_EACH y[i] = kiln_mantissa_vf64(x[i], &n[i]) - 1;
  kiln_reduced_log_vf64(y, n, count);
  KILN_EACH {
    y[i] = kiln_where_vf64(x[i] == 0, kiln_splat_vf64(-INFINITY), y[i]);
    x[i] = kiln_where_vf64(x[i] < 0, kiln_splat_vf64(NAN), kiln_where_vf64(x[i] < INFINITY, y[i], x[i]));
  }
}

/* tanh(x) = expm1(2 x) / (expm1(2 x) + 2). */
KILN_INLINE void kiln_tanh_each_vf64(kiln_vf64 *x, int count) {
  kiln_vf64 q[KILN_ABREAST];
  KILN_EACH q[i] = 2 * kiln_at_most_vf64(kiln_splat_vf64(20), kiln_abs_vf64(x[i]));
  kiln_quarter_expm1_vf64(q, count);
  KILN_EACH x[i] = kiln_unless_tiny_vf64(x[i], kiln_times_sign_vf64(q[i] / (q[i] + 0.5), x[i]));
}

/* erf(x) / x - 1 in powers of x^2, for |x| <= 1. */
static const double kiln_erf_series_f64[] = {
    -7.783071541978582e-10, 1.3712628546197462e-08, -1.6206608295934612e-07, 1.6447154860430853e-06,
    -1.492471250893426e-05, 0.00012055293465187195, -0.0008548325919650351, 0.005223977605729017,
    -0.026866170643026575, 0.11283791670943219, -0.3761263890318347, 0.12837916709551256};
/* erfc(x) exp(x^2) in powers of (x - 2) / (x + 2), for 1 <= x <= 6. */
static const double kiln_erfc_series_f64[] = {
    -1.2664987727079083e-05, -2.6633952324503917e-05, 2.7617290976328258e-05, 0.00017429015637568352,
    4.353721582928429e-05, -0.0009819763855314198, -0.0008471426235147203, 0.00699746177902465,
    0.003732892398587731, -0.07897858101633048, 0.24165819424247262, -0.42718584741395704, 0.25539567631050575};

KILN_INLINE void kiln_erf_each_vf64(kiln_vf64 *x, int count) {
  kiln_vf64 a[KILN_ABREAST], t[KILN_ABREAST], inner[KILN_ABREAST], outer[KILN_ABREAST];
  KILN_EACH a[i] = kiln_at_most_vf64(kiln_splat_vf64(6), kiln_abs_vf64(x[i])), t[i] = (a[i] - 2) / (a[i] + 2);
  KILN_HORNER(f64, outer, t, kiln_erfc_series_f64);
  KILN_EACH t[i] = a[i] * a[i];
  KILN_HORNER(f64, inner, t, kiln_erf_series_f64);
  KILN_EACH t[i] = -t[i];
  kiln_exp_each_vf64(t, count);
  KILN_EACH {
    inner[i] = kiln_fma_vf64(a[i], inner[i], a[i]);
    outer[i] = kiln_fma_vf64(-t[i], outer[i], kiln_splat_vf64(1));
    x[i] = kiln_times_sign_vf64(kiln_where_vf64(a[i] < 1, inner[i], outer[i]), x[i]);
  }
}

KILN_SINGLY(log, f64, double)
KILN_SINGLY(tanh, f64, double)
KILN_SINGLY(erf, f64, double)
