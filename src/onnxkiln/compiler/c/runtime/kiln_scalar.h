/* Scalar operations that C lacks, or leaves undefined at the edges. */

KILN_INLINE uint64_t kiln_div_u64(uint64_t a, uint64_t b) { return b ? a / b : 0; }
KILN_INLINE uint64_t kiln_mod_u64(uint64_t a, uint64_t b) { return b ? a % b : 0; }
KILN_INLINE uint64_t kiln_fmod_u64(uint64_t a, uint64_t b) { return kiln_mod_u64(a, b); }
KILN_INLINE int64_t kiln_mod_i64(int64_t a, int64_t b) { return kiln_floor_mod(a, b); }
KILN_INLINE int64_t kiln_fmod_i64(int64_t a, int64_t b) { return b == 0 || b == -1 ? 0 : a % b; }
KILN_INLINE int64_t kiln_div_i64(int64_t a, int64_t b) {
  return b == 0 || b == -1 ? (int64_t)((uint64_t)a * (uint64_t)b) : a / b;
}

static uint64_t kiln_pow_u64(uint64_t base, uint64_t exponent) {
  uint64_t result = 1;
  for (; exponent; exponent >>= 1, base *= base)
    if (exponent & 1) result *= base;
  return result;
}

static int64_t kiln_pow_i64(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  return (int64_t)kiln_pow_u64((uint64_t)base, (uint64_t)(exponent < 0 ? exponent & 1 : exponent));
}

#define KILN_REAL_SCALARS(S, T, fmod, copysign)                                  \
  KILN_INLINE T kiln_min_##S(T a, T b) { return a < b || a != a ? a : b; }       \
  KILN_INLINE T kiln_max_##S(T a, T b) { return a > b || a != a ? a : b; }       \
  KILN_INLINE T kiln_mod_##S(T a, T b) {                                         \
    const T rest = fmod(a, b);                                                   \
    return rest == 0 ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest; \
  }
KILN_REAL_SCALARS(f32, float, fmodf, copysignf)
KILN_REAL_SCALARS(f64, double, fmod, copysign)

#define KILN_SATURATE(S, T, lowest, highest, beyond)                                    \
  KILN_INLINE T kiln_saturate_##S(double x) {                                           \
    return x >= beyond ? highest : x > (double)lowest ? (T)x : x == x ? lowest : (T)0; \
  }
KILN_SATURATE(i32, int32_t, INT32_MIN, INT32_MAX, 0x1p31)
KILN_SATURATE(u32, uint32_t, 0u, UINT32_MAX, 0x1p32)
KILN_SATURATE(i64, int64_t, INT64_MIN, INT64_MAX, 0x1p63)
KILN_SATURATE(u64, uint64_t, 0u, UINT64_MAX, 0x1p64)

/* Floats narrower than 32 bits differ in their field widths, and in what their last codes mean. */
enum { KILN_IEEE, KILN_NAN_LAST, KILN_NAN_FOR_MINUS_ZERO, KILN_FINITE, KILN_POWERS };

KILN_INLINE double kiln_power_of_two(int exponent) {
  return (union { uint64_t bits; double value; }){(uint64_t)(exponent + 1023) << 52}.value;
}

KILN_INLINE float kiln_decode(uint32_t code, int exponent_bits, int mantissa_bits, int bias, int style) {
  if (style == KILN_POWERS) return code == 255 ? NAN : (float)kiln_power_of_two((int)code - bias);
  const uint32_t sign = 1u << (exponent_bits + mantissa_bits), one = 1u << mantissa_bits;
  const uint32_t magnitude = code & (sign - 1), exponent = magnitude >> mantissa_bits;
  const uint32_t digits = (magnitude & (one - 1)) | (exponent ? one : 0);
  float value = (float)(digits * kiln_power_of_two((int)(exponent ? exponent : 1) - bias - mantissa_bits));
  if (style == KILN_IEEE && magnitude >= sign - one) value = magnitude == sign - one ? INFINITY : NAN;
  if (style == KILN_NAN_LAST && magnitude == sign - 1) value = NAN;
  if (style == KILN_NAN_FOR_MINUS_ZERO && code == sign) value = NAN;
  return code & sign ? -value : value;
}

/* Round to the nearest code, ties to even. */
KILN_INLINE uint32_t kiln_encode(double x, int exponent_bits, int mantissa_bits, int bias, int style) {
  const uint64_t bits = (union { double value; uint64_t bits; }){x}.bits;
  const int exponent = (int)(bits >> 52 & 2047) - 1023;
  if (style == KILN_POWERS)
    return x > 0 ? (uint32_t)kiln_min(kiln_max(exponent + bias + (int)(bits >> 51 & 1), 0), 255) : 255;
  const uint32_t sign = 1u << (exponent_bits + mantissa_bits), one = 1u << mantissa_bits;
  const uint32_t negative = bits >> 63 ? sign : 0;
  const int scale = (int)kiln_max(exponent, 1 - bias);
  uint32_t code = sign; /* too large for any */
  if (exponent < 256)
    code = (uint32_t)(scale + bias - 1) * one + (uint32_t)rint(fabs(x) * kiln_power_of_two(mantissa_bits - scale));
  if (style == KILN_IEEE) return negative | (x != x ? sign - one / 2 : (uint32_t)kiln_min(code, sign - one));
  if (style == KILN_NAN_FOR_MINUS_ZERO) return code >= sign ? sign : code ? negative | code : 0;
  if (style == KILN_FINITE && x != x) return negative ^ sign;
  return negative | (uint32_t)kiln_min(code, sign - 1);
}
