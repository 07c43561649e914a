/* A gemm of a few rows by a weight in 4 bits, on any GPU. xpu/kernels/gemm/nibbles.py chooses the sizes.
 *
 * A group takes STRIPS strips, and the waves of 32 threads that share one take turns along K. In a step,
 * a wave reads 4 blocks, and each lane makes codes of one block of 4 columns, in registers. They meet the
 * rows, which come from the cache, in mma.sync or in dots. A Weight never changes, so the first
 * AHEAD steps are on their way while the kernel before this one still runs.
 */
#include "gemm/gemm.h"
#include "gemm/chunks.h"
#include "gemm/nibbles/layout.h"

enum { WAVES = GROUP / 32, SPLITS = WAVES / STRIPS, TILE_N = STRIPS * STRIP_COLUMNS };

/* A wave's sums pass through shared memory in rounds of 16 lines. */
typedef XPU_SHARED_PTR uint32_t (*Shares)[STRIP_COLUMNS + 1];
XPU_FN uint32_t quad(void) { return xpu_local_id(0) % 32 / 4; }
XPU_FN uint32_t own_block(void) { return xpu_local_id(0) % 4; }
XPU_FN Words4 load_chunk(Bytes p) {
  Words4 chunk;
  COPY_CHUNK(chunk, *(XPU_GLOBAL const Words4*)p);
  return chunk;
}

#if ON_MMA
#include "gemm/nibbles/mma.h"
#else
#include "gemm/nibbles/dot4.h"
#endif

typedef struct { uint32_t words[4][4], grids[2]; } Held;

/* Past the depth, the grids make zeros of whatever the words are. */
XPU_FN void hold(Held* held, Nibbles from, uint32_t block, uint32_t blocks) {
  held->grids[0] = held->grids[1] = 0;
  if (block >= blocks) return;
  UNROLLED for (int j = 0; j < 4; j++) {
    const Words4 chunk = load_chunk(from.words + (uint64_t)block * BLOCK_PITCH + j * WORD_PITCH);
    held->words[j][0] = chunk.x, held->words[j][1] = chunk.y, held->words[j][2] = chunk.z, held->words[j][3] = chunk.w;
  }
  const Words2 pairs = *(XPU_GLOBAL const Words2*)(from.grids + (uint64_t)block * GRID_PITCH);
  held->grids[0] = pairs.x, held->grids[1] = pairs.y;
}

XPU_FN void add_block(Totals* totals, const Bytes* rows, uint32_t k, const Held* held) {
  UNROLLED for (int part = 0; part < 2; part++) {
    Words4 codes[4];
    UNROLLED for (int i = 0; i < 4; i++) {
      const uint32_t grid = held->grids[i / 2] >> i % 2 * 16, a = held->words[2 * part][i], b = held->words[2 * part + 1][i];
      codes[i].x = codes_of(a, 0, grid), codes[i].y = codes_of(a, 1, grid);
      codes[i].z = codes_of(b, 0, grid), codes[i].w = codes_of(b, 1, grid);
    }
    add_chunks(totals, rows, k + 16 * part, codes);
  }
}

XPU_FN void store_totals(const Gemm* p, Spot corner, const Totals* totals, Terms of_column, Shares shares) {
  const uint32_t self = xpu_local_id(0), across = self % TILE_N, rows = min_u32(TILE_M, p->params->m - corner.row);
  UNROLLED for (int top = 0; top < TILE_M; top += 16 / SHARERS) {
    if (top) xpu_barrier();
    share(shares + self / 32 * 16, totals, top);
    xpu_barrier();
    for (uint32_t down = self / TILE_N; down < 16 / SHARERS && top + down < rows; down += SPLITS) {
      const Terms of_row = row_terms(p, corner.batch, corner.row + top + down);
      uint32_t sum = 0;
      UNROLLED for (int i = 0; i < SPLITS * SHARERS; i++)
        sum += shares[(i / SHARERS * STRIPS + across / STRIP_COLUMNS) * 16 + down * SHARERS + i % SHARERS][across % STRIP_COLUMNS];
      if (corner.column + across < p->params->n)
        store(p, corner.batch, corner.row + top + down, corner.column + across, score(p, sum, of_row, of_column));
    }
  }
}

#if ON_MMA
XPU_KERNEL __launch_bounds__(GROUP, RESIDENT) NAME(PARAMETERS(const Params params)) {
#else
KERNEL(const Params params) {
#endif
  XPU_SHARED uint32_t shares[WAVES * 16][STRIP_COLUMNS + 1];
  const Gemm p = GEMM;
  const Spot corner = tile_at(&params, TILE_M, TILE_N, xpu_group_id(0));
  const uint32_t wave = xpu_local_id(0) / 32, blocks = params.k / BLOCK;
  const uint32_t strip = min_u32(corner.column / STRIP_COLUMNS + wave % STRIPS, (params.n - 1) / STRIP_COLUMNS);
  const Nibbles from = nibbles_at(p.base[B], strip * STRIP_COLUMNS + 4 * quad(), blocks);
  uint32_t first = wave / STRIPS * 4;
  Held held[AHEAD] = {{{{0}}}};
  UNROLLED for (int i = 0; i < AHEAD; i++) hold(held + i, from, first + i * 4 * SPLITS + own_block(), blocks);
  Bytes rows[OWN_ROWS];
  UNROLLED for (int r = 0; r < OWN_ROWS; r++) rows[r] = row_address(&p, A, corner.batch, corner.row + own_row(r));
  wait_for_previous_grid();

  const Terms of_column = column_terms(&p, corner.batch, corner.column + xpu_local_id(0) % TILE_N);
  Totals totals = {{{0}}};
  ROLLED while (first < blocks) {
    UNROLLED for (int i = 0; i < AHEAD; i++, first += 4 * SPLITS) {
      add_block(&totals, rows, min_u32(first + own_block(), blocks - 1) * BLOCK, held + i);
      hold(held + i, from, first + AHEAD * 4 * SPLITS + own_block(), blocks);
    }
  }
  store_totals(&p, corner, &totals, of_column, shares);
}
