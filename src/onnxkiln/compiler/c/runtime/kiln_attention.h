/* Softmax attention, with keys and values read where they lie. A row is one head of one query.

   Many rows go in tiles, with a row in each lane, so that both products broadcast their other operand and
   softmax never crosses lanes. Few rows take the keys in chunks, along the heads' width, and a second kernel
   merges the chunks. Neither cut depends on the number of threads. */

enum {
  KILN_HEAD_LANES = KILN_VECTOR_BYTES / 4,
  KILN_HEAD_TILE = 2 * KILN_HEAD_LANES, /* rows */
  KILN_HEAD_BLOCK = 64,                 /* keys whose values a tile keeps in the first cache */
  KILN_HEAD_RUN = 1024,                 /* keys after which a tile sets its sums aside */
  KILN_HEAD_CHUNK = 128,                /* keys in a task of few rows */
  KILN_HEAD_GROUP = 4                   /* rows that go through a chunk together */
};

#define KILN_HEAD_EACH(i, count) KILN_UNROLL(8) for (int i = 0; i < (count); i++)
#define KILN_HEAD_LOWEST (-0x1.fffffep127f)

typedef struct {
  const float *data;
  int64_t item, head, step; /* strides */
} kiln_heads;

typedef struct {
  float *y, *scratch;
  kiln_heads q, k, v;
  const int64_t *spans;
  const float *sinks;
  int64_t batch, shared, group, queries, keys, depth, width, offset, left, right;
  float scale, softcap;
} kiln_attention;

typedef struct {
  int64_t from, to;
} kiln_key_range;

KILN_INLINE float kiln_float_of_bits(int64_t bits) {
  const uint32_t low = (uint32_t)bits;
  float x;
  memcpy(&x, &low, sizeof x);
  return x;
}

KILN_INLINE const float *kiln_head_at(kiln_heads x, int64_t item, int64_t head, int64_t position) {
  return x.data + item * x.item + head * x.head + position * x.step;
}

/* Neither end moves back from one query to the next. */
KILN_INLINE kiln_key_range kiln_keys_seen(const kiln_attention *a, int64_t item, int64_t query) {
  int64_t place = a->offset + query, count = a->keys;
  if (a->spans) {
    const int64_t *const span = a->spans + 2 * item, far = (int64_t)1 << 60;
    place = kiln_min(place + kiln_max(kiln_min(span[0], far), -far), kiln_max(span[1], 0) - 1);
    count = kiln_min(count, kiln_max(span[1], 0));
  }
  const int64_t to = a->right < 0 ? count : kiln_max(kiln_min(place + a->right + 1, count), 0);
  return (kiln_key_range){a->left < 0 ? 0 : kiln_min(kiln_max(place - a->left, 0), to), to};
}

KILN_FUNCTION void kiln_cap_scores(float *scores, int64_t count, float cap) {
  for (int64_t at = 0; at < count; at += KILN_HEAD_LANES)
    kiln_store_vf32(scores + at, cap * kiln_tanh_vf32(kiln_load_vf32(scores + at) / cap));
}

/* `count` lines of `sums` become, or gain, x[line * across + i * along] * tile[i], summed over i. */
KILN_INLINE void kiln_tile_lines(float *sums, const float *x, int64_t across, int64_t along, const float *tile,
                                 int64_t length, int count, int adds) {
  kiln_vf32 low[6], high[6];
  KILN_HEAD_EACH(line, count) low[line] = high[line] = (kiln_vf32){0};
  KILN_UNROLL(2) for (int64_t i = 0; i < length; i++, x += along, tile += KILN_HEAD_TILE) {
    const kiln_vf32 a = kiln_load_vf32(tile), b = kiln_load_vf32(tile + KILN_HEAD_LANES);
    KILN_HEAD_EACH(line, count) {
      const kiln_vf32 factor = kiln_splat_vf32(x[line * across]);
      low[line] = kiln_fma_vf32(factor, a, low[line]), high[line] = kiln_fma_vf32(factor, b, high[line]);
    }
  }
  KILN_HEAD_EACH(line, count) {
    float *const at = sums + line * KILN_HEAD_TILE, *const next = at + KILN_HEAD_LANES;
    kiln_store_vf32(at, adds ? kiln_load_vf32(at) + low[line] : low[line]);
    kiln_store_vf32(next, adds ? kiln_load_vf32(next) + high[line] : high[line]);
  }
}

