/* Weights that are narrower than float32, as products expand them. */

typedef uint16_t kiln_half_lanes __attribute__((vector_size(KILN_VECTOR_BYTES / 2), aligned(1), may_alias));

KILN_INLINE kiln_vf32 kiln_expand_float32(const void *p) { return kiln_load_vf32(p); }

KILN_INLINE kiln_vf32 kiln_expand_bfloat16(const void *p) {
  return (kiln_vf32)((kiln_vu32)kiln_load_u16_lanes(p) << 16);
}

KILN_INLINE kiln_vf32 kiln_expand_float16(const void *p) {
  kiln_vf32 x;
#if defined(KILN_AVX512) || (defined(KILN_AVX2) && defined(__F16C__))
  __asm__("vcvtph2ps %1, %0" : "=v"(x) : "m"(*(const kiln_half_lanes *)p));
#elif defined(__aarch64__) && KILN_VECTOR_BYTES == 16
  __asm__("fcvtl %0.4s, %1.4h" : "=w"(x) : "w"(*(const kiln_half_lanes *)p));
#else
  const kiln_vi32 code = kiln_load_u16_lanes(p), size = code & 0x7FFF;
  const kiln_vi32 normal = (size << 13) + (112 << 23) + ((size >= 0x7C00) & (112 << 23));
  x = kiln_where_vf32(size < 0x400, __builtin_convertvector(size, kiln_vf32) * 0x1p-24f, (kiln_vf32)normal);
  x = (kiln_vf32)((kiln_vu32)x | (kiln_vu32)(code & 0x8000) << 16);
#endif
  return x;
}

KILN_INLINE kiln_vf32 kiln_expand_int8(const void *p) {
  return __builtin_convertvector(kiln_load_i8_lanes(p), kiln_vf32);
}

/* One code of each lane's word, as `(code - zero) * scale`. */
KILN_INLINE kiln_vf32 kiln_expand_code(kiln_vu32 words, int shift, int bits, kiln_vi32 zero, kiln_vf32 scale) {
  return __builtin_convertvector((kiln_vi32)(words >> shift & ((1u << bits) - 1)) - zero, kiln_vf32) * scale;
}

/* A stretch of a product's depth. Its first rows leave the weights expanded, for the others to read. */
typedef struct {
  int64_t panel, pitch; /* as in kiln_product */
  int64_t at, steps;    /* where it starts in a row of the left operand, and its length */
  int adds;             /* whether the sums hold those of earlier chunks */
  float *expanded;
  uintptr_t ahead, pace; /* where the next chunk is fetched from meanwhile, and how many bytes at a step */
} kiln_chunk;

/* Groups of four codes, times four int8s. With codes of at most 4 bits, 8 such steps add up in 16 bits. */
KILN_INLINE kiln_vu32 kiln_fma_codes(kiln_vu32 codes, kiln_vu32 x, kiln_vu32 partial) {
#if defined(KILN_VNNI) || defined(KILN_FULL_RANGE_BYTES)
  return kiln_fma_u8_groups(codes, x, partial);
#elif defined(KILN_PAIRS)
  typedef char bytes __attribute__((vector_size(KILN_VECTOR_BYTES)));
  partial = (kiln_vu32)((kiln_halves)partial + (kiln_halves)KILN_PAIRS(pmaddubsw)((bytes)codes, (bytes)x));
  __asm__("" : "+v"(partial)); /* or the compiler regroups the additions, and runs out of registers */
  return partial;
#else
  return kiln_fma_i8_groups(codes, x, partial);
#endif
}

/* Add one record's products to a sum. `tail` has the record's scale and the sum of its codes. */
KILN_INLINE kiln_vf32 kiln_add_record(kiln_vf32 sum, kiln_vu32 partial, const int8_t *tail, kiln_vf32 zero,
                                      kiln_vf32 scale) {
#if defined(KILN_PAIRS) && !defined(KILN_VNNI) && !defined(KILN_FULL_RANGE_BYTES)
  partial = (kiln_vu32)KILN_PAIRS(pmaddwd)((kiln_halves)partial, (kiln_halves)kiln_splat_vu32(0x10001));
#endif
  const kiln_vf32 products = __builtin_convertvector((kiln_vi32)partial, kiln_vf32);
  const kiln_vf32 centred = kiln_fma_vf32(-zero, (kiln_vf32)kiln_splat_group(tail + 4), products);
  return kiln_fma_vf32(centred, scale * (kiln_vf32)kiln_splat_group(tail), sum);
}

/* A task is a row of records. */
#define KILN_RECORDS(length)                                                              \
  KILN_KERNEL(kiln_records_of##length) {                                                  \
    const int64_t count = arg[3].i, sharing = arg[4].i;                                   \
    int8_t *restrict out = (int8_t *)arg[0].p + first * count * (length + 8);             \
    const int8_t *restrict codes = (const int8_t *)arg[1].p + first * count * length;     \
    const float *scale = (const float *)arg[2].p + first * count / sharing;               \
    for (int64_t left = (last - first) * count; left > 0; scale++)                        \
      for (int64_t i = 0; i < sharing; i++, left--, codes += length, out += length + 8) { \
        int sum = -128 * length;                                                          \
        for (int k = 0; k < length; k++) sum += (uint8_t)codes[k] ^ 128;                  \
        memcpy(out, codes, length);                                                       \
        memcpy(out + length, (const float[]){*scale, (float)sum}, 8);                     \
      }                                                                                   \
  }
KILN_RECORDS(16)
KILN_RECORDS(32)
