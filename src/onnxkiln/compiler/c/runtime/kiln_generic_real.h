/* The part of kiln_generic.h that depends on KILN_WIDTH. */

/* x where the mask is set, and 0 elsewhere. */
KILN_INLINE KILN_REALS KILN_V(only)(KILN_MASK mask, KILN_REALS x) { return (KILN_REALS)(mask & (KILN_MASK)x); }

/* x times the sign of `by`, which may be a zero. */
KILN_INLINE KILN_REALS KILN_V(times_sign)(KILN_REALS x, KILN_REALS by) {
  return (KILN_REALS)((KILN_BITS)x ^ ((KILN_BITS)by & (KILN_BITS)KILN_ALL(-0.0)));
}

KILN_INLINE int KILN_V(any)(KILN_MASK mask) {
#ifdef KILN_AVX2
  return __builtin_ia32_movmskps256((kiln_vf32)mask) != 0;
#else
  uint64_t found = 0;
  KILN_UNROLL(8) KILN_EACH_LANE(uint64_t) found |= ((kiln_vu64)mask)[lane];
  return found != 0;
#endif
}

/* For a positive normal x = 2^n m, with sqrt(1/2) <= m < sqrt(2): n, and what it adds to the bits of m. */
KILN_INLINE KILN_BITS KILN_V(exponent)(KILN_REALS x, KILN_REALS *n) {
  const KILN_BITS carry = (KILN_BITS)KILN_ALL(1) - (KILN_BITS)KILN_ALL(0.7071067811865476);
  const KILN_BITS biased = ((KILN_BITS)x + carry) >> KILN_MANTISSA_BITS;
  *n = (KILN_REALS)(biased | (KILN_BITS)KILN_ALL(KILN_ROUNDER)) - KILN_ALL(KILN_ROUNDER + KILN_BIAS);
  return (biased - KILN_BIAS) << KILN_MANTISSA_BITS;
}