KILN_INLINE void kiln_tile_product(float *sums, const float *x, int64_t across, int64_t along, const float *tile,
                                   int64_t length, int64_t lines, int adds) {
  for (int64_t count; lines > 0; lines -= count, sums += count * KILN_HEAD_TILE, x += count * across) {
    count = lines >= 6 && lines != 8 ? 6 : lines >= 4 ? 4 : 1;
    if (count == 6) kiln_tile_lines(sums, x, across, along, tile, length, 6, adds);
    else if (count == 4) kiln_tile_lines(sums, x, across, along, tile, length, 4, adds);
    else kiln_tile_lines(sums, x, across, along, tile, length, 1, adds);
  }
}

KILN_FUNCTION void kiln_tile_scores(float *scores, const float *k, int64_t step, const float *q, int64_t depth, int64_t keys) {
  kiln_tile_product(scores, k, step, 1, q, depth, keys, 0);
}

KILN_FUNCTION void kiln_tile_mix(float *sums, const float *v, int64_t step, const float *weights, int64_t keys, int64_t width) {
  kiln_tile_product(sums, v, 1, step, weights, keys, width, 1);
}

/* Scores become exp(score - peak), and are added to `total`. An odd count takes one more line. */
KILN_FUNCTION void kiln_tile_powers(float *scores, int64_t keys, const float *peaks, float *total) {
  kiln_vf32 sums[2] = {{0}, {0}}, x[4];
  for (int64_t key = 0; key < keys; key += 2, scores += 2 * KILN_HEAD_TILE) {
    KILN_HEAD_EACH(i, 4) x[i] = kiln_load_vf32(scores + i * KILN_HEAD_LANES) - kiln_load_vf32(peaks + i % 2 * KILN_HEAD_LANES);
    kiln_exp_each_vf32(x, 4);
    KILN_HEAD_EACH(i, 4) kiln_store_vf32(scores + i * KILN_HEAD_LANES, x[i]);
    KILN_HEAD_EACH(i, 2) sums[i] += x[i] + x[i + 2];
  }
  KILN_HEAD_EACH(i, 2) kiln_store_vf32(total + i * KILN_HEAD_LANES, kiln_load_vf32(total + i * KILN_HEAD_LANES) + sums[i]);
}

/* A weight of 0 does not hide a NaN. So an element that is not finite is summed again, over its own keys. */
KILN_FUNCTION void kiln_mend_row(float *y, int64_t width, const float *weights, const float *v, int64_t step,
                                 kiln_key_range own, float total) {
  for (int64_t column = 0; column < width && total == total; column++) {
    if (y[column] - y[column] == 0) continue;
    double sum = 0;
    for (int64_t key = own.from; key < own.to; key++) sum += (double)weights[key * KILN_HEAD_TILE] * v[key * step + column];
    y[column] = (float)(sum / total);
  }
}

