/* The known-answer check of a CPU's tile: a group finds one row of 64 by 64 sums, 64 bytes deep. */
#include "elements.h"
#include "gemm/cpu/vectors.h"
#include "gemm/cpu/tile.h"

enum { DEPTH = 64, SIDE = 64 };

#ifdef __AMX_INT8__
#include "gemm/cpu/amx.h"

/* Finds the row's sums for one vector of a strip again, on AMX. */
XPU_FN Vector sums_on_tiles(Bytes a, uint32_t row, const Vector* columns) {
  Vector sums[AMX_ROWS];
  configure_tiles();
  load_tile<1>(a + row / AMX_ROWS * AMX_ROWS * DEPTH, DEPTH);
  load_tile<2>(columns, 4 * STRIP);
  multiply_tiles<0, 1, 2>(A_SIGNED);
  store_tile<0>(sums, VECTOR_BYTES);
  release_tiles();
  return sums[row % AMX_ROWS];
}
#endif

XPU_KERNEL selfcheck(Bytes a, Bytes b, uint32_t* sums) {
  alignas(64) uint8_t workspace[2 * TILE_M * DEPTH];
  Rows rows = {{}, workspace};
  for (uint32_t r = 0; r < TILE_M; r++)
    rows.lines[r] = a + min_u32(xpu_group_id(0) / TILE_M * TILE_M + r, SIDE - 1) * DEPTH;
  prepare(rows, DEPTH, TILE_M);
  for (uint32_t column = 0; column < SIDE; column += STRIP) {
    Vector strip[DEPTH / 4][VECTORS];
    Vector tile[TILE_M][VECTORS];
    ROLLED for (uint32_t i = 0; i < DEPTH / 4 * STRIP; i++)
      ((uint32_t*)strip)[i] =
          load<uint32_t>(b + (column + i % STRIP) * DEPTH + i / STRIP * 4) ^ FLIP;
    ROLLED for (uint32_t i = 0; i < DEPTH / 8 * VECTORS; i++)
      arrange(strip[i / VECTORS * 2][i % VECTORS], strip[i / VECTORS * 2 + 1][i % VECTORS]);
    multiply<TILE_M, false>(tile, rows, strip[0], DEPTH, a);
    const uint32_t r = xpu_group_id(0) % TILE_M;
#ifdef __AMX_INT8__ /* It leaves few rows to VNNI, so each of the two finds every other row. */
    for (int v = 0; xpu_group_id(0) % 2 && v < VECTORS; v++)
      tile[r][v] = sums_on_tiles(a, xpu_group_id(0), &strip[0][v]) - rows.excess[r];
#endif
    __builtin_memcpy(sums + xpu_group_id(0) * SIDE + column, tile[r], sizeof tile[r]);
  }
}
XPU_IMPL_EXPORT(selfcheck)
