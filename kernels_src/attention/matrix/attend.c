/* Attention on matrix units. A group takes one task; xpu/kernels/attention/matrix.py chooses the sizes.
 *
 * It quantizes its queries into shared memory, and then goes through the blocks of keys, each of which
 * passes through one of the STAGES. Its waves share out the rows and, where a head is long, its pieces. The
 * time goes into the 13 or so float steps for each score, and not into the products. The sums of the runs
 * that are done wait in the room, which leaves the registers to the run at hand. With RESIDENT,
 * a group takes all rows of a head, a tile at a time.
 */
#define WRITES_VALUES FUSED
#include "attention/attention.h"
#include "attention/matrix/layout.h"
#include "attention/matrix/quantize.h"
#include "attention/matrix/run.h"
#include "attention/matrix/stages.h"

enum { BAND_ROWS = HOPPER ? 64 : 16 }; /* whose waves multiply together */

XPU_FN void store_query(Lines queries, float* scales, const Attention* p, Piece given, uint32_t row) {
  const Piece query = rotated(given);
  const uint32_t peak = peak_in_team(query);
  if (row >= TILE_ROWS) return;
  Lines line = queries + row;
  if (has_piece()) line[team_member() * QUERY_PITCH] = codes_of(query, inverse_scale_of(peak));
  if (PIECES + team_member() < QUERY_PIECES) line[(PIECES + team_member()) * QUERY_PITCH] = {};
  if (!team_member()) scales[row] = query_scale_of(p->params, peak);
}

#if DECODES
#include "attention/matrix/decode.h"
#endif

XPU_FN void quantize_queries(Lines queries, float* scales, const Attention* p, const Task* task) {
  _Pragma("unroll 4") for (uint32_t round = 0; round * TOKENS_AT_ONCE < TILE_ROWS; round++)
    store_query(queries, scales, p, load_piece(TYPE1, row_address(p, Q, task->head, task->row + own_token(round)), own_piece()), own_token(round));
}

#define EACH_FOUR EACH_PIECE UNROLLED for (int e = 0; e < HELD_N; e += 4) /* of a row's values */

XPU_FN Words4 chunk_of(const float* x) {
  const Words4 chunk = {xpu_impl_bits(x[0]), xpu_impl_bits(x[1]), xpu_impl_bits(x[2]), xpu_impl_bits(x[3])};
  return chunk;
}

/* A thread's own place for four of its values. Neighbouring threads have neighbouring ones. */
XPU_FN Words4* kept(const Attention* p, int i, int piece, int e) {
  enum { FOURS = HELD_N / 4 };
  Words4* own = (Words4*)p->base[ROOM] + (uint64_t)xpu_group_id(0) * (ROWS * WAVE_PIECES * FOURS * GROUP) + xpu_local_id(0);
  return own + ((i * WAVE_PIECES + piece) * FOURS + e / 4) * GROUP;
}

XPU_FN void add_earlier_runs(Run* run, const Attention* p, int i, Join join) {
  EACH_FOUR {
    const Words4 earlier = *kept(p, i, piece, e);
    const uint32_t words[4] = {earlier.x, earlier.y, earlier.z, earlier.w};
    UNROLLED for (int w = 0; w < 4; w++) run->values[i][piece][e + w] = joined(join, xpu_impl_float(words[w]), run->values[i][piece][e + w]);
  }
}

XPU_FN void store_row(const Run* run, const Wave* wave, const Attention* p, const Task* task, int i, float weight, int32_t level) {
  const uint32_t row = task->row + row_of(wave, i), left = 16 * wave->piece + lane_column();
  if (row >= rows_in(p->params, task->head)) return;
#if SPLIT
  float* partial = partial_of(p, task->head_index, row, task->first / SPLIT);
  EACH_FOUR if (wave->piece + piece < PIECES) *(Words4*)(partial + left + 16 * piece + e) = chunk_of(&run->values[i][piece][e]);
  UNROLLED for (int e = 0; SPLIT == 1 && e < HELD_N; e += 4)
    if (!wave->piece) *(Words4*)(partial + PARTIAL_COLUMNS + left + e) = chunk_of(&run->weights[i][e]);
  if (!left) partial[PARTIAL_WEIGHT] = weight, partial[PARTIAL_LEVEL] = xpu_impl_float(level);
#else
  const float inverse = inverse_of(weight);
  Bytes to = row_address(p, OUT, task->head, row) + left * element_size(TYPE0);
  EACH_FOUR {
    uint32_t means[4];
    UNROLLED for (int w = 0; w < 4; w++) means[w] = mean_of(run->values[i][piece][e + w], inverse);
    if (wave->piece + piece >= PIECES) continue;
    Bytes four = to + (16 * piece + e) * element_size(TYPE0);
    const Words2 halves = {encoded_pair(TYPE0, means[0], means[1]), encoded_pair(TYPE0, means[2], means[3])};
    const Words4 words = {encoded(TYPE0, means[0]), encoded(TYPE0, means[1]), encoded(TYPE0, means[2]), encoded(TYPE0, means[3])};
    if (TYPE0 == FLOAT32) *(Words4*)four = words;
    else *(Words2*)four = halves;
  }
#endif
}

/* Tells the compiler that a whole wave has this value, and keeps it from finding it again and again. */
XPU_FN uint32_t uniform(uint32_t x) {
#if TILE == MMA
  return __shfl_sync(~0u, x, 0);
#else
  return x;
#endif
}

XPU_FN void prefetch(int type, Bytes token) {
#if TILE == MMA
  UNROLLED for (int i = 0; i < DIM * element_size(type); i += 128) asm volatile("prefetch.global.L2 [%0];" :: "l"(token + i));
#endif
}

