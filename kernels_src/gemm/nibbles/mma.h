/* gemv.c on mma.sync. A sum does not care about the order of its products, so each of the four lanes
 * that feed a line gives it codes of a block of its own. Product i has column i of each quad. */
#define TILE MMA
enum { WAVE_M = 16, WAVE_N = 16, CHUNKS = 2 }; /* which only wave.h's own loops need */
#include "gemm/tile/wave.h"

enum { OWN_ROWS = TILE_M / 8, SHARERS = 1 };
typedef struct { int32_t of[(TILE_M + 15) / 16][4][4]; } Totals;

XPU_FN uint32_t own_row(int r) { return lane_row(r); }

XPU_FN void add_chunks(Totals* totals, const Bytes* rows, uint32_t k, const Words4* codes) {
  UNROLLED for (int r = 0; r < OWN_ROWS; r += 2) {
    const Words4 upper = load_chunk(rows[r] + k), lower = OWN_ROWS > 1 ? load_chunk(rows[(r + 1) % OWN_ROWS] + k) : upper;
    UNROLLED for (int i = 0; i < 4; i++) mma(totals->of[r / 2][i], {upper.x, lower.x, upper.y, lower.y}, codes[i].x, codes[i].y);
    UNROLLED for (int i = 0; i < 4; i++) mma(totals->of[r / 2][i], {upper.z, lower.z, upper.w, lower.w}, codes[i].z, codes[i].w);
  }
}

XPU_FN void share(Shares lines, const Totals* totals, int top) {
  UNROLLED for (int e = 0; e < (OWN_ROWS > 1 ? 4 : 2); e++) {
    UNROLLED for (int i = 0; i < 4; i++) lines[lane_row(e / 2)][8 * own_block() + 4 * (e % 2) + i] = totals->of[top / 16][i][e];
  }
}
