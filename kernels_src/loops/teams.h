/* A team is TEAM consecutive work-items that share one row. TEAM is a power of two up to GROUP. */

#define TEAM_WORDS (XPU_NATIVE_LANES ? (GROUP + 31) / 32 : GROUP)
#define TEAM_SCRATCH(name) XPU_SHARED uint32_t name[TEAM_WORDS]

/* Leaves in the first of a power of two values the `merge` of all, taken in pairs of neighbours. */
#define MERGE_IN_PAIRS(values, count)                                                          \
  UNROLLED for (int gap = 1; gap < (count); gap *= 2) {                                        \
    UNROLLED for (int at = 0; at < (count); at++)                                              \
      if (at % (2 * gap) == 0) values[at] = merge(values[at], values[(at + gap) % (count)]);   \
  }

XPU_FN uint32_t team_row(void) { return xpu_group_id(0) * (GROUP / TEAM) + xpu_local_id(0) / TEAM; }
XPU_FN uint32_t team_member(void) { return xpu_local_id(0) % TEAM; }

/* Gives each member the `merge` of all members' values, in pairs of neighbours. The whole group
 * calls it, once a scratch. */
XPU_FN uint32_t team_merge(XPU_SHARED_PTR uint32_t* scratch, uint32_t value) {
  uint32_t self = xpu_local_id(0);
#if XPU_NATIVE_LANES
  UNROLLED for (uint32_t distance = 1; distance < min_u32(TEAM, 32); distance *= 2)
    value = merge(value, xpu_impl_exchange(value, distance));
#if TEAM > 32
  if (self % 32 == 0) scratch[self / 32] = value;
  xpu_barrier();
  value = scratch[self / TEAM * (TEAM / 32) + self % (TEAM / 32)];
  UNROLLED for (uint32_t distance = 1; distance < TEAM / 32; distance *= 2)
    value = merge(value, xpu_impl_exchange(value, distance));
#endif
#elif TEAM > 1
  /* Two rounds, each over about the square root of the team, take two barriers at any size. */
  enum { RUN = TEAM > 16 ? 16 : TEAM, RUNS = TEAM / RUN };
  uint32_t run[RUN], runs[RUNS];
  scratch[self] = value;
  xpu_barrier();
  if (self % RUN == 0) {
    UNROLLED for (int i = 0; i < RUN; i++) run[i] = scratch[self + i];
    MERGE_IN_PAIRS(run, RUN);
    scratch[self] = run[0];
  }
  xpu_barrier();
  UNROLLED for (int i = 0; i < RUNS; i++) runs[i] = scratch[self - team_member() + i * RUN];
  MERGE_IN_PAIRS(runs, RUNS);
  value = runs[0];
#endif
  return value;
}
