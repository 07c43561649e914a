/* A persistent, warp-specialized int8 gemm for Hopper. xpu/kernels/gemm/hopper.py picks the sizes.
 *
 * Each multiprocessor runs one thread block, which computes one tile of TILE_M by TILE_N after
 * another. Its last warpgroup is the producer: one of its threads has TMA load a and b into a ring
 * of STAGES in shared memory. A stage holds STEPS times 128 bytes of K, and TMA fills in zeros past
 * the edges. The one or two other warpgroups are the consumers. Each multiplies 64 rows with wgmma
 * and then runs the epilogue, while the producer already fills the ring for the next tile.
 *
 * Each stage has two mbarriers: `full` completes when its bytes have arrived, and `empty` when all
 * consumers have read them. These options change the basic scheme:
 *
 *   CLUSTER        If 2, two blocks take tiles one above the other. Each loads half of their b,
 *                  and multicasts it to both.
 *   STREAM_WEIGHT  For decode, where the time goes into reading a large Weight. A Weight never
 *                  changes, so a second producer starts on it while earlier kernels still run.
 *   DEFER_STORES   A tile's results are stored during the next tile's main loop. See deferred.h.
 *   STAGGERED      The second consumer starts each tile two stages after the first, so each one's
 *                  epilogue overlaps the other's wgmma.
 *   GROUPED        The producer and the consumers skip the same empty tiles. A tile's spare rows
 *                  are those of the next block, and their sums are not stored.
 */
#include "gemm/gemm.h"
#include "gemm/chunks.h"
#include "gemm/hopper/pipeline.h"
#include "gemm/hopper/ring.h"
#include "gemm/hopper/epilogue.h"
#include "gemm/hopper/deferred.h"
#include "gemm/hopper/wgmma.h"

enum { CONSUMERS = (TILE_M + 63) / 64 };

/* With fewer than 64 rows, wgmma reads on from a into b. Those sums are never stored. */
struct Stage {
  uint8_t a[STEPS][TILE_M][STEP];
  uint8_t b[STEPS][TILE_N][STEP];
};

struct SharedStorage {
  Stage stages[STAGES];
  uint8_t strips[4 * CONSUMERS][16 * STRIP_PITCH]; /* Each consumer warp stages its results here. */
  Terms column_terms[CONSUMERS][2][256];           /* Tiles alternate, which saves a barrier. */
  uint64_t full[STAGES];
  uint64_t empty[STAGES];
  uint64_t weight_full[STAGES]; /* With STREAM_WEIGHT, this is `full` for b. */
};
static_assert(sizeof(SharedStorage) <= SMEM_BYTES, "the host must ask for more shared memory");

/* The tile scheduler. A cluster's tiles count as one taller tile. */

#define FOR_EACH_TILE(tile)                                        \
  for (uint32_t tile = xpu_group_id(0) / CLUSTER,                  \
                end = tile_count(&params, TILE_M * CLUSTER, TILE_N); \
       tile < end; tile += xpu_num_groups(0) / CLUSTER)

XPU_FN uint32_t cluster_rank() { return xpu_group_id(0) % CLUSTER; }

static_assert(!GROUPED || (CLUSTER == 1 && !STREAM_WEIGHT && !DEFER_STORES), "no such kernel");

XPU_FN Coord tile_origin(Gemm& gemm, uint32_t tile) {
  Coord origin = open_tile(&gemm, TILE_M * CLUSTER, TILE_N, tile);
  origin.row += cluster_rank() * TILE_M;
  return origin;
}

/* The producers */

/* Gives TMA's coordinates of the start of a row. x is K, and the other axes go by their strides. */
XPU_FN uint3 tma_coords(uint32_t batch, int64_t batch_stride, uint32_t row, int64_t row_stride) {
  if (!batch_stride) return {0, row, 0};
  return batch_stride < row_stride ? uint3{0, batch, row} : uint3{0, row, batch};
}

XPU_FN uint3 a_coords(const Params& params, Coord origin) {
  return tma_coords(origin.batch, params.strides[A].batch, origin.row, params.strides[A].m);
}

XPU_FN uint3 b_coords(const Params& params, Coord origin) {
  const uint32_t column = origin.column + cluster_rank() * TILE_N / CLUSTER;
  return tma_coords(origin.batch, params.strides[B].batch, column, params.strides[B].n);
}

