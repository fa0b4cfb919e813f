/* Non-maximum suppression. A contest is one class of one image, and a task is one of `pieces` ranges of them. */

#include "kiln_sort.h"

/* The boxes that are kept lie in groups of five vectors: the low corner, the high corner and the area.
   Lanes that are not filled yet hold zeros, which overlap nothing. Each product has a statement of
   its own, so that no compiler fuses it with a sum and rounds in another way. */
#define KILN_SUPPRESSION(S, T)                                                                                      \
  /* The positions of the scores above `*least` or, if that is NULL, of all but NaN. */                             \
  static int64_t kiln_entrants_##S(uint64_t *entrants, const T *scores, int64_t count, const T *least) {            \
    const T bar = least ? *least : 0;                                                                               \
    int64_t found = 0;                                                                                              \
    for (int64_t start = 0; start < count; start += 8) {                                                            \
      int above = 0;                                                                                                \
      if (least && start + 8 <= count) {                                                                            \
        KILN_UNROLL(1) for (int i = 0; i < 8; i++) above |= scores[start + i] > bar;                                \
        if (!above) continue;                                                                                       \
      }                                                                                                             \
      for (int64_t i = start; i < kiln_min(start + 8, count); i++) {                                                \
        entrants[found] = (uint64_t)i;                                                                              \
        found += least ? scores[i] > bar : scores[i] == scores[i];                                                  \
      }                                                                                                             \
    }                                                                                                               \
    return found;                                                                                                   \
  }                                                                                                                 \
                                                                                                                    \
  /* A box with a NaN has that as its area. So has the ratio between boxes without area, and it exceeds nothing. */ \
  static int kiln_overlaps_##S(const T *box, const T *kept, int64_t count, T tolerated) {                           \
    const int64_t lanes = KILN_VECTOR_BYTES / sizeof(T);                                                            \
    for (int64_t i = 0; i < count;) {                                                                               \
      kiln_m##S exceeds = {0};                                                                                      \
      for (const int64_t end = kiln_min(i + 8 * lanes, count); i < end; i += lanes) {                               \
        kiln_v##S sides[2];                                                                                         \
        KILN_UNROLL(2) for (int axis = 0; axis < 2; axis++) {                                                       \
          const T *low = kept + 5 * i + axis * lanes, *high = low + 2 * lanes;                                      \
          const kiln_v##S start = kiln_at_least_v##S(kiln_splat_v##S(box[axis]), kiln_load_v##S(low));              \
          const kiln_v##S stop = kiln_at_most_v##S(kiln_splat_v##S(box[2 + axis]), kiln_load_v##S(high));           \
          sides[axis] = kiln_at_least_v##S(kiln_splat_v##S(0), stop - start);                                       \
        }                                                                                                           \
        const kiln_v##S shared = sides[0] * sides[1];                                                               \
        exceeds |= shared / (box[4] + kiln_load_v##S(kept + 5 * i + 4 * lanes) - shared) > tolerated;               \
      }                                                                                                             \
      int any = 0;                                                                                                  \
      KILN_EACH_LANE(T) any |= exceeds[lane] != 0;                                                                  \
      if (any) return 1;                                                                                            \
    }                                                                                                               \
    return 0;                                                                                                       \
  }                                                                                                                 \
                                                                                                                    \
  KILN_KERNEL(kiln_suppress_##S) {                                                                                  \
    const int64_t contests = arg[7].i, classes = arg[8].i, count = arg[9].i, limit = arg[10].i;                     \
    const int64_t centred = arg[11].i, pieces = arg[14].i, lanes = KILN_VECTOR_BYTES / sizeof(T);                   \
    const T tolerated = *(const T *)arg[3].p, *least = arg[12].i ? arg[4].p : NULL;                                 \
    if (limit == 0) return;                                                                                         \
    uint64_t *entrants = (uint64_t *)arg[5].p + first * 2 * count;                                                  \
    T *kept = (T *)arg[6].p + first * arg[13].i;                                                                    \
    const int64_t share = (contests + pieces - 1) / pieces;                                                         \
    for (int64_t contest = first * share; contest < kiln_min(last * share, contests); contest++) {                  \
      const T *boxes = (const T *)arg[1].p + contest / classes * count * 4;                                         \
      const kiln_line line = {(const T *)arg[2].p + contest * count, count, 1, 1, kiln_sort_keys_##S};              \
      const int64_t found = kiln_entrants_##S(entrants, line.data, count, least);                                   \
      int64_t *out = (int64_t *)arg[0].p + contest * limit, held = 0;                                               \
      kiln_order(&line, entrants, entrants + count, found);                                                         \
      for (int64_t i = 0; i < found && held < limit; i++) {                                                         \
        T box[5], sides[2];                                                                                         \
        for (int axis = 0; axis < 2; axis++) {                                                                      \
          const T a = boxes[4 * entrants[i] + axis], b = boxes[4 * entrants[i] + 2 + axis], half = b / 2;           \
          box[axis] = centred ? a - half : kiln_min_##S(a, b);                                                      \
          box[2 + axis] = centred ? a + half : kiln_max_##S(a, b);                                                  \
          sides[axis] = kiln_max_##S(box[2 + axis] - box[axis], 0);                                                 \
        }                                                                                                           \
        box[4] = sides[0] * sides[1];                                                                               \
        if (kiln_overlaps_##S(box, kept, held, tolerated)) continue;                                                \
        T *group = kept + 5 * (held - held % lanes);                                                                \
        if (held % lanes == 0) memset(group, 0, 5 * KILN_VECTOR_BYTES);                                             \
        for (int field = 0; field < 5; field++) group[field * lanes + held % lanes] = box[field];                   \
        out[held++] = (int64_t)entrants[i];                                                                         \
      }                                                                                                             \
      while (held < limit) out[held++] = -1;                                                                        \
    }                                                                                                               \
  }
KILN_SUPPRESSION(f32, float)
KILN_SUPPRESSION(f64, double)
