/* A weight-stationary gemm for Hopper, for many rows and a short K. xpu/kernels/gemm/stationary.py
 * picks the sizes.
 *
 * With a short K, gemm.c spends a third or more of its time in epilogues, during which the tensor
 * cores wait. Here a thread block keeps TILE_N columns of a Weight in shared memory, all STEPS of
 * them, and only tiles of 64 rows of a pass through the ring. So the consumers share nothing that
 * moves, and each has a tile of its own. They take turns at the tensor cores, and meanwhile the
 * others run their epilogues. Neighbouring blocks have the same rows and other columns.
 */
#include "gemm/gemm.h"
#include "gemm/hopper/pipeline.h"
#include "gemm/hopper/epilogue.h"
#include "gemm/hopper/wgmma.h"

enum { TILE_M = 64 };

struct SharedStorage {
  uint8_t b[STEPS][TILE_N][STEP];
  uint8_t a[STAGES][TILE_M][STEP];
  uint8_t strips[4 * CONSUMERS][16 * STRIP_PITCH];
  Terms column_terms[TILE_N];
  uint64_t b_full, full[STAGES], empty[STAGES];
};
static_assert(sizeof(SharedStorage) <= SMEM_BYTES, "the host must ask for more shared memory");

/* A block's columns, and the first rows of its tiles. */
struct Share { uint32_t column, first_row, row_step; };

XPU_FN Share own_share(const Params& params) {
  const uint32_t n_tiles = cdiv(params.n, TILE_N), block = xpu_group_id(0);
  return {block % n_tiles * TILE_N, block / n_tiles * TILE_M, xpu_num_groups(0) / n_tiles * TILE_M};
}

XPU_FN void load_weight(SharedStorage& smem, Share share, const TensorMap& b_map) {
  const uint32_t full = shared_address(&smem.b_full);
  mbarrier_arrive_expect_tx(full, sizeof smem.b);
  UNROLLED for (uint32_t step = 0; step < STEPS; step++)
    tma_load<1>(shared_address(smem.b[step]), full, b_map, {step * STEP, share.column, 0});
}

XPU_FN void produce(SharedStorage& smem, Share share, uint32_t m, const TensorMap& a_map) {
  uint32_t used = 0; /* stages */
  ROLLED for (uint32_t row = share.first_row; row < m; row += share.row_step) {
    ROLLED for (uint32_t k = 0; k < STEPS * STEP; k += STEP, used++) {
      const uint32_t stage = used % STAGES, full = shared_address(&smem.full[stage]);
      mbarrier_wait(shared_address(&smem.empty[stage]), used / STAGES % 2 ^ 1);
      mbarrier_arrive_expect_tx(full, sizeof smem.a[0]);
      tma_load<1>(shared_address(smem.a[stage]), full, a_map, {k, row, 0});
    }
  }
}

/* Each consumer has a named barrier. Turns also keep it from waiting for a stage two phases early,
 * which an mbarrier would take for the phase that is over. */
XPU_FN void wait_for_turn(uint32_t consumer) {
  asm volatile("bar.sync %0, 256;" :: "r"(2 + consumer) : "memory");
}
XPU_FN void pass_turn(uint32_t consumer) {
  asm volatile("bar.arrive %0, 256;" :: "r"(2 + (consumer + 1) % CONSUMERS) : "memory");
}

XPU_FN void release_stage(SharedStorage& smem, uint32_t used) {
  if (xpu_local_id(0) % 32 == 0) mbarrier_arrive(shared_address(&smem.empty[used % STAGES]));
}

/* Starts the products of a tile, whose first stage follows `used` others. All but the last are
 * complete when it returns. */
XPU_FN void multiply(uint32_t (&sums)[TILE_N / 2], SharedStorage& smem, uint32_t used) {
  UNROLLED for (int step = 0; step < STEPS; step++, used++) {
    const uint64_t a = smem_descriptor(shared_address(smem.a[used % STAGES]));
    const uint64_t b = smem_descriptor(shared_address(smem.b[step]));
    mbarrier_wait(shared_address(&smem.full[used % STAGES]), used / STAGES % 2);
    wgmma_fence();
    UNROLLED for (int i = 0; i < STEP; i += WGMMA_K)
      wgmma_async(sums, a + i / 16, b + i / 16, step || i);
    wgmma_commit();
    wgmma_wait<1>();
    if (step) release_stage(smem, used - 1);
  }
}

XPU_FN void consume(SharedStorage& smem, const Gemm* gemm, Share share, uint32_t consumer) {
  const uint32_t m = gemm->params->m, tid = xpu_local_id(0), lane = tid % 32;
  if (tid < TILE_N)
    smem.column_terms[tid] = final_terms(column_terms(gemm, 0, share.column + tid), 0);
  asm volatile("bar.sync 1, %0;" :: "n"(128 * CONSUMERS) : "memory");
  mbarrier_wait(shared_address(&smem.b_full), 0);

  uint32_t sums[TILE_N / 2] = {};
  ROLLED for (uint32_t tile = consumer;; tile += CONSUMERS) {
    const uint32_t row = share.first_row + tile * share.row_step;
    if (row >= m) return;
    const Coord origin = {0, row + tid / 32 % 4 * 16, share.column};
    const Terms upper_row = row_terms(gemm, 0, origin.row + lane / 4);
    const Terms lower_row = row_terms(gemm, 0, origin.row + lane / 4 + 8);
    prefetch_others(gemm, origin);

    if (tile) wait_for_turn(consumer);
    multiply(sums, smem, tile * STEPS);
    if (row + share.row_step < m) pass_turn(consumer);
    wgmma_wait<0>();
    release_stage(smem, tile * STEPS + STEPS - 1);
    fence_sums(sums);

    const Fragment fragment = {sums, {upper_row, lower_row}, smem.column_terms + lane % 4 * 2};
    store_results(gemm, origin, fragment, smem.strips[tid / 32]);
  }
}

XPU_KERNEL __launch_bounds__(GROUP, 1)
NAME(PARAMETERS(const Params params), const __grid_constant__ TensorMap a_map,
     const __grid_constant__ TensorMap b_map) {
  extern __shared__ __align__(1024) uint8_t smem_buffer[];
  SharedStorage& smem = *(SharedStorage*)smem_buffer;
  const Gemm gemm = GEMM;
  const Share share = own_share(params);
  const uint32_t tid = xpu_local_id(0);
  /* The shuffle tells the compiler that a whole warp takes the same branches. */
  const uint32_t warpgroup = __shfl_sync(~0u, tid / 128, 0);

  if (tid < STAGES) {
    mbarrier_init(shared_address(&smem.full[tid]), 1);
    mbarrier_init(shared_address(&smem.empty[tid]), 4);
    if (tid == 0) mbarrier_init(shared_address(&smem.b_full), 1);
    fence_barrier_init();
  }
  xpu_barrier();
  if (tid == 128 * CONSUMERS) { /* A Weight never changes, so this need not wait. */
    prefetch_tensor_map(a_map);
    load_weight(smem, share, b_map);
  }
  wait_for_operands();

  if (warpgroup == CONSUMERS) {
    warpgroup_reg_dealloc<32>();
    if (tid % 128 == 0) produce(smem, share, params.m, a_map);
  } else {
    warpgroup_reg_alloc<160>();
    consume(smem, &gemm, share, warpgroup);
  }
}
