/* ROW_THREADS threads add up the runs of one row, in order, and store the row's result. */
#ifndef ROW_THREADS
#define ROW_THREADS GROUP
#endif
enum { THREAD_VALUES = (HEAD_DIM + ROW_THREADS - 1) / ROW_THREADS };

/* The thread's value i is the row's element d. */
#if CPU
#define EACH_THREAD_VALUE VECTORISED for (uint32_t i = 0, d = 0; i < THREAD_VALUES; i++, d++)
#else
#define EACH_THREAD_VALUE                                                            \
  UNROLLED for (uint32_t i = 0, d = xpu_local_id(0) % ROW_THREADS; i < THREAD_VALUES; \
                i++, d += ROW_THREADS)
#endif

XPU_FN void merge_runs(const Attention* p, Head head, uint32_t row) {
  const uint32_t runs = cdiv(visible_to(p->params, head, row), RUN * BLOCK);
  const uint32_t first_run = first_block_seen(head, row) / RUN;
  XPU_GLOBAL const float* partial = partial_of(p, head, row, first_run);
  const float shift = HAS_SINKS ? partial[PARTIAL_SHIFT] : 0.0f;

  float values[THREAD_VALUES] = {0}, weight = 0.0f;
  int32_t level = LOWEST_LEVEL;
#if !CPU
  _Pragma("unroll 8")
#endif
  for (uint32_t run = first_run; run < runs; run++, partial += PARTIAL_WORDS) {
    const Join join = join_of(level, xpu_impl_bits(partial[PARTIAL_LEVEL]));
    level = join.level;
    weight = joined(join, weight, partial[PARTIAL_WEIGHT]);
    EACH_THREAD_VALUE values[i] = joined(join, values[i], partial[min_u32(d, HEAD_DIM - 1)]);
  }
  const float inverse_weight = inverse_of(with_sink(p, head, row, weight, level, shift));
  Bytes to = row_address(p, OUT, head, row);
  EACH_THREAD_VALUE if (d < HEAD_DIM) store_mean(to, d, values[i], inverse_weight);
}
