/* Tree ensembles, from the tables that onnxkiln.compiler.trees packs.
 *
 * Every kernel combines a row's votes tree by tree, so they all give the same bits.
 */

enum {
  KILN_TREE_ROWS = 256,    /* in a block */
  KILN_TREE_LANES = 8,     /* rows that walk a tree in lock step */
  KILN_TREE_ABREAST = 10,  /* trees that one row walks in lock step: it leaves more registers free */
  KILN_TREE_STRIDE = 5,    /* levels that one row descends before ended walks are dropped */
  KILN_TREE_KEYS = 1024,   /* features in a row whose keys are all made before it is walked */
  KILN_TREE_RUNS = 32      /* into which ranking first divides a feature's cuts, at most */
};

#define KILN_EACH_WALK(count) KILN_UNROLL(10) for (int lane = 0; lane < count; lane++)

/* Hides where an index came from. Otherwise compilers join lookups into gathers, which are slower. */
static inline size_t kiln_apart(size_t number) {
  __asm__("" : "+r"(number));
  return number;
}

static inline int64_t kiln_in_block(int64_t left) { return left < KILN_TREE_ROWS ? left : KILN_TREE_ROWS; }

typedef int32_t kiln_rank_lanes __attribute__((vector_size(KILN_TREE_LANES * sizeof(int32_t))));

/* A set of a block's rows. Row r is bit `r / 32` of byte `r % 32`. */
enum { KILN_SET_BYTES = KILN_TREE_ROWS / 8 };
typedef uint64_t kiln_set __attribute__((vector_size(KILN_SET_BYTES)));

/* Leaf i of a tree votes for `width` targets from `target` on, with the weights at `weights + i * width`. */
typedef struct { int32_t root, weights, target, width, first_step, leaves; } kiln_tree;

/* Trees whose features are ranked together. */
typedef struct { int32_t first_tree, last_tree, first_scale, last_scale; } kiln_grove;

/* The ascending cuts of `key(sign * x[feature])`. A row's rank is how many it exceeds: none, for NaN.
 * The rank's last `shift` bits are its low digit and the others its high digit. For each value of
 * each digit there is a set of the rows whose digit is at least that. They start at `low` and `high`. */
typedef struct { int32_t sign, feature, first_cut, cuts, shift, low, high; } kiln_scale;

/* A split: the rows at leaf `from` move to leaf `to` if their rank is at least that with these digits.
 * Each field is the offset of a set in 64-bit words, since addresses can be scaled by 8 for free. */
typedef struct { uint16_t high, low, from, to; } kiln_step;

#define KILN_SET_AT(sets, words) ((kiln_set *)((uint64_t *)(sets) + (words)))

/* `ranks` goes on past `rows`, to a multiple of KILN_SET_BYTES. */
static inline void kiln_fill_sets(kiln_set *sets, const kiln_scale *scale, const int32_t *ranks,
                                  int64_t rows) {
  const int32_t shift = scale->shift, lows = 1 << shift, highs = (scale->cuts >> shift) + 2;
  kiln_set *low = sets + scale->low, *high = sets + scale->high;
  memset(low, 0, (size_t)lows * sizeof *low);
  memset(high, 0, (size_t)highs * sizeof *high);
  for (int64_t r = 0; r < rows; r += KILN_SET_BYTES) {
    const uint8_t bit = (uint8_t)(1 << r / KILN_SET_BYTES);
    KILN_UNROLL(32)
    for (int i = 0; i < KILN_SET_BYTES; i++) {
      ((uint8_t *)&low[ranks[r + i] & (lows - 1)])[i] |= bit;
      ((uint8_t *)&high[ranks[r + i] >> shift])[i] |= bit;
    }
  }
  for (int32_t d = lows - 1; d > 0; d--) low[d - 1] |= low[d];
  for (int32_t d = highs - 1; d > 0; d--) high[d - 1] |= high[d];
}

/* Sort the rows into one set for each leaf. A row waits at the leftmost leaf that it can still reach,
 * so a split finds its rows at its own leftmost leaf, and moves some to that of its right side. */
