/* The results of a product whose depth was cut into parts. Here the operand a holds each part's sums.
 * A work-item takes one result. */
#include "products/product.h"

XPU_IMPL_SIZED_KERNEL(GROUP) product(PRODUCT_PARAMETERS) {
  const Product p = PRODUCT;
  uint32_t index = (uint32_t)xpu_global_id(0), line = index / shape.columns, sum = 0;
  Spot spot = {line / shape.rows, line % shape.rows, index % shape.columns};
  if (spot.batch >= shape.batches) return;
  Bytes part = address(&p, A, spot.batch, spot.row, spot.column);
  _Pragma("unroll 8") for (uint32_t i = 0; i < shape.depth; i++, part += shape.of[A].depth)
    sum += *(XPU_GLOBAL uint32_t*)part;
  Terms of_row = row_terms(&p, spot.batch, spot.row);
  store(&p, spot.batch, spot.row, spot.column, score(&p, sum, of_row, column_terms(&p, spot.batch, spot.column)));
}