XPU_FN void produce(SharedStorage& smem, Gemm& gemm, const TensorMap& a_map,
                    const TensorMap& b_map) {
  const Params& params = *gemm.params;
  const uint32_t b_offset = cluster_rank() * TILE_N / CLUSTER; /* the start of its half of b */
  PipelineState pipe;
  FOR_EACH_TILE(tile) {
    const Coord origin = tile_origin(gemm, tile);
    if (is_empty(&gemm, origin)) continue;
    uint3 a_at = a_coords(params, origin);
    uint3 b_at = b_coords(params, origin);
    for (; a_at.x < params.k; pipe.advance()) {
      Stage& stage = smem.stages[pipe.stage];
      const uint32_t full = shared_address(&smem.full[pipe.stage]);
      mbarrier_wait(shared_address(&smem.empty[pipe.stage]), pipe.phase ^ 1);
      mbarrier_arrive_expect_tx(full, STREAM_WEIGHT ? sizeof stage.a : sizeof stage);
      if (!STREAM_WEIGHT) {
        UNROLLED for (int step = 0; step < STEPS; step++) {
          tma_load<CLUSTER>(shared_address(stage.b[step][b_offset]), full, b_map, b_at);
          b_at.x += STEP;
        }
      }
      UNROLLED for (int step = 0; step < STEPS; step++) {
        tma_load<1>(shared_address(stage.a[step]), full, a_map, a_at);
        a_at.x += STEP;
      }
    }
  }
}

/* The loads of earlier kernels would queue behind these. So in the ring's first turn, while those
 * kernels may still run, only WINDOW stages are in flight at once. */
XPU_FN void stream_weight(SharedStorage& smem, Gemm& gemm, const TensorMap& b_map) {
  const Params& params = *gemm.params;
  PipelineState pipe;
  PipelineState oldest_in_flight;
  uint32_t started = 0;
  FOR_EACH_TILE(tile) {
    uint3 b_at = b_coords(params, tile_origin(gemm, tile));
    for (; b_at.x < params.k; pipe.advance()) {
      Stage& stage = smem.stages[pipe.stage];
      const uint32_t full = shared_address(&smem.weight_full[pipe.stage]);
      mbarrier_wait(shared_address(&smem.empty[pipe.stage]), pipe.phase ^ 1);
      started++;
      if (WINDOW < STAGES && started > WINDOW && started <= STAGES) {
        const uint32_t oldest = shared_address(&smem.weight_full[oldest_in_flight.stage]);
        mbarrier_wait(oldest, oldest_in_flight.phase);
        oldest_in_flight.advance();
      }
      mbarrier_arrive_expect_tx(full, sizeof stage.b);
      UNROLLED for (int step = 0; step < STEPS; step++) {
        tma_load<1, /* evicts_first */ true>(shared_address(stage.b[step]), full, b_map, b_at);
        b_at.x += STEP;
      }
    }
  }
}

/* The consumers */

/* For COLUMN_NORMS, a thread takes every 128th column. The XOR keeps neighbours on other banks. */
XPU_FN void add_column_squares(uint32_t (&squares)[2], const uint8_t (&b)[TILE_N][STEP]) {
  const uint32_t tid = xpu_local_id(0) % 128;
  UNROLLED for (int i = 0; i < 2; i++) {
    UNROLLED for (int chunk = 0; 128 * i < TILE_N && chunk < STEP / 16; chunk++) {
      const Words4* column = (const Words4*)b[(128 * i + tid) % TILE_N];
      squares[i] = add_squares(column[chunk ^ tid % 8], squares[i]);
    }
  }
}

/* The consumers meet at named barrier 3 to stay STAGGERED. */
XPU_FN void wait_for_first_consumer() { asm volatile("bar.sync 3, 256;" ::: "memory"); }
XPU_FN void start_second_consumer() { asm volatile("bar.arrive 3, 256;" ::: "memory"); }

/* Sums one tile over all of K. `overlapped` is called once in each stage, while its wgmma runs. */
template <class Work>
XPU_FN void main_loop(uint32_t (&sums)[TILE_N / 2], uint32_t (&squares)[2], SharedStorage& smem,
                      PipelineState& pipe, uint32_t consumer, uint32_t size_k, Work overlapped) {
  uint32_t previous_stage = 0;
  if (STAGGERED && consumer) wait_for_first_consumer();
  ROLLED for (uint32_t k = 0; k < size_k; k += STEPS * STEP, pipe.advance()) {
    Stage& stage = smem.stages[pipe.stage];
    uint64_t a = smem_descriptor(shared_address(stage.a) + consumer * 64 * STEP);
    uint64_t b = smem_descriptor(shared_address(stage.b));
    mbarrier_wait(shared_address(&smem.full[pipe.stage]), pipe.phase);
    if (STREAM_WEIGHT) mbarrier_wait(shared_address(&smem.weight_full[pipe.stage]), pipe.phase);

    /* A descriptor's address counts 16 bytes. The tile's first wgmma overwrites the sums. */
    wgmma_fence();
    UNROLLED for (int step = 0; step < STEPS; step++) {
      UNROLLED for (int i = 0; i < STEP; i += WGMMA_K) {
        const uint32_t accumulates = step || i ? 1 : k;
        wgmma_async(sums, a + i / 16, b + i / 16, accumulates);
      }
      a += TILE_M * STEP / 16;
      b += TILE_N * STEP / 16;
    }
    wgmma_commit();

    /* This stage's wgmma stays in flight. The stage before it is done, and can be refilled. */
    wgmma_wait<1>();
    if (k) release_stage(&smem.empty[previous_stage]);
    if (STAGGERED && !consumer && k == STEPS * STEP) start_second_consumer();
    previous_stage = pipe.stage;

    if (COLUMN_NORMS) {
      UNROLLED for (int step = 0; step < STEPS; step++) add_column_squares(squares, stage.b[step]);
      __syncwarp(); /* One lane releases the stage for all. */
    }
    overlapped();
  }
  wgmma_wait<0>();
  release_stage(&smem.empty[previous_stage]);
  fence_sums(sums);
}

