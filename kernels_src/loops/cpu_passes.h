/* Passes over rows on a CPU. One thread takes a row, and each step is a loop over an array on its
 * stack. The part in use is a multiple of BLOCK, so that few loops have a remainder. */
#include "loops/cpu_sums.h"

typedef struct {
  const Layout* layout;
  Cursor cursor;
  uint32_t length;
  uint32_t tile, tiles;
} Row;

/* The number of operand k's elements in the current tile. */
XPU_FN int64_t count_of(int k, const Row* row) {
  return min_u32(LENGTH_OF(k, row) - row->tile * SPAN, SPAN);
}

/* The number of the array's elements that are in use. */
XPU_FN int64_t used_of(const Row* row) { return (count_of(RESULT, row) + BLOCK - 1) & -BLOCK; }

/* Passes over the array leave the memory idle. So they prefetch this row of the RESULT, and the
 * next row of the INPUT. */
XPU_FN void prefetch_ahead(int k, const Row* row, int64_t first, int count) {
  const int rows_ahead = k == INPUT;
  const Bytes start = row->cursor.address[k] + rows_ahead * row->layout->axes[0].stride[k];
  if (mode_of(k) == ADJACENT) prefetch_elements(k, start, (int64_t)row->tile * SPAN + first, count);
}

/* Whether a block of the array is in use. If it is, this also prefetches for it. */
XPU_FN bool begin_block(const Row* row, int64_t first) {
  if (first >= used_of(row)) return false;
  prefetch_ahead(RESULT, row, first, BLOCK);
  prefetch_ahead(INPUT, row, first, BLOCK);
  return true;
}

#if BLOCK == 64
#define IN_BLOCKS INTERLEAVED
#else
#define IN_BLOCKS VECTORISED
#endif
#define EACH(j) IN_BLOCKS for (int64_t j = 0; j < used_of(row); j++)
#define EACH_INSIDE(j) VECTORISED for (int64_t j = 0; j < count_of(RESULT, row); j++)
#define EACH_HEAVY(j)                                              \
  for (int64_t first = 0; begin_block(row, first); first += BLOCK) \
    IN_BLOCKS for (int64_t j = first; j < first + BLOCK; j++)
#define ROW_ARRAY(name) alignas(64) float name[SPAN]

/* On a CPU, a fragment is only a description of where the elements are. */
typedef struct {
  Bytes start;
  int64_t step;
  uint32_t constant;
} Fragment;

XPU_FN Fragment fetch(int k, const Row* row) {
  const int64_t step = stride_of(k, row->layout->step[k]);
  return {row->cursor.address[k] + (int64_t)row->tile * SPAN * step, step, row->layout->value[k]};
}

XPU_FN float value_of(int k, const Fragment* x, int64_t j) {
  return xpu_impl_float(mode_of(k) == CONSTANT ? x->constant : load(k, x->start + j * x->step));
}

XPU_FN void clear_from(int64_t count, const Row* row, float* v) {
  ROLLED for (int64_t j = count & -16; j < used_of(row); j += 16)
    *(Floats*)(v + j) = padded(vector_at(v + j), count - j, 0.0f);
}

XPU_FN void clear_outside(const Row* row, float* v) { clear_from(count_of(RESULT, row), row, v); }

XPU_FN void read_tile(int k, const Row* row, float* v) {
  const Fragment x = fetch(k, row);
  const int64_t count = count_of(k, row);
  const int64_t in_blocks = count & -BLOCK;
  IN_BLOCKS for (int64_t j = 0; j < in_blocks; j++) v[j] = value_of(k, &x, j);
  if (in_blocks == used_of(row)) return;
  VECTORISED for (int64_t j = in_blocks; j < count; j++) v[j] = value_of(k, &x, j);
  clear_from(count, row, v);
}

XPU_FN void hold_row(int k, Row* row, float* v) {
  if (HELD) read_tile(k, row, v);
}

XPU_FN const float* tile_of(int k, Row* row, float* v) {
  if (HELD) return v;
  if (type_of(k) == FLOAT32 && mode_of(k) == ADJACENT && count_of(k, row) == SPAN)
    return (const float*)fetch(k, row).start;
  read_tile(k, row, v);
  return v;
}

