/* One task on matrix units. xpu/kernels/attention/matrix.py chooses the sizes.
 *
 * A group quantizes its queries into shared memory, and then goes through the blocks of keys, each
 * of which passes through one of the STAGES. Its waves share out the rows and, where a head is
 * long, its pieces. The time goes into the 13 or so float steps for each score, and not into the
 * products. With LONG, a task may have several runs. The sums of those that are done wait in
 * memory, which leaves the registers to the run at hand.
 */
#define WRITES_VALUES FUSED
#include "attention/attention.h"
#include "attention/matrix/layout.h"
#include "attention/matrix/quantize.h"
#include "attention/matrix/run.h"
#include "attention/matrix/stages.h"

enum { BAND_ROWS = HOPPER ? 64 : 16 }; /* whose waves multiply together */

/* Shared memory has the stages, the queries and, with KEEPS_IN_SMEM, the sums of earlier runs. */
#if TILE == MMA
#define ATTEND_KERNEL \
  XPU_KERNEL __launch_bounds__(GROUP, RESIDENTS) NAME(PARAMETERS(const Params params))
#define DECLARE_SMEM extern __shared__ __align__(128) Words4 smem[]
#else
#define ATTEND_KERNEL KERNEL(const Params params)
#define DECLARE_SMEM XPU_SHARED Words4 smem[STAGES * STAGE + QUERY_PIECES * QUERY_PITCH]
#endif

struct Queries {
  Lines codes;
  float *scales, *shifts;
};

XPU_FN float shift_of(Queries queries, uint32_t row) {
  return NEEDS_SHIFT ? queries.shifts[row] : 0.0f;
}

/* Only a shift needs the anchor. */
XPU_FN void store_query(Queries queries, const Attention* p, Piece given, Piece anchor,
                        uint32_t row) {
  const float anchor_dot = NEEDS_SHIFT ? team_dot(given, anchor) : 0.0f;
  const Piece query = rotated(given);
  const uint32_t absmax = team_absmax(query), member = team_member();
  if (row >= TILE_ROWS) return;
  Lines line = queries.codes + row;
  if (has_piece()) line[member * QUERY_PITCH] = codes_of(query, inverse_scale_of(absmax));
  if (PIECES + member < QUERY_PIECES) line[(PIECES + member) * QUERY_PITCH] = {};
  if (member) return;
  const QueryTerms terms = query_terms_of(p->params, absmax, anchor_dot);
  queries.scales[row] = terms.scale;
  if (NEEDS_SHIFT) queries.shifts[row] = terms.shift;
}

/* A decode leaves the slots after its token as they were. They get a weight of 0, which must not be
 * multiplied by a NaN. The whole group calls this. */
XPU_FN void clear_slots_after(Lines stage, uint32_t slot) {
  float* value_inverses = (float*)(stage + FIRST_TERM) + VALUE_INVERSE * BLOCK;
  UNROLLED for (uint32_t i = xpu_local_id(0) % GROUP; i < BLOCK; i += GROUP) {
    if (i > slot) value_inverses[i] = 0.0f;
  }
  xpu_barrier();
}

#define EACH_FOUR EACH_PIECE UNROLLED for (int e = 0; e < HELD_N; e += 4) /* of a row's values */

/* The first element of a head that a lane has. */
XPU_FN uint32_t first_element(const Wave* wave) { return 16 * wave->piece + lane_column(); }

/* Where a thread keeps its sums of a row's earlier runs. Without room in shared memory, they wait
 * where a paged attention's result will be, which is float32, or else in WORKSPACE.
 * Calls visit(piece, e, chunk) for each four values. */
template <class Visit>
XPU_FN void visit_kept_sums(const Attention* p, const Task* task, const Wave* wave, int i,
                            Visit visit) {
#if KEEPS_IN_SMEM
  DECLARE_SMEM;
  Words4* own = smem + STAGES * STAGE + QUERY_PIECES * QUERY_PITCH + xpu_local_id(0);
  EACH_FOUR visit(piece, e, own + (i * WAVE_PIECES + piece) * GROUP);
#elif PAGED
  const uint32_t row = task->row + row_of(wave, i);
  if (row >= num_rows(p->params, task->head)) return;
  float* own = (float*)row_address(p, OUT, task->head, row) + first_element(wave);
  EACH_FOUR if (wave->piece + piece < PIECES) visit(piece, e, (Words4*)(own + 16 * piece + e));
#else
  enum { FOURS = HELD_N / 4, GROUP_CHUNKS = LANE_ROWS * WAVE_PIECES * FOURS * GROUP };
  Words4* own = (Words4*)p->base[WORKSPACE] + (uint64_t)xpu_group_id(0) * GROUP_CHUNKS;
  own += xpu_local_id(0);
  EACH_FOUR visit(piece, e, own + ((i * WAVE_PIECES + piece) * FOURS + e / 4) * GROUP);
#endif
}

