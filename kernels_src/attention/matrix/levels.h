/* The levels of hopper_loop.h, which mostly does without rescaling.
 *
 * Rescaling multiplies by a power of two, so it changes no significand unless something underflows.
 * A wave therefore holds the levels of its task's first block, through all runs, as long as
 *
 *   - each block's top is from 5 levels below the held one to 1 above it, and
 *   - each run's first block gives every sum of weights at least 2^-110.
 *
 * By the first, scales are at least 2^-96 at any level that a run may truly have, so the values'
 * sums are multiples of 2^-119, and no join has a factor of 0. By the second, the weights' sums are
 * normal floats at those levels, since they only grow. Once either fails, the wave takes its sums
 * to their true levels, and from then on does as run.h does.
 */
enum : uint32_t { LEVEL_STEPS = 16 * 256, AT_LEVEL = 127 * 256 }; /* as scale_steps counts */
enum : uint32_t { MIN_HELD_STEPS = AT_LEVEL - 5 * LEVEL_STEPS, HELD_RANGE = 6 * LEVEL_STEPS };

struct Levels {
  float base[LANE_ROWS];    /* the level that the run's sums are at: see base_of */
  uint32_t peak[LANE_ROWS]; /* the most steps in the run, from which its true level follows */
  uint32_t range;           /* of steps that change nothing. It is 0 before a run's first block. */
  bool are_held;
};

/* The float with which one fma gives scale_steps. Its bits are linear in the level. */
enum : uint32_t { BASE_OF_ZERO = 0x80000000u + WHOLE_BITS - (145 << 23) - 127 * 16 };
XPU_FN float base_of(int32_t level) { return xpu_impl_float(BASE_OF_ZERO + 256 * level); }
XPU_FN int32_t level_of(float base) { return (int32_t)(xpu_impl_bits(base) - BASE_OF_ZERO) >> 8; }

XPU_FN uint32_t steps_of(float rounded, float base) {
  asm("fma.rn.sat.f32 %0, %0, %1, %2;" : "+f"(rounded) : "f"(OFFSET_UNIT), "f"(base));
  return xpu_impl_bits(rounded);
}

XPU_FN int32_t true_level(const Levels* levels, int i) {
  const int32_t above = levels->peak[i] - AT_LEVEL;
  return level_of(levels->base[i]) + ((above + (int32_t)LEVEL_STEPS - 1) >> 12);
}

/* 2^(16 levels), for up to 7 levels either way. */
XPU_FN float factor_of(int32_t levels) { return xpu_impl_float((127 + 16 * levels) << 23); }

XPU_FN void rescale_row(Run* run, int i, float factor) {
  EACH_PIECE EACH_HELD run->values[i][piece][e] *= factor;
  EACH_HELD run->weights[i][e] *= factor;
}

/* Only a fault needs the upper clamp, and then no weight matters. */
XPU_FN float top_of_row(float max_score) {
  return rounded_top(xpu_impl_max(max_score, -SCORE_LIMIT));
}

/* For the first block of a run. */
XPU_FN bool can_hold(const Columns* totals, const uint32_t* steps) {
  bool can = true;
  EACH_ROW {
    can &= steps[i] - MIN_HELD_STEPS < HELD_RANGE;
    float least = totals->at[i][0];
    EACH_HELD least = xpu_impl_min(least, totals->at[i][e]);
    can &= least * power(steps[i]) >= 0x1p-110f;
  }
  return __all_sync(~0u, can);
}

/* What add_block does to the levels. A fault goes into the weights alone, which makes the row NaN
 * just as well. */
XPU_FN void follow_levels(Levels* levels, uint32_t* steps, Run* run, const float* max_score) {
  const bool is_first = !levels->range;
  EACH_ROW {
    const float rounded = xpu_impl_min(top_of_row(max_score[i]), rounded_top(SCORE_LIMIT));
    const int32_t held = level_of(levels->base[i]);
    const int32_t before = is_first ? LOWEST_LEVEL : true_level(levels, i);
    const int32_t level = level_after(top_of(rounded), before);
    if (__any_sync(~0u, level != held) && !is_first)
      rescale_row(run, i, factor_of(held - before) * rescaling(before - level));
    if (max_score[i] > SCORE_LIMIT) run->weights[i][0] = NOT_A_NUMBER;
    levels->base[i] = base_of(level);
    levels->peak[i] = AT_LEVEL;
    steps[i] = steps_of(rounded, levels->base[i]);
  }
}

