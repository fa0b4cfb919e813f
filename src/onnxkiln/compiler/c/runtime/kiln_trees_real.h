/* The part of kiln_trees.h that depends on the type KILN_REAL. KILN_T gives each name that type's suffix,
 * and KILN_KEY is the integer of its size. */

typedef KILN_REAL KILN_T(lanes) __attribute__((vector_size(KILN_TREE_LANES * sizeof(KILN_REAL))));
typedef KILN_KEY KILN_T(key_lanes) __attribute__((vector_size(sizeof(KILN_T(lanes)))));

/* A walk goes on to `next + 1` if the feature's key is among the `span` from `least` on, and else to `next`.
 * A leaf's span is 0 and it is its own `next`, so a walk that has ended stays there. */
typedef struct { unsigned KILN_KEY least, span; uint32_t feature, next; } KILN_T(node);

typedef struct {
  const kiln_tree *trees;
  const KILN_REAL *weights;
  const KILN_T(node) *nodes;
  const int32_t *node_leaves;
  const kiln_grove *groves;
  const kiln_scale *scales;
  const KILN_KEY *cuts;
  const kiln_step *steps;
  int64_t features, targets, tree_count, grove_count;
} KILN_T(forest);

/* Keys count up from -inf to inf, with the NaNs beyond both ends. Integers are compared sooner than reals,
 * and exactly even in a thread that flushes subnormal numbers, as audio hosts do. */
static inline KILN_KEY KILN_T(key)(KILN_REAL value) {
  KILN_KEY bits;
  memcpy(&bits, &value, sizeof bits);
  return bits ^ (KILN_KEY)(-(unsigned KILN_KEY)(bits < 0) >> 1);
}

/* `keys` holds those of `x`, or is NULL. */
KILN_INLINE uint32_t KILN_T(next)(const KILN_T(node) *node, const KILN_REAL *x, const KILN_KEY *keys) {
  const KILN_KEY key = keys ? keys[node->feature] : KILN_T(key)(x[node->feature]);
  return (uint32_t)kiln_apart(node->next + ((unsigned KILN_KEY)key - node->least < node->span));
}

/* Independent walks hide each other's loads, and none has a branch to mispredict. */
static inline void KILN_T(descend)(const KILN_T(node) *nodes, uint32_t *at, const KILN_REAL *x,
                                   int64_t stride) {
  for (uint32_t moved = 1; moved;) {
    moved = 0;
    KILN_EACH_WALK(KILN_TREE_LANES) {
      const uint32_t next = KILN_T(next)(nodes + at[lane], x + lane * stride, NULL);
      moved |= next ^ at[lane];
      at[lane] = next;
    }
  }
}

static inline void KILN_T(vote)(const KILN_T(forest) *f, const kiln_tree *tree, uint32_t node, KILN_REAL *y) {
  const KILN_REAL *weights = f->weights + tree->weights + f->node_leaves[node] * tree->width;
  for (int32_t k = 0; k < tree->width; k++) y[tree->target + k] += weights[k];
}

/* One row, down many trees a level at a time. A walk that has ended leaves the list, with no branch. */
KILN_INLINE void KILN_T(walk_abreast)(const KILN_T(forest) *f, const KILN_REAL *x, const KILN_KEY *keys,
                                      KILN_REAL *y) {
  for (int64_t t = 0; t < f->tree_count; t += KILN_TREE_ROWS) {
    const kiln_tree *trees = f->trees + t;
    const uint32_t count = (uint32_t)kiln_in_block(f->tree_count - t);
    enum { ABREAST = KILN_TREE_ABREAST };
    uint32_t at[KILN_TREE_ROWS], going[KILN_TREE_ROWS + ABREAST], moved[KILN_TREE_ROWS + ABREAST];
    for (uint32_t i = 0; i < count; i++) at[i] = (uint32_t)trees[i].root, going[i] = i;
    for (size_t left = count, kept; left; left = kept) {
      KILN_EACH_WALK(ABREAST) going[left + lane] = going[left - 1]; /* spare lanes repeat one */
      for (size_t i = 0; i < left; i += ABREAST) {
        uint32_t here[ABREAST];
        KILN_EACH_WALK(ABREAST) here[lane] = at[going[i + lane]];
        for (int level = 1; level < KILN_TREE_STRIDE; level++) {
          KILN_EACH_WALK(ABREAST) here[lane] = KILN_T(next)(f->nodes + here[lane], x, keys);
        }
        KILN_EACH_WALK(ABREAST) {
          const uint32_t next = at[going[i + lane]] = KILN_T(next)(f->nodes + here[lane], x, keys);
          moved[i + lane] = (uint32_t)kiln_apart(f->nodes[next].next != next);
        }
      }
      kept = 0;
      for (size_t i = 0; i < left; i++) going[kept] = going[i], kept += moved[i];
    }
    if (f->targets > 1) {
      for (uint32_t i = 0; i < count; i++) KILN_T(vote)(f, trees + i, at[i], y);
      continue;
    }
    KILN_REAL sum = *y; /* in a register, where each addition waits less for the last */
    for (uint32_t i = 0; i < count; i++) sum += f->weights[trees[i].weights + f->node_leaves[at[i]]];
    *y = sum;
  }
}

