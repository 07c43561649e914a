/* Several passes over each row, written once for CPUs and GPUs. The op defines `process`, which
 * takes a Row and an array v, and ends with ROW_KERNEL.
 *
 * A row is taken in tiles, and v holds the SPAN floats that are one thread's share of a tile. A
 * HELD row is a single tile, so it is read once and stays in v, which is in registers on a GPU and
 * in the cache on a CPU. A longer row has up to 2^LEVELS tiles, and each pass reads it again.
 *
 * The file for the device gives the following. All work on the current tile, and k is an operand.
 *   EACH(j)                    runs over the array.
 *   EACH_HEAVY(j)              does the same, for the loop that takes longest.
 *   EACH_INSIDE(j)             does the same, but never reads a Fragment past the end of the row.
 *   ROW_ARRAY(name)            declares another array.
 *   read_tile(k, row, v)       fills v, with zeros past the end of the row.
 *   hold_row(k, row, v)        comes before the first pass, and reads a HELD row.
 *   tile_of(k, row, v)         then gives its floats to a pass: in v, or where they lie in memory.
 *   fetch(k, row)              gives a Fragment of an input that needs no array.
 *   value_of(k, &fragment, j)  gives one of its elements.
 *   WRITE_TILE(k, j, value)    stores an expression of j. It may overwrite v.
 *   round_like(k, row, v)      rounds v to the type of operand k.
 *   clear_outside(row, v)      sets v to zero past the end of the row.
 *   leads_team(row)            is true in one thread for each row.
 *   tile_sum(row, v, squares, mean)    sums v, or with `squares`, the squares of v - mean.
 *   tile_max(row, v) and tile_max_abs(k, row, v) give the largest element and magnitude.
 *   tile_find(row, v, value)   gives the row's first column in v that has the value, or NO_COLUMN.
 *
 * All rows have one length, except that the operand PADDED is filled up to whole blocks of 64.
 */
#include "loops/loop.h"

#define HELD (LEVELS == 0)
#define NO_COLUMN 0xFFFFFFFFu
#ifndef PADDED
#define PADDED -1
#endif

#define LENGTH_OF(k, row) (k == PADDED ? (row->length + 63) & ~63u : row->length)

#if CPU
#include "loops/cpu_passes.h"
#else
#include "loops/gpu_passes.h"
#endif

XPU_FN void write_tile(int k, const Row* row, float* v) { WRITE_TILE(k, j, v[j]); }

#define EACH_TILE(row) ROLLED for (row->tile = 0; row->tile < row->tiles; row->tile++)

/* The sum of a row in the order of xpu/reference/sums.py, in which each tile is a subtree. It works
 * like a binary counter: level l keeps the sum of 2^l tiles until the next 2^l are done. */
typedef struct { float level[LEVELS + 1]; } Sum;

XPU_FN void add_tile(Sum* sum, Row* row, const float* v, int squares, float mean) {
  float carry = tile_sum(row, v, squares, mean);
  const uint32_t full = row->tile & ~(row->tile + 1); /* the levels that the carry passes */
  UNROLLED for (int l = 0; l <= LEVELS; l++) {
    if (full >> l & 1) carry = sum->level[l] + carry;
    if ((full + 1) >> l & 1) sum->level[l] = carry;
  }
}

XPU_FN float total_of(const Sum* sum, const Row* row) {
  float total = -0.0f;
  UNROLLED for (int l = 0; l <= LEVELS; l++) {
    if (row->tiles >> l & 1) total = sum->level[l] + total;
  }
  return total;
}
