/* The results of a gemm whose K was split. Here the operand a holds each split's sums.
 * A work-item takes one result. */
#include "gemm/gemm.h"

KERNEL(const Params params) {
  const Gemm p = GEMM;
  uint32_t index = (uint32_t)xpu_global_id(0), line = index / params.n, sum = 0;
  Spot spot = {line / params.m, line % params.m, index % params.n};
  if (spot.batch >= params.batches) return;
  Bytes part = address(&p, A, spot.batch, spot.row, spot.column);
  _Pragma("unroll 8") for (uint32_t i = 0; i < params.k; i++, part += params.of[A].k)
    sum += *(XPU_GLOBAL uint32_t*)part;
  Terms of_row = row_terms(&p, spot.batch, spot.row);
  store(&p, spot.batch, spot.row, spot.column, score(&p, sum, of_row, column_terms(&p, spot.batch, spot.column)));
}
