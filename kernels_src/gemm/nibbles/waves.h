/* How the waves of 32 threads share a tile of a weight in 4 bits. xpu/kernels/gemm/nibbles.py chooses the sizes.
 *
 * A group takes STRIPS strips, and the SPLITS waves of each take turns along K. In a step, a wave takes 4
 * blocks, and each lane makes codes of one block of 4 columns, in registers. In the end the sums meet in
 * shared memory, where each wave has SHARERS lines for each row.
 */
#include "gemm/nibbles/layout.h"

enum { WAVES = GROUP / 32, SPLITS = WAVES / STRIPS, TILE_N = STRIPS * STRIP_COLUMNS };

XPU_FN uint32_t own_wave(void) { return xpu_local_id(0) % GROUP / 32; }
XPU_FN uint32_t own_quad(void) { return xpu_local_id(0) % 32 / 4; }
XPU_FN uint32_t own_block(void) { return xpu_local_id(0) % 4; }

/* Past the edge, it is the last one again. */
XPU_FN Nibbles own_strip(const Gemm* p, Spot corner) {
  const uint32_t strip = min_u32(corner.column / STRIP_COLUMNS + own_wave() % STRIPS, (p->params->n - 1) / STRIP_COLUMNS);
  return nibbles_at(p->base[B], strip * STRIP_COLUMNS, p->params->k / BLOCK);
}

typedef XPU_SHARED_PTR uint32_t* Shares;
enum { LINE = STRIP_COLUMNS + 4, SHARES = WAVES * TILE_M * SHARERS * LINE };

XPU_FN Shares line_of(Shares shares, uint32_t wave, uint32_t row, uint32_t sharer) {
  return shares + ((wave * TILE_M + row) * SHARERS + sharer) * LINE;
}

/* A thread finishes one column of every SPLITS-th row. It asks for their terms a batch ahead. */
enum { OWN_ROWS = (TILE_M + SPLITS - 1) / SPLITS, BATCH = OWN_ROWS < 4 ? OWN_ROWS : 4 };
typedef struct { uint32_t scales[BATCH], others[BATCH]; } Batch;

XPU_FN Spot own_result(Spot corner, uint32_t index) {
  const uint32_t self = xpu_local_id(0) % GROUP;
  Spot spot = {corner.batch, corner.row + index * SPLITS + self / TILE_N, corner.column + self % TILE_N};
  return spot;
}

XPU_FN int is_inside(const Gemm* p, Spot corner, Spot spot) {
  return spot.row < min_u32(corner.row + TILE_M, p->params->m) && spot.column < p->params->n;
}

XPU_FN void load_batch(Batch* batch, const Gemm* p, Spot corner, uint32_t first) {
  UNROLLED for (int i = 0; i < BATCH; i++) {
    const Spot spot = own_result(corner, first + i);
    batch->scales[i] = row_terms(p, spot.batch, spot.row).first;
    batch->others[i] = is_inside(p, corner, spot) ? other_at(p, spot.batch, spot.row, spot.column) : 0;
  }
}

XPU_FN void store_results(const Gemm* p, Spot corner, Shares shares, Terms of_column, Batch* batch) {
  ROLLED for (uint32_t first = 0; first < OWN_ROWS; first += BATCH) {
    Batch next = {{0}, {0}};
    if (first + BATCH < OWN_ROWS) load_batch(&next, p, corner, first + BATCH);
    UNROLLED for (int i = 0; i < BATCH; i++) {
      const Spot spot = own_result(corner, first + i);
      if (is_inside(p, corner, spot)) {
        const uint32_t across = spot.column - corner.column;
        const Terms of_row = {batch->scales[i], 0};
        uint32_t sum = 0;
        UNROLLED for (int j = 0; j < SPLITS * SHARERS; j++)
          sum += line_of(shares, j / SHARERS * STRIPS + across / STRIP_COLUMNS, spot.row - corner.row, j % SHARERS)[across % STRIP_COLUMNS];
        store_with(p, spot.batch, spot.row, spot.column, score(p, sum, of_row, of_column), batch->others[i]);
      }
      batch->scales[i] = next.scales[i], batch->others[i] = next.others[i];
    }
  }
}
