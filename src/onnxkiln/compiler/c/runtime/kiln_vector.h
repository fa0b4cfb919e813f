/* Vectors of KILN_VECTOR_BYTES, in the notation that GCC and Clang share. On a CPU with narrower
   registers the compiler splits them. A mask has all bits of a lane set, or none. */

#if defined(__AVX2__) && defined(__FMA__) && KILN_VECTOR_BYTES == 32
#define KILN_AVX2 1
#elif defined(__AVX512F__) && KILN_VECTOR_BYTES == 64
#define KILN_AVX512 1
#endif

#define KILN_EACH_LANE(T) for (int lane = 0; lane < (int)(KILN_VECTOR_BYTES / sizeof(T)); lane++)

#define KILN_VECTORS(S, T)                                                                    \
  typedef T kiln_v##S __attribute__((vector_size(KILN_VECTOR_BYTES)));                        \
  typedef T kiln_loose_##S __attribute__((vector_size(KILN_VECTOR_BYTES), aligned(1), may_alias)); \
  KILN_INLINE kiln_v##S kiln_splat_v##S(T x) { return x - (kiln_v##S){0}; }                   \
  KILN_INLINE kiln_v##S kiln_load_v##S(const void *p) { return *(const kiln_loose_##S *)p; }  \
  KILN_INLINE void kiln_store_v##S(void *p, kiln_v##S x) { *(kiln_loose_##S *)p = x; }
KILN_VECTORS(f32, float)
KILN_VECTORS(f64, double)
KILN_VECTORS(u32, uint32_t)
KILN_VECTORS(u64, uint64_t)

KILN_INLINE kiln_vu32 kiln_fma_vu32(kiln_vu32 a, kiln_vu32 b, kiln_vu32 c) { return a * b + c; }
KILN_INLINE kiln_vu64 kiln_fma_vu64(kiln_vu64 a, kiln_vu64 b, kiln_vu64 c) { return a * b + c; }

#define KILN_BY_LANE(name, S, T, function)             \
  KILN_INLINE kiln_v##S kiln_##name##_v##S(kiln_v##S x) { \
    KILN_EACH_LANE(T) x[lane] = function(x[lane]);     \
    return x;                                          \
  }

/* Exchange neighbouring runs of `half` lanes. With AVX-512, GCC does not see that the loop is one shuffle. */
#if defined(KILN_AVX512) && !defined(__clang__)
#define KILN_LANES_f32 (kiln_mf32){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}
#define KILN_LANES_f64 (kiln_mf64){0, 1, 2, 3, 4, 5, 6, 7}
#define KILN_EXCHANGE(S, T, y, x, half) y = __builtin_shuffle(x, KILN_LANES_##S ^ half)
#else
#define KILN_EXCHANGE(S, T, y, x, half) KILN_UNROLL(16) KILN_EACH_LANE(T) y[lane] = x[lane ^ half]
#endif

/* Halving keeps the chain of dependent operations short. */
#define KILN_REDUCE(name, S, T, combine)                                      \
  KILN_INLINE T kiln_reduce_##name##_v##S(kiln_v##S x) {                      \
    KILN_UNROLL(4)                                                            \
    for (int half = KILN_VECTOR_BYTES / sizeof(T) / 2; half > 0; half /= 2) { \
      kiln_v##S other = x;                                                    \
      KILN_EXCHANGE(S, T, other, x, half);                                    \
      x = combine;                                                            \
    }                                                                         \
    return x[0];                                                              \
  }

/* Where one instruction finds a NaN, the steps need not each pass it on. */
#if defined(KILN_AVX512)
#define KILN_HAS_NAN(kind, x) __builtin_ia32_cmp##kind##512_mask(x, x, 3, KILN_ALL_##kind, 4)
#define KILN_ALL_ps 0xFFFF
#define KILN_ALL_pd 0xFF
#elif defined(KILN_AVX2)
#define KILN_HAS_NAN(kind, x) __builtin_ia32_movmsk##kind##256((__typeof__(x))(x != x))
#endif
#ifdef KILN_HAS_NAN
#define KILN_EXTREME(name, limit, S, T, kind)                     \
  KILN_REDUCE(limit, S, T, kiln_##limit##_v##S(other, x))         \
  KILN_INLINE T kiln_reduce_##name##_v##S(kiln_v##S x) {          \
    return KILN_RARELY(KILN_HAS_NAN(kind, x)) ? (T)NAN : kiln_reduce_##limit##_v##S(x); \
  }
#else
#define KILN_EXTREME(name, limit, S, T, kind) KILN_REDUCE(name, S, T, kiln_##name##_v##S(x, other))
#endif

