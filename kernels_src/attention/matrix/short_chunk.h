/* In place of new_token.h: a task whose sequence has up to DECODES new tokens, as when a step
 * checks a draft. Their rows are one tile. append_chunks.c has quantized those, and appended the
 * tokens.
 */
#include "attention/matrix/chunk_queries.h"

static_assert(QUERY_PIECES == PIECES, "no zeros fill up a query");

/* In shared memory. */
struct Prepared { uint32_t start, first_partial; /* as in Head */ };

XPU_FN void load_queries(Queries queries, const Attention* p, Head head) {
  enum { ROUNDS = TILE_ROWS * PIECES / GROUP };
  const uint32_t self = xpu_local_id(0) % GROUP;
  Words4 codes[ROUNDS];
  UNROLLED for (int i = 0; i < ROUNDS; i++)
    codes[i] = chunk_query(p, head, (i * GROUP + self) / PIECES)->codes[self % PIECES];
  if (self < TILE_ROWS) {
    const QueryTerms terms = chunk_query(p, head, self)->terms;
    queries.scales[self] = terms.scale;
    if (NEEDS_SHIFT) queries.shifts[self] = terms.shift;
  }
  UNROLLED for (int i = 0; i < ROUNDS; i++)
    queries.codes[self % PIECES * QUERY_PITCH + (i * GROUP + self) / PIECES] = codes[i];
}

/* `is_early` says that the previous kernel may still be running. */
XPU_FN void decode(const Attention* p, const Task& task, Stages* stages, Queries queries,
                   Prepared* prepared, bool is_early) {
  /* The first copies may start at once, unless one of them has a new token. */
  const uint32_t end_of_copies = min_u32(task.first_block + STAGES, task.end_block);
  if (!is_early || end_of_copies > task.head.begin / BLOCK) wait_for_previous_grid();
  fill_stages(stages, p, &task);
  if (!xpu_local_id(0)) *prepared = {task.head.start, task.head.first_partial};
  wait_for_previous_grid();
  load_queries(queries, p, task.head);
  publish_stores();
  const auto on_arrival = [&](Lines stage, uint32_t block) {
    const uint32_t last = task.head.end - 1;
    if (block == last / BLOCK) clear_slots_after(stage, last % BLOCK);
  };
  attend(p, task, stages, queries, on_arrival, [&] {
    Task same = task;
    same.head.start = prepared->start;
    same.head.first_partial = prepared->first_partial;
    return same;
  });
}
