/* Attention on matrix units: a group takes one task, as task.h describes. With RESIDENT, it takes
 * all rows of a head, a tile at a time. */
#include "attention/matrix/task.h"
#if HOPPER_LOOP
#include "attention/matrix/hopper_loop.h"
#endif

#if PAGED || HOPPER_LOOP
/* A team takes neighbouring rows, which mostly share a token's cosines and sines. It asks for all
 * of them first, since a short task spends much of its time waiting here. */
XPU_FN void quantize_queries(Queries queries, const Attention* p, const Task* task) {
  enum { ROUNDS = (TILE_ROWS + TEAMS - 1) / TEAMS };
  const uint32_t first = own_token(0) * ROUNDS, piece = own_piece();
  Piece given[ROUNDS];
  UNROLLED for (int i = 0; i < ROUNDS; i++)
    given[i] = load_piece(Q_TYPE, row_address(p, Q, task->head, task->row + first + i), piece);
  Piece anchor = {};
  if (NEEDS_SHIFT) anchor = load_cached_anchor(p, task->head, piece);
  /* Told that so many rows have one token, the compiler loads its cosines and sines once. */
  enum { ALIKE = HOPPER_LOOP ? (GQA_RATIO | ROUNDS) & -(GQA_RATIO | ROUNDS) : 1 };
  UNROLLED for (int i = 0; i < ROUNDS; i++) {
    const uint32_t row = task->row + first + i;
    const Piece query = query_with_rope(given[i], p, task->head, row, row - i % ALIKE, piece);
    store_query(queries, p, query, anchor, first + i);
  }
}
#else
XPU_FN void quantize_queries(Queries queries, const Attention* p, const Task* task) {
  _Pragma("unroll 4") for (uint32_t round = 0; round * TEAMS < TILE_ROWS; round++) {
    const uint32_t row = own_token(round);
    store_query(queries, p, load_query(p, task->head, task->row + row, own_piece()), {}, row);
  }
}
#endif

#if RESIDENT
XPU_FN void prefetch_token(int type, Bytes token) {
#if TILE == MMA
  UNROLLED for (int i = 0; i < HEAD_DIM * element_size(type); i += 128) prefetch_l2(token + i);
#endif
}

/* A short task would spend much of its time waiting for memory. So it asks L2 for the queries
 * that come next, or for the first tokens of the task that will take this one's place. */
XPU_FN void prefetch_next(const Attention* p, const Task* task) {
  const uint32_t successor = xpu_group_id(0) + AHEAD, i = xpu_local_id(0);
  if (i >= TILE_ROWS) return;
  if (task->row + TILE_ROWS < num_rows(p->params, task->head)) {
    prefetch_token(Q_TYPE, row_address(p, Q, task->head, task->row + TILE_ROWS + i));
  } else if (successor < p->params->num_tasks) {
    const Head head = head_at(p, p->params->first_task + successor);
    if (!head.end) return;
    prefetch_token(Q_TYPE, row_address(p, Q, head, i));
    prefetch_token(K_TYPE, token_address(p, K, head, i));
    prefetch_token(V_TYPE, token_address(p, V, head, i));
  }
}
#elif PAGED && HOPPER_LOOP
/* Asks L2 for the queries of the task that will take this one's place. */
XPU_FN void prefetch_next(const Attention* p, const Task* task) {
  const uint32_t successor = xpu_group_id(0) + AHEAD;
  if (successor >= p->params->num_tasks) return;
  const Task next = task_at(p, p->params->first_task + successor);
  if (!next.end_block) return;
  prefetch_tokens(Q_TYPE, [&](uint32_t i) { return row_address(p, Q, next.head, next.row + i); });
}
#endif

/* A barrier of the threads that write and read the same queries. */
#if HOPPER_LOOP && TILE_ROWS > 64
XPU_FN void meet_over_queries(const Ring* ring) { warpgroup_sync(1 + ring->wave / 4); }
#else
XPU_FN void meet_over_queries(const void* stages) { xpu_barrier(); }
#endif

XPU_FN Task reloaded(const Attention* p, const Task& task) {
  if (!PAGED || (HOPPER && HEAD_DIM <= (WINDOW ? 64 : 128))) return task;
  return task_at(p, p->params->first_task + xpu_group_id(0));
}

ATTEND_KERNEL {
  DECLARE_SMEM;
  XPU_SHARED float query_scales[TILE_ROWS], query_shifts[TILE_ROWS];
  const Attention p = ATTENTION;
  wait_for_previous_grid();
  Task task = task_at(&p, params.first_task + xpu_group_id(0));
  if ((SPLIT || PACKED || PAGED) && task.first_block >= task.end_block) return;
#if HOPPER_LOOP
  XPU_SHARED uint64_t arrival;
  XPU_SHARED Task saved; /* A long task leaves no registers for it. */
  if (!RESIDENT && !xpu_local_id(0)) saved = task;
  Ring stages = start_ring(&p, &task, smem, &arrival);
#else
  XPU_SHARED Arrivals arrivals;
  Stages stages = stages_for(&p, &task, smem, &arrivals, 0);
  init_arrivals(&arrivals);
  fill_stages(&stages, &p, &task);
#endif
  const Queries queries = {smem + STAGES * STAGE, query_scales, query_shifts};
  const auto on_arrival = [&](Lines stage, uint32_t block) {
    const uint32_t last = task.head.end - 1;
    if (READ_ONLY && block == last / BLOCK) clear_slots_after(stage, last % BLOCK);
  };
  ROLLED for (;; meet_over_queries(&stages)) {
    quantize_queries(queries, &p, &task);
    if (HOPPER) fence_async_proxy();
    meet_over_queries(&stages);
#if RESIDENT || (PAGED && HOPPER_LOOP)
    prefetch_next(&p, &task);
#endif
#if HOPPER_LOOP
    attend(&p, task, &stages, queries, on_arrival, RESIDENT ? task : saved);
#else
    attend(&p, task, &stages, queries, on_arrival, [&] { return reloaded(&p, task); });
#endif
    task.row += TILE_ROWS;
    if (!RESIDENT || task.row >= num_rows(&params, task.head)) return;
    task.end_block = blocks_seen(&params, task.head, task.row);
    /* Each block stays in the stage that has its number. */
    if (WINDOW) task.first_block = first_block_seen(task.head, task.row);
#if !HOPPER_LOOP
    if (WINDOW) stages.used = task.first_block;
#endif
  }
}
