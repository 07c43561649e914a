/* A gemm with so few rows that reading b is all the cost.
 *
 * A group takes 32 columns, and a team of its threads takes each. A thread reads 16 bytes of its
 * column at a time, several ahead, and finds the rows in the cache. Rows and columns are aligned to
 * 16 bytes, and padded to a multiple of that.
 */
#include "gemm/gemm.h"

#define TILE_N 32
#define TEAM (GROUP / TILE_N)
#include "gemm/slab.h"

#define AHEAD (XPU_DOT4 == XPU_DOT4_SCALAR ? 3 : TILE_M > 2 || GATHERED ? 4 : 8)

/* A thread's next `count` chunks. All its loads from the column start before the first is used. */
XPU_FN void add(int32_t* sums, const Gemm* p, Spot corner, XPU_GLOBAL const Words4* column,
                uint32_t first, int count) {
  Words4 held[AHEAD];
  UNROLLED for (int i = 0; i < AHEAD; i++)
    if (i < count) held[i] = column[first + i * TEAM];
  UNROLLED for (int r = 0; r < TILE_M; r++) {
    XPU_GLOBAL const Words4* row = (XPU_GLOBAL const Words4*)row_address(p, A, corner.batch, corner.row + r);
    UNROLLED for (int i = 0; i < AHEAD; i++)
      if (i < count) sums[r] = dot16(row[first + i * TEAM], held[i], sums[r]);
  }
}

KERNEL(const Params params) {
  XPU_SHARED uint32_t slab[TILE_M * SLAB_PITCH], shares[TILE_M][GROUP];
  const Gemm p = GEMM;
  const uint32_t self = xpu_local_id(0), chunks = params.k / 16;
  Spot corner = tile_at(&params, TILE_M, TILE_N, xpu_group_id(0));
  XPU_GLOBAL const Words4* column = (XPU_GLOBAL const Words4*)column_address(
      &p, B, corner.batch, source_column(&p, corner) + self / TEAM);

  int32_t sums[TILE_M] = {0};
  uint32_t next = self % TEAM;
  ROLLED for (; next + (AHEAD - 1) * TEAM < chunks; next += AHEAD * TEAM)
    add(sums, &p, corner, column, next, AHEAD);
  if (AHEAD > 3 && next + 2 * TEAM < chunks) add(sums, &p, corner, column, next, 3), next += 3 * TEAM;
  ROLLED for (; next < chunks; next += TEAM) add(sums, &p, corner, column, next, 1);

  UNROLLED for (int r = 0; r < TILE_M; r++) shares[r][self] = sums[r];
  xpu_barrier();
  for (uint32_t i = self; i < TILE_M * TILE_N; i += GROUP) {
    uint32_t down = i / TILE_N, across = i % TILE_N, sum = 0;
    UNROLLED for (int j = 0; j < TEAM; j++) sum += shares[down][across * TEAM + j];
    slab[down * SLAB_PITCH + across] = sum;
  }
  xpu_barrier();
  finish_slab(&p, corner, slab, TILE_M);
}
