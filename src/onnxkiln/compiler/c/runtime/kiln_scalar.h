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

KILN_INLINE float kiln_from_bits(uint32_t bits) { return (union { uint32_t bits; float value; }){bits}.value; }
KILN_INLINE uint32_t kiln_bits_of(float x) { return (union { float value; uint32_t bits; }){x}.bits; }

/* Elsewhere a conversion of _Float16 may be a call to a library. */
#if defined(__FLT16_MANT_DIG__) && (defined(__F16C__) || defined(__aarch64__))
#define KILN_HALF_INSTRUCTIONS 1
__extension__ typedef union { uint16_t code; _Float16 value; } kiln_half;
#endif

/* These two keep to 32 bits and have no branches, so that a loop over lanes can become vector instructions. */
KILN_INLINE float kiln_decode(uint32_t code, int exponent_bits, int mantissa_bits, int bias, int style) {
#ifdef KILN_HALF_INSTRUCTIONS
  if (mantissa_bits == 10) return (float)(kiln_half){.code = (uint16_t)code}.value;
#endif
  if (style == KILN_POWERS) return code == 255 ? NAN : kiln_from_bits(code ? code << 23 : 1u << 22);
  if (exponent_bits == 8) return kiln_from_bits(code << (23 - mantissa_bits));
  const uint32_t sign = 1u << (exponent_bits + mantissa_bits), one = 1u << mantissa_bits;
  const uint32_t magnitude = code & (sign - 1), nan = 0x7FC00000;
  const float subnormal = (float)(int32_t)magnitude * kiln_from_bits((uint32_t)(128 - bias - mantissa_bits) << 23);
  uint32_t bits = (magnitude << (23 - mantissa_bits)) + ((uint32_t)(127 - bias) << 23);
  bits = magnitude < one ? kiln_bits_of(subnormal) : bits;
  if (style == KILN_IEEE) bits = magnitude > sign - one ? nan : magnitude == sign - one ? 0x7F800000 : bits;
  if (style == KILN_NAN_LAST) bits = magnitude == sign - 1 ? nan : bits;
  if (style == KILN_NAN_FOR_MINUS_ZERO) bits = code == sign ? nan : bits;
  return kiln_from_bits(bits | (code & sign) << (31 - exponent_bits - mantissa_bits));
}

/* Round to the nearest code, ties to even. */
KILN_INLINE uint32_t kiln_encode_f32(float x, int exponent_bits, int mantissa_bits, int bias, int style) {
#ifdef KILN_HALF_INSTRUCTIONS
  if (mantissa_bits == 10) return (kiln_half){.value = x}.code;
#endif
  if (style == KILN_POWERS) {
    const uint64_t wide = (union { double value; uint64_t bits; }){x}.bits;
    return x > 0 ? (uint32_t)kiln_min(kiln_max((int)(wide >> 52) - 1023 + bias + (int)(wide >> 51 & 1), 0), 255) : 255;
  }
  const int dropped = 23 - mantissa_bits;
  const uint32_t sign = 1u << (exponent_bits + mantissa_bits), one = 1u << mantissa_bits;
  const uint32_t bits = kiln_bits_of(x) & 0x7FFFFFFF, negative = (kiln_bits_of(x) >> 31) * sign;
  uint32_t code = (bits - ((uint32_t)(127 - bias) << 23) + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
  if (exponent_bits < 8) { /* adding a power of two whose last bit is the smallest subnormal does the rounding */
    const uint32_t power = (uint32_t)(128 - bias + dropped) << 23;
    const uint32_t subnormal = kiln_bits_of(kiln_from_bits(bits) + kiln_from_bits(power)) - power;
    code = bits < (uint32_t)(128 - bias) << 23 ? subnormal : code;
  }
  if (style == KILN_IEEE) return negative | (x != x ? sign - one / 2 : code < sign - one ? code : sign - one);
  if (style == KILN_NAN_FOR_MINUS_ZERO) return code >= sign ? sign : code ? negative | code : 0;
  if (style == KILN_FINITE && x != x) return negative ^ sign;
  return negative | (code < sign - 1 ? code : sign - 1);
}

/* A float that rounds to any narrower one as the double would. The nearest float may be a tie. */
KILN_INLINE float kiln_rounded_to_odd(double x) {
  const float nearest = (float)x;
  return kiln_from_bits((kiln_bits_of(nearest) - (fabs((double)nearest) > fabs(x))) | ((double)nearest != x));
}

#define kiln_encode(x, ...) kiln_encode_f32(sizeof(x) == sizeof(float) ? (float)(x) : kiln_rounded_to_odd(x), __VA_ARGS__)
