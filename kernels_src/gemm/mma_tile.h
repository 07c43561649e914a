/* A tile's arithmetic on mma.sync. The warps are 2 by 4, and each has 16 rows of every slab.
 *
 * A sum does not care about the order of its products. So a lane feeds the tensor core 16 bytes that
 * lie side by side, on both sides alike, and one plain load does the work of ldmatrix.
 */
#include "gemm/signs.h"

#define PITCH 4
#define WARP_COLUMNS (TILE_N / 4)

typedef struct { int32_t at[TILE_M / 32][WARP_COLUMNS / 8][4]; } Sums;

#if __CUDA_ARCH__ >= 800
XPU_FN void mma(int32_t* c, uint2 upper, uint2 lower, uint2 b) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32" SIGNS ".s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y));
}
#else
XPU_FN void quarter_mma(int32_t* c, uint32_t a, uint32_t b) {
  asm("mma.sync.aligned.m8n8k16.row.col.s32" SIGNS ".s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
      : "+r"(c[0]), "+r"(c[1]) : "r"(a), "r"(b));
}
XPU_FN void mma(int32_t* c, uint2 upper, uint2 lower, uint2 b) {
  quarter_mma(c, upper.x, b.x), quarter_mma(c + 2, lower.x, b.x);
  quarter_mma(c, upper.y, b.y), quarter_mma(c + 2, lower.y, b.y);
}
#endif

XPU_FN void accumulate(Sums* sums, Chunks rows, Chunks columns) {
  const uint32_t warp = xpu_local_id(0) / 32, lane = xpu_local_id(0) % 32;
  rows += warp / 4 * 16 * PITCH + lane, columns += warp % 4 * WARP_COLUMNS * PITCH + lane;
  Words4 b[WARP_COLUMNS / 8];
  UNROLLED for (int j = 0; j < WARP_COLUMNS / 8; j++) b[j] = columns[8 * j * PITCH];
  UNROLLED for (int i = 0; i < TILE_M / 32; i++) {
    Words4 upper = rows[32 * i * PITCH], lower = rows[(32 * i + 8) * PITCH];
    UNROLLED for (int j = 0; j < WARP_COLUMNS / 8; j++)
      mma(sums->at[i][j], {upper.x, upper.y}, {lower.x, lower.y}, {b[j].x, b[j].y});
    UNROLLED for (int j = 0; j < WARP_COLUMNS / 8; j++)
      mma(sums->at[i][j], {upper.z, upper.w}, {lower.z, lower.w}, {b[j].z, b[j].w});
  }
}

XPU_FN void spill(const Sums* sums, int which, uint32_t* slab) {
  const uint32_t warp = xpu_local_id(0) / 32, lane = xpu_local_id(0) % 32;
  slab += (warp / 4 * 16 + lane / 4) * SLAB_PITCH + warp % 4 * WARP_COLUMNS + lane % 4 * 2;
  UNROLLED for (int j = 0; j < WARP_COLUMNS / 8; j++) {
    UNROLLED for (int e = 0; e < 4; e++)
      slab[e / 2 * 8 * SLAB_PITCH + 8 * j + e % 2] = sums->at[which][j][e];
  }
}
