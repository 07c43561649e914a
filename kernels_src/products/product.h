/* What the kernels of matmul, linear and search share. xpu/products/product.py writes the other side.
 *
 * A kernel sums a[batch, row, :] * b[batch, column, :], and FORM makes a score of that sum and of two
 * terms for each side. Where RUN is 1, it stores the score. Else it stores, for each RUN neighbouring
 * columns, the rank of the best one.
 *
 * With GATHERED, each batch has its own columns: those of the runs that a list names.
 */
#include "elements.h"

#define SUMS 1           /* the sum */
#define SHIFTED 2        /* Terms: the zero point, and the sum of the codes. */
#define SCALED 3         /* Terms: the scale. */
#define BIASED 4         /* Terms: the scale, and for the weight the bias. */
#define WHOLE_DISTANCE 5 /* Terms: none, and the sum of the squared codes. */
#define DISTANCE 6       /* Terms: the scale, and the squared length. */

#define FLOAT_SCORES (FORM == SCALED || FORM == BIASED || FORM == DISTANCE)
#define DISTANCES (FORM == WHOLE_DISTANCE || FORM == DISTANCE)
#include "products/ranks.h"

enum { OUT, A, B, A_FIRST, A_SECOND, B_FIRST, B_SECOND, OPERANDS };
enum { UNUSED = -1, CONSTANT = -2 }; /* types of terms that have no memory */

typedef struct { int64_t start, batch, row, column, depth; } Strides; /* in bytes */

typedef struct {
  Strides of[OPERANDS]; /* A constant term's start is its value. */
  uint32_t batches, rows, columns;
  uint32_t depth;       /* with any padding */
  uint32_t length;      /* the depth without it */
  uint32_t listed, run; /* with GATHERED: the runs in each batch's list, and the columns in each */
  uint32_t parts;       /* CPU kernels: into how many tasks the rows are cut */
} Shape;

typedef struct {
  const Shape* shape;
  Bytes base[OPERANDS], spare; /* The spare is the list, or a CPU's room for packing. */
} Product;

#define PRODUCT_PARAMETERS \
  Bytes out, Bytes a, Bytes b, Bytes a1, Bytes a2, Bytes b1, Bytes b2, Bytes spare, const Shape shape
#define PRODUCT {&shape, {out, a, b, a1, a2, b1, b2}, spare}

typedef struct { uint32_t batch, row, column; } Spot;
typedef struct { uint32_t first, second; } Terms;

XPU_FN uint32_t pieces_in(uint32_t extent, uint32_t piece) { return (extent + piece - 1) / piece; }

XPU_FN Bytes address(const Product* p, int k, uint32_t batch, uint32_t row, uint32_t column) {
  const Strides* s = &p->shape->of[k];
  return p->base[k] + s->start + batch * s->batch + row * s->row + column * s->column;
}

/* Past the edge these give the last one again, so that only stores need a guard. */
XPU_FN Bytes row_address(const Product* p, int k, uint32_t batch, uint32_t row) {
  return address(p, k, batch, least(row, p->shape->rows - 1), 0);
}
XPU_FN Bytes column_address(const Product* p, int k, uint32_t batch, uint32_t column) {
  return address(p, k, batch, 0, least(column, p->shape->columns - 1));
}

XPU_FN uint32_t term(const Product* p, int k, int type, uint32_t batch, uint32_t index) {
  if (type < 0) return type == CONSTANT ? (uint32_t)p->shape->of[k].start : 0;
  Bytes there = k < B_FIRST ? row_address(p, k, batch, index) : column_address(p, k, batch, index);
  return decoded(type, read_element(type, there));
}

XPU_FN Terms row_terms(const Product* p, uint32_t batch, uint32_t row) {
  Terms terms = {term(p, A_FIRST, TYPE3, batch, row), term(p, A_SECOND, TYPE4, batch, row)};
  return terms;
}
XPU_FN Terms column_terms(const Product* p, uint32_t batch, uint32_t column) {
  Terms terms = {term(p, B_FIRST, TYPE5, batch, column), term(p, B_SECOND, TYPE6, batch, column)};
  return terms;
}

/* Each form is symmetric, so the host may swap the sides. */
XPU_FN uint32_t score(const Product* p, uint32_t sum, Terms a, Terms b) {
  if (FORM == SUMS) return sum;
  if (FORM == SHIFTED) return sum - a.first * b.second - b.first * (a.second - p->shape->length * a.first);
  if (FORM == WHOLE_DISTANCE) return a.second + b.second - 2 * sum;
  float y = (float)(int32_t)sum * (xpu_impl_float(a.first) * xpu_impl_float(b.first));
  if (FORM == BIASED) y += xpu_impl_float(TYPE4 == UNUSED ? b.second : a.second);
  if (FORM == DISTANCE) {
    y = (xpu_impl_float(a.second) + xpu_impl_float(b.second)) - 2.0f * y;
    y = y < 0.0f ? 0.0f : y;
  }
  return xpu_impl_bits(y);
}

XPU_FN void store(const Product* p, uint32_t batch, uint32_t row, uint32_t column, uint32_t value) {
  write_element(TYPE0, address(p, OUT, batch, row, column), encoded(TYPE0, value));
}

XPU_FN uint32_t columns_to_visit(const Shape* shape) {
  return GATHERED ? shape->listed * shape->run : shape->columns;
}

/* The column of b behind a column of the result. */
XPU_FN uint32_t source_column(const Product* p, Spot spot) {
  if (!GATHERED) return spot.column;
  XPU_GLOBAL const uint32_t* list = (XPU_GLOBAL const uint32_t*)p->spare;
  uint32_t run = p->shape->run;
  return list[(uint64_t)spot.batch * p->shape->listed + spot.column / run] * run + spot.column % run;
}

XPU_FN uint32_t tile_count(const Shape* shape, uint32_t rows, uint32_t columns) {
  return shape->batches * pieces_in(shape->rows, rows) * pieces_in(columns_to_visit(shape), columns);
}

/* Tiles follow each other down a band and then across, so those that run together share operands. */
XPU_FN Spot tile_at(const Shape* shape, uint32_t rows, uint32_t columns, uint32_t index) {
  const uint32_t band = 2048 / rows;
  uint32_t down = pieces_in(shape->rows, rows), across = pieces_in(columns_to_visit(shape), columns);
  uint32_t batch = index / (down * across);
  index -= batch * down * across;
  uint32_t top = index / across / band * band, height = least(band, down - top);
  index -= top * across;
  Spot corner = {batch, (top + index % height) * rows, index / height * columns};
  return corner;
}
