/* The best `kept` of each query's candidates, with ties to the earlier one. A group takes a query.
 *
 * With RUNS, the candidates are the sort keys of runs of rows, and the result lists the best runs in
 * their own order. Else they are the `held` results so far and then fresh scores, and the results are
 * replaced, best first. A candidate's key is its sort key and then its position.
 */
#include "gemm/sort_keys.h"

typedef struct {
  XPU_GLOBAL const uint32_t *held, *fresh;
  uint32_t held_count, count;
} Candidates;

XPU_FN uint32_t candidate(Candidates c, uint32_t position) {
  return RUNS || position >= c.held_count ? c.fresh[position - c.held_count] : c.held[position];
}

/* Positions are below 2^POSITION_BITS, and lie right under the sort key so that no digit is wasted. */
#define POSITION_BITS 23
#define LAST_POSITION ((1u << POSITION_BITS) - 1)
XPU_FN uint64_t key_of(uint32_t value, uint32_t position) {
  return (uint64_t)(RUNS ? value : sort_key(value)) << POSITION_BITS | (LAST_POSITION - position);
}
XPU_FN uint32_t position_of(uint64_t key) { return ~(uint32_t)key & LAST_POSITION; }

typedef struct {
  XPU_GLOBAL uint32_t *scores, *list;
  XPU_GLOBAL int64_t* indices;
  Candidates candidates;
} Query;

#define OF_QUERY(type, k, pitch) (XPU_GLOBAL type*)POINTER(k) + (uint64_t)xpu_group_id(0) * (pitch)
#define QUERY(s)                                                                                    \
  {OF_QUERY(uint32_t, 0, s.pitch), OF_QUERY(uint32_t, 2, RUNS ? s.kept : s.fresh / max_u32(s.run, 1)), \
   OF_QUERY(int64_t, 1, s.pitch),                                                                   \
   {OF_QUERY(uint32_t, 0, s.pitch), OF_QUERY(uint32_t, 3, s.fresh), s.held, s.held + s.fresh}}

/* The candidate's row in the corpus. */
XPU_FN int64_t row_of(const Selection* s, Query query, uint32_t position) {
  if (position < s->held) return query.indices[position];
  const uint32_t fresh = position - s->held;
  return s->first_row + (s->run ? query.list[fresh / s->run] * s->run + fresh % s->run : fresh);
}
