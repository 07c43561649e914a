/* Passes over rows on a CPU. A thread has a row, and each step is a loop over an array on its stack.
 * The part in use is whole blocks of 64, so that few loops have a remainder. */
#include "loops/cpu_sums.h"

XPU_FN int64_t count_of(int k, const Row* row) { return min_u32(length_of(k, row) - row->round * SPAN, SPAN); }
XPU_FN int64_t used_of(const Row* row) {
  const int64_t granule = PADDED < 0 ? 16 : 64;
  return (count_of(0, row) + granule - 1) & -granule;
}

#define EACH(j) VECTORISED for (int64_t j = 0; j < used_of(row); j++)
#define EACH_INSIDE(j) VECTORISED for (int64_t j = 0; j < count_of(0, row); j++)
#define ROW_ARRAY(name) alignas(64) float name[SPAN]

typedef struct { Bytes start; int64_t step; uint32_t constant; } Fetched;

XPU_FN Fetched fetch(int k, const Row* row) {
  const int64_t step = stride_of(k, row->layout->step[k]);
  return {row->place.address[k] + (int64_t)row->round * SPAN * step, step, row->layout->value[k]};
}

XPU_FN float value_of(int k, const Fetched* x, int64_t j) {
  return xpu_impl_float(mode_of(k) == CONSTANT ? x->constant : load(k, x->start + j * x->step));
}

XPU_FN void clear_from(int64_t count, const Row* row, float* v) {
  ROLLED for (int64_t j = count & -16; j < used_of(row); j += 16) *(Floats*)(v + j) = padded(v, j, count, 0.0f);
}
XPU_FN void clear_outside(const Row* row, float* v) { clear_from(count_of(0, row), row, v); }

XPU_FN void read_row(int k, const Row* row, float* v) {
  const Fetched x = fetch(k, row);
  VECTORISED for (int64_t j = 0; j < count_of(k, row); j++) v[j] = value_of(k, &x, j);
  clear_from(count_of(k, row), row, v);
}

#define WRITE_ROW(k, j, value) store_row(k, row, [&](int64_t j) { return value; })
template <class Value> XPU_FN void store_row(int k, const Row* row, Value value) {
  const Fetched y = fetch(k, row);
  VECTORISED for (int64_t j = 0; j < count_of(k, row); j++) store(k, y.start + j * y.step, xpu_impl_bits(value(j)));
}

XPU_FN void round_like(int k, const Row* row, float* v) {
  if (size_of(k) == 2) EACH(j) v[j] = xpu_impl_float(decode(k, encode(k, xpu_impl_bits(v[j]))));
}

XPU_FN int leads_team(const Row* row) { return 1; }

XPU_FN float round_sum(Row* row, const float* v, int squares) {
  alignas(64) float sums[SPAN / 4];
  return pairwise_sum(v, count_of(0, row), squares, sums);
}

XPU_FN float round_max(Row* row, const float* v) {
  const int64_t count = count_of(0, row);
  Floats most[4] = {NEGATIVE_INFINITY, NEGATIVE_INFINITY, NEGATIVE_INFINITY, NEGATIVE_INFINITY};
  const auto larger = [](Floats& a, Floats b) { a = a > b ? a : b; };
  int64_t j = 0;
  for (; j + 64 <= count; j += 64)
    UNROLLED for (int i = 0; i < 4; i++) larger(most[i], *(const Floats*)(v + j + 16 * i));
  for (; j < count; j += 16) larger(most[0], padded(v, j, count, NEGATIVE_INFINITY));
  UNROLLED for (int i = 1; i < 4; i++) larger(most[0], most[i]);
  UNROLLED for (int step = 0; step < 4; step++) {
    const Floats all = most[0];
    larger(most[0] = evens(all, all), odds(all, all));
  }
  return most[0][0];
}

XPU_FN uint32_t round_max_abs(int k, Row* row, const float* v) {
  uint32_t most = 0;
  EACH(j) most = max_u32(most, xpu_impl_bits(v[j]) & 0x7FFFFFFFu);
  return most;
}

#define ROW_KERNEL                                                                                \
  KERNEL(Layout layout) {                                                                         \
    const Pointers pointers = POINTERS;                                                           \
    ROW_ARRAY(v);                                                                                 \
    for (uint32_t index = batch_begin(&layout), end = batch_end(&layout); index < end; index++) { \
      Row row = {&layout, locate(&layout, pointers, index), layout.length, 0,                     \
                 HELD ? 1 : cdiv(layout.length, SPAN)};                                           \
      process(&row, v);                                                                           \
    }                                                                                             \
  }
