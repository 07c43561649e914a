/* result = dot(a, b) on vectors of LENGTH floats, or with ADDS, dot2add(a, b, c).
 *
 * PACKED says that every operand is one aligned run. A GPU thread then takes WIDTH results, whose
 * inputs are LENGTH whole chunks of each operand. Otherwise WIDTH is 1.
 */
#include "loops/loop.h"

XPU_FN uint32_t apply(const float* a, const float* b, uint32_t c) {
  float sum = xpu_impl_multiply(a[0], b[0]);
  UNROLLED for (int i = 1; i < LENGTH; i++) sum = xpu_impl_add_product(sum, a[i], b[i]);
  return xpu_impl_bits(ADDS ? sum + xpu_impl_float(c) : sum);
}

/* The result that lies j places further along the innermost axis. */
XPU_FN uint32_t result_at(const Layout* layout, Place place, int64_t j) {
  float vectors[3][LENGTH];
  UNROLLED for (int k = 1; k < 3; k++) {
    int64_t step = PACKED ? size_of(k) : layout->step[k];
    int64_t stride = PACKED ? LENGTH * step : layout->axes[0].stride[k];
    UNROLLED for (int i = 0; i < LENGTH; i++)
      vectors[k][i] = xpu_impl_float(load(k, place.address[k] + j * stride + i * step));
  }
  int64_t stride = PACKED ? size_of(3) : layout->axes[0].stride[3];
  return apply(vectors[1], vectors[2], value_at(3, layout, place, j * stride));
}

#if CPU

KERNEL(Layout layout) {
  const Pointers pointers = POINTERS;
  int64_t stride = PACKED ? size_of(0) : layout.axes[0].stride[0];
  for (uint32_t index = batch_begin(&layout), end = batch_end(&layout); index < end;) {
    Place place = locate(&layout, pointers, index);
    int64_t run = min_u32(end - index, layout.axes[0].extent - place.column);
    VECTORISED for (int64_t j = 0; j < run; j++)
      store(0, place.address[0] + j * stride, result_at(&layout, place, j));
    index += run;
  }
}

#else

XPU_FN Chunk apply_chunk(const Chunk* a, const Chunk* b, const Chunk* c) {
  Chunk results = zero_chunk();
  UNROLLED for (int j = 0; j < WIDTH; j++) {
    float x[LENGTH], y[LENGTH];
    UNROLLED for (int i = 0, at = j * LENGTH; i < LENGTH; i++, at++) {
      x[i] = xpu_impl_float(element(1, &a[at / WIDTH], at % WIDTH));
      y[i] = xpu_impl_float(element(2, &b[at / WIDTH], at % WIDTH));
    }
    insert_bits(0, &results, j, encode(0, apply(x, y, value_in(3, c, j))));
  }
  return results;
}

KERNEL(Layout layout) {
  const Pointers pointers = POINTERS;
  uint32_t whole = layout.size / WIDTH * WIDTH;
  uint32_t first = (xpu_group_id(0) * CHUNKS * GROUP + xpu_local_id(0)) * WIDTH;

  Chunk a[CHUNKS][LENGTH], b[CHUNKS][LENGTH], c[CHUNKS];
  Bytes result[CHUNKS];
  UNROLLED for (int n = 0; n < CHUNKS; n++) {
    Place place = locate(&layout, pointers, first + n * GROUP * WIDTH);
    result[n] = place.address[0];
    if (place.index < whole) {
      UNROLLED for (int i = 0; i < LENGTH; i++) {
        a[n][i] = load_aligned(1, place.address[1] + i * (PACKED ? chunk_bytes(1) : layout.step[1]));
        b[n][i] = load_aligned(2, place.address[2] + i * (PACKED ? chunk_bytes(2) : layout.step[2]));
      }
      c[n] = load_chunk(3, &layout, pointers, place, 0);
    }
  }
  UNROLLED for (int n = 0; n < CHUNKS; n++) {
    if (first + n * GROUP * WIDTH < whole) {
      Chunk values = apply_chunk(a[n], b[n], &c[n]);
      store_aligned(0, result[n], &values);
    }
  }

  if (WIDTH > 1 && xpu_group_id(0) == 0 && whole + xpu_local_id(0) < layout.size) {
    Place place = locate(&layout, pointers, whole + xpu_local_id(0));
    store(0, place.address[0], result_at(&layout, place, 0));
  }
}

#endif
