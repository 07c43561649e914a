/* The second kernel of a SPLIT attention: a group adds up the runs of one row, in order. */
#include "attention/attention.h"

enum { EACH = (DIM + GROUP - 1) / GROUP }; /* values for a thread */
#if CPU
#define EACH_VALUE VECTORISED for (uint32_t i = 0, d = 0; i < EACH; i++, d++)
#else
#define EACH_VALUE UNROLLED for (uint32_t i = 0, d = xpu_local_id(0); i < EACH; i++, d += GROUP)
#endif

KERNEL(const Params params) {
  const Attention p = ATTENTION;
  wait_for_previous_grid();
  const uint32_t head_index = xpu_group_id(0) / row_count(&params), row = xpu_group_id(0) % row_count(&params);
  const Head head = head_at(&p, head_index);
  if (row >= rows_in(&params, head)) return;
  const uint32_t runs = cdiv(visible_to(&params, head, row), RUN * BLOCK);
  XPU_GLOBAL const float* partial = partial_of(&p, head_index, row, 0);

  float values[EACH] = {0}, weight = 0.0f;
  int32_t level = LOWEST_LEVEL;
#if !CPU
  _Pragma("unroll 8")
#endif
  for (uint32_t run = 0; run < runs; run++, partial += PARTIAL_WORDS) {
    const Join join = join_of(level, xpu_impl_bits(partial[PARTIAL_LEVEL]));
    level = join.level, weight = joined(join, weight, partial[PARTIAL_WEIGHT]);
    EACH_VALUE values[i] = joined(join, values[i], partial[min_u32(d, DIM - 1)]);
  }
  const float inverse = inverse_of(weight);
  Bytes to = row_address(&p, OUT, head, row);
  EACH_VALUE if (d < DIM) write_element(TYPE0, to + d * element_size(TYPE0), encoded(TYPE0, mean_of(values[i], inverse)));
}
