/* Whole quantised layers for microcontrollers: from bytes to bytes in integers, with channels last.

   They read no padded copy of the input. What a step needs is centred, which takes the zero point off, and put
   into a little scratch memory as int16s; there the padding is zeros. So the result may also take the input's
   place, wherever it stays behind what is yet to be read. */

/* A code is (sum + bias) * scale, rounded. `factor` has the scale's mantissa in bits 7 to 30, and below them
   how far the high word of the product is shifted right, less one. */
typedef struct {
  int32_t bias, factor;
} kiln_rescaling;

/* As compiler/passes/layers.py packs it. Pairs are for the height and the width. */
typedef struct {
  int32_t channels, features, groups, taps[2], strides[2], dilations[2];
  int32_t flip, input_zero; /* the input's bytes are unsigned after an exclusive or with `flip` */
  int32_t output_zero, lowest, highest, left_shift;
  kiln_rescaling columns[];
} kiln_layer;

typedef struct {
  int32_t images, height, width, out_height, out_width, top, left;
} kiln_extents;

KILN_INLINE kiln_extents kiln_extents_from(const kiln_arg *arg) {
  return (kiln_extents){(int32_t)arg[0].i, (int32_t)arg[1].i, (int32_t)arg[2].i, (int32_t)arg[3].i,
                        (int32_t)arg[4].i, (int32_t)arg[5].i, (int32_t)arg[6].i};
}

/* Four int16s. */
typedef union __attribute__((may_alias)) {
  int16_t each[4];
  uint32_t pairs[2];
} kiln_quad;

/* The product's high word. */
KILN_INLINE int32_t kiln_multiply_wide(int32_t a, int32_t b, uint32_t *low) {
#if defined(__thumb2__) /* Clang misses the instruction where two products share a factor */
  int32_t high;
  __asm__("smull %0, %1, %2, %3" : "=r"(*low), "=r"(high) : "r"(a), "r"(b));
  return high;
#elif defined(__thumb__) /* the Cortex-M0 has no such instruction, and the library would multiply 64 bits by 64 */
  const int32_t a0 = a & 0xFFFF, a1 = a >> 16, b0 = b & 0xFFFF, b1 = b >> 16;
  const int32_t first = a1 * b0 + (int32_t)((uint32_t)a0 * (uint32_t)b0 >> 16), second = a0 * b1 + (first & 0xFFFF);
  *low = (uint32_t)a * (uint32_t)b;
  return a1 * b1 + (first >> 16) + (second >> 16);
#else
  *low = (uint32_t)a * (uint32_t)b;
  return (int32_t)((int64_t)a * b >> 32);
#endif
}

/* Ties go to the even code. */
KILN_INLINE uint8_t kiln_rescale(const kiln_layer *layer, const kiln_rescaling *column, int32_t sum) {
  const int32_t shifted = (int32_t)((uint32_t)(sum + column->bias) << layer->left_shift);
  uint32_t low;
  const int32_t high = kiln_multiply_wide(shifted, column->factor & ~127, &low);
  const int32_t shift = column->factor & 127, halves = high >> shift;
  int32_t code = (halves + 1) >> 1;
  if (KILN_RARELY(low == 0)) {
    __asm__(""); /* or the compiler does this for every code, to spare the branch */
    if ((halves & 3) == 1 && (uint32_t)halves << shift == (uint32_t)high) code--;
  }
  code += layer->output_zero;
  code = code < layer->lowest ? layer->lowest : code;
  return (uint8_t)(code > layer->highest ? layer->highest : code);
}

KILN_INLINE void kiln_centre_quad(kiln_quad *to, const uint8_t *from, int32_t flip, int32_t zero) {
#ifdef KILN_ARM_DSP
  typedef uint32_t loose __attribute__((aligned(1), may_alias));
  const uint32_t word = *(const loose *)from ^ (uint32_t)flip * 0x1010101u;
  uint32_t even, odd;
  const uint32_t minus = (-(uint32_t)zero & 0xFFFF) * 0x10001u;
  __asm__("uxtab16 %0, %1, %2" : "=r"(even) : "r"(minus), "r"(word));
  __asm__("uxtab16 %0, %1, %2, ror #8" : "=r"(odd) : "r"(minus), "r"(word));
  *to = (kiln_quad){.pairs = {(even & 0xFFFF) | odd << 16, even >> 16 | (odd & 0xFFFF0000)}};
#else
  KILN_UNROLL(4) for (int i = 0; i < 4; i++) to->each[i] = (int16_t)((from[i] ^ flip) - zero);
#endif
}