/* It prefetches the next row of the INPUT as it goes, so that reading and writing overlap. */
template <class Value> XPU_FN void store_tile(int k, const Row* row, Value value) {
  const Fragment y = fetch(k, row);
  const int64_t count = count_of(k, row);
  const int64_t in_blocks = count & -BLOCK;
  for (int64_t first = 0; first < in_blocks; first += BLOCK) {
    prefetch_ahead(INPUT, row, first, BLOCK);
    IN_BLOCKS for (int64_t j = 0; j < BLOCK; j++)
      store(k, y.start + (first + j) * y.step, xpu_impl_bits(value(first + j)));
  }
  VECTORISED for (int64_t j = in_blocks; j < count; j++)
    store(k, y.start + j * y.step, xpu_impl_bits(value(j)));
}
#define WRITE_TILE(k, j, value) \
  store_tile(k, row, [&](int64_t j) __attribute__((always_inline)) { return value; })

XPU_FN void round_like(int k, const Row* row, float* v) {
  if (size_of(k) == 2) {
    EACH(j) v[j] = xpu_impl_float(decode(k, encode(k, xpu_impl_bits(v[j]))));
  }
}

XPU_FN int leads_team(const Row* row) { return 1; }

XPU_FN float tile_sum(Row* row, const float* v, int squares, float mean) {
  alignas(64) float sums[SPAN / 4];
  const auto term = [=](const float* at) {
    prefetch_ahead(squares ? RESULT : INPUT, row, at - v, 16);
    const Floats x = vector_at(at);
    return squares ? (x - mean) * (x - mean) : x;
  };
  return pairwise_sum(v, count_of(RESULT, row), term, sums);
}

XPU_FN float tile_max(Row* row, const float* v) {
  const int64_t count = count_of(RESULT, row);
  const float lowest = -__builtin_inff();
  Floats maxima[4] = {lowest, lowest, lowest, lowest};
  const auto keep_larger = [](Floats& a, Floats b) { a = a > b ? a : b; };
  int64_t j = 0;
  for (; j + 64 <= count; j += 64) {
    UNROLLED for (int i = 0; i < 4; i++) keep_larger(maxima[i], vector_at(v + j + 16 * i));
  }
  for (; j < count; j += 16) keep_larger(maxima[0], padded(vector_at(v + j), count - j, lowest));
  keep_larger(maxima[0], maxima[1]);
  keep_larger(maxima[2], maxima[3]);
  keep_larger(maxima[0], maxima[2]);
  keep_larger(maxima[0], shuffle_xor<8>(maxima[0]));
  keep_larger(maxima[0], shuffle_xor<4>(maxima[0]));
  keep_larger(maxima[0], shuffle_xor<2>(maxima[0]));
  keep_larger(maxima[0], shuffle_xor<1>(maxima[0]));
  return maxima[0][0];
}

XPU_FN uint32_t tile_find(Row* row, const float* v, float value) {
  uint32_t first = NO_COLUMN;
  const uint32_t start = row->tile * SPAN, count = count_of(RESULT, row);
  VECTORISED for (uint32_t j = 0; j < count; j++)
    first = min_u32(first, v[j] == value ? start + j : NO_COLUMN);
  return first;
}

XPU_FN uint32_t tile_max_abs(int k, Row* row, const float* v) {
  uint32_t max_abs = 0;
  EACH(j) max_abs = max_u32(max_abs, xpu_impl_bits(v[j]) & 0x7FFFFFFFu);
  return max_abs;
}

#define ROW_KERNEL                                                                                \
  KERNEL(Layout layout) {                                                                         \
    const Pointers pointers = POINTERS;                                                           \
    ROW_ARRAY(v);                                                                                 \
    for (uint32_t index = batch_begin(&layout), end = batch_end(&layout); index < end; index++) { \
      Row row = {.layout = &layout,                                                               \
                 .cursor = locate(&layout, pointers, index),                                      \
                 .length = layout.length,                                                         \
                 .tile = 0,                                                                       \
                 .tiles = HELD ? 1 : cdiv(layout.length, SPAN)};                                  \
      process(&row, v);                                                                           \
    }                                                                                             \
  }