#define KILN_REAL_VECTORS(S, T, f, kind)                                                                \
  /* Not the comparison's own type, which GCC does not let a variable be initialised in. */             \
  typedef __typeof__(((kiln_v##S){0} < (kiln_v##S){0})[0]) kiln_m##S                                    \
      __attribute__((vector_size(KILN_VECTOR_BYTES)));                                                  \
  KILN_INLINE kiln_m##S kiln_truth_v##S(int x) { return kiln_splat_v##S((T)x) != 0; }                   \
  KILN_INLINE kiln_m##S kiln_first_v##S(int64_t count) {                                                \
    kiln_v##S lanes = {0};                                                                              \
    KILN_EACH_LANE(T) lanes[lane] = (T)lane;                                                            \
    return lanes < (T)count;                                                                            \
  }                                                                                                     \
  KILN_INLINE kiln_v##S kiln_where_v##S(kiln_m##S mask, kiln_v##S a, kiln_v##S b) {                     \
    return (kiln_v##S)((mask & (kiln_m##S)a) | (~mask & (kiln_m##S)b));                                 \
  }                                                                                                     \
  /* These two give `limit` or `x`, and `x` if it is NaN. Most CPUs have an instruction for that. */    \
  KILN_INLINE kiln_v##S kiln_at_most_v##S(kiln_v##S limit, kiln_v##S x) {                               \
    return kiln_where_v##S(limit < x, limit, x);                                                        \
  }                                                                                                     \
  KILN_INLINE kiln_v##S kiln_at_least_v##S(kiln_v##S limit, kiln_v##S x) {                              \
    return kiln_where_v##S(limit > x, limit, x);                                                        \
  }                                                                                                     \
  /* A lane of all ones is a NaN. Where `b` is a constant, the test for it folds away. */               \
  KILN_INLINE kiln_v##S kiln_min_v##S(kiln_v##S a, kiln_v##S b) {                                       \
    return (kiln_v##S)((kiln_m##S)kiln_at_most_v##S(b, a) | (b != b));                                  \
  }                                                                                                     \
  KILN_INLINE kiln_v##S kiln_max_v##S(kiln_v##S a, kiln_v##S b) {                                       \
    return (kiln_v##S)((kiln_m##S)kiln_at_least_v##S(b, a) | (b != b));                                 \
  }                                                                                                     \
  KILN_INLINE kiln_v##S kiln_abs_v##S(kiln_v##S x) {                                                    \
    return (kiln_v##S)((kiln_m##S)x & ~(kiln_m##S)kiln_splat_v##S((T)-0.0));                            \
  }                                                                                                     \
  KILN_BY_LANE(sqrt, S, T, sqrt##f)                                                                     \
  KILN_BY_LANE(floor, S, T, floor##f)                                                                   \
  KILN_BY_LANE(ceil, S, T, ceil##f)                                                                     \
  KILN_BY_LANE(rint, S, T, rint##f)                                                                     \
  KILN_REDUCE(add, S, T, x + other)                                                                     \
  KILN_REDUCE(mul, S, T, x * other)                                                                     \
  KILN_EXTREME(min, at_most, S, T, kind)                                                                \
  KILN_EXTREME(max, at_least, S, T, kind)
KILN_REAL_VECTORS(f32, float, f, ps)
KILN_REAL_VECTORS(f64, double, , pd)

/* One block of a long sum is complete: add it to the total that is set aside. The result is what that
   addition rounded away, which the next block starts from (Kahan's summation), or 0 if the total is not finite. */
#define KILN_SET_ASIDE(S, T)                                                          \
  KILN_INLINE T kiln_set_aside_##S(T *total, T block) {                               \
    const T before = *total, after = *total = before + block;                         \
    return after - after == 0 ? block - (after - before) : 0;                         \
  }                                                                                   \
  KILN_INLINE kiln_v##S kiln_set_aside_v##S(void *total, kiln_v##S block) {           \
    const kiln_v##S before = kiln_load_v##S(total), after = before + block;           \
    kiln_store_v##S(total, after);                                                    \
    return (kiln_v##S)((after - after == 0) & (kiln_m##S)(block - (after - before))); \
  }
KILN_SET_ASIDE(f32, float)
KILN_SET_ASIDE(f64, double)

/* A partial load or store touches no memory past `count` elements. A load leaves the other lanes 0. */
#ifdef KILN_AVX512
KILN_INLINE uint16_t kiln_first_bits(int64_t count) {
  return (uint16_t)((1u << (count < 0 ? 0 : count < 16 ? count : 16)) - 1);
}
#define KILN_LOAD_PART(S, T, kind, bits) x = __builtin_ia32_loadu##kind##512_mask(p, x, kiln_first_bits(count))
#define KILN_STORE_PART(T, kind) __builtin_ia32_storeu##kind##512_mask(p, x, kiln_first_bits(count))
#else
#ifdef KILN_AVX2
typedef int kiln_avx_mask32 __attribute__((vector_size(32)));
typedef long long kiln_avx_mask64 __attribute__((vector_size(32)));
#define KILN_LOAD_PART(S, T, kind, bits) \
  x = __builtin_ia32_maskload##kind##256((const kiln_v##S *)p, (kiln_avx_mask##bits)kiln_first_v##S(count))
#else
#define KILN_LOAD_PART(S, T, kind, bits) KILN_UNROLL(16) KILN_EACH_LANE(T) if (lane < count) x[lane] = p[lane]
#endif
#define KILN_STORE_PART(T, kind) KILN_UNROLL(16) KILN_EACH_LANE(T) if (lane < count) p[lane] = x[lane]
#endif
#define KILN_PARTS(S, T, kind, bits)                                     \
  KILN_INLINE kiln_v##S kiln_load_part_v##S(const T *p, int64_t count) { \
    kiln_v##S x = {0};                                                   \
    KILN_LOAD_PART(S, T, kind, bits);                                    \
    return x;                                                            \
  }                                                                      \
  KILN_INLINE void kiln_store_part_v##S(T *p, kiln_v##S x, int64_t count) { KILN_STORE_PART(T, kind); }
KILN_PARTS(f32, float, ps, 32)
KILN_PARTS(f64, double, pd, 64)

/* Lanes of `a` followed by `b`, chosen by constants. */
#ifdef __clang__
#define KILN_SHUFFLE(Indices, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define KILN_SHUFFLE(Indices, a, b, ...) __builtin_shuffle(a, b, (Indices){__VA_ARGS__})
#endif

/* Every second element, for windows with a stride of 2. The second load starts one element early, so that
   it ends at the last one that is wanted. */
#if KILN_VECTOR_BYTES == 16
#define KILN_ALTERNATE 0, 2, 5, 7
#elif KILN_VECTOR_BYTES == 32
#define KILN_ALTERNATE 0, 2, 4, 6, 9, 11, 13, 15
#else
#define KILN_ALTERNATE 0, 2, 4, 6, 8, 10, 12, 14, 17, 19, 21, 23, 25, 27, 29, 31
#endif
KILN_INLINE kiln_vf32 kiln_load_alternate_vf32(const float *p) {
  const int64_t second = KILN_VECTOR_BYTES / 4 - 1;
  return KILN_SHUFFLE(kiln_mf32, kiln_load_vf32(p), kiln_load_vf32(p + second), KILN_ALTERNATE);
}
KILN_INLINE kiln_vf32 kiln_load_alternate_part_vf32(const float *p, int64_t count) {
  const int64_t span = 2 * count - 1, second = span < KILN_VECTOR_BYTES / 4 ? span : KILN_VECTOR_BYTES / 4 - 1;
  const kiln_vf32 a = kiln_load_part_vf32(p, span), b = kiln_load_part_vf32(p + second, span - second);
  return KILN_SHUFFLE(kiln_mf32, a, b, KILN_ALTERNATE);
}

/* Clang fuses within one expression. GCC in ISO mode fuses nothing unless it is told to. */
#if defined(KILN_AVX2) && !defined(__clang__)
#define KILN_FMA(kind, a, b, c) __builtin_ia32_vfmadd##kind##256(a, b, c)
#elif defined(KILN_AVX512) && !defined(__clang__)
#define KILN_FMA(kind, a, b, c) __builtin_ia32_vfmadd##kind##512_mask(a, b, c, -1, 4 /* the current rounding */)
#elif defined(__aarch64__) && KILN_VECTOR_BYTES == 16 && !defined(__clang__)
#define KILN_FMA_ps __builtin_aarch64_fmav4sf
#define KILN_FMA_pd __builtin_aarch64_fmav2df
#define KILN_FMA(kind, a, b, c) KILN_FMA_##kind(a, b, c)
#else
#define KILN_FMA(kind, a, b, c) (a * b + c)
#endif
KILN_INLINE kiln_vf32 kiln_fma_vf32(kiln_vf32 a, kiln_vf32 b, kiln_vf32 c) { return KILN_FMA(ps, a, b, c); }
KILN_INLINE kiln_vf64 kiln_fma_vf64(kiln_vf64 a, kiln_vf64 b, kiln_vf64 c) { return KILN_FMA(pd, a, b, c); }