/* A patch is the terms of one pixel's sums: `count` channels under each tap. Its quads are `rows` apart, so that
   two patches interleave. `top` and `left` place the first tap in the image. */
static KILN_NOINLINE void kiln_gather_patch(kiln_quad *patch, int32_t rows, const uint8_t *image, int32_t top, int32_t left,
                                            int32_t count, const kiln_layer *layer, const kiln_extents *size) {
  const int32_t flip = layer->flip, zero = layer->input_zero;
  int32_t term = 0;
  for (int32_t i = layer->taps[0], y = top; i > 0; i--, y += layer->dilations[0])
    for (int32_t j = layer->taps[1], x = left; j > 0; j--, x += layer->dilations[1]) {
      const int is_inside = (uint32_t)y < (uint32_t)size->height && (uint32_t)x < (uint32_t)size->width;
      const uint8_t *from = is_inside ? image + (y * size->width + x) * layer->channels : NULL;
      if (count % 4) {
        KILN_UNROLL(1) for (int32_t k = 0; k < count; k++) {
          patch->each[term] = (int16_t)(is_inside ? (from[k] ^ flip) - zero : 0);
          if (++term == 4) term = 0, patch += rows;
        }
      } else if (is_inside) {
        KILN_UNROLL(1) for (int32_t k = 0; k < count; k += 4, patch += rows) kiln_centre_quad(patch, from + k, flip, zero);
      } else {
        KILN_UNROLL(1) for (int32_t k = 0; k < count; k += 4, patch += rows) *patch = (kiln_quad){{0}};
      }
    }
  while (term % 4) patch->each[term++] = 0;
}

#define KILN_WIDEN_WEIGHTS "ldr %[odd], [%[w]], #4\n sxtb16 %[even], %[odd]\n sxtb16 %[odd], %[odd], ror #8\n"
#define KILN_ADD_QUAD(sum, row) \
  "smlad %[" #sum "], %[" #row "0], %[even], %[" #sum "]\n smlad %[" #sum "], %[" #row "1], %[odd], %[" #sum "]\n"
#define KILN_DOT_OPERANDS                                                                                  \
  [a] "+&r"(a), [w] "+&r"(w), [s00] "+&r"(s00), [s01] "+&r"(s01), [a0] "=&r"(a0), [a1] "=&r"(a1), [even] "=&r"(even), \
      [odd] "=&r"(odd)

/* The sums of one or two patches by two columns, which is as many as the registers hold. A word of weights has its
   terms in the order 0, 2, 1, 3, since the CPU widens its even bytes or its odd ones. */
KILN_INLINE void kiln_dot_patches(int32_t *sums, const kiln_quad *a, const int8_t *w, int32_t quads, int rows) {
  int32_t s00 = 0, s01 = 0, s10 = 0, s11 = 0;
  const kiln_quad *const end = a + rows * quads;
#if defined(KILN_ARM_DSP) && defined(__thumb2__) /* compilers spill here, and take 28 instructions for these 18 */
  uint32_t a0, a1, b0, b1, even, odd;
  if (rows == 2)
    __asm__("1: ldrd %[a0], %[a1], [%[a]], #8\n ldrd %[b0], %[b1], [%[a]], #8\n" KILN_WIDEN_WEIGHTS
            KILN_ADD_QUAD(s00, a) KILN_ADD_QUAD(s10, b) KILN_WIDEN_WEIGHTS KILN_ADD_QUAD(s01, a) KILN_ADD_QUAD(s11, b)
            "cmp %[a], %[end]\n bne 1b"
            : KILN_DOT_OPERANDS, [s10] "+&r"(s10), [s11] "+&r"(s11), [b0] "=&r"(b0), [b1] "=&r"(b1)
            : [end] "r"(end)
            : "cc", "memory");
  else
    __asm__("1: ldrd %[a0], %[a1], [%[a]], #8\n" KILN_WIDEN_WEIGHTS KILN_ADD_QUAD(s00, a) KILN_WIDEN_WEIGHTS
            KILN_ADD_QUAD(s01, a) "cmp %[a], %[end]\n bne 1b"
            : KILN_DOT_OPERANDS
            : [end] "r"(end)
            : "cc", "memory");
#else
  KILN_UNROLL(1) do {
    KILN_UNROLL(4) for (int i = 0; i < 4; i++) {
      const int32_t w0 = w[i / 2 + i % 2 * 2], w1 = w[4 + i / 2 + i % 2 * 2];
      s00 += a[0].each[i] * w0, s01 += a[0].each[i] * w1;
      if (rows == 2) s10 += a[1].each[i] * w0, s11 += a[1].each[i] * w1;
      __asm__ volatile("" : "+r"(s00), "+r"(s01), "+r"(s10), "+r"(s11) : : "memory"); /* or all loads go first, and spill */
    }
    w += 8, a += rows;
  } while (a != end);
#endif
  sums[0] = s00, sums[1] = s01, sums[2] = s10, sums[3] = s11;
}

