/* The part of kiln_fourier.h that depends on the type KILN_FOURIER_REAL. KILN_FOURIER gives each name that
 * type's suffix. The tables hold complex numbers as pairs. */

#define KILN_R KILN_FOURIER_REAL
#define KILN_V KILN_FOURIER(v)

/* The DFT of `radix` vectors, in place. Root j of that length is at `roots + j * spacing`. */
KILN_INLINE void KILN_FOURIER(butterfly_)(int radix, KILN_V *re, KILN_V *im, const KILN_R *roots, int64_t spacing) {
  if (radix == 2) {
    const KILN_V r = re[0] - re[1], i = im[0] - im[1];
    re[0] += re[1], im[0] += im[1], re[1] = r, im[1] = i;
  } else if (radix == 4) {
    const KILN_V ar = re[0] + re[2], ai = im[0] + im[2], br = re[0] - re[2], bi = im[0] - im[2];
    const KILN_V cr = re[1] + re[3], ci = im[1] + im[3], dr = re[1] - re[3], di = im[1] - im[3];
    re[0] = ar + cr, im[0] = ai + ci, re[1] = br + di, im[1] = bi - dr;
    re[2] = ar - cr, im[2] = ai - ci, re[3] = br - di, im[3] = bi + dr;
  } else { /* Samples j and radix - j meet conjugate roots, and so do those two bins. */
    enum { HALF = KILN_LARGEST_RADIX / 2 };
    KILN_V sum_re[HALF], sum_im[HALF], gap_re[HALF], gap_im[HALF];
    const KILN_V first_re = re[0], first_im = im[0];
    KILN_UNROLL(2) for (int j = 0; j < radix / 2; j++) {
      sum_re[j] = re[j + 1] + re[radix - 1 - j], gap_re[j] = re[j + 1] - re[radix - 1 - j];
      sum_im[j] = im[j + 1] + im[radix - 1 - j], gap_im[j] = im[j + 1] - im[radix - 1 - j];
      re[0] += sum_re[j], im[0] += sum_im[j];
    }
    KILN_UNROLL(2) for (int k = 1; k <= radix / 2; k++) {
      KILN_V even_re = first_re, even_im = first_im, odd_re = {0}, odd_im = {0};
      int power = 0;
      KILN_UNROLL(2) for (int j = 0; j < radix / 2; j++) {
        power += power + k < radix ? k : k - radix;
        const KILN_R c = roots[power * spacing], s = roots[power * spacing + 1];
        even_re += sum_re[j] * c, even_im += sum_im[j] * c;
        odd_re += gap_re[j] * s, odd_im += gap_im[j] * s;
      }
      re[k] = even_re - odd_im, im[k] = even_im + odd_re;
      re[radix - k] = even_re + odd_im, im[radix - k] = even_im - odd_re;
    }
  }
}

/* Splits `run` interleaved transforms of length `radix * count` into `radix * run` of length `count`. The
 * earlier passes took the factor `done`. A run that is shorter than a vector is stored with lanes to spare,
 * which the next store overwrites. A longer one ends with a vector that overlaps the one before. */
KILN_INLINE void KILN_FOURIER(pass_)(int radix, KILN_R *restrict to, const KILN_R *restrict from, int64_t pitch,
                                     int64_t count, int64_t run, const KILN_R *roots, int64_t done) {
  const int64_t lanes = KILN_VECTOR_BYTES / sizeof(KILN_R), final = run > lanes ? run - lanes : 0;
  for (int64_t p = 0; p < count; p++)
    for (int64_t next = 0; next < run; next += lanes) {
      const int64_t q = next < final ? next : final;
      KILN_V re[KILN_LARGEST_RADIX], im[KILN_LARGEST_RADIX];
      const KILN_R *in = from + p * run + q;
      KILN_R *out = to + p * radix * run + q;
      re[0] = KILN_FOURIER(load_v)(in), im[0] = KILN_FOURIER(load_v)(in + pitch);
      KILN_UNROLL(4) for (int j = 1; j < radix; j++) {
        re[j] = KILN_FOURIER(load_v)(in + j * count * run);
        im[j] = KILN_FOURIER(load_v)(in + j * count * run + pitch);
      }
      KILN_FOURIER(butterfly_)(radix, re, im, roots, 2 * count * done);
      KILN_FOURIER(store_v)(out, re[0]), KILN_FOURIER(store_v)(out + pitch, im[0]);
      KILN_UNROLL(4) for (int k = 1; k < radix; k++) {
        const KILN_R c = roots[2 * k * p * done], s = roots[2 * k * p * done + 1];
        KILN_FOURIER(store_v)(out + k * run, re[k] * c - im[k] * s);
        KILN_FOURIER(store_v)(out + k * run + pitch, re[k] * s + im[k] * c);
      }
    }
}

