/* How the portable GPU kernels end: a slab of sums in shared memory becomes results. */
#include "ops/dot4.h"

#define SLAB_PITCH (TILE_COLUMNS + 1)

XPU_FN int32_t dot16(Words4 a, Words4 b, int32_t c) {
  return dot4(a.w, b.w, dot4(a.z, b.z, dot4(a.y, b.y, dot4(a.x, b.x, c))));
}

/* The whole group calls it, after a barrier. Each thread keeps to one column. */
XPU_FN void finish_slab(const Product* p, Spot corner, XPU_SHARED_PTR uint32_t* slab, uint32_t rows) {
  const uint32_t self = xpu_local_id(0), across = self % TILE_COLUMNS;
  uint32_t source = source_column(p, corner) + across, inside = source < p->shape->columns;
  Terms of_column = column_terms(p, corner.batch, source);
  const int32_t left = p->shape->rows - corner.row;
  rows = left < 0 ? 0 : least(rows, left);
  for (uint32_t down = self / TILE_COLUMNS; down < rows; down += GROUP / TILE_COLUMNS) {
    XPU_SHARED_PTR uint32_t* cell = slab + down * SLAB_PITCH + across;
    uint32_t value = score(p, *cell, row_terms(p, corner.batch, corner.row + down), of_column);
    value = inside ? value : WORST_SCORE;
    if (RUN > 1) *cell = rank_of(value);
    else if (inside || GATHERED) store(p, corner.batch, corner.row + down, corner.column + across, value);
  }
#if RUN > 1
  xpu_barrier();
  for (uint32_t i = self; i < rows * (TILE_COLUMNS / RUN); i += GROUP) {
    uint32_t down = i / (TILE_COLUMNS / RUN), first = i % (TILE_COLUMNS / RUN) * RUN, best = 0;
    UNROLLED for (int j = 0; j < RUN; j++) best = greatest(best, slab[down * SLAB_PITCH + first + j]);
    if (corner.column + first < p->shape->columns)
      store(p, corner.batch, corner.row + down, (corner.column + first) / RUN, best);
  }
#endif
}
