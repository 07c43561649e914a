/* How the portable GPU kernels end: a slab of sums in shared memory becomes results. */
#include "ops/dot4.h"

#define SLAB_PITCH (TILE_N + 1)

XPU_FN int32_t dot16(Words4 a, Words4 b, int32_t c) {
  return dot4(a.w, b.w, dot4(a.z, b.z, dot4(a.y, b.y, dot4(a.x, b.x, c))));
}

/* The whole group calls it, after a barrier. Each thread keeps to one column. */
XPU_FN void finish_slab(const Gemm* p, Spot corner, XPU_SHARED_PTR uint32_t* slab, uint32_t rows) {
  const uint32_t self = xpu_local_id(0), across = self % TILE_N;
  uint32_t source = source_column(p, corner) + across, inside = source < p->params->n;
  Terms of_column = column_terms(p, corner.batch, source);
  const int32_t left = p->params->m - corner.row;
  rows = left < 0 ? 0 : min_u32(rows, left);
  for (uint32_t down = self / TILE_N; down < rows; down += GROUP / TILE_N) {
    XPU_SHARED_PTR uint32_t* cell = slab + down * SLAB_PITCH + across;
    uint32_t value = score(p, *cell, row_terms(p, corner.batch, corner.row + down), of_column);
    value = inside ? value : WORST_SCORE;
    if (RUN > 1) *cell = sort_key(value);
    else if (inside || GATHERED) store(p, corner.batch, corner.row + down, corner.column + across, value);
  }
#if RUN > 1
  xpu_barrier();
  for (uint32_t i = self; i < rows * (TILE_N / RUN); i += GROUP) {
    uint32_t down = i / (TILE_N / RUN), first = i % (TILE_N / RUN) * RUN, best = 0;
    UNROLLED for (int j = 0; j < RUN; j++) best = max_u32(best, slab[down * SLAB_PITCH + first + j]);
    if (corner.column + first < p->params->n)
      store(p, corner.batch, corner.row + down, (corner.column + first) / RUN, best);
  }
#endif
}