/* The scales of a block's sums, with all that is rare behind one branch. */
XPU_FN void find_scales(float* scales, Levels* levels, Run* run, const Columns* totals,
                        const float* max_score, bool starts_task) {
  uint32_t steps[LANE_ROWS];
  EACH_ROW steps[i] = steps_of(top_of_row(max_score[i]), levels->base[i]);
  const uint32_t farthest = __viaddmax_u32(steps[0], -MIN_HELD_STEPS, steps[1] - MIN_HELD_STEPS);
  if (__any_sync(~0u, farthest >= levels->range)) {
    if (levels->are_held && !levels->range && can_hold(totals, steps)) {
      EACH_ROW levels->peak[i] = 0;
    } else {
      follow_levels(levels, steps, run, max_score);
      /* Far from the limit of scores, no top that can be held is clamped. */
      const float largest = xpu_impl_max(xpu_abs_f32(max_score[0]), xpu_abs_f32(max_score[1]));
      levels->are_held =
          starts_task && __all_sync(~0u, largest < SCORE_LIMIT / 2) && can_hold(totals, steps);
    }
    levels->range = levels->are_held ? HELD_RANGE : AT_LEVEL - MIN_HELD_STEPS;
  }
  EACH_ROW {
    levels->peak[i] = max_u32(levels->peak[i], steps[i]);
    scales[i] = power(steps[i]);
  }
}

/* Of the runs that are done. Their sums are at the level `held`, and `level` is the true one. */
struct __align__(16) KeptTotals {
  float weight[LANE_ROWS];
  int16_t level[LANE_ROWS], held[LANE_ROWS];
};

/* Adds a row's earlier runs to this one, and gives its new total weight. */
XPU_FN float add_earlier_runs(Run* run, float weight, int32_t level, bool is_held, KeptTotals kept,
                              const Wave* wave, const Attention* p, const Task* task, int i) {
  float earlier[WAVE_PIECES][HELD_N] = {}, factor = 1.0f;
  visit_kept_sums(p, task, wave, i, [&](int piece, int, const Words4* sums) {
    const Words4 chunk = *sums;
    const uint32_t words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
    EACH_HELD earlier[piece][e] = xpu_impl_float(words[e]);
  });
  if (!is_held) {
    const Join join = join_of(kept.level[i], level);
    const float rescale = join.earlier * factor_of(kept.held[i] - kept.level[i]);
    EACH_PIECE EACH_HELD earlier[piece][e] *= rescale;
    kept.weight[i] *= rescale;
    factor = join.later;
  }
  EACH_PIECE EACH_HELD
    run->values[i][piece][e] = xpu_impl_fma(run->values[i][piece][e], factor, earlier[piece][e]);
  return xpu_impl_fma(weight, factor, kept.weight[i]);
}

/* What end_run does. The totals wait in shared memory, once for the lanes that share two rows. */
XPU_FN KeptTotals join_run(Run* run, const Levels* levels, const Wave* wave, const Attention* p,
                           const Task* task, bool is_first, bool is_last) {
  XPU_SHARED KeptTotals all_kept[LONG ? GROUP / ROW_LANES : 1];
  KeptTotals* own = all_kept + xpu_local_id(0) / ROW_LANES;
  KeptTotals kept = {};
  if (LONG) kept = *own;
  EACH_ROW {
    const int32_t level = true_level(levels, i);
    float weight = total_weight(run, i);
    if (!is_first)
      weight = add_earlier_runs(run, weight, level, levels->are_held, kept, wave, p, task, i);
    kept.weight[i] = weight;
    kept.level[i] = is_first || level > kept.level[i] ? level : kept.level[i];
    kept.held[i] = levels->are_held ? level_of(levels->base[i]) : kept.level[i];
    if (is_last) continue;
    visit_kept_sums(p, task, wave, i, [&](int piece, int, Words4* sums) {
      *sums = chunk_of(run->values[i][piece]);
    });
  }
  if (LONG) {
    __syncwarp();
    if (!lane_column()) *own = kept;
    __syncwarp();
  }
  return kept;
}

/* A mean is the same at any level. Only a sink or a merge needs the true one. */
XPU_FN Totals final_totals(KeptTotals kept, Run* run, Head head) {
  Totals totals;
  EACH_ROW {
    totals.weight[i] = kept.weight[i];
    totals.level[i] = kept.level[i];
    if (!HAS_SINKS && !split_of(head)) continue;
    const float factor = factor_of(kept.held[i] - kept.level[i]);
    totals.weight[i] *= factor;
    rescale_row(run, i, factor);
  }
  return totals;
}
