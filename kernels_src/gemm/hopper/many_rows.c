/* A decoder's linear layer on many rows, for Hopper. xpu/kernels/gemm/many_rows.py picks the sizes.
 *
 * As in gemm.c, a producer fills a ring of STAGES, and two consumers multiply 64 rows each. The
 * results are float32, so a tile has up to 128 KB of them. If all blocks stored those at once, the
 * tensor cores would wait for the memory. So they trickle out during the next tile: see trickle.h.
 *
 * With GATE, b has n more rows after its own, and a result is GATE(its score) times the score of
 * the row n further on. Each half of a tile's b is then from one of these two parts.
 *
 * The two blocks of a cluster take consecutive tiles. Where those have the same columns, each block
 * loads one half of b, and multicasts it to both. Sharing a is slower, even where b is smaller.
 */
#include "gemm/gemm.h"
#include "gemm/hopper/pipeline.h"
#include "gemm/hopper/ring.h"
#include "gemm/hopper/trickle.h"
#include "gemm/hopper/wgmma.h"

enum { TILE_M = 128, CONSUMERS = 2 };
enum { BAND = 16 }; /* rows of tiles. With 8 it is 1% slower, and with 32 no faster. */

struct Stage {
  uint8_t a[TILE_M][STEP];
  uint8_t b[2][TILE_N / 2][STEP];
};

struct Scales {
  float rows[4][16]; /* for each warp */
  float columns[TILE_N];
};

struct SharedStorage {
  Stage stages[STAGES];
  Slot slots[4 * CONSUMERS][SLOTS];
  Scales scales[CONSUMERS];
  uint64_t full[STAGES];
  uint64_t empty[STAGES];
};
static_assert(sizeof(SharedStorage) <= SMEM_BYTES, "the host must ask for more shared memory");

/* Tiles follow each other down a band and then along N. The last band takes up to half a band more.
 * If a cluster has a tile too few, its spare one owns no column. */
XPU_FN Place place_of(const Params& params, uint32_t tile) {
  const uint32_t m_tiles = cdiv(params.m, TILE_M), n_tiles = cdiv(params.n, TILE_COLUMNS);
  const uint32_t last_band = max_u32((m_tiles + BAND / 2) / BAND, 1) - 1;
  const uint32_t band = last_band ? min_u32(tile / (BAND * n_tiles), last_band) : 0;
  const uint32_t height = band < last_band ? BAND : m_tiles - last_band * BAND;
  tile -= band * BAND * n_tiles;
  const uint32_t row = (band * BAND + tile % height) * TILE_M;
  const uint32_t column = tile / height * TILE_COLUMNS;
  return {min_u32(row, params.m - TILE_M), min_u32(column, params.n - TILE_COLUMNS), row, column};
}

XPU_FN bool is_last_of_block(const Params& params, uint32_t tile) {
  const uint32_t tiles = cdiv(params.m, TILE_M) * cdiv(params.n, TILE_COLUMNS);
  return tile / CLUSTER * CLUSTER + xpu_num_groups(0) >= tiles;
}

XPU_FN void produce(SharedStorage& smem, const Params& params, const TensorMap& a_map,
                    const TensorMap& b_map) {
  const uint32_t half_distance = FACTORS > 1 ? params.n : TILE_N / 2; /* in rows of b */
  PipelineState pipe;
  for (uint32_t tile = xpu_group_id(0);; tile += xpu_num_groups(0)) {
    const Place place = place_of(params, tile);
    const bool shares_b = place_of(params, tile ^ 1).column == place.column;
    if (tile == xpu_group_id(0)) wait_for_operands();
    for (uint32_t k = 0; k < params.k; k += STEP, pipe.advance()) {
      Stage& stage = smem.stages[pipe.stage];
      const uint32_t full = shared_address(&smem.full[pipe.stage]);
      mbarrier_wait(shared_address(&smem.empty[pipe.stage]), pipe.phase ^ 1);
      mbarrier_arrive_expect_tx(full, sizeof stage);
      UNROLLED for (uint32_t half = 0; half < 2; half++) {
        const uint3 at = {k, place.column + half * half_distance, 0};
        const uint32_t to = shared_address(stage.b[half]);
        if (!shares_b) tma_load<1>(to, full, b_map, at);
        else if (half == tile % CLUSTER) tma_load<CLUSTER>(to, full, b_map, at);
      }
      tma_load<1>(shared_address(stage.a), full, a_map, {k, place.row, 0});
    }
    if (is_last_of_block(params, tile)) return;
  }
}

XPU_FN void copy_float_async(float* to, Bytes from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(shared_address(to)), "l"(from)
               : "memory");
}

/* The main loop hides their latency, and has no registers for them. */
XPU_FN void request_scales(const Gemm* gemm, Place place, Scales& scales) {
  const uint32_t tid = xpu_local_id(0) % 128, lane = tid % 32;
  if (lane < 16)
    copy_float_async(&scales.rows[tid / 32][lane], address(gemm, A_FIRST, 0, place.row + lane, 0));
  UNROLLED for (uint32_t first = 0; first < TILE_N; first += 128) {
    const uint32_t i = first + tid;
    const uint32_t column = place.column + i % TILE_COLUMNS + i / TILE_COLUMNS * gemm->params->n;
    if (i < TILE_N) copy_float_async(&scales.columns[i], address(gemm, B_FIRST, 0, 0, column));
  }
}

