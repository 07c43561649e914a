/* Where COS_SIN has the cosine and sine of a pair: at the sum of a row and a column.
 *
 * A paged attention has a row for each new token, and a packed one for each position. A GPU's
 * thread reads 16 pairs of a row, two at a time, while its neighbours read other pairs and the next
 * rows. In a packed table those reads lie side by side, for 8 rows, and so touch few cache lines.
 */
#include "ops/rope.h"

/* Rope pairs each element of a head's first half with the same one of its second. */
enum { ROPE_PAIRS = HEAD_DIM / 2 };

#if PAGED || CPU
XPU_FN uint64_t cos_sin_row(uint32_t row) { return (uint64_t)row * ROPE_PAIRS; }
XPU_FN uint32_t cos_sin_column(uint32_t pair) { return pair; }
#else
enum { PAIRS_AT_ONCE = (ROPE_PAIRS + 15) / 16 * 2 }; /* of one row */

XPU_FN uint32_t cos_sin_row(uint32_t row) { return (row / 8 * 64 + row % 8) * PAIRS_AT_ONCE; }
XPU_FN uint32_t cos_sin_column(uint32_t pair) {
  return pair % 16 / 2 * 8 * PAIRS_AT_ONCE + pair / 16 * 2 + pair % 2;
}
#endif