#define KILN_MULTIPLY_PATCHES(rows)                                                                              \
  static KILN_NOINLINE void kiln_multiply_##rows(uint8_t *out, const kiln_quad *patches, int32_t quads, const int8_t *w, \
                                                 const kiln_rescaling *column, int32_t count, const kiln_layer *layer) { \
    for (; count > 0; count -= 2, w += 8 * quads, column += 2, out += 2) {                                       \
      int32_t sums[4];                                                                                           \
      kiln_dot_patches(sums, patches, w, quads, rows);                                                           \
      KILN_UNROLL(2) for (int c = 0; c < 2; c++) {                                                               \
        if (c == count) break;                                                                                   \
        const uint8_t first = kiln_rescale(layer, column + c, sums[c]);                                          \
        if (rows == 2) out[layer->features + c] = kiln_rescale(layer, column + c, sums[2 + c]);                  \
        out[c] = first;                                                                                          \
      }                                                                                                          \
    }                                                                                                            \
  }
KILN_MULTIPLY_PATCHES(1)
KILN_MULTIPLY_PATCHES(2)

/* The weights are [groups, pairs of columns, quads of terms, 2, 4], padded with zeros. */
KILN_KERNEL(kiln_dense_layer) {
  uint8_t *out = arg[0].p;
  const uint8_t *in = arg[1].p;
  const kiln_layer *layer = arg[3].p;
  kiln_quad *patches = arg[4].p;
  const kiln_extents size = kiln_extents_from(arg + 5);
  const int32_t channels = layer->channels / layer->groups, columns = layer->features / layer->groups;
  const int32_t quads = (layer->taps[0] * layer->taps[1] * channels + 3) / 4;
  struct { int32_t image, y, x; } next = {0, 0, 0}, at;
  for (int32_t left = size.images * size.out_height * size.out_width, rows; left > 0; left -= rows, next = at) {
    const int8_t *w = arg[2].p;
    rows = left > 1 ? 2 : 1, at = next;
    for (int32_t group = 0; group < layer->groups; group++, w += (columns + 1) / 2 * 8 * quads) {
      at = next;
      KILN_UNROLL(1) for (int32_t row = 0; row < rows; row++) {
        kiln_gather_patch(patches + row, rows, in + at.image * layer->channels + group * channels,
                          at.y * layer->strides[0] - size.top, at.x * layer->strides[1] - size.left, channels, layer, &size);
        if (++at.x == size.out_width) at.x = 0, at.y++;
        if (at.y == size.out_height) at.y = 0, at.image += size.height * size.width;
      }
      const kiln_rescaling *column = layer->columns + group * columns;
      if (rows == 2)
        kiln_multiply_2(out + group * columns, patches, quads, w, column, columns, layer);
      else
        kiln_multiply_1(out + group * columns, patches, quads, w, column, columns, layer);
    }
    out += rows * layer->features;
  }
}

/* A depthwise layer takes four channels at a time, down the image. Its window holds the rows under the taps. */
typedef struct __attribute__((may_alias)) {
  kiln_quad weights;
  int32_t offset; /* in the window, in bytes */
} kiln_tap;