/* The rows count the heads that share `head`, and then the queries. Lanes past the last row repeat it. */
KILN_FUNCTION void kiln_attend_tile(const kiln_attention *a, float *scratch, int64_t item, int64_t head, int64_t first) {
  enum { LANES = KILN_HEAD_LANES, TILE = KILN_HEAD_TILE };
  const int64_t depth = a->depth, width = a->width, group = a->group, rows = kiln_min(a->queries * group - first, TILE);
  float *const plain = scratch, *const q = plain + TILE * kiln_max(depth, width), *const sums = q + TILE * depth;
  float *const aside = sums + TILE * (width + 1), *const scores = aside + TILE * (width + 1);
  float peaks[TILE], *places[TILE];
  kiln_key_range seen[TILE];
  for (int64_t row = 0, query = first / group, member = first % group; row < TILE; row++) {
    const int64_t own = head * group + member;
    memcpy(plain + row * depth, kiln_head_at(a->q, item, own, query), (size_t)depth * sizeof *q);
    places[row] = a->y + ((item * a->queries + query) * a->shared * group + own) * width;
    seen[row] = kiln_keys_seen(a, item, query);
    peaks[row] = a->sinks ? a->sinks[own] : -INFINITY;
    if (row + 1 < rows && ++member == group) member = 0, query++;
  }
  kiln_transpose(q, TILE, plain, depth, depth, TILE);
  for (int64_t at = 0; at < TILE * depth; at += LANES) kiln_store_vf32(q + at, kiln_load_vf32(q + at) * a->scale);

  const int64_t from = seen[0].from, keys = seen[TILE - 1].to - from, step = a->v.step;
  kiln_tile_scores(scores, kiln_head_at(a->k, item, head, from), a->k.step, q, depth, keys);
  if (a->softcap != 0) kiln_cap_scores(scores, keys * TILE, a->softcap);
  for (int row = 0; row < TILE; row++) {
    seen[row].from -= from, seen[row].to -= from;
    for (int64_t key = 0; key < seen[row].from; key++) scores[key * TILE + row] = -INFINITY;
    for (int64_t key = seen[row].to; key < keys + keys % 2; key++) scores[key * TILE + row] = -INFINITY;
  }
  kiln_vf32 most[4];
  KILN_HEAD_EACH(i, 4) most[i] = kiln_at_least_vf32(kiln_load_vf32(peaks + i % 2 * LANES), kiln_splat_vf32(KILN_HEAD_LOWEST));
  for (int64_t key = 0; key < keys; key += 2)
    KILN_HEAD_EACH(i, 4) most[i] = kiln_at_least_vf32(kiln_load_vf32(scores + key * TILE + i * LANES), most[i]);

  /* The line after the last column sums the weights. */
  memset(sums, 0, (size_t)(2 * TILE * (width + 1)) * sizeof *sums);
  float *const totals = sums + TILE * width;
  KILN_HEAD_EACH(i, 2) {
    const kiln_vf32 peak = kiln_at_least_vf32(most[i], most[i + 2]);
    if (a->sinks) kiln_store_vf32(totals + i * LANES, kiln_exp_vf32(kiln_load_vf32(peaks + i * LANES) - peak));
    kiln_store_vf32(peaks + i * LANES, peak);
  }
  const float *const v = kiln_head_at(a->v, item, head, from);
  for (int64_t key = 0; key < keys; key += KILN_HEAD_BLOCK) {
    const int64_t count = kiln_min(keys - key, KILN_HEAD_BLOCK);
    for (int64_t at = 0; key && key % KILN_HEAD_RUN == 0 && at < TILE * (width + 1); at += LANES)
      kiln_store_vf32(sums + at, kiln_set_aside_vf32(aside + at, kiln_load_vf32(sums + at)));
    kiln_tile_powers(scores + key * TILE, count, peaks, totals);
    kiln_tile_mix(sums, v + key * step, step, scores + key * TILE, count, width);
  }

  kiln_vf32 spoilt = {0};
  KILN_HEAD_EACH(i, 2) {
    const int64_t end = TILE * width + i * LANES;
    /* A row that sees any key has a term exp(0). */
    const kiln_vf32 total = kiln_at_least_vf32(kiln_splat_vf32(1), kiln_load_vf32(sums + end) + kiln_load_vf32(aside + end));
    kiln_store_vf32(sums + end, total);
    for (int64_t at = i * LANES; at < end; at += TILE) {
      const kiln_vf32 y = (kiln_load_vf32(sums + at) + kiln_load_vf32(aside + at)) / total;
      kiln_store_vf32(sums + at, y), spoilt += y - y;
    }
  }
  kiln_transpose(plain, width, sums, TILE, rows, width);
  const int is_spoilt = kiln_reduce_add_vf32(spoilt) != 0;
  for (int64_t row = 0; row < rows; row++) {
    memcpy(places[row], plain + row * width, (size_t)width * sizeof *plain);
    if (is_spoilt) kiln_mend_row(places[row], width, scores + row, v, step, seen[row], totals[row]);
  }
}