/* Transforms `width` interleaved frames of length m. The result is in `x` or in `spare`, and is returned. */
KILN_FUNCTION KILN_R *KILN_FOURIER(passes_)(KILN_R *x, KILN_R *spare, int64_t pitch, int64_t m, int64_t width,
                                            const KILN_R *roots) {
  /* What the spare lanes read must not be subnormal, which is slow. */
  for (int i = 0; i < KILN_FOURIER_SLACK; i++)
    x[m * width + i] = x[pitch + m * width + i] = spare[m * width + i] = spare[pitch + m * width + i] = 0;
  for (int64_t done = 1, count = m; count > 1;) {
    const int radix = kiln_radix(count);
    count /= radix;
    switch (radix) {
      case 2: KILN_FOURIER(pass_)(2, spare, x, pitch, count, done * width, roots, done); break;
      case 3: KILN_FOURIER(pass_)(3, spare, x, pitch, count, done * width, roots, done); break;
      case 4: KILN_FOURIER(pass_)(4, spare, x, pitch, count, done * width, roots, done); break;
      case 5: KILN_FOURIER(pass_)(5, spare, x, pitch, count, done * width, roots, done); break;
      default: KILN_FOURIER(pass_)(radix, spare, x, pitch, count, done * width, roots, done);
    }
    KILN_R *const result = spare;
    spare = x, x = result, done *= radix;
  }
  return x;
}

/* Multiplies sample i of each frame by entry i of the table. */
KILN_FUNCTION void KILN_FOURIER(modulate_)(KILN_R *x, int64_t pitch, int64_t length, int64_t width,
                                           const KILN_R *table, int conjugate) {
  const KILN_R sign = conjugate ? -1 : 1;
  for (int64_t i = 0; i < length; i++) {
    const KILN_R c = table[2 * i], s = table[2 * i + 1];
    for (KILN_R *const end = x + width; x < end; x++) {
      const KILN_R re = x[0], im = x[pitch] * sign;
      x[0] = re * c - im * s, x[pitch] = re * s + im * c;
    }
  }
}

/* The m roots of unity and, for a convolution, the chirp of n and the m conjugate bins of its filter. */
KILN_KERNEL(KILN_FOURIER(fourier_tables_)) {
  KILN_R *const roots = arg[0].p, *const x = arg[1].p;
  const int64_t n = arg[2].i, m = kiln_passes_length(n), pitch = m + KILN_FOURIER_SLACK;
  kiln_root fine[KILN_FINE_ROOTS];
  for (int64_t k = 0; k < KILN_FINE_ROOTS && 2 * k <= m; k++) fine[k] = kiln_unit_root(k, m);
  for (int64_t start = 0; 2 * start <= m; start += KILN_FINE_ROOTS) {
    const kiln_root a = kiln_unit_root(start, m);
    for (int64_t k = start; k < start + KILN_FINE_ROOTS && 2 * k <= m; k++) {
      const kiln_root b = fine[k - start];
      roots[2 * k] = (KILN_R)(a.re * b.re - a.im * b.im), roots[2 * k + 1] = (KILN_R)(a.re * b.im + a.im * b.re);
    }
  }
  for (int64_t k = m / 2 + 1; k < m; k++) roots[2 * k] = roots[2 * (m - k)], roots[2 * k + 1] = -roots[2 * (m - k) + 1];
  if (m == n) return;

  KILN_R *const chirp = roots + 2 * m, *const filter = chirp + 2 * n;
  memset(x, 0, (size_t)(2 * pitch) * sizeof *x);
  for (int64_t k = 0, square = 0; k < n; square = (square + 2 * k + 1) % (2 * n), k++) {
    const kiln_root root = kiln_unit_root(square, 2 * n);
    const int64_t mirror = k ? m - k : 0;
    x[k] = x[mirror] = chirp[2 * k] = (KILN_R)root.re;
    x[pitch + k] = x[pitch + mirror] = -(chirp[2 * k + 1] = (KILN_R)root.im);
  }
  const KILN_R *const y = KILN_FOURIER(passes_)(x, x + 2 * pitch, pitch, m, 1, roots);
  for (int64_t k = 0; k < m; k++) filter[2 * k] = y[k] / (KILN_R)m, filter[2 * k + 1] = -y[pitch + k] / (KILN_R)m;
}

