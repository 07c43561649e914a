/* On Hopper, the loop over a task's blocks where each wave has whole rows.
 *
 * On an H200, 256 cycles of wgmma keep a scheduler from issuing float steps for about 160. So
 * overlapping the two gains little, and the registers that it takes cost a resident group. This
 * loop instead spends few instructions, and does its bookkeeping while it waits for a product.
 */
#include "attention/matrix/ring.h"

/* What add_block does with the highest scores, with all that is rare behind a branch. A top that
 * is below its run's level needs no upper clamp and is no fault. A fault goes into the weights
 * alone, which makes the row NaN just as well. */
XPU_FN void find_scalings(Scaling* scalings, Run* run, const float* highest, bool is_first) {
  float max_score[LANE_ROWS], rounded[LANE_ROWS];
  bool may_rise[LANE_ROWS];
  EACH_ROW {
    max_score[i] = row_max(highest[i]);
    rounded[i] = rounded_top(xpu_impl_max(max_score[i], -SCORE_LIMIT));
    may_rise[i] = top_of(rounded[i]) >= 256 * run->level[i];
  }
  EACH_ROW {
    if (!may_rise[i]) continue;
    rounded[i] = xpu_impl_min(rounded[i], rounded_top(SCORE_LIMIT));
    const int32_t level = level_after(top_of(rounded[i]), run->level[i]);
    if (level != run->level[i] && !is_first) {
      const float rescale = rescaling(run->level[i] - level);
      EACH_PIECE EACH_HELD run->values[i][piece][e] *= rescale;
      EACH_HELD run->weights[i][e] *= rescale;
    }
    if (max_score[i] > SCORE_LIMIT) run->weights[i][0] = NOT_A_NUMBER;
    run->level[i] = level;
  }
  EACH_ROW {
    scalings[i].offset = offset_of(rounded[i]);
    scalings[i].scale = power(scale_steps(top_of(rounded[i]), run->level[i]));
  }
}

/* The four lanes that share two rows have the same totals. During a run, each keeps only one. */
XPU_FN uint32_t share_of(Totals totals) {
  const bool is_second = xpu_local_id(0) & 1;
  const uint32_t weight = xpu_impl_bits(is_second ? totals.weight[1] : totals.weight[0]);
  const uint32_t level = is_second ? totals.level[1] : totals.level[0];
  return xpu_local_id(0) & 2 ? level : weight;
}

XPU_FN Totals totals_from(uint32_t share) {
  Totals totals;
  EACH_ROW totals.weight[i] = xpu_impl_float(__shfl_sync(~0u, share, i, 4));
  EACH_ROW totals.level[i] = __shfl_sync(~0u, share, 2 + i, 4);
  return totals;
}

/* Otherwise ptxas builds a descriptor from its address again for each block. */
XPU_FN uint64_t pinned(uint64_t descriptor) { return descriptor >> 32 << 32 | uniform(descriptor); }

/* It does what task.h's does. What is not needed for each block, it reads from `saved`. */
template <class OnArrival>
XPU_FN void attend(const Attention* p, const Task& task, Ring* ring, Queries queries,
                   OnArrival on_arrival, const Task& saved) {
  Wave wave = wave_of(ring->wave, queries);
  wave.piece = 0;
  const uint64_t rows = pinned(describe_queries(wave.queries));
  const uint64_t first_keys = pinned(describe_keys(ring->first));
  const uint64_t first_values = pinned(describe_values(ring->first + FIRST_VALUE));
  const Seen seen = seen_by(&wave, p->params, task);
  uint32_t block = task.first_block, end_block = task.end_block;
  if (RESIDENT && BAND_ROWS < TILE_ROWS) {
    /* A band that sees no key goes through the first block, all of which is then masked. */
    end_block = cdiv(seen.by_any, BLOCK);
    block = seen.first_block < end_block ? seen.first_block : 0;
  }

  Run run;
  Totals totals;
  uint32_t share = 0, turn = 0;
  uint32_t offset = RESIDENT ? block * STAGE : 0; /* of the block's stage */
  uint64_t keys = first_keys + offset;
  acquire(ring, turn);
  ROLLED do {
    start_run(&run);
    ROLLED do {
      const Lines stage = ring->first + offset;
      on_arrival(stage, block);
      Dots dots;
      multiply_keys(&dots, rows, keys, [&] {
        if (block + 1 < end_block) refill(ring, p, saved.head, block + 1);
      });
      Scores scores;
      score_dots(&scores, &dots, &wave, stage);
      /* Maxima take another pipe than products. Before the branch, the two can alternate. */
      float highest[LANE_ROWS];
      EACH_ROW highest[i] = lane_max(&scores, i);
      EACH_ROW asm volatile("" : "+f"(highest[i]));
      if (needs_mask(seen, block)) {
        mask(&scores, &wave, p, &saved, block);
        EACH_ROW highest[i] = lane_max(&scores, i);
      }

      Scaling scalings[LANE_ROWS];
      find_scalings(scalings, &run, highest, block % RUN == 0);
      WeightFragments weights = add_weights(&run, &scores, scalings, stage);
      const auto add = [&](int piece, int i, int e, float product) {
        run.values[i][piece][e] = xpu_impl_fma(product, scalings[i].scale, run.values[i][piece][e]);
      };
      multiply_values(&weights, first_values + offset, add, [&] {
        if (block + 1 < end_block) acquire(ring, turn + 1);
      });
      release(ring, turn++);
      offset = RESIDENT ? offset + STAGE : STAGE - offset;
      keys = first_keys + offset;
    } while (++block < end_block && (!LONG || block % RUN));
    const int is_first_run = !LONG || block <= end_of_run(saved.first_block);
    if (LONG) totals = totals_from(share);
    end_run(&totals, &run, &wave, p, &saved, is_first_run, !LONG || block >= end_block);
    share = share_of(totals);
  } while (LONG && block < end_block);
  store_rows(&totals, &run, &wave, p, &saved, queries);
}
