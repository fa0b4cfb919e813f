/* Integers of up to 32 bits beside vectors of floats: each is held in a lane of int32. */

typedef int32_t kiln_vi32 __attribute__((vector_size(KILN_VECTOR_BYTES)));

#define KILN_INTEGER_LANES(S, T)                                                                             \
  typedef T kiln_packed_##S __attribute__((vector_size(KILN_VECTOR_BYTES / 4 * sizeof(T)), aligned(1), may_alias)); \
  KILN_INLINE kiln_vi32 kiln_splat_##S##_lanes(T x) { return (kiln_vi32){0} + (int32_t)x; }                  \
  KILN_INLINE kiln_vi32 kiln_wrap_##S##_lanes(kiln_vi32 x) {                                                 \
    const int spare = 32 - 8 * sizeof(T);                                                                    \
    const kiln_vu32 high = (kiln_vu32)x << spare;                                                            \
    return (T)-1 < 0 ? (kiln_vi32)high >> spare : (kiln_vi32)(high >> spare);                                \
  }                                                                                                          \
  KILN_INLINE kiln_vi32 kiln_load_##S##_lanes(const T *p) {                                                  \
    return __builtin_convertvector(*(const kiln_packed_##S *)p, kiln_vi32);                                  \
  }                                                                                                          \
  KILN_INLINE void kiln_store_##S##_lanes(T *p, kiln_vi32 x) {                                               \
    *(kiln_packed_##S *)p = __builtin_convertvector(x, kiln_packed_##S);                                     \
  }                                                                                                          \
  KILN_INLINE kiln_vi32 kiln_load_part_##S##_lanes(const T *p, int64_t count) {                              \
    kiln_vi32 x = {0};                                                                                       \
    KILN_EACH_LANE(int32_t) if (lane < count) x[lane] = p[lane];                                             \
    return x;                                                                                                \
  }                                                                                                          \
  KILN_INLINE void kiln_store_part_##S##_lanes(T *p, kiln_vi32 x, int64_t count) {                           \
    KILN_EACH_LANE(int32_t) if (lane < count) p[lane] = (T)x[lane];                                          \
  }
KILN_INTEGER_LANES(i8, int8_t)
KILN_INTEGER_LANES(u8, uint8_t)
KILN_INTEGER_LANES(i16, int16_t)
KILN_INTEGER_LANES(u16, uint16_t)
KILN_INTEGER_LANES(i32, int32_t)

/* As kiln_saturate_i32. The largest float below 2^31 is 127 short of INT32_MAX. */
KILN_INLINE kiln_vi32 kiln_saturate_lanes(kiln_vf32 x) {
  const kiln_vf32 inside = kiln_clamp_vf32((kiln_vf32)((kiln_mf32)x & (x == x)), -0x1p31f, 0x1p31f - 128);
  return __builtin_convertvector(inside, kiln_vi32) | ((kiln_vi32)(x >= 0x1p31f) & 127);
}

/* Adding 1.5 * 2^23 rounds, and leaves the integer in the low bits. NaN gives the lowest code. */
KILN_INLINE kiln_vi32 kiln_quantize_lanes(kiln_vf32 steps, kiln_vi32 zero, int32_t lowest, int32_t highest) {
  const kiln_vf32 low = __builtin_convertvector(lowest - zero, kiln_vf32);
  const kiln_vf32 high = __builtin_convertvector(highest - zero, kiln_vf32);
  steps = kiln_where_vf32(steps > low, steps, low);
  return (kiln_vi32)(kiln_where_vf32(steps < high, steps, high) + 0x1.8p23f) + (zero - 0x4B400000);
}

KILN_INLINE int32_t kiln_quantize(float steps, int32_t zero, int32_t lowest, int32_t highest) {
  const float low = (float)(lowest - zero), high = (float)(highest - zero);
  steps = steps > low ? steps < high ? steps : high : low;
#ifdef __arm__ /* where rintf is mostly a call */
  return (int32_t)kiln_bits_of(steps + 0x1.8p23f) + (zero - 0x4B400000);
#else
  return (int32_t)rintf(steps) + zero;
#endif
}

KILN_INLINE kiln_vi32 kiln_where_lanes(kiln_vi32 mask, kiln_vi32 a, kiln_vi32 b) { return (mask & a) | (~mask & b); }

/* In matrix products a lane holds a group: two int16s, or four bytes. Their products go to its sum. */
KILN_INLINE kiln_vu32 kiln_splat_group(const void *p) {
  uint32_t group;
  __builtin_memcpy(&group, p, sizeof group);
  return kiln_splat_vu32(group);
}

#if defined(__AVX512VNNI__) && KILN_VECTOR_BYTES == 64
#define KILN_VNNI(instruction) __asm__(instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#elif defined(__AVXVNNI__) && KILN_VECTOR_BYTES == 32
#define KILN_VNNI(instruction) __asm__("%{vex%} " instruction " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif

/* Instructions that add the products of neighbours: pmaddwd for int16s, and pmaddubsw for bytes. */
#if defined(KILN_AVX2)
#define KILN_PAIRS(instruction) __builtin_ia32_##instruction##256
#elif defined(__AVX512BW__) && defined(__clang__) && KILN_VECTOR_BYTES == 64
#define KILN_PAIRS(instruction) __builtin_ia32_##instruction##512
#endif

