/* fmod and mod on vectors. They give exactly what libm's fmod and the scalar kiln_mod do. */

static KILN_NOINLINE void kiln_fmod_by_lane(kiln_vf64 *a, const kiln_vf64 *b) {
  KILN_EACH_LANE(double) (*a)[lane] = fmod((*a)[lane], (*b)[lane]);
}

/* A quotient of 24 bits times either half of the divisor is exact, and so are the differences.
   libm takes larger quotients, and operands near overflow. */
KILN_INLINE kiln_vf64 kiln_fmod_vf64(kiln_vf64 x, kiln_vf64 y) {
  const kiln_vf64 a = kiln_abs_vf64(x), b = kiln_abs_vf64(y), quotient = a / b;
  if (KILN_RARELY(kiln_any_vf64((quotient >= 0x1p24) | (a + b >= 0x1p1020)))) {
    kiln_vf64 result = x, divisor = y; /* copies, so that x and y can stay in registers */
    kiln_fmod_by_lane(&result, &divisor);
    return result;
  }
  const kiln_vf64 nearest = quotient + 0x1p52 - 0x1p52, head = kiln_leading_bits(b, 26);
  const kiln_vf64 rest = a - nearest * head - nearest * (b - head);
  return kiln_times_sign_vf64(kiln_abs_vf64(rest + kiln_only_vf64(rest < 0, b)), x);
}

KILN_INLINE kiln_vf32 kiln_fmod_vf32(kiln_vf32 x, kiln_vf32 y) {
  kiln_vf64 a[2], b[2];
  kiln_widen(a, x), kiln_widen(b, y);
  a[0] = kiln_fmod_vf64(a[0], b[0]), a[1] = kiln_fmod_vf64(a[1], b[1]);
  return kiln_narrow(a);
}

#define KILN_MOD(S)                                                                    \
  KILN_INLINE kiln_v##S kiln_mod_v##S(kiln_v##S a, kiln_v##S b) {                      \
    const kiln_v##S rest = kiln_fmod_v##S(a, b), zero = {0};                           \
    const kiln_v##S wrapped = kiln_where_v##S((rest < 0) ^ (b < 0), rest + b, rest);   \
    return kiln_where_v##S(rest == 0, kiln_times_sign_v##S(zero, b), wrapped);         \
  }
KILN_MOD(f32)
KILN_MOD(f64)
