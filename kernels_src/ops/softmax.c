/* y = softmax(x) along each row, or with LOGARITHM, log_softmax(x) */
#include "loops/passes.h"
#include "xpu/math.h"

XPU_FN void process(Row* row, float* v) {
  if (HELD) read_row(1, row, v);
  float most = -0x1.fffffep127f; /* So a row of -inf has the terms 0, and not NaN. */
  EACH_ROUND(row) {
    const float* x = round_of(1, row, v);
    most = xpu_impl_max(most, round_max(row, x));
  }

  Sum sum = {{0.0f}};
  EACH_ROUND(row) {
    const float* x = round_of(1, row, v);
#if LOGARITHM
    ROW_ARRAY(terms);
#else
    float* terms = v;
#endif
    EACH_SLOWLY(j) terms[j] = xpu_impl_exp_of_negative(x[j] - most);
    add_round(&sum, row, terms, 0, 0.0f);
  }

  const float total = xpu_impl_at_least(total_of(&sum, row), 1.0f);
  const float logarithm = xpu_impl_log(total), reciprocal = xpu_impl_reciprocal(total);
  EACH_ROUND(row) {
    const float* x = round_of(1, row, v);
    if (LOGARITHM) WRITE_ROW(0, j, x[j] - most - logarithm);
    else WRITE_ROW(0, j, (HELD ? v[j] : xpu_impl_exp_of_negative(x[j] - most)) * reciprocal);
  }
}

ROW_KERNEL