XPU_FN void store_partial(const Run* run, const Wave* wave, const Attention* p, const Task* task,
                          int i, float weight, int32_t level, float shift, int is_single_block) {
  const uint32_t row = task->row + row_of(wave, i), first = first_element(wave);
  if (row >= num_rows(p->params, task->head)) return;
  float* partial = partial_of(p, task->head, row, part_of(task->head, task->first_block));
  EACH_FOUR {
    if (wave->piece + piece < PIECES)
      *(Words4*)(partial + first + 16 * piece + e) = chunk_of(&run->values[i][piece][e]);
  }
  UNROLLED for (int e = 0; e < HELD_N; e += 4) {
    if (is_single_block && !wave->piece)
      *(Words4*)(partial + PARTIAL_COLUMNS + first + e) = chunk_of(&run->weights[i][e]);
  }
  if (first) return;
  partial[is_single_block ? PARTIAL_QUERY_SCALE : PARTIAL_WEIGHT] = weight;
  partial[is_single_block ? PARTIAL_MAX_SCORE : PARTIAL_LEVEL] = xpu_impl_float(level);
  if (HAS_SINKS) partial[PARTIAL_SHIFT] = shift;
}

XPU_FN void store_row(const Run* run, const Wave* wave, const Attention* p, const Task* task, int i,
                      float weight, int32_t level, float shift) {
  const uint32_t row = task->row + row_of(wave, i);
  if (row >= num_rows(p->params, task->head)) return;
  const float inverse_weight = inverse_of(with_sink(p, task->head, row, weight, level, shift));
  Bytes to = row_address(p, OUT, task->head, row) + first_element(wave) * element_size(OUT_TYPE);
  EACH_FOUR {
    uint32_t means[4];
    UNROLLED for (int w = 0; w < 4; w++)
      means[w] = mean_of(run->values[i][piece][e + w], inverse_weight);
    if (wave->piece + piece >= PIECES) continue;
    Bytes four = to + (16 * piece + e) * element_size(OUT_TYPE);
    if (OUT_TYPE == FLOAT32) {
      *(Words4*)four = {encoded(OUT_TYPE, means[0]), encoded(OUT_TYPE, means[1]),
                        encoded(OUT_TYPE, means[2]), encoded(OUT_TYPE, means[3])};
    } else {
      *(Words2*)four = {encoded_pair(OUT_TYPE, means[0], means[1]),
                        encoded_pair(OUT_TYPE, means[2], means[3])};
    }
  }
}

XPU_FN Wave wave_of(uint32_t wave_index, Queries queries) {
  Wave wave;
  wave.row = wave_index % (TILE_ROWS / 16) * 16;
  wave.piece = wave_index / (TILE_ROWS / 16) * WAVE_PIECES;
  wave.queries = queries.codes + wave.row / BAND_ROWS * BAND_ROWS;
  EACH_ROW wave.query_scale[i] = finite_scale(queries.scales[row_of(&wave, i)]);
  EACH_ROW wave.shift[i] = shift_of(queries, row_of(&wave, i));
  return wave;
}

/* Where the keys begin and end that all of a wave's rows see, and that any row of its band does. */
struct Seen { uint32_t first_by_all, by_all, first_block, by_any; };

XPU_FN Seen seen_by(const Wave* wave, const Params* params, const Task& task) {
  const uint32_t row = task.row + wave->row;
  const uint32_t band_row = task.row + wave->row / BAND_ROWS * BAND_ROWS;
  Seen seen;
  seen.by_all = uniform(visible_to(params, task.head, row));
  const int has_rows = band_row < num_rows(params, task.head);
  seen.by_any = uniform(has_rows ? visible_to(params, task.head, band_row + BAND_ROWS - 1) : 0);
  seen.first_by_all = first_visible_to(task.head, row + 15);
  seen.first_block = first_block_seen(task.head, band_row);
  return seen;
}

