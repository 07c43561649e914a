/* For each of `items` tokens, 0 plus `weight * y[row]` for each of its TOP_K pairs in turn. Y has
 * `limit` rows of `length`. A CPU's group takes a token, and a GPU's thread four of its columns.
 * With ADDS, the RESIDUAL is added last. */
#include "latency.h"

enum { WIDTH = CPU ? 64 : 4 };

XPU_FN void load_columns(float* to, XPU_GLOBAL const float* from) {
  if (!CPU && ALIGNED) {
    const Words4 chunk = *(XPU_GLOBAL const Words4*)from;
    to[0] = xpu_impl_float(chunk.x);
    to[1] = xpu_impl_float(chunk.y);
    to[2] = xpu_impl_float(chunk.z);
    to[3] = xpu_impl_float(chunk.w);
  } else {
    UNROLLED for (int j = 0; j < WIDTH; j++) to[j] = from[j];
  }
}

XPU_FN void sum_columns(Bytes sums, Bytes y, Bytes rows, Bytes weights, Bytes residual,
                        const Sizes* sizes, uint64_t token, uint32_t column) {
  const uint64_t offset = token * sizes->length + column;
  float totals[WIDTH] = {0.0f}, residuals[WIDTH];
  if (ADDS) load_columns(residuals, (XPU_GLOBAL const float*)residual + offset);
  _Pragma("unroll 8") for (uint32_t choice = 0; choice < TOP_K; choice++) {
    const uint64_t pair = token * TOP_K + choice;
    const uint64_t row = min_u32(((XPU_GLOBAL const uint32_t*)rows)[pair], sizes->limit - 1);
    const float weight = ((XPU_GLOBAL const float*)weights)[pair];
    float outputs[WIDTH];
    load_columns(outputs, (XPU_GLOBAL const float*)y + row * sizes->length + column);
    UNROLLED for (int j = 0; j < WIDTH; j++) totals[j] += weight * outputs[j];
  }
  XPU_GLOBAL float* to = (XPU_GLOBAL float*)sums + offset;
  UNROLLED for (int j = 0; j < WIDTH; j++)
    to[j] = xpu_impl_quiet(ADDS ? residuals[j] + totals[j] : totals[j]);
}

LATENCY_KERNEL(const Sizes sizes) {
  wait_for_previous_grid();
  const uint32_t first = (uint32_t)xpu_global_id(0) * (CPU ? sizes.length : WIDTH);
  const uint32_t token = first / sizes.length;
  if (token >= sizes.items) return;
  ROLLED for (uint32_t done = 0; done < (CPU ? sizes.length : WIDTH); done += WIDTH)
    sum_columns(POINTER(SUMS), POINTER(Y), POINTER(ROWS), POINTER(WEIGHTS), POINTER(RESIDUAL),
                &sizes, token, first % sizes.length + done);
}
