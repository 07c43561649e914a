/* A gemm by a weight in 4 bits on mma.sync, from Ampere on.
 *
 * Asynchronous copies fill a ring of STAGES, each with one step for every wave, and with the rows
 * of those steps. A Weight never changes, so the first EARLY stages of it are on their way while
 * the kernel before this one still runs. Each of the four lanes that feed a line of the
 * instruction gives it a block of its own.
 */
#include "gemm/gemm.h"
#include "gemm/mma.h"
#define SHARERS 1
#include "gemm/nibbles/waves.h"

/* Chunks are swizzled, so that 8 neighbouring lanes read 8 different banks. */
struct Stage {
  struct {
    Words4 words[4][4][8];
    Words2 grids[4][8];
  } waves[WAVES];
  Words4 rows[SPLITS][TILE_M][8];
};
static_assert(sizeof(Stage) * STAGES <= SMEM_BYTES && 4 * PARTIALS <= SMEM_BYTES,
              "the host must ask for more");

enum { STAGE_BLOCKS = 4 * SPLITS, EIGHTS = TILE_M / 8 };
enum { EARLY = TILE_M <= 8 ? STAGES - 1 : 2 }; /* With more rows, more stages gain nothing. */

XPU_FN void start_copy(const void* to, Bytes from, uint32_t is_wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; "
               "@p cp.async.cg.shared.global [%0], [%1], 16; }"
               :: "r"((uint32_t)__cvta_generic_to_shared(to)), "l"(from), "r"(is_wanted)
               : "memory");
}

/* Where a thread's next copies come from, and how many blocks are left from there on. */
struct NibbleFeed {
  Bytes words;
  Bytes grids;
  int32_t blocks;

  __device__ NibbleFeed(const Gemm* gemm, Coord origin) {
    const Nibbles strip = own_strip(gemm, origin);
    const uint32_t first = own_wave() / STRIPS * 4;
    const uint32_t lane = xpu_local_id(0) % 32;
    words = strip.words + first * BLOCK_PITCH + 16 * lane;
    grids = strip.grids + first * GRID_PITCH + 16 * lane;
    blocks = gemm->params->k / BLOCK - first;
  }

  /* Blocks come in pairs. Past the depth, grids of zeros make codes of zeros. */
  __device__ void fill(Stage& stage) {
    const int32_t lane = xpu_local_id(0) % 32;
    auto& to = stage.waves[own_wave()];
    UNROLLED for (int i = 0; i < 4; i++)
      start_copy(&to.words[i][lane / 8][lane % 8 ^ 2 * i], words + i * BLOCK_PITCH,
                 i / 2 * 2 < blocks);
    start_copy((Words4*)to.grids + lane, grids, lane < 16 && lane / 4 < blocks);
    if (lane < 16 && lane / 4 >= blocks) ((Words4*)to.grids)[lane] = {};
    words += STAGE_BLOCKS * BLOCK_PITCH;
    grids += STAGE_BLOCKS * GRID_PITCH;
    blocks -= STAGE_BLOCKS;
  }
};

/* In a stage, rows past the edge and bytes past the depth stay as they were. They reach
 * no result. */
struct RowFeed {
  enum { CHUNKS = 8 * SPLITS, DOWN = GROUP / CHUNKS };
  const uint32_t chunk = xpu_local_id(0) % CHUNKS;
  const uint32_t top = xpu_local_id(0) % GROUP / CHUNKS;
  Bytes from;
  int64_t pitch;
  int32_t rows;
  int32_t blocks;

  __device__ RowFeed(const Gemm* gemm, Coord origin) {
    from = address(gemm, A, origin.batch, origin.row + top, 0) + 16 * chunk;
    pitch = DOWN * gemm->params->strides[A].m;
    rows = min_u32(TILE_M, end_row(gemm) - origin.row) - top;
    blocks = gemm->params->k / BLOCK - chunk / 2;
  }

  __device__ void fill(Stage& stage) {
    UNROLLED for (int i = 0; i * DOWN < TILE_M; i++)
      start_copy(&stage.rows[chunk / 8][top + i * DOWN][chunk % 8 ^ top % 2], from + i * pitch,
                 blocks > 0 && i * DOWN < rows);
    asm volatile("cp.async.commit_group;" ::: "memory");
    from += STAGE_BLOCKS * BLOCK;
    blocks -= STAGE_BLOCKS;
  }
};

/* sums[r][h] is of the rows from 8 r on, and the columns 2 h and 2 h + 1 of each quad. */
XPU_FN void add_step(int32_t (&sums)[EIGHTS][2][4], const Stage& stage) {
  const auto& from = stage.waves[own_wave()];
  const Words2 pairs = from.grids[own_block()][own_quad()];
  UNROLLED for (int part = 0; part < 2; part++) {
    Words4 words[2];
    Words4 codes[4];
    UNROLLED for (int j = 0; j < 2; j++)
      words[j] = from.words[own_block()][2 * part + j][own_quad() ^ 2 * own_block()];
    expand_chunks(codes, words, pairs);
    UNROLLED for (int r = 0; r < EIGHTS; r++) {
      const Words4 row = stage.rows[own_wave() / STRIPS][8 * r + own_quad()]
                                   [(2 * own_block() + part) ^ own_quad() % 2];
      UNROLLED for (int h = 0; h < 2; h++)
        add_column_products<true>(sums[r][h], codes[2 * h], codes[2 * h + 1], row);
    }
  }
}

XPU_KERNEL __launch_bounds__(GROUP, 1) NAME(PARAMETERS(const Params params)) {
  extern __shared__ __align__(128) Stage stages[];
  Gemm gemm = GEMM;
  const Coord origin = open_own_tile(&gemm, TILE_M, TILE_N);
  if (is_empty(&gemm, origin)) return;
  NibbleFeed nibbles(&gemm, origin);
  RowFeed rows(&gemm, origin);
  ROLLED for (int s = 0; s < EARLY; s++) nibbles.fill(stages[s]);
  wait_for_operands();
  ROLLED for (int s = 0; s < STAGES - 1; s++) {
    if (s >= EARLY) nibbles.fill(stages[s]);
    rows.fill(stages[s]);
  }
  const Terms column_side = column_terms(&gemm, origin.batch, own_result(origin, 0).column);
  Batch batch;
  load_batch(&batch, &gemm, origin, 0);

  int32_t sums[EIGHTS][2][4] = {};
  uint32_t read_stage = 0;
  uint32_t write_stage = STAGES - 1;
  ROLLED for (uint32_t first = 0; first < params.k / BLOCK; first += STAGE_BLOCKS) {
    asm volatile("cp.async.wait_group %0;" :: "n"(STAGES - 2) : "memory");
    xpu_barrier();
    nibbles.fill(stages[write_stage]);
    rows.fill(stages[write_stage]);
    add_step(sums, stages[read_stage]);
    write_stage = read_stage;
    read_stage = read_stage == STAGES - 1 ? 0 : read_stage + 1;
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
  xpu_barrier();

  UNROLLED for (int i = 0; i < 2 * EIGHTS; i++) {
    const int r = i / 2;
    const int e = i % 2;
    ((int4*)line_of((Partials)stages, own_wave(), 8 * r + 2 * own_block() + e, 0))[own_quad()] = {
        sums[r][0][e], sums[r][0][2 + e], sums[r][1][e], sums[r][1][2 + e]};
  }
  xpu_barrier();
  store_results(&gemm, origin, (Partials)stages, column_side, &batch);
}