XPU_FN void consume(SharedStorage& smem, Gemm& gemm, uint32_t consumer) {
  const Params& params = *gemm.params;
  const uint32_t tid = xpu_local_id(0) % 128;
  const uint32_t warp = tid / 32;
  const uint32_t lane = tid % 32;
  uint32_t sums[TILE_N / 2] = {};
  uint32_t terms_buffer = 0;
  uint8_t* strip = smem.strips[4 * consumer + warp];
  Deferred deferred = {};
  const auto store_one_strip = [&] {
    if (DEFER_STORES && deferred.has_strips()) store_deferred(&gemm, deferred, strip);
  };

  PipelineState pipe;
  FOR_EACH_TILE(tile) {
    Coord origin = tile_origin(gemm, tile);
    if (is_empty(&gemm, origin)) continue;
    origin.row += 64 * consumer + 16 * warp;

    /* The scales and biases are requested now, so the main loop hides their latency. */
    Terms upper_row = row_terms(&gemm, origin.batch, origin.row + lane / 4);
    Terms lower_row = row_terms(&gemm, origin.batch, origin.row + lane / 4 + 8);
    Terms left_column = column_terms(&gemm, origin.batch, origin.column + tid);
    Terms right_column = column_terms(&gemm, origin.batch, origin.column + tid + 128);
    prefetch_others(&gemm, origin);

    uint32_t squares[2] = {};
    main_loop(sums, squares, smem, pipe, consumer, params.k, store_one_strip);
    ROLLED while (DEFER_STORES && deferred.has_strips()) store_one_strip();

    /* Each thread has loaded the terms of two columns, and needs those of many. */
    terms_buffer ^= 1;
    Terms* columns = smem.column_terms[consumer][terms_buffer];
    if (HAS_TERMS) {
      columns[tid] = final_terms(left_column, squares[0]);
      if (TILE_N > 128) columns[tid + 128] = final_terms(right_column, squares[1]);
      warpgroup_sync(1 + consumer);
    }

    Fragment fragment = {sums, {upper_row, lower_row}, columns + lane % 4 * 2};
    if (DEFER_STORES) defer_scores(&gemm, deferred, origin, fragment, strip);
    else store_results(&gemm, origin, fragment, strip);
  }
  ROLLED while (DEFER_STORES && deferred.has_strips()) store_one_strip();
}

XPU_KERNEL __launch_bounds__(GROUP, 1)
#if CLUSTER > 1
__cluster_dims__(CLUSTER)
#endif
NAME(PARAMETERS(const Params params), const __grid_constant__ TensorMap a_map,
     const __grid_constant__ TensorMap b_map) {
  extern __shared__ __align__(1024) uint8_t smem_buffer[];
  SharedStorage& smem = *(SharedStorage*)smem_buffer;
  Gemm gemm = GEMM;
  const uint32_t tid = xpu_local_id(0);
  /* The shuffle tells the compiler that a whole warp takes the same branches. */
  const uint32_t warpgroup = __shfl_sync(~0u, tid / 128, 0);

  if (tid < STAGES) {
    mbarrier_init(shared_address(&smem.full[tid]), 1);
    mbarrier_init(shared_address(&smem.empty[tid]), 4 * CONSUMERS * CLUSTER);
    if (STREAM_WEIGHT) mbarrier_init(shared_address(&smem.weight_full[tid]), 1);
    fence_barrier_init();
  }
  if (tid == 128 * CONSUMERS) {
    prefetch_tensor_map(a_map);
    prefetch_tensor_map(b_map);
  }
  if (CLUSTER > 1) cluster_sync();
  else xpu_barrier();

  const bool is_weight_warp = STREAM_WEIGHT && tid / 32 == 4 * CONSUMERS + 1;
  if (!is_weight_warp) wait_for_operands();

  if (warpgroup == CONSUMERS) {
    if (CONSUMERS > 1) warpgroup_reg_dealloc<40>();
    if (tid % 128 == 0) produce(smem, gemm, a_map, b_map);
    if (is_weight_warp && tid % 32 == 0) stream_weight(smem, gemm, b_map);
  } else {
    if (CONSUMERS > 1) warpgroup_reg_alloc<232>();
    consume(smem, gemm, warpgroup);
  }
  if (CLUSTER > 1) cluster_sync(); /* A block's barriers must outlive its partner's arrivals. */
}