static inline void kiln_sweep(kiln_set *restrict at, kiln_set *restrict sets, const kiln_step *steps,
                              int32_t leaves) {
  memset(at, 0xff, sizeof *at);
  KILN_UNROLL(4)
  for (int32_t i = 0; i < leaves - 1; i++) {
    const kiln_step step = steps[i];
    const kiln_set *high = KILN_SET_AT(sets, step.high), *low = KILN_SET_AT(sets, step.low);
    kiln_set *from = KILN_SET_AT(at, step.from), moving = *from & (high[1] | (high[0] & *low));
    *from ^= moving;
    *KILN_SET_AT(at, step.to) = moving;
  }
}

/* Merge the leaves' sets in fours, again and again. Each round gives two of the planes, where `planes[k]` is
 * the rows whose leaf's number has bit k. `at` has room for three more sets. */
static inline void kiln_number_leaves(kiln_set *restrict planes, kiln_set *restrict at, int32_t leaves) {
  for (; leaves > 1; planes += 2) {
    memset(at + leaves, 0, 3 * sizeof *at);
    leaves = (leaves + 3) / 4;
    for (int32_t i = 0; i < leaves; i++) {
      const kiln_set *four = at + 4 * i, upper = four[2] | four[3];
      planes[0] |= four[1] | four[3];
      planes[1] |= upper;
      at[i] = four[0] | four[1] | upper;
    }
  }
}

static inline void kiln_swap_bits(kiln_set *planes, int distance, uint64_t mask) {
  for (int block = 0; block < 8; block += 2 * distance)
    for (int k = block; k < block + distance; k++) {
      const kiln_set differing = (planes[k] >> distance ^ planes[k + distance]) & mask;
      planes[k] ^= differing << distance;
      planes[k + distance] ^= differing;
    }
}

/* Turn eight planes into a byte for each row: at each position, transpose 8 by 8 bits. */
static inline const uint8_t *kiln_bytes_of(kiln_set *planes) {
  kiln_swap_bits(planes, 1, 0x5555555555555555u);
  kiln_swap_bits(planes, 2, 0x3333333333333333u);
  kiln_swap_bits(planes, 4, 0x0f0f0f0f0f0f0f0fu);
  return (const uint8_t *)planes;
}

static inline void kiln_find_leaves(uint16_t *restrict found, kiln_set *restrict at, kiln_set *restrict sets,
                                    const kiln_step *steps, int32_t leaves) {
  kiln_set planes[16];
  memset(planes, 0, sizeof planes);
  kiln_sweep(at, sets, steps, leaves);
  kiln_number_leaves(planes, at, leaves);
  const uint8_t *low = kiln_bytes_of(planes);
  const uint8_t *high = leaves > 256 ? kiln_bytes_of(planes + 8) : (const uint8_t *)(planes + 8);
  for (int r = 0; r < KILN_TREE_ROWS; r++) found[r] = (uint16_t)(low[r] | high[r] << 8);
}

/* `answers` has a bit each for a feature below, at and above the threshold, unordered with it, and NaN. */
typedef struct {
  double threshold;
  int32_t feature, answers, children[2], first_member, last_member;
} kiln_split;

static inline int kiln_answer(const kiln_split *split, const double *members, double value) {
  if (isnan(value)) return split->answers >> 4;
  for (int32_t low = split->first_member, high = split->last_member; low < high;) {
    const int32_t middle = low + (high - low) / 2;
    if (members[middle] == value) return 1;
    if (members[middle] < value) low = middle + 1;
    else high = middle;
  }
  const double threshold = split->threshold;
  const int order = 3 - 3 * (value < threshold) - 2 * (value == threshold) - (value > threshold);
  return (split->answers >> order) & 1;
}

#define KILN_REAL float
#define KILN_KEY int
#define KILN_T(name) kiln_##name##_f32
#include "kiln_trees_real.h"

#define KILN_REAL double
#define KILN_KEY long long
#define KILN_T(name) kiln_##name##_f64
#include "kiln_trees_real.h"
