/* On Hopper, the loop over a task's blocks where each wave has whole rows.
 *
 * On an H200, 256 cycles of wgmma keep a scheduler from issuing float steps for about 160. So
 * overlapping the two gains little, and the registers that it takes cost a resident group. This
 * loop instead spends few instructions, and waits for blocks while it waits for a product.
 * The order of its steps is the fastest of those timed on an H100, and others cost up to 3%.
 */
#include "attention/matrix/levels.h"
#include "attention/matrix/ring.h"

/* Otherwise ptxas builds a descriptor from its address again for each block. */
XPU_FN uint64_t pinned_start(uint64_t descriptor) {
  return descriptor >> 32 << 32 | pinned((uint32_t)descriptor);
}

/* It does what task.h's does. What is not needed for each block, it reads from `saved`. */
template <class OnArrival>
XPU_FN void attend(const Attention* p, const Task& task, Ring* ring, Queries queries,
                   OnArrival on_arrival, const Task& saved) {
  Wave wave = wave_of(ring->wave, queries);
  wave.piece = 0;
  const Seen seen = seen_by(&wave, p->params, task);
  uint32_t first_block = task.first_block, end_block = task.end_block;
  if (RESIDENT && BAND_ROWS < TILE_ROWS) {
    /* A band that sees no key goes through the first block, all of which is then masked. */
    end_block = cdiv(seen.by_any, BLOCK);
    first_block = seen.first_block < end_block ? seen.first_block : 0;
  }
  if (PAGED || SPLIT || WINDOW) first_block = pinned(first_block);
  end_block = pinned(end_block);
  const uint32_t first_unmasked = WINDOW ? pinned(cdiv(seen.first_by_all, BLOCK)) : 0;
  const uint32_t end_unmasked = pinned(seen.by_all / BLOCK);
  const uint32_t first_turn = WINDOW ? first_block : 0; /* Otherwise that block is even. */

  /* Two addresses follow the blocks. In the ring, flipping some bits gives the other stage's. */
  const Lines first_stage = ring->first + (RESIDENT ? first_block * STAGE : 0);
  const uint64_t rows = pinned_start(describe_queries(wave.queries));
  uint64_t keys = pinned_start(describe_keys(first_stage));
  uint32_t terms = shared_address(terms_of(first_stage));
  terms = __shfl_sync(~0u, terms, xpu_local_id(0)); /* Or ptxas finds it again for each block. */
  static_assert(RESIDENT || STAGE % 4 == 0, "All lanes must flip the same bits.");
  const uint32_t key_flip = pinned((uint32_t)(keys ^ (keys + STAGE)));
  const uint32_t term_flip = pinned(terms ^ (terms + 16 * STAGE));

  Run run;
  Levels levels = {};
  KeptTotals kept;
  uint32_t block = first_block;
  acquire(ring, 0);
  ROLLED do {
    start_run(&run);
    levels.range = 0;
    const uint32_t stop = LONG ? pinned(min_u32(block / RUN * RUN + RUN, end_block)) : end_block;
    ROLLED do {
      const uint32_t turn = block - first_turn;
      on_arrival(ring->first + (RESIDENT ? block : turn % 2) * STAGE, block);
      const Lines lane_terms = (Lines)__cvta_shared_to_generic(terms);
      Dots dots;
      multiply_keys(&dots, rows, keys, [&] { refill(ring, p, block + 1, end_block, turn + 1); });
      Scores scores;
      score_dots(&scores, &dots, &wave, lane_terms);
      /* Maxima take another pipe than products. Before the branch, the two can alternate. */
      float max_score[LANE_ROWS];
      EACH_ROW max_score[i] = lane_max<1>(&scores, i);
      EACH_ROW asm volatile("" : "+f"(max_score[i]));
      if (block < first_unmasked || block >= end_unmasked) {
        mask(&scores, &wave, p, &saved, block);
        EACH_ROW max_score[i] = lane_max<1>(&scores, i);
      }
      EACH_ROW max_score[i] = row_max(max_score[i]);

      float offsets[LANE_ROWS], scales[LANE_ROWS];
      EACH_ROW offsets[i] = offset_of(top_of_row(max_score[i]));
      Columns totals;
      WeightFragments weights = weigh(&totals, &scores, offsets, lane_terms);
      find_scales(scales, &levels, &run, &totals, max_score, block == first_block);
      add_totals(&run, &totals, scales);
      const auto add = [&](int piece, int i, int e, float product) {
        run.values[i][piece][e] = xpu_impl_fma(product, scales[i], run.values[i][piece][e]);
      };
      multiply_values(&weights, values_after(keys), add, [&] { acquire(ring, turn + 1); });
      keys = RESIDENT ? keys + STAGE : keys ^ key_flip;
      terms = RESIDENT ? terms + 16 * STAGE : terms ^ term_flip;
    } while (++block < stop);
    const bool is_first_run = !LONG || block <= end_of_run(first_block);
    kept = join_run(&run, &levels, &wave, p, &saved, is_first_run, !LONG || block >= end_block);
  } while (LONG && block < end_block);
  if (LONG) wave.row = pinned(xpu_local_id(0) / WAVE * 16); /* Kept, it would be spilled. */
  const Totals totals = final_totals(kept, &run, saved.head);
  store_rows(&totals, &run, &wave, p, &saved, queries);
}
