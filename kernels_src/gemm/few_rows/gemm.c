/* A gemm of up to 16 rows by a large Weight, for Hopper. xpu/kernels/gemm/few_rows.py plans it.
 *
 * The time goes into reading the weight, and into waiting for the kernel before, which makes the
 * rows. So a producer warp streams the weight into a ring of STAGES from the moment that the block
 * starts, and the rest is arranged for the least delay once the rows exist. A RESIDENT weight fits
 * the rings. Its kernel mostly waits, and meanwhile prefetches the next one: see next_weight.h.
 *
 * A block takes TILE_N columns, one strip after another. A stage has 1024 codes of each column of a
 * strip, and each of the 8 consumer warps has an eighth of those. A warp's part of the rows comes
 * straight from global memory into registers. Those hold enough for HELD stages, and a longer K
 * RELOADS them as it goes. The warps add up their sums in shared memory, for one epilogue.
 *
 * bytes.h and nibbles.h give the stages of a weight in 8 and in 4 bits:
 *   fill(stage, ...)                 starts TMA's copies into a stage.
 *   fetch(stage)                     gives a lane's Codes.
 *   own_k(part)                      is where in a stage each 16 of those codes of a column start.
 *   add_products(sums, codes, rows)  multiplies them.
 *   visit_sums(sums, visit)          calls visit(row, column of the strip, sum) for a lane's Sums.
 */
#include "gemm/gemm.h"
#include "gemm/hopper/pipeline.h"
#include "gemm/hopper/ring.h"
#include "gemm/mma.h"

#define CONSUMER_THREADS 256
enum { STAGE_K = 1024 };
enum { OCTETS = (TILE_M + 7) / 8 }; /* of rows */

typedef const TensorMap* const* Maps; /* of the weight: its codes, and in 4 bits its grids */

/* A lane's 32 codes of one row of each octet, in two parts. */
struct Rows { Words4 parts[OCTETS][2]; };

XPU_FN uint32_t own_lane(void) { return xpu_local_id(0) % 32; }
XPU_FN uint32_t own_warp(void) { return xpu_local_id(0) % CONSUMER_THREADS / 32; }
XPU_FN uint32_t own_row(int octet) { return TILE_M == 1 ? 0 : 8 * octet + own_lane() / 4; }

#if PACKED
#include "gemm/few_rows/nibbles.h"
#else
#include "gemm/few_rows/bytes.h"
#endif
#include "gemm/few_rows/next_weight.h"

struct SharedStorage {
  Stage stages[STAGES];
  uint32_t totals[TILE_M][TILE_N];
  Terms row_sides[TILE_M];
  uint64_t full[STAGES];
  uint64_t multiplied; /* It completes when the epilogue starts. */
};
static_assert(sizeof(SharedStorage) <= SMEM_BYTES, "the host must ask for more shared memory");

/* A block's columns, and the stages that each strip of them takes. */
struct Share { uint32_t first_column, num_strips, num_rounds; };

XPU_FN Share own_share(const Params& params) {
  const uint32_t first = xpu_group_id(0) * TILE_N;
  return {first, cdiv(min_u32(params.n - first, TILE_N), STRIP), cdiv(params.k, STAGE_K)};
}

/* Each stage has a named barrier, at which the consumers tell the producer that they have read it.
 * An mbarrier would need a fence, and compute-sanitizer would want an arrival from every lane. */
enum { FIRST_STAGE_BARRIER = 2 };
static_assert(FIRST_STAGE_BARRIER + STAGES <= 16, "a block has 16 named barriers");

XPU_FN void signal_release(uint32_t stage) {
  asm volatile("bar.arrive %0, %1;" :: "r"(FIRST_STAGE_BARRIER + stage), "n"(GROUP) : "memory");
}

XPU_FN void wait_for_release(uint32_t stage) {
  asm volatile("bar.sync %0, %1;" :: "r"(FIRST_STAGE_BARRIER + stage), "n"(GROUP) : "memory");
}

XPU_FN void wait_until_full(SharedStorage& smem, PipelineState pipe) {
  mbarrier_wait(shared_address(&smem.full[pipe.stage]), pipe.phase);
}

/* Other kernels' loads and stores queue behind these. So only WINDOW stages are in flight at once,
 * or one more after the ring's first turn, when those kernels have ended. */
XPU_FN void produce(SharedStorage& smem, const Gemm* gemm, Share share, Maps maps) {
  static_assert(WINDOW < STAGES || RESIDENT, "a stage in flight cannot be filled again");
  PipelineState pipe, oldest_in_flight;
  uint32_t started = 0, arrived = 0;
  ROLLED for (uint32_t strip = 0; strip < share.num_strips; strip++) {
    ROLLED for (uint32_t k = 0; k < gemm->params->k; k += STAGE_K, started++, pipe.advance()) {
      const bool is_refill = started >= STAGES;
      if (started - arrived >= WINDOW + is_refill) {
        wait_until_full(smem, oldest_in_flight);
        oldest_in_flight.advance();
        arrived++;
      }
      if (is_refill) wait_for_release(pipe.stage);
      const uint32_t full = shared_address(&smem.full[pipe.stage]);
      const uint32_t column = share.first_column + strip * STRIP;
      if (!own_lane()) fill(smem.stages[pipe.stage], full, gemm, maps, column, k);
      __syncwarp();
    }
  }
  if (RESIDENT && !own_lane()) prefetch_next_weight(gemm, shared_address(&smem.multiplied));
}

