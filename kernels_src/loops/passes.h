/* Several passes over each row, written once for CPUs and GPUs. The op defines `process`, which
 * takes a row, and ends with ROW_KERNEL.
 *
 * A thread works on an array of SPAN floats: its share of a round of the row. A HELD row has one
 * round, so it is read once and stays in the array, which is registers on a GPU and cache on a CPU.
 * A longer one has up to 2^LEVELS rounds, and each pass reads it again.
 *
 * The file for the device gives these, all for the current round:
 *   EACH(j)                       runs over the array
 *   EACH_SLOWLY(j)                the same, for the loop that takes longest
 *   read_row(k, row, v)           fills it from operand k, with zeros past the end of the row
 *   round_of(k, row, v)           its floats, to read: v, filled again unless HELD, or the operand itself
 *   WRITE_ROW(k, j, value)        stores an expression of j. It may use v for that.
 *   ROW_ARRAY(name)               declares another array
 *   fetch(k, row), value_of(k, &fetched, j), EACH_INSIDE(j)    for an input that needs no array
 *   round_like(k, row, v)         rounds it to the type of operand k
 *   clear_outside(row, v)
 *   round_sum(row, v, squares, centre)    of v, or of the squares of v - centre
 *   round_max(row, v), round_max_abs(k, row, v)
 *
 * Rows are as long as operand 0's. That of operand PADDED is filled up to whole blocks of 64.
 */
#include "loops/loop.h"

#define HELD (LEVELS == 0)
#ifndef PADDED
#define PADDED -1
#endif

typedef struct {
  const Layout* layout;
  Place place;
  uint32_t length; /* 0 for a team that has no row */
  uint32_t round, rounds;
#if !CPU
  XPU_SHARED_PTR uint32_t* scratch;
  uint32_t merges;
#endif
} Row;

XPU_FN uint32_t length_of(int k, const Row* row) { return k == PADDED ? (row->length + 63) & ~63u : row->length; }

#if CPU
#include "loops/cpu_passes.h"
#else
#include "loops/gpu_passes.h"
#endif

XPU_FN void write_row(int k, const Row* row, float* v) { WRITE_ROW(k, j, v[j]); }

#define EACH_ROUND(row) ROLLED for (row->round = 0; row->round < row->rounds; row->round++)

/* The sum of a row, in the order of xpu/reference/sums.py, where a round is a subtree. Level l waits
 * with the sum of 2^l rounds for the next 2^l. */
typedef struct { float level[LEVELS + 1]; } Sum;

XPU_FN void add_round(Sum* sum, Row* row, const float* v, int squares, float centre) {
  float carried = round_sum(row, v, squares, centre);
  const uint32_t full = row->round & ~(row->round + 1); /* the levels that the carry passes */
  UNROLLED for (int l = 0; l <= LEVELS; l++) {
    if (full >> l & 1) carried = sum->level[l] + carried;
    if ((full + 1) >> l & 1) sum->level[l] = carried;
  }
}

XPU_FN float total_of(const Sum* sum, const Row* row) {
  float total = -0.0f;
  UNROLLED for (int l = 0; l <= LEVELS; l++)
    if (row->rounds >> l & 1) total = sum->level[l] + total;
  return total;
}