static inline void KILN_T(walk_row)(const KILN_T(forest) *f, const KILN_REAL *x, KILN_REAL *y) {
  if (f->features > KILN_TREE_KEYS) {
    KILN_T(walk_abreast)(f, x, NULL, y);
    return;
  }
  KILN_KEY keys[KILN_TREE_KEYS];
  for (int64_t i = 0; i < f->features; i++) keys[i] = KILN_T(key)(x[i]);
  KILN_T(walk_abreast)(f, x, keys, y);
}

/* Several rows at once, down one tree after another so that the tree stays in the cache. */
static inline void KILN_T(walk_rows)(const KILN_T(forest) *f, const KILN_REAL *x, KILN_REAL *y,
                                     int64_t rows) {
  const int64_t whole = rows - rows % KILN_TREE_LANES;
  for (const kiln_tree *tree = f->trees; whole && tree < f->trees + f->tree_count; tree++)
    for (int64_t r = 0; r < whole; r += KILN_TREE_LANES) {
      uint32_t at[KILN_TREE_LANES];
      for (int lane = 0; lane < KILN_TREE_LANES; lane++) at[lane] = (uint32_t)tree->root;
      KILN_T(descend)(f->nodes, at, x + r * f->features, f->features);
      for (int lane = 0; lane < KILN_TREE_LANES; lane++)
        KILN_T(vote)(f, tree, at[lane], y + (r + lane) * f->targets);
    }
  for (int64_t r = whole; r < rows; r++) KILN_T(walk_row)(f, x + r * f->features, y + r * f->targets);
}

/* Each row finds its run of ranks by comparing with the start of every run, which takes no lookups.
 * The last run overlaps the one before it, to be as long as the others. Returns that length. */
static inline int32_t KILN_T(find_runs)(int32_t *restrict ranks, const KILN_KEY *keys, int64_t rows,
                                        const KILN_KEY *cuts, int32_t count) {
  int32_t run = 1;
  while (run * KILN_TREE_RUNS <= count) run *= 2;
  const int32_t last = count + 1 - run;
  for (int64_t r = 0; r < rows; r += KILN_SET_BYTES) {
    int32_t passed[KILN_SET_BYTES] = {0};
    for (int32_t start = run; start <= count; start += run)
      for (int i = 0; i < KILN_SET_BYTES; i++) passed[i] += keys[r + i] > cuts[start - 1];
    for (int i = 0; i < KILN_SET_BYTES; i++) ranks[r + i] = passed[i] * run < last ? passed[i] * run : last;
  }
  return run;
}

/* Within its run each row makes a binary search, and all go in lock step. */
static inline void KILN_T(rank)(int32_t *restrict ranks, const KILN_T(forest) *f, const kiln_scale *scale,
                                const KILN_REAL *x, int64_t rows) {
  const KILN_KEY *cuts = f->cuts + scale->first_cut, negated = -(scale->sign < 0);
  KILN_REAL values[KILN_TREE_ROWS];
  KILN_KEY keys[KILN_TREE_ROWS];
  for (int64_t r = 0; r < rows; r++) values[r] = x[r * f->features + scale->feature];
  for (int64_t r = rows; r % KILN_SET_BYTES; r++) values[r] = 0;
  for (int64_t r = 0; r < rows; r += KILN_SET_BYTES)
    for (int i = 0; i < KILN_SET_BYTES; i++) {
      const KILN_KEY key = KILN_T(key)(values[r + i]) ^ negated;
      keys[r + i] = key > KILN_T(key)(INFINITY) ? ~key : key;
    }
  for (int32_t half = KILN_T(find_runs)(ranks, keys, rows, cuts, scale->cuts) / 2; half; half /= 2)
    for (int64_t r = 0; r < rows; r += KILN_TREE_LANES) {
      KILN_T(key_lanes) key, middle = {0};
      kiln_rank_lanes rank;
      memcpy(&key, keys + r, sizeof key);
      memcpy(&rank, ranks + r, sizeof rank);
      KILN_EACH_WALK(KILN_TREE_LANES) middle[lane] = (cuts + half - 1)[kiln_apart((uint32_t)ranks[r + lane])];
      rank += half & __builtin_convertvector(key > middle, kiln_rank_lanes);
      memcpy(ranks + r, &rank, sizeof rank);
    }
}

