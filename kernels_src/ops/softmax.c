/* y = softmax(x) along each row, or with LOGARITHM, log_softmax(x).
 *
 * With NORMALIZER_ONLY, y has one pair of floats for each row: the two that log_softmax subtracts.
 * argmax then gets the first column that has the maximum, or NO_COLUMN for a row of -inf.
 */
#include "loops/passes.h"
#include "xpu/math.h"

XPU_FN void process(Row* row, float* v) {
  hold_row(X, row, v);
  /* The maximum starts at the lowest finite float, so that a row of -inf gives 0 and not NaN. */
  float row_max = -0x1.fffffep127f;
  EACH_TILE(row) {
    const float* x = tile_of(X, row, v);
    row_max = xpu_impl_max(row_max, tile_max(row, x));
  }

  Sum sum = {{0.0f}};
#if NORMALIZER_ONLY
  uint32_t argmax = NO_COLUMN;
#endif
  EACH_TILE(row) {
    const float* x = tile_of(X, row, v);
#if NORMALIZER_ONLY /* A GPU's threads merge in every tile, so that all meet the same barriers. */
    if (!CPU || argmax == NO_COLUMN) argmax = min_u32(argmax, tile_find(row, x, row_max));
#endif
#if LOGARITHM
    ROW_ARRAY(exps);
#else
    float* exps = v; /* For a held row, the last pass finds them there. */
#endif
    EACH_HEAVY(j) exps[j] = xpu_impl_exp_of_negative(x[j] - row_max);
    add_tile(&sum, row, exps, 0, 0.0f);
  }

  const float total = xpu_impl_at_least(total_of(&sum, row), 1.0f);
  const float log_total = xpu_impl_log(total);
#if NORMALIZER_ONLY
  if (leads_team(row)) {
    XPU_GLOBAL float* normalizer = (XPU_GLOBAL float*)row->cursor.address[Y];
    normalizer[0] = row_max;
    normalizer[1] = log_total;
    *(XPU_GLOBAL uint32_t*)row->cursor.address[ARGMAX] = argmax;
  }
#else
  const float reciprocal = xpu_impl_reciprocal(total);
  EACH_TILE(row) {
    const float* x = tile_of(X, row, v);
    if (LOGARITHM) {
      WRITE_TILE(Y, j, x[j] - row_max - log_total);
    } else {
      WRITE_TILE(Y, j, (HELD ? v[j] : xpu_impl_exp_of_negative(x[j] - row_max)) * reciprocal);
    }
  }
#endif
}

ROW_KERNEL