/* The scores of `count` rows, each in a line of KILN_HEAD_CHUNK. Meanwhile the values are fetched. */
KILN_INLINE void kiln_chunk_scores(const kiln_attention *a, float *scores, const float *q, const float *k,
                                   const float *v, int64_t keys, int count) {
  const int64_t depth = a->depth, whole = depth - depth % KILN_HEAD_LANES, width = a->width;
  const int64_t k_step = a->k.step, v_step = a->v.step;
  for (int64_t key = 0; key < keys; key += 2) {
    const int64_t next = kiln_min(key + 1, keys - 1);
    const float *const even = k + key * k_step, *const odd = k + next * k_step;
    for (int64_t at = 0; at < width; at += 16)
      __builtin_prefetch(v + key * v_step + at, 0, 2), __builtin_prefetch(v + next * v_step + at, 0, 2);
    kiln_vf32 low[KILN_HEAD_GROUP], high[KILN_HEAD_GROUP];
    KILN_HEAD_EACH(row, count) low[row] = high[row] = (kiln_vf32){0};
    for (int64_t at = 0; at < whole; at += KILN_HEAD_LANES) {
      const kiln_vf32 b = kiln_load_vf32(even + at), c = kiln_load_vf32(odd + at);
      KILN_HEAD_EACH(row, count) {
        const kiln_vf32 x = kiln_load_vf32(q + row * depth + at);
        low[row] = kiln_fma_vf32(x, b, low[row]), high[row] = kiln_fma_vf32(x, c, high[row]);
      }
    }
    KILN_HEAD_EACH(row, count) {
      float b = kiln_reduce_add_vf32(low[row]), c = kiln_reduce_add_vf32(high[row]);
      for (int64_t at = whole; at < depth; at++) b += q[row * depth + at] * even[at], c += q[row * depth + at] * odd[at];
      scores[row * KILN_HEAD_CHUNK + key] = b, scores[row * KILN_HEAD_CHUNK + key + 1] = c;
    }
  }
}

/* The weighted sums of `count` rows, `pitch` apart. Meanwhile the next chunk's keys are fetched. */
KILN_INLINE void kiln_chunk_mix(const kiln_attention *a, float *sums, int64_t pitch, const float *weights,
                                const float *v, const float *ahead, int64_t keys, int count) {
  const int64_t width = a->width, step = a->v.step;
  int64_t column = 0;
  for (; column + KILN_HEAD_TILE <= width; column += KILN_HEAD_TILE) {
    kiln_vf32 low[KILN_HEAD_GROUP], high[KILN_HEAD_GROUP];
    KILN_HEAD_EACH(row, count) low[row] = high[row] = (kiln_vf32){0};
    for (int64_t key = 0; key < keys; key++) {
      const float *const at = v + key * step + column;
      const kiln_vf32 b = kiln_load_vf32(at), c = kiln_load_vf32(at + KILN_HEAD_LANES);
      __builtin_prefetch(kiln_offset(ahead, 4 * (column * keys + key * KILN_HEAD_TILE)), 0, 2);
      KILN_HEAD_EACH(row, count) {
        const kiln_vf32 weight = kiln_splat_vf32(weights[row * KILN_HEAD_CHUNK + key]);
        low[row] = kiln_fma_vf32(weight, b, low[row]), high[row] = kiln_fma_vf32(weight, c, high[row]);
      }
    }
    KILN_HEAD_EACH(row, count) {
      kiln_store_vf32(sums + row * pitch + column, low[row]);
      kiln_store_vf32(sums + row * pitch + column + KILN_HEAD_LANES, high[row]);
    }
  }
  for (; column < width; column += KILN_HEAD_LANES) {
    kiln_vf32 rest[KILN_HEAD_GROUP];
    KILN_HEAD_EACH(row, count) rest[row] = (kiln_vf32){0};
    for (int64_t key = 0; key < keys; key++) {
      const kiln_vf32 b = kiln_load_part_vf32(v + key * step + column, width - column);
      KILN_HEAD_EACH(row, count) rest[row] = kiln_fma_vf32(kiln_splat_vf32(weights[row * KILN_HEAD_CHUNK + key]), b, rest[row]);
    }
    KILN_HEAD_EACH(row, count) kiln_store_part_vf32(sums + row * pitch + column, rest[row], width - column);
  }
}