/* A short task would spend much of its time waiting for memory. So its last wave asks L2 for the
 * queries that come next, or for the first tokens of the task that will take this one's place. */
XPU_FN void prefetch_next(const Attention* p, const Task* task) {
  const uint32_t successor = xpu_group_id(0) + AHEAD, lane = xpu_local_id(0) - (GROUP - WAVE);
  if (lane >= WAVE) return;
  if (task->row + TILE_ROWS < rows_in(p->params, task->head)) {
    ROLLED for (uint32_t i = lane; i < TILE_ROWS; i += WAVE) prefetch(TYPE1, row_address(p, Q, task->head, task->row + TILE_ROWS + i));
  } else if (successor < p->params->tasks) {
    const Head head = head_at(p, p->params->first + successor);
    ROLLED for (uint32_t i = lane; i < TILE_ROWS && head.end; i += WAVE)
      prefetch(TYPE1, row_address(p, Q, head, i)), prefetch(TYPE2, token_address(p, K, head, i)), prefetch(TYPE3, token_address(p, V, head, i));
  }
}

template <class OnArrival>
XPU_FN void attend(const Attention* p, const Task& task, const Stages* stages, Lines queries, float* query_scales, OnArrival on_arrival) {
  publish_stores();
  if (RESIDENT) prefetch_next(p, &task);

  Wave wave;
  const uint32_t number = uniform(xpu_local_id(0) % GROUP / WAVE);
  wave.row = number % (TILE_ROWS / 16) * 16, wave.piece = number / (TILE_ROWS / 16) * WAVE_PIECES;
  wave.queries = queries + wave.row / BAND_ROWS * BAND_ROWS;
  EACH_ROW wave.query_scale[i] = finite_scale(query_scales[row_of(&wave, i)]);
  const uint32_t top = task.row + wave.row / BAND_ROWS * BAND_ROWS, seen_by_all = uniform(visible_to(p->params, task.head, task.row + wave.row));
  const uint32_t seen_by_any = uniform(top < rows_in(p->params, task.head) ? visible_to(p->params, task.head, top + BAND_ROWS - 1) : 0);

  Run run;
  float weight[ROWS];
  int32_t level[ROWS];
  uint32_t block = task.first;
  ROLLED do {
    EACH_ROW {
      EACH_HELD run.weights[i][e] = 0.0f;
      EACH_PIECE EACH_HELD run.values[i][piece][e] = 0.0f;
      run.level[i] = LOWEST_LEVEL;
    }
    ROLLED do {
      const Lines lines = fetch(stages, &task, block);
      on_arrival(lines, block);
      if (BAND_ROWS < TILE_ROWS && block * BLOCK >= seen_by_any) continue;
      Scores found;
      find_scores(&found, &wave, lines);
      if (TYPE8 != UNUSED || block * BLOCK + BLOCK > seen_by_all) mask(&found, &wave, p, &task, block);
      add_block(&run, &found, &wave, lines, SPLIT == 1 || block % RUN == 0);
    } while (SPLIT != 1 && ++block < task.end && block % RUN);
    if (SPLIT == 1) {
      EACH_ROW store_row(&run, &wave, p, &task, i, query_scales[row_of(&wave, i)], run.level[i]);
      return;
    }

    EACH_ROW {
      const float total = total_weight(&run, i);
      const int is_first = !LONG || block <= RUN;
      const Join join = join_of(is_first ? LOWEST_LEVEL : level[i], run.level[i]);
      weight[i] = is_first ? total : joined(join, weight[i], total), level[i] = join.level;
      if (!is_first) add_earlier_runs(&run, p, i, join);
      if (LONG && block < task.end) EACH_FOUR *kept(p, i, piece, e) = chunk_of(&run.values[i][piece][e]);
    }
  } while (LONG && block < task.end);
  EACH_ROW store_row(&run, &wave, p, &task, i, with_fault(weight[i], query_scales[row_of(&wave, i)]), level[i]);
}

#if TILE == MMA
XPU_KERNEL __launch_bounds__(GROUP, RESIDENTS) NAME(PARAMETERS(const Params params)) {
  extern __shared__ __align__(128) Words4 room[];
#else
KERNEL(const Params params) {
  XPU_SHARED Words4 room[STAGES * STAGE + QUERY_PIECES * QUERY_PITCH];
#endif
  XPU_SHARED float query_scales[TILE_ROWS];
  const Attention p = ATTENTION;
  wait_for_previous_grid();
  Task task = task_at(&p, params.first + xpu_group_id(0));
#if DECODES
  const Newest newest = load_newest(&p, task.head);
#endif
  if ((SPLIT || PACKED) && task.first >= task.end) return;
  XPU_SHARED Arrivals arrivals;
  const Stages stages = open_stages(room, &arrivals, &p, &task);
  const Lines queries = room + STAGES * STAGE;
#if DECODES
  XPU_SHARED Prepared prepared;
  prepare(&prepared, queries, query_scales, newest, &p, &task);
  attend(&p, task, &stages, queries, query_scales, [&](Lines stage, uint32_t block) { append(&prepared, stage, &p, task.head, block); });
#else
  ROLLED for (;; xpu_barrier()) {
    quantize_queries(queries, query_scales, &p, &task);
    attend(&p, task, &stages, queries, query_scales, [](Lines, uint32_t) {});
    if (!RESIDENT || (task.row += TILE_ROWS) >= rows_in(&params, task.head)) return;
    task.end = blocks_seen(&params, task.head, task.row);
  }
#endif
}