static inline void KILN_T(add_votes)(KILN_REAL *restrict y, const KILN_REAL *restrict weights,
                                     const uint16_t *leaves, int64_t rows, int64_t targets, int64_t width) {
  int64_t r = 0;
  for (; targets == 1 && r + KILN_TREE_LANES <= rows; r += KILN_TREE_LANES) {
    KILN_T(lanes) sums, votes = {0};
    memcpy(&sums, y + r, sizeof sums);
    KILN_EACH_WALK(KILN_TREE_LANES) votes[lane] = weights[kiln_apart(leaves[r + lane])];
    sums += votes;
    memcpy(y + r, &sums, sizeof sums);
  }
  KILN_UNROLL(4)
  for (; r < rows; r++) {
    const KILN_REAL *votes = weights + kiln_apart(leaves[r]) * (size_t)width;
    KILN_UNROLL(8)
    for (int64_t k = 0; k < width; k++) y[r * targets + k] += votes[k];
  }
}

/* Apart from `add_votes`, whose unrolling would take the compiler half a second at a width that it does not know. */
static inline void KILN_T(add_wide_votes)(KILN_REAL *restrict y, const KILN_REAL *restrict weights,
                                          const uint16_t *leaves, int64_t rows, int64_t targets, int64_t width) {
  typedef KILN_REAL four __attribute__((vector_size(4 * sizeof(KILN_REAL)), aligned(1), may_alias));
  for (int64_t r = 0; r < rows; r++, y += targets) {
    const KILN_REAL *votes = weights + kiln_apart(leaves[r]) * (size_t)width;
    int64_t k = 0;
    KILN_UNROLL(1) for (; k + 4 <= width; k += 4) *(four *)(y + k) += *(const four *)(votes + k);
    KILN_UNROLL(3) for (int left = 0; left < 3; left++) if (k + left < width) y[k + left] += votes[k + left];
  }
}

/* Every split of every tree, for all the rows at once. `sets` is for a grove's scales, `at` for a tree's leaves. */
static inline void KILN_T(sweep_rows)(const KILN_T(forest) *f, const KILN_REAL *x, KILN_REAL *y, int64_t rows,
                                      kiln_set *restrict sets, kiln_set *restrict at) {
  int32_t ranks[KILN_TREE_ROWS];
  uint16_t leaves[KILN_TREE_ROWS];
  for (const kiln_grove *grove = f->groves; grove < f->groves + f->grove_count; grove++) {
    for (int32_t s = grove->first_scale; s < grove->last_scale; s++) {
      KILN_T(rank)(ranks, f, f->scales + s, x, rows);
      kiln_fill_sets(sets, f->scales + s, ranks, rows);
    }
    for (int32_t t = grove->first_tree; t < grove->last_tree; t++) {
      const kiln_tree *tree = f->trees + t;
      kiln_find_leaves(leaves, at, sets, f->steps + tree->first_step, tree->leaves);
      KILN_REAL *sums = y + tree->target;
      const KILN_REAL *weights = f->weights + tree->weights;
      /* The usual widths, as constants for the compiler. */
      if (f->targets == 1) KILN_T(add_votes)(sums, weights, leaves, rows, 1, 1);
      else if (tree->width == 1) KILN_T(add_votes)(sums, weights, leaves, rows, f->targets, 1);
      else if (tree->width == 2) KILN_T(add_votes)(sums, weights, leaves, rows, f->targets, 2);
      else if (tree->width == 3) KILN_T(add_votes)(sums, weights, leaves, rows, f->targets, 3);
      else KILN_T(add_wide_votes)(sums, weights, leaves, rows, f->targets, tree->width);
    }
  }
}

/* Sums over trees that only compare by order. A sweep costs the same however few rows the block has.
 * A task is an even share of the blocks. Each has scratch of its own, and a call uses that of its first. */