/* One row's scores become exp(score - peak). The report is the peak and their sum. */
KILN_FUNCTION void kiln_chunk_powers(float *scores, int64_t keys, float softcap, float *report) {
  enum { LANES = KILN_HEAD_LANES };
  const int64_t padded = (keys + 4 * LANES - 1) / (4 * LANES) * (4 * LANES);
  if (softcap != 0) {
    for (int64_t key = keys; key < padded; key++) scores[key] = 0;
    kiln_cap_scores(scores, keys, softcap);
  }
  for (int64_t key = keys; key < padded; key++) scores[key] = -INFINITY;
  kiln_vf32 most = kiln_splat_vf32(KILN_HEAD_LOWEST), sum = {0}, x[4];
  for (int64_t key = 0; key < padded; key += LANES) most = kiln_at_least_vf32(kiln_load_vf32(scores + key), most);
  const float peak = kiln_reduce_max_vf32(most);
  for (int64_t key = 0; key < padded; key += 4 * LANES) {
    KILN_HEAD_EACH(i, 4) x[i] = kiln_load_vf32(scores + key + i * LANES) - peak;
    kiln_exp_each_vf32(x, 4);
    KILN_HEAD_EACH(i, 4) kiln_store_vf32(scores + key + i * LANES, x[i]);
    sum += (x[0] + x[1]) + (x[2] + x[3]);
  }
  report[0] = peak, report[1] = kiln_reduce_add_vf32(sum);
}

/* For each row and chunk, the scratch gets the peak, the sum of the weights, and the weighted sums. */
KILN_FUNCTION void kiln_attend_chunk(const kiln_attention *a, int64_t task, int64_t chunks) {
  const int64_t chunk = task % chunks, head = task / chunks % a->shared, both = task / chunks / a->shared;
  const int64_t query = both % a->queries, item = both / a->queries, pitch = chunks * (a->width + 2);
  const kiln_key_range seen = kiln_keys_seen(a, item, query);
  const int64_t from = kiln_min(seen.from + chunk * KILN_HEAD_CHUNK, seen.to), keys = kiln_min(seen.to - from, KILN_HEAD_CHUNK);
  const float *const k = kiln_head_at(a->k, item, head, from), *const v = kiln_head_at(a->v, item, head, from);
  const float *const ahead = kiln_offset(k, 4 * keys * a->k.step);
  float scores[KILN_HEAD_GROUP * KILN_HEAD_CHUNK], q[KILN_HEAD_GROUP * KILN_HEAD_RUN];
  for (int64_t member = 0; member < a->group; member += KILN_HEAD_GROUP) {
    const int64_t count = kiln_min(a->group - member, KILN_HEAD_GROUP), own = head * a->group + member;
    float *const reports = a->scratch + (both * a->shared * a->group + own) * pitch + chunk * (a->width + 2);
    for (int64_t row = 0; row < count; row++) {
      const float *const x = kiln_head_at(a->q, item, own + row, query);
      int64_t at = 0;
      for (; at + KILN_HEAD_LANES <= a->depth; at += KILN_HEAD_LANES)
        kiln_store_vf32(q + row * a->depth + at, kiln_load_vf32(x + at) * a->scale);
      for (; at < a->depth; at++) q[row * a->depth + at] = x[at] * a->scale;
    }
    KILN_HEAD_EACH(n, KILN_HEAD_GROUP) if (count == n + 1) kiln_chunk_scores(a, scores, q, k, v, keys, n + 1);
    for (int64_t row = 0; row < count; row++) kiln_chunk_powers(scores + row * KILN_HEAD_CHUNK, keys, a->softcap, reports + row * pitch);
    KILN_HEAD_EACH(n, KILN_HEAD_GROUP) if (count == n + 1) kiln_chunk_mix(a, reports + 2, pitch, scores, v, ahead, keys, n + 1);
  }
}