/* Starts a stage's wgmma, and gives the stage. The tile's first wgmma overwrites the sums. */
XPU_FN uint32_t start_stage(uint32_t (&sums)[TILE_N / 2], SharedStorage& smem, PipelineState& pipe,
                            uint32_t consumer, bool is_first) {
  const uint32_t stage = pipe.stage;
  const uint64_t a = smem_descriptor(shared_address(smem.stages[stage].a[64 * consumer]));
  const uint64_t b = smem_descriptor(shared_address(smem.stages[stage].b));
  mbarrier_wait(shared_address(&smem.full[stage]), pipe.phase);
  wgmma_fence();
  UNROLLED for (int i = 0; i < STEP; i += WGMMA_K) /* A descriptor's address counts 16 bytes. */
    wgmma_async(sums, a + i / 16, b + i / 16, i || !is_first);
  wgmma_commit();
  pipe.advance();
  return stage;
}

XPU_FN void consume(SharedStorage& smem, const Gemm* gemm, uint32_t warp) {
  const Params& params = *gemm->params;
  const uint32_t consumer = warp / 4, lane = xpu_local_id(0) % 32;
  Scales& scales = smem.scales[consumer];
  Slot* slots = smem.slots[warp];
  uint32_t sums[TILE_N / 2] = {};
  Waiting waiting = {};
  PipelineState pipe;
  for (uint32_t tile = xpu_group_id(0);; tile += xpu_num_groups(0)) {
    /* The tensor cores have work before the divisions that find the tile. */
    uint32_t previous_stage = start_stage(sums, smem, pipe, consumer, true);
    const bool is_last = is_last_of_block(params, tile);
    Place place = place_of(params, tile);
    place.row += 16 * warp;
    warpgroup_sync(1 + consumer); /* All have read the last tile's scales. */
    request_scales(gemm, place, scales);

    uint32_t next_piece_k = 0; /* The pieces are spread over the whole tile. */
    ROLLED for (uint32_t k = STEP; k < params.k; k += STEP) {
      /* This stage's wgmma stays in flight. The stage before it is done, and can be refilled. */
      const uint32_t stage = start_stage(sums, smem, pipe, consumer, false);
      wgmma_wait<1>();
      release_stage(&smem.empty[previous_stage]);
      previous_stage = stage;
      if (waiting.pieces && k >= next_piece_k) {
        store_waiting_piece(gemm, waiting, slots);
        next_piece_k += params.k / (STRIPS * PIECES);
      }
      prefetch_residual(gemm, place, is_last, (params.k - k) / STEP);
    }
    ROLLED while (waiting.pieces) store_waiting_piece(gemm, waiting, slots);

    Residuals residuals = first_residuals(gemm, place, is_last);
    asm volatile("cp.async.wait_all;" ::: "memory");
    warpgroup_sync(1 + consumer);
    const float* of_rows = &scales.rows[warp % 4][lane / 4];
    const Scores scores = {sums, (float2*)scales.columns + lane % 4, {of_rows[0], of_rows[8]}};
    wgmma_wait<0>();
    release_stage(&smem.empty[previous_stage]);
    fence_sums(sums);

    store_strips<0, DIRECT_STRIPS>(gemm, place, scores, residuals, slots, is_last);
    if (is_last) {
      store_strips<DIRECT_STRIPS, STRIPS>(gemm, place, scores, residuals, slots, true);
      return;
    }
    keep_waiting(gemm, waiting, place, scores, slots);
  }
}

XPU_KERNEL __launch_bounds__(GROUP, 1) __cluster_dims__(CLUSTER)
NAME(PARAMETERS(const Params params), const __grid_constant__ TensorMap a_map,
     const __grid_constant__ TensorMap b_map) {
  extern __shared__ __align__(1024) uint8_t smem_buffer[];
  SharedStorage& smem = *(SharedStorage*)smem_buffer;
  const Gemm gemm = GEMM;
  const uint32_t tid = xpu_local_id(0);
  /* The shuffle tells the compiler that a whole warp takes the same branches. */
  const uint32_t warp = __shfl_sync(~0u, tid / 32, 0);
  const bool is_producer = tid == 128 * CONSUMERS;

  if (is_producer) {
    prefetch_tensor_map(a_map);
    prefetch_tensor_map(b_map);
  }
  if (tid < STAGES) {
    mbarrier_init(shared_address(&smem.full[tid]), 1);
    mbarrier_init(shared_address(&smem.empty[tid]), 4 * CONSUMERS * CLUSTER);
    fence_barrier_init();
  }
  xpu_barrier();
  /* The fence has done what cluster_sync would spend most of its time on. */
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");

  if (warp >= 4 * CONSUMERS) {
    warpgroup_reg_dealloc<24>();
    if (is_producer) produce(smem, params, a_map, b_map);
    else wait_for_operands();
  } else {
    warpgroup_reg_alloc<240>();
    wait_for_operands();
    consume(smem, &gemm, warp);
  }
  cluster_sync(); /* A block's barriers must outlive its partner's arrivals. */
}
