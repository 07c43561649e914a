/* Passes over rows on a CPU. A thread has a row, and each step is a loop over an array on its stack.
 * The part in use is a multiple of BLOCK, so that few loops have a remainder. */
#include "loops/cpu_sums.h"

XPU_FN int64_t count_of(int k, const Row* row) { return min_u32(length_of(k, row) - row->round * SPAN, SPAN); }
XPU_FN int64_t used_of(const Row* row) { return (count_of(0, row) + BLOCK - 1) & -BLOCK; }

#if BLOCK == 64
#define IN_BLOCKS INTERLEAVED
#else
#define IN_BLOCKS VECTORISED
#endif
#define EACH(j) IN_BLOCKS for (int64_t j = 0; j < used_of(row); j++)
#define EACH_INSIDE(j) VECTORISED for (int64_t j = 0; j < count_of(0, row); j++)
/* Passes over the array leave the memory idle. So they fetch this row's result, and the next row. */
XPU_FN void prefetch_ahead(int k, const Row* row, int64_t first, int count) {
  const Bytes start = row->place.address[k] + k * row->layout->axes[0].stride[k];
  if (mode_of(k) == ADJACENT) prefetch_elements(k, start, (int64_t)row->round * SPAN + first, count);
}
#define EACH_SLOWLY(j)                                                                \
  for (int64_t first = 0; first < used_of(row); first += BLOCK)                       \
    if (prefetch_ahead(0, row, first, BLOCK), prefetch_ahead(1, row, first, BLOCK), 1) \
      IN_BLOCKS for (int64_t j = first; j < first + BLOCK; j++)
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
  ROLLED for (int64_t j = count & -16; j < used_of(row); j += 16) *(Floats*)(v + j) = padded(vector_at(v + j), count - j, 0.0f);
}
XPU_FN void clear_outside(const Row* row, float* v) { clear_from(count_of(0, row), row, v); }

XPU_FN void read_row(int k, const Row* row, float* v) {
  const Fetched x = fetch(k, row);
  const int64_t count = count_of(k, row), whole = count & -BLOCK;
  IN_BLOCKS for (int64_t j = 0; j < whole; j++) v[j] = value_of(k, &x, j);
  if (whole == used_of(row)) return;
  VECTORISED for (int64_t j = whole; j < count; j++) v[j] = value_of(k, &x, j);
  clear_from(count, row, v);
}

XPU_FN const float* round_of(int k, const Row* row, float* v) {
  if (!HELD && type_of(k) == FLOAT32 && mode_of(k) == ADJACENT && count_of(k, row) == SPAN) return (const float*)fetch(k, row).start;
  if (!HELD) read_row(k, row, v);
  return v;
}

/* Meanwhile the next row of operand 1 comes into the cache, so that reading and writing overlap. */
#define WRITE_ROW(k, j, value) store_row(k, row, [&](int64_t j) __attribute__((always_inline)) { return value; })
template <class Value> XPU_FN void store_row(int k, const Row* row, Value value) {
  const Fetched y = fetch(k, row);
  const int64_t count = count_of(k, row), whole = count & -BLOCK;
  for (int64_t first = 0; first < whole; first += BLOCK) {
    prefetch_ahead(1, row, first, BLOCK);
    IN_BLOCKS for (int64_t j = 0; j < BLOCK; j++) store(k, y.start + (first + j) * y.step, xpu_impl_bits(value(first + j)));
  }
  VECTORISED for (int64_t j = whole; j < count; j++) store(k, y.start + j * y.step, xpu_impl_bits(value(j)));
}

XPU_FN void round_like(int k, const Row* row, float* v) {
  if (size_of(k) == 2) EACH(j) v[j] = xpu_impl_float(decode(k, encode(k, xpu_impl_bits(v[j]))));
}

XPU_FN int leads_team(const Row* row) { return 1; }

XPU_FN float round_sum(Row* row, const float* v, int squares, float centre) {
  alignas(64) float sums[SPAN / 4];
  const auto term = [=](const float* at) {
    prefetch_ahead(squares ? 0 : 1, row, at - v, 16);
    const Floats x = vector_at(at);
    return squares ? (x - centre) * (x - centre) : x;
  };
  return pairwise_sum(v, count_of(0, row), term, sums);
}

XPU_FN float round_max(Row* row, const float* v) {
  const int64_t count = count_of(0, row);
  const float lowest = -__builtin_inff();
  Floats most[4] = {lowest, lowest, lowest, lowest};
  const auto larger = [](Floats& a, Floats b) { a = a > b ? a : b; };
  int64_t j = 0;
  for (; j + 64 <= count; j += 64)
    UNROLLED for (int i = 0; i < 4; i++) larger(most[i], vector_at(v + j + 16 * i));
  for (; j < count; j += 16) larger(most[0], padded(vector_at(v + j), count - j, lowest));
  larger(most[0], most[1]), larger(most[2], most[3]), larger(most[0], most[2]);
  larger(most[0], exchanged<8>(most[0])), larger(most[0], exchanged<4>(most[0]));
  larger(most[0], exchanged<2>(most[0])), larger(most[0], exchanged<1>(most[0]));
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