/* As `passes`, for any length n. The inverse transform that ends the convolution is a forward one of conjugates. */
static KILN_R *KILN_FOURIER(transform_)(KILN_R *x, int64_t pitch, int64_t n, int64_t m, int64_t width,
                                        const KILN_R *roots) {
  KILN_R *const spare = x + 2 * pitch;
  if (m == n) return KILN_FOURIER(passes_)(x, spare, pitch, m, width, roots);
  const KILN_R *const chirp = roots + 2 * m, *const filter = chirp + 2 * n;
  KILN_FOURIER(modulate_)(x, pitch, n, width, chirp, 0);
  memset(x + n * width, 0, (size_t)((m - n) * width) * sizeof *x);
  memset(x + pitch + n * width, 0, (size_t)((m - n) * width) * sizeof *x);
  KILN_R *y = KILN_FOURIER(passes_)(x, spare, pitch, m, width, roots);
  KILN_FOURIER(modulate_)(y, pitch, m, width, filter, 1);
  y = KILN_FOURIER(passes_)(y, y == x ? spare : x, pitch, m, width, roots);
  KILN_FOURIER(modulate_)(y, pitch, n, width, chirp, 1);
  return y;
}

/* A task is a share of the groups of frames, and has scratch memory of its own. With no window, `window` is
 * not read. The inverse transform is the forward one with real and imaginary parts exchanged on both sides. */
KILN_KERNEL(KILN_FOURIER(fourier_)) {
  const KILN_R *const signals = arg[1].p, *const window = arg[2].p, *const roots = arg[3].p;
  const int64_t scratch = arg[5].i, tasks = arg[6].i, group = arg[7].i, samples = arg[9].i, parts = arg[10].i;
  const int64_t frames = arg[11].i, bins = arg[12].i, n = arg[13].i, step = arg[14].i, windowed = arg[15].i;
  const int64_t inverse = arg[16].i, rows = arg[8].i * frames, groups = (rows + group - 1) / group;
  const int64_t m = kiln_passes_length(n), pitch = m * group + KILN_FOURIER_SLACK;
  const int64_t real = inverse ? pitch : 0, imaginary = pitch - real;
  KILN_R *const x = (KILN_R *)arg[4].p + first * scratch;

  for (int64_t g = groups * first / tasks; g < groups * last / tasks; g++) {
    const int64_t width = kiln_min(group, rows - g * group);
    if (parts == 1) memset(x + imaginary, 0, (size_t)(n * width) * sizeof *x);
    for (int64_t lane = 0, row = g * group; lane < width; lane++, row++) {
      const KILN_R *const in = signals + (row / frames * samples + row % frames * step) * parts;
      for (int64_t part = 0; part < parts; part++) {
        KILN_R *const to = x + (part ? imaginary : real) + lane;
        if (windowed) {
          KILN_UNROLL(4) for (int64_t i = 0; i < n; i++) to[i * width] = in[i * parts + part] * window[i];
        } else {
          KILN_UNROLL(4) for (int64_t i = 0; i < n; i++) to[i * width] = in[i * parts + part];
        }
      }
    }
    const KILN_R *const y = KILN_FOURIER(transform_)(x, pitch, n, m, width, roots);
    for (int64_t lane = 0, row = g * group; lane < width; lane++, row++) {
      KILN_R *const out = (KILN_R *)arg[0].p + row * bins * 2;
      const KILN_R *const re = y + real + lane, *const im = y + imaginary + lane;
      KILN_UNROLL(4) for (int64_t k = 0; k < bins; k++) out[2 * k] = re[k * width], out[2 * k + 1] = im[k * width];
      if (inverse)
        for (int64_t k = 0; k < 2 * bins; k++) out[k] /= (KILN_R)n;
      if (parts == 1) out[1] = 0;
      if (parts == 1 && n % 2 == 0 && n / 2 < bins) out[n + 1] = 0;
      if (isfinite(re[0]) && isfinite(im[0])) continue; /* the sum of the samples, so they are all finite */
      const KILN_R *const in = signals + (row / frames * samples + row % frames * step) * parts;
      int64_t i = 0;
      while (i < n * parts && isfinite(in[i] * (windowed ? window[i / parts] : 1))) i++;
      for (int64_t k = 0; i < n * parts && k < 2 * bins; k++) out[k] = (KILN_R)NAN;
    }
  }
}

#undef KILN_R
#undef KILN_V
#undef KILN_FOURIER_REAL
#undef KILN_FOURIER
