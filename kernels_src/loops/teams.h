/* A team is TEAM consecutive work-items that share one row. TEAM divides GROUP. It is a power of two,
 * or where lanes are native, a multiple of 32. */

#define TEAM_WORDS (XPU_NATIVE_LANES ? (GROUP + 31) / 32 : GROUP)
#define TEAM_SCRATCH(name) XPU_SHARED uint32_t name[TEAM_WORDS]

/* Ways to merge two words. Beside a NaN, MAX_FLOAT may give either. */
enum { ADD_WORDS, ADD_FLOATS, MAX_WORD, MAX_FLOAT };
XPU_FN uint32_t merge(int how, uint32_t a, uint32_t b) {
  if (how == ADD_FLOATS) return xpu_impl_bits(xpu_impl_float(a) + xpu_impl_float(b));
  if (how == MAX_FLOAT) return xpu_impl_bits(xpu_impl_max(xpu_impl_float(a), xpu_impl_float(b)));
  return how == ADD_WORDS ? a + b : max_u32(a, b);
}

/* The word that changes no merge. */
XPU_FN uint32_t neutral(int how) { return how == ADD_FLOATS ? 0x80000000u : how == MAX_FLOAT ? 0xFF800000u : 0; }

/* Leaves in the first of some values the `merge` of all, taken in pairs of neighbours. */
#define MERGE_IN_PAIRS(how, values, count)                                 \
  UNROLLED for (int gap = 1; gap < (count); gap *= 2) {                    \
    UNROLLED for (int at = 0; at < (count); at++)                          \
      if (at % (2 * gap) == 0 && at + gap < (count))                       \
        values[at] = merge(how, values[at], values[(at + gap) % (count)]); \
  }

XPU_FN uint32_t team_row(void) { return xpu_group_id(0) * (GROUP / TEAM) + xpu_local_id(0) / TEAM; }
XPU_FN uint32_t team_member(void) { return xpu_local_id(0) % TEAM; }

/* Merges over aligned runs of `to` lanes, in which each run of `from` lanes already has one value. */
XPU_FN uint32_t lanes_merge(int how, uint32_t value, uint32_t from, uint32_t to) {
#if XPU_NATIVE_LANES
  UNROLLED for (uint32_t distance = from; distance < to; distance *= 2)
    value = merge(how, value, xpu_impl_exchange(value, distance));
#endif
  return value;
}

#ifndef BAND
#define BAND 1 /* neighbouring members that bring one value between them */
#endif

/* Gives each member the `merge` of all members' values, in pairs of neighbours. The whole group
 * calls it, and never twice running with one scratch. */
XPU_FN uint32_t team_merge(int how, XPU_SHARED_PTR uint32_t* scratch, uint32_t value) {
  uint32_t self = xpu_local_id(0);
#if XPU_NATIVE_LANES
  value = lanes_merge(how, value, BAND, min_u32(TEAM, 32));
#if TEAM > 32
  if (self % 32 == 0) scratch[self / 32] = value;
  xpu_barrier();
  enum { WARPS = TEAM / 32, LEAVES = WARPS > 16 ? 32 : WARPS > 8 ? 16 : WARPS > 4 ? 8 : WARPS > 2 ? 4 : 2 };
  value = self % LEAVES < WARPS ? scratch[self / TEAM * WARPS + self % LEAVES] : neutral(how);
  value = lanes_merge(how, value, 1, LEAVES);
#endif
#elif TEAM > 1
  /* Two rounds, each over about the square root of the team, take two barriers at any size. */
  enum { RUN = TEAM > 16 ? 16 : TEAM, RUNS = TEAM / RUN };
  uint32_t run[RUN], runs[RUNS];
  scratch[self] = value;
  xpu_barrier();
  if (self % RUN == 0) {
    UNROLLED for (int i = 0; i < RUN; i++) run[i] = scratch[self + i];
    MERGE_IN_PAIRS(how, run, RUN);
    scratch[self] = run[0];
  }
  xpu_barrier();
  UNROLLED for (int i = 0; i < RUNS; i++) runs[i] = scratch[self - team_member() + i * RUN];
  MERGE_IN_PAIRS(how, runs, RUNS);
  value = runs[0];
#endif
  return value;
}