KILN_KERNEL(KILN_T(ordered_trees)) {
  const KILN_T(forest) f = {
    .trees = arg[2].p, .weights = arg[3].p, .nodes = arg[4].p, .node_leaves = arg[5].p,
    .groves = arg[6].p, .scales = arg[7].p, .cuts = arg[8].p, .steps = arg[9].p,
    .features = arg[11].i, .targets = arg[12].i, .tree_count = arg[13].i, .grove_count = arg[14].i,
  };
  const int64_t total = arg[10].i, fewest_swept = arg[15].i, scale_sets = arg[16].i, task_sets = arg[17].i;
  const int64_t blocks = (total + KILN_TREE_ROWS - 1) / KILN_TREE_ROWS, tasks = arg[19].i;
  for (int64_t block = blocks * first / tasks, end = blocks * last / tasks; block < end; block++) {
    const int64_t start = block * KILN_TREE_ROWS, rows = kiln_in_block(total - start);
    const KILN_REAL *x = (const KILN_REAL *)arg[1].p + start * f.features;
    KILN_REAL *y = (KILN_REAL *)arg[0].p + start * f.targets;
    memset(y, 0, (size_t)(rows * f.targets) * sizeof *y);
    if (rows >= fewest_swept) {
      kiln_set *sets = (kiln_set *)arg[18].p + first * task_sets;
      KILN_T(sweep_rows)(&f, x, y, rows, sets, sets + scale_sets);
    } else {
      KILN_T(walk_rows)(&f, x, y, rows);
    }
  }
}

/* Follow each row's link to a leaf. Rows take turns, which hides the wait for each one's next split. */
static inline void KILN_T(follow)(int32_t *restrict links, const kiln_split *splits, const double *members,
                                  const KILN_REAL *x, int64_t rows, int64_t features) {
  for (int64_t first = 0; first < rows; first += KILN_TREE_LANES)
    for (int32_t ended = 0; ended >= 0;) {
      ended = -1;
      for (int64_t r = first; r < first + KILN_TREE_LANES && r < rows; r++) {
        if (links[r] < 0) continue;
        const kiln_split *split = splits + links[r];
        links[r] = split->children[kiln_answer(split, members, x[r * features + split->feature])];
        ended &= links[r];
      }
    }
}

/* `extreme` is 0 to add the votes, -1 to keep the least and 1 to keep the greatest. */
static inline KILN_REAL KILN_T(combined)(KILN_REAL score, KILN_REAL vote, int64_t extreme) {
  if (!extreme) return score + vote;
  return isnan(score) || (extreme < 0 ? vote < score : vote > score) ? vote : score;
}

/* Any forest. A task is a block. While an extreme is sought, NaN marks a target that has no vote yet. */
KILN_KERNEL(KILN_T(any_trees)) {
  const int32_t *roots = arg[2].p, *vote_starts = arg[5].p, *vote_targets = arg[6].p;
  const KILN_REAL *weights = arg[7].p;
  const int64_t total = arg[8].i, features = arg[9].i, targets = arg[10].i;
  const int64_t trees = arg[11].i, extreme = arg[12].i;
  int32_t links[KILN_TREE_ROWS];
  for (int64_t start = first * KILN_TREE_ROWS; start < last * KILN_TREE_ROWS; start += KILN_TREE_ROWS) {
    const int64_t rows = kiln_in_block(total - start);
    const KILN_REAL *x = (const KILN_REAL *)arg[1].p + start * features;
    KILN_REAL *y = (KILN_REAL *)arg[0].p + start * targets;
    for (int64_t i = 0; i < rows * targets; i++) y[i] = extreme ? NAN : 0;
    for (int64_t t = 0; t < trees; t++) {
      for (int64_t r = 0; r < rows; r++) links[r] = roots[t];
      KILN_T(follow)(links, arg[3].p, arg[4].p, x, rows, features);
      for (int64_t r = 0; r < rows; r++)
        for (int32_t v = vote_starts[~links[r]]; v < vote_starts[~links[r] + 1]; v++) {
          KILN_REAL *score = y + r * targets + vote_targets[v];
          *score = KILN_T(combined)(*score, weights[v], extreme);
        }
    }
    for (int64_t i = 0; extreme && i < rows * targets; i++) y[i] = isnan(y[i]) ? 0 : y[i];
  }
}

#undef KILN_REAL
#undef KILN_KEY
#undef KILN_T