/* `count` channels of a row, or zeros if `from` is NULL. The row's padding stays as it is. */
static KILN_NOINLINE void kiln_fill_row(kiln_quad *to, const uint8_t *from, int32_t pixels, int32_t count,
                                        const kiln_layer *layer) {
  const int32_t flip = layer->flip, zero = layer->input_zero, step = layer->channels;
  if (!from)
    KILN_UNROLL(1) for (int32_t x = 0; x < pixels; x++) to[x] = (kiln_quad){{0}};
  else if (count < 4)
    KILN_UNROLL(1) for (int32_t x = 0; x < pixels; x++)
      KILN_UNROLL(1) for (int32_t i = 0; i < count; i++) to[x].each[i] = (int16_t)((from[x * step + i] ^ flip) - zero);
  else
    KILN_UNROLL(1) for (int32_t x = 0; x < pixels; x++) kiln_centre_quad(to + x, from + x * step, flip, zero);
}

static KILN_NOINLINE void kiln_filter_row(uint8_t *out, const kiln_quad *window, const kiln_tap *taps, int32_t pixels,
                                          const kiln_rescaling *column, int32_t count, const kiln_layer *layer) {
  const kiln_tap *const end = taps + layer->taps[0] * layer->taps[1];
  for (; pixels > 0; pixels--, window += layer->strides[1], out += layer->features) {
    const kiln_tap *tap = taps;
    int32_t sums[4] = {0};
    KILN_UNROLL(1) do {
      const kiln_quad *pixel = (const kiln_quad *)((const char *)window + tap->offset);
#ifdef KILN_ARM_DSP
      KILN_UNROLL(2) for (int i = 0; i < 2; i++) {
        __asm__("smlabb %0, %1, %2, %0" : "+r"(sums[2 * i]) : "r"(pixel->pairs[i]), "r"(tap->weights.pairs[i]));
        __asm__("smlatt %0, %1, %2, %0" : "+r"(sums[2 * i + 1]) : "r"(pixel->pairs[i]), "r"(tap->weights.pairs[i]));
      }
#else
      KILN_UNROLL(4) for (int i = 0; i < 4; i++) sums[i] += pixel->each[i] * tap->weights.each[i];
#endif
    } while (++tap != end);
    KILN_UNROLL(4) for (int i = 0; i < 4; i++) {
      if (i && i == count) break;
      out[i] = kiln_rescale(layer, column + i, sums[i]);
    }
  }
}

/* The weights are [quads of channels, taps, 4], padded with zeros. The scratch memory is the taps, then the window. */
KILN_KERNEL(kiln_depthwise_layer) {
  uint8_t *out = arg[0].p;
  const uint8_t *in = arg[1].p;
  const int8_t *w = arg[2].p;
  const kiln_layer *layer = arg[3].p;
  kiln_tap *taps = arg[4].p;
  const kiln_extents size = kiln_extents_from(arg + 5);
  kiln_quad *window = (kiln_quad *)(taps + layer->taps[0] * layer->taps[1]);
  const int32_t channels = layer->channels, span = (layer->taps[0] - 1) * layer->dilations[0] + 1;
  const int32_t pitch = (int32_t)arg[12].i, kept = span > layer->strides[0] ? span - layer->strides[0] : 0;
  memset(window, 0, (size_t)(span * pitch) * sizeof *window);
  for (int32_t channel = 0; channel < channels; channel += 4) {
    kiln_tap *tap = taps;
    for (int32_t i = 0; i < layer->taps[0]; i++)
      KILN_UNROLL(1) for (int32_t j = 0; j < layer->taps[1]; j++, w += 4)
        *tap++ = (kiln_tap){{{w[0], w[1], w[2], w[3]}}, 8 * (i * layer->dilations[0] * pitch + j * layer->dilations[1])};
    for (int32_t image = 0; image < size.images; image++)
      for (int32_t y = 0; y < size.out_height; y++) {
        const int32_t old = y ? kept : 0;
        KILN_UNROLL(1) for (int32_t i = 0; i < old * pitch; i++) window[i] = window[i + (span - old) * pitch];
        for (int32_t i = old, row = y * layer->strides[0] - size.top + old; i < span; i++, row++) {
          const int is_inside = (uint32_t)row < (uint32_t)size.height;
          const uint8_t *from = is_inside ? in + (image * size.height + row) * size.width * channels + channel : NULL;
          kiln_fill_row(window + i * pitch + size.left, from, size.width, channels - channel, layer);
        }
        kiln_filter_row(out + (image * size.out_height + y) * size.out_width * channels + channel, window, taps,
                        size.out_width, layer->columns + channel, channels - channel, layer);
      }
  }
}
