/* y = softmax(x) along each row, or with LOGARITHM, log_softmax(x)
 *
 * A cluster's groups wait for each other, so a third one on each multiprocessor pays. Its registers
 * are there if a row of bfloat16 STAYS_PACKED, and each pass decodes it again.
 */
#include "loops/passes.h"
#include "xpu/math.h"

#if STAYS_PACKED
/* The empty statements keep the compiler from holding on to the floats of the pass before. */
XPU_FN const float* unpacked(Fetched* halves, float* v) {
  EACH(j) if (j % 2) asm volatile("" : "+r"(halves->chunk[j / WIDTH].word[j % WIDTH / 2]));
  EACH(j) v[j] = value_of(1, halves, j);
  return v;
}
#define round_of(k, row, v) unpacked(&halves, v)
#endif

XPU_FN void process(Row* row, float* v) {
#if STAYS_PACKED
  Fetched halves = fetch(1, row);
#else
  if (HELD) read_row(1, row, v);
#endif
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
