/* The trigonometric functions and their inverses.
   The largest errors, in units in the last place: sin 3, cos 3, tan 4, asin 3, acos 2, atan 2. */

/* In powers of x^2: (sin(x) - x) / x^3 and (cos(x) - 1) / x^2, for |x| <= pi / 4. */
static const float kiln_sin_series_f32[] = {
    -0.00019518408f, 0.00833219f, -0.16666655f};
static const double kiln_sin_series_f64[] = {
    1.589600004619784e-10, -2.505074352845487e-08, 2.755731359108751e-06, -0.00019841269829484602,
    0.008333333333321945, -0.1666666666666663};
static const float kiln_cos_series_f32[] = {
    2.4432338e-05f, -0.001388731f, 0.041666646f, -0.5f};
static const double kiln_cos_series_f64[] = {
    -1.1357850804265233e-11, 2.087568684173151e-09, -2.755731406911434e-07, 2.4801587288437122e-05,
    -0.0013888888888872318, 0.04166666666666659, -0.5};
/* In powers of x^2: (atan(x) - x) / x^3 for |x| <= 1, and (asin(x) - x) / x^3 for |x| <= 1 / 2. */
static const float kiln_atan_series_f32[] = {
    -0.0017704186f, 0.010808231f, -0.030974027f, 0.05774619f, -0.08390611f, 0.10947579f, -0.14263308f, 0.19998454f,
    -0.33333296f};
static const double kiln_atan_series_f64[] = {
    1.3106194819062978e-05, -0.00015096691227748673, 0.0008257741139984883, -0.0028690958592097996,
    0.007165514669847387, -0.013856385857044714, 0.021937452830495575, -0.029864802953788634, 0.03661692747729366,
    -0.042179326042472626, 0.047218377835664356, -0.052533727404148904, 0.058804942151619084, -0.06666398235341969,
    0.07692279100141299, -0.0909090693678928, 0.11111111003070195, -0.14285714282430603, 0.19999999999948692,
    -0.3333333333333305};
static const float kiln_asin_series_f32[] = {
    0.0421625f, 0.024178796f, 0.045471452f, 0.07495277f, 0.16666754f};
static const double kiln_asin_series_f64[] = {
    0.031858337091135246, -0.01614535839714855, 0.01947802207204692, 0.006546235643254022, 0.01216504090064454,
    0.01388585658166974, 0.01735964424884278, 0.02237176181131266, 0.03038195899692208, 0.04464285683105815,
    0.07500000000335101, 0.16666666666665406};

#define KILN_HALF_PI 0x1.921fb54442d18p0
/* Up to here, a count of quarter turns times 33 bits of pi / 2 is exact in a double. libm takes larger angles. */
#define KILN_LARGEST_ANGLE 0x1p20

/* These two give the r in x = n pi / 2 + r with |r| <= pi / 4, and leave n in the low bits of `turns`.
   Near a multiple of pi / 2 most bits cancel, so pi / 2 has far more of them than x. */
KILN_INLINE kiln_vf64 kiln_reduce_angle_vf64(kiln_vf64 x, kiln_vu64 *turns) {
  static const double parts[] = {0x1.921fb544p0, 0x1.0b4611a6p-34, 0x1.3198a2ep-69, 0x1.b839a252049c1p-104};
  const kiln_vf64 shifted = kiln_fma_vf64(x, kiln_splat_vf64(1 / KILN_HALF_PI), kiln_splat_vf64(0x1.8p52));
  KILN_UNROLL(4) for (int k = 0; k < 4; k++) x = kiln_fma_vf64(0x1.8p52 - shifted, kiln_splat_vf64(parts[k]), x);
  *turns = (kiln_vu64)shifted;
  return x;
}

KILN_INLINE kiln_vf32 kiln_reduce_angle_vf32(kiln_vf32 x, kiln_vu32 *turns) {
  kiln_vf64 r[2], n[2];
  kiln_widen(r, x);
  KILN_UNROLL(2) for (int i = 0; i < 2; i++) {
    n[i] = kiln_fma_vf64(r[i], kiln_splat_vf64(1 / KILN_HALF_PI), kiln_splat_vf64(0x1.8p52)) - 0x1.8p52;
    r[i] = kiln_fma_vf64(n[i], kiln_splat_vf64(-0x1.921fb544p0), r[i]);
    r[i] = kiln_fma_vf64(n[i], kiln_splat_vf64(-0x1.0b4611a626331p-34), r[i]);
  }
  *turns = (kiln_vu32)(kiln_narrow(n) + 0x1.8p23f);
  return kiln_narrow(r);
}

#define KILN_WIDTH 32
#include "kiln_trigonometric_real.h"
#undef KILN_WIDTH
#define KILN_WIDTH 64
#include "kiln_trigonometric_real.h"
#undef KILN_WIDTH