XPU_FN int needs_mask(Seen seen, uint32_t block) {
  return HAS_BIAS || block * BLOCK + BLOCK > seen.by_all || block * BLOCK < seen.first_by_all;
}

XPU_FN void start_run(Run* run) {
  EACH_ROW {
    EACH_HELD run->weights[i][e] = 0.0f;
    EACH_PIECE EACH_HELD run->values[i][piece][e] = 0.0f;
    run->level[i] = LOWEST_LEVEL;
  }
}

/* Of the runs that are done. */
struct Totals {
  float weight[LANE_ROWS];
  int32_t level[LANE_ROWS];
};

/* Adds the earlier runs to this one, and keeps the sums if more follow. */
XPU_FN void end_run(Totals* totals, Run* run, const Wave* wave, const Attention* p,
                    const Task* task, int is_first, int is_last) {
  EACH_ROW {
    const float total = total_weight(run, i);
    const Join join = join_of(is_first ? LOWEST_LEVEL : totals->level[i], run->level[i]);
    totals->weight[i] = is_first ? total : joined(join, totals->weight[i], total);
    totals->level[i] = join.level;
    if (!is_first) {
      visit_kept_sums(p, task, wave, i, [&](int piece, int e, const Words4* kept) {
        const Words4 chunk = *kept;
        const uint32_t earlier[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
        float* values = &run->values[i][piece][e];
        UNROLLED for (int w = 0; w < 4; w++)
          values[w] = joined(join, xpu_impl_float(earlier[w]), values[w]);
      });
    }
    if (!is_last) {
      visit_kept_sums(p, task, wave, i, [&](int piece, int e, Words4* kept) {
        *kept = chunk_of(&run->values[i][piece][e]);
      });
    }
  }
}

XPU_FN void store_rows(const Totals* totals, const Run* run, const Wave* wave, const Attention* p,
                       const Task* task, Queries queries) {
  EACH_ROW {
    const float total = with_fault(totals->weight[i], queries.scales[row_of(wave, i)]);
    const float shift = shift_of(queries, row_of(wave, i));
    if (split_of(task->head))
      store_partial(run, wave, p, task, i, total, totals->level[i], shift, false);
    else
      store_row(run, wave, p, task, i, total, totals->level[i], shift);
  }
}

/* The queries have been stored and published. Calls on_arrival(stage, block) for each block.
 *
 * After each run, reload() gives the task again. Where registers are short, it reads it from
 * memory, or else the addresses that only the end of a run needs would be found at the start, and
 * spilled. */
template <class OnArrival, class Reload>
XPU_FN void attend(const Attention* p, const Task& task, Stages* stages, Queries queries,
                   OnArrival on_arrival, Reload reload) {
  const Wave wave = wave_of(uniform(xpu_local_id(0) % GROUP / WAVE), queries);
  const Seen seen = seen_by(&wave, p->params, task);
  const int is_single_block = is_split_by_blocks(task.head);
  Task same_task;
  Run run;
  Totals totals;
  uint32_t block = task.first_block;
  ROLLED do {
    start_run(&run);
    ROLLED do {
      const Lines stage = fetch(stages, p, &task, block);
      on_arrival(stage, block);
      if (BAND_ROWS < TILE_ROWS && block * BLOCK >= seen.by_any) continue;
      if (WINDOW && BAND_ROWS < TILE_ROWS && block < seen.first_block) continue;
      Scores scores;
      compute_scores(&scores, &wave, stage);
      if (needs_mask(seen, block)) mask(&scores, &wave, p, &task, block);
      add_block(&run, &scores, &wave, stage, is_single_block || block % RUN == 0, is_single_block);
    } while (!is_single_block && ++block < task.end_block && block % RUN);
    same_task = reload();
    if (is_single_block) {
      EACH_ROW {
        const float query_scale = queries.scales[row_of(&wave, i)];
        const float shift = shift_of(queries, row_of(&wave, i));
        store_partial(&run, &wave, p, &same_task, i, query_scale, run.level[i], shift, true);
      }
      return;
    }
    const int is_first_run = !LONG || block <= end_of_run(task.first_block);
    end_run(&totals, &run, &wave, p, &same_task, is_first_run, !LONG || block >= task.end_block);
  } while (LONG && block < task.end_block);
  store_rows(&totals, &run, &wave, p, &same_task, queries);
}