/* With no chunks, each task takes every so many tiles: those late in a causal prompt cost the most. */
KILN_KERNEL(kiln_attend) {
  const kiln_arg *const n = arg + 18;
  const kiln_attention a = {
      arg[0].p, arg[1].p,
      {arg[2].p, arg[3].i, arg[4].i, arg[5].i}, {arg[6].p, arg[7].i, arg[8].i, arg[9].i}, {arg[10].p, arg[11].i, arg[12].i, arg[13].i},
      arg[15].i ? arg[14].p : NULL, arg[17].i ? arg[16].p : NULL,
      n[0].i, n[1].i, n[2].i, n[3].i, n[4].i, n[5].i, n[6].i, n[7].i, n[8].i, n[9].i,
      kiln_float_of_bits(n[10].i), kiln_float_of_bits(n[11].i)};
  const int64_t chunks = n[12].i, tasks = n[13].i, room = n[14].i;
  const int64_t tiles = (a.queries * a.group + KILN_HEAD_TILE - 1) / KILN_HEAD_TILE;
  for (int64_t task = first; task < last; task++) {
    if (chunks) kiln_attend_chunk(&a, task, chunks);
    for (int64_t tile = task; !chunks && tile < a.batch * a.shared * tiles; tile += tasks)
      kiln_attend_tile(&a, a.scratch + task * room, tile / tiles / a.shared, tile / tiles % a.shared, tile % tiles * KILN_HEAD_TILE);
  }
}

/* A task is a row. Each chunk's peak is replaced by the factor that brings it to the row's peak. */
KILN_KERNEL(kiln_merge_chunks) {
  const int64_t heads = arg[4].i, width = arg[5].i, chunks = arg[6].i, pitch = width + 2;
  for (int64_t row = first; row < last; row++) {
    float *const y = (float *)arg[0].p + row * width, *const reports = (float *)arg[1].p + row * chunks * pitch;
    const float sink = arg[3].i ? ((const float *)arg[2].p)[row % heads] : -INFINITY;
    float peak = sink > KILN_HEAD_LOWEST ? sink : KILN_HEAD_LOWEST;
    for (int64_t i = 0; i < chunks; i++) peak = reports[i * pitch] > peak ? reports[i * pitch] : peak;
    double total = arg[3].i ? kiln_exp_f32(sink - peak) : 0;
    for (float *at = reports; at < reports + chunks * pitch; at += pitch) total += (double)(at[0] = kiln_exp_f32(at[0] - peak)) * at[1];
    for (int64_t column = 0; column < width; column += KILN_HEAD_LANES) {
      kiln_vf32 sum = {0}, aside = {0};
      for (int64_t i = 0; i < chunks; i++) {
        const float *const at = reports + i * pitch;
        if (i % 16 == 15) sum = kiln_set_aside_vf32(&aside, sum);
        sum = kiln_fma_vf32(kiln_splat_vf32(at[0]), kiln_load_part_vf32(at + 2 + column, width - column), sum);
      }
      kiln_store_part_vf32(y + column, (sum + aside) / (float)(total < 1 ? 1 : total), width - column);
    }
  }
}