/* Past K, TMA makes the weight zeros. So it does not matter what the rows have there. */
XPU_FN Rows load_rows(const Gemm* gemm, uint32_t round) {
  Rows rows;
  UNROLLED for (int octet = 0; octet < OCTETS; octet++) {
    Bytes row = row_address(gemm, A, 0, own_row(octet));
    UNROLLED for (int part = 0; part < 2; part++) {
      const uint32_t k = min_u32(round * STAGE_K + own_k(part), gemm->params->k - 16);
      rows.parts[octet][part] = *(const Words4*)(row + k);
    }
  }
  return rows;
}

/* Each stage's codes are fetched while those of the one before are multiplied. */
XPU_FN void multiply(SharedStorage& smem, const Gemm* gemm, Share share, Rows (&rows)[HELD]) {
  uint32_t remaining = share.num_strips * share.num_rounds;
  PipelineState pipe;
  wait_until_full(smem, pipe);
  Codes next_codes = fetch(smem.stages[0]);
  ROLLED for (uint32_t strip = 0; strip < share.num_strips; strip++) {
    Sums sums = {};
    ROLLED for (uint32_t first = 0; first < share.num_rounds; first += HELD) {
      UNROLLED for (int i = 0; i < HELD; i++) {
        if (first + i >= share.num_rounds) break;
        const Codes codes = next_codes;
        if (remaining > STAGES) signal_release(pipe.stage);
        pipe.advance();
        if (--remaining) wait_until_full(smem, pipe);
        next_codes = fetch(smem.stages[pipe.stage]); /* The last ones are not used. */
        add_products(sums, codes, rows[i]);
        const uint32_t later = first + i + HELD;
        if (RELOADS) rows[i] = load_rows(gemm, later < share.num_rounds ? later : i);
      }
    }
    visit_sums(sums, [&](uint32_t row, uint32_t column, uint32_t sum) {
      if (row < gemm->params->m) atomicAdd(&smem.totals[row][strip * STRIP + column], sum);
    });
  }
}

/* In the epilogue, a thread has one column of every ROW_STEP-th row. */
enum { ROW_STEP = CONSUMER_THREADS / TILE_N, OWN_ROWS = (TILE_M + ROW_STEP - 1) / ROW_STEP };

XPU_FN void consume(SharedStorage& smem, const Gemm* gemm, Share share) {
  const Params& params = *gemm->params;
  const uint32_t tile_column = xpu_local_id(0) % TILE_N, top = xpu_local_id(0) / TILE_N;
  const uint32_t column = share.first_column + tile_column;
  const uint32_t m = top < ROW_STEP && column < params.n ? params.m : 0;
  if (B_FIRST_TYPE >= 0 && !top) prefetch_l2(column_address(gemm, B_FIRST, 0, column));
  wait_for_operands();

  Rows rows[HELD];
  UNROLLED for (int i = 0; i < HELD; i++) rows[i] = load_rows(gemm, i);
  const Terms column_side = column_terms(gemm, 0, column);
  const Terms row_side = row_terms(gemm, 0, xpu_local_id(0));
  uint32_t others[OWN_ROWS];
  UNROLLED for (int i = 0; i < OWN_ROWS; i++) {
    const uint32_t row = top + i * ROW_STEP;
    others[i] = row < m ? load_other(gemm, 0, row, column) : 0;
  }

  multiply(smem, gemm, share, rows);
  if (!xpu_local_id(0)) mbarrier_arrive(shared_address(&smem.multiplied));
  if (xpu_local_id(0) < TILE_M) smem.row_sides[xpu_local_id(0)] = row_side;
  asm volatile("bar.sync 1, %0;" :: "n"(CONSUMER_THREADS) : "memory");
  UNROLLED for (int i = 0; i < OWN_ROWS; i++) {
    const uint32_t row = top + i * ROW_STEP;
    if (row >= m) break;
    const uint32_t sum = smem.totals[row][tile_column];
    store_with(gemm, 0, row, column, score(gemm, sum, smem.row_sides[row], column_side), others[i]);
  }
}

XPU_KERNEL __launch_bounds__(GROUP, 1)
#if PACKED
NAME(PARAMETERS(const Params params), const __grid_constant__ TensorMap b_map,
     const __grid_constant__ TensorMap grid_map) {
  const TensorMap* const maps[] = {&b_map, &grid_map};
#else
NAME(PARAMETERS(const Params params), const __grid_constant__ TensorMap b_map) {
  const TensorMap* const maps[] = {&b_map};
#endif
  extern __shared__ __align__(1024) uint8_t smem_buffer[];
  SharedStorage& smem = *(SharedStorage*)smem_buffer;
  const Gemm gemm = GEMM;
  const Share share = own_share(params);
  const uint32_t tid = xpu_local_id(0);
  if (tid == CONSUMER_THREADS) {
    UNROLLED for (const TensorMap* map : maps) prefetch_tensor_map(*map);
  }
  if (tid <= STAGES) {
    mbarrier_init(shared_address(tid < STAGES ? &smem.full[tid] : &smem.multiplied), 1);
    fence_barrier_init();
  }
  ROLLED for (uint32_t i = tid; i < TILE_M * TILE_N; i += GROUP) ((uint32_t*)smem.totals)[i] = 0;
  xpu_barrier();

  /* The shuffle tells the compiler that a whole warp takes the same branch. */
  if (__shfl_sync(~0u, tid, 0) == CONSUMER_THREADS) produce(smem, &gemm, share, maps);
  else consume(smem, &gemm, share);
}