/* Arm's DSP instructions take a general register as two int16s. */
#if defined(__arm__) && defined(__ARM_FEATURE_SIMD32) && !defined(__ARM_NEON)
#define KILN_ARM_DSP 1
KILN_INLINE uint32_t kiln_sxtb16(uint32_t x) {
  __asm__("sxtb16 %0, %1" : "=r"(x) : "r"(x));
  return x;
}
KILN_INLINE uint32_t kiln_sxtb16_odd(uint32_t x) {
  __asm__("sxtb16 %0, %1, ror #8" : "=r"(x) : "r"(x));
  return x;
}
KILN_INLINE int32_t kiln_smlad(uint32_t a, uint32_t b, int32_t sum) {
  __asm__("smlad %0, %1, %2, %0" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}
#endif

typedef short kiln_halves __attribute__((vector_size(KILN_VECTOR_BYTES)));

/* Weights stay bytes in memory, even where the products are of int16s. */
KILN_INLINE kiln_vu32 kiln_load_byte_pairs(const int8_t *p) {
  typedef int8_t pairs __attribute__((vector_size(KILN_VECTOR_BYTES / 2), aligned(1), may_alias));
  return (kiln_vu32)__builtin_convertvector(*(const pairs *)p, kiln_halves);
}

KILN_INLINE kiln_vu32 kiln_fma_i16_groups(kiln_vu32 a, kiln_vu32 b, kiln_vu32 sum) {
#if defined(KILN_VNNI)
  KILN_VNNI("vpdpwssd");
  return sum;
#elif defined(KILN_PAIRS)
  sum += (kiln_vu32)KILN_PAIRS(pmaddwd)((kiln_halves)a, (kiln_halves)b);
  __asm__("" : "+v"(sum)); /* or the compiler regroups the additions, and runs out of registers */
  return sum;
#elif defined(KILN_ARM_DSP)
  KILN_UNROLL(16) KILN_EACH_LANE(int32_t) sum[lane] = (uint32_t)kiln_smlad(a[lane], b[lane], (int32_t)sum[lane]);
  return sum;
#elif defined(__wasm_simd128__) && KILN_VECTOR_BYTES == 16
  return sum + (kiln_vu32)__builtin_wasm_dot_s_i32x4_i16x8((kiln_halves)a, (kiln_halves)b);
#else
  const kiln_vi32 x = (kiln_vi32)a, y = (kiln_vi32)b;
  return sum + (kiln_vu32)(kiln_wrap_i16_lanes(x) * kiln_wrap_i16_lanes(y)) + (kiln_vu32)((x >> 16) * (y >> 16));
#endif
}

/* A group's even or odd signed bytes, as int16s. */
#ifdef KILN_ARM_DSP
KILN_INLINE kiln_vu32 kiln_odd_bytes(kiln_vu32 x) {
  KILN_UNROLL(16) KILN_EACH_LANE(int32_t) x[lane] = kiln_sxtb16_odd(x[lane]);
  return x;
}
KILN_INLINE kiln_vu32 kiln_even_bytes(kiln_vu32 x) {
  KILN_UNROLL(16) KILN_EACH_LANE(int32_t) x[lane] = kiln_sxtb16(x[lane]);
  return x;
}
#else
KILN_INLINE kiln_vu32 kiln_odd_bytes(kiln_vu32 x) { return (kiln_vu32)((kiln_halves)x >> 8); }
KILN_INLINE kiln_vu32 kiln_even_bytes(kiln_vu32 x) { return kiln_odd_bytes(x << 8); }
#endif

/* Unsigned bytes by signed ones. Unless they are of full range, a pair's sum is known to fit in 16 bits. */
KILN_INLINE kiln_vu32 kiln_fma_u8_groups(kiln_vu32 a, kiln_vu32 b, kiln_vu32 sum) {
#if defined(KILN_VNNI)
  KILN_VNNI("vpdpbusd");
  return sum;
#elif defined(KILN_PAIRS) && !defined(KILN_FULL_RANGE_BYTES)
  typedef char bytes __attribute__((vector_size(KILN_VECTOR_BYTES)));
  const kiln_vu32 pairs = (kiln_vu32)KILN_PAIRS(pmaddubsw)((bytes)a, (bytes)b);
  return kiln_fma_i16_groups(pairs, kiln_splat_vu32(0x10001), sum);
#else
  sum = kiln_fma_i16_groups(a & 0xFF00FFu, kiln_even_bytes(b), sum);
  return kiln_fma_i16_groups(a >> 8 & 0xFF00FFu, kiln_odd_bytes(b), sum);
#endif
}

KILN_INLINE kiln_vu32 kiln_fma_i8_groups(kiln_vu32 a, kiln_vu32 b, kiln_vu32 sum) {
#if defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD) && KILN_VECTOR_BYTES == 16
  __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
#else
  sum = kiln_fma_i16_groups(kiln_even_bytes(a), kiln_even_bytes(b), sum);
  return kiln_fma_i16_groups(kiln_odd_bytes(a), kiln_odd_bytes(b), sum);
#endif
}
