/* A team is TEAM consecutive threads that share one row, and this file reduces across them. TEAM
 * divides GROUP. It is a power of two, or where lanes are native, it may be a multiple of 32. */

#define TEAM_WORDS (XPU_NATIVE_LANES ? (GROUP + 31) / 32 : GROUP)
#define TEAM_SCRATCH(name) XPU_SHARED uint32_t name[TEAM_WORDS]

/* The ops that merge two words. If one word is a NaN, MAX_FLOAT may give either.
 * MAX_MAGNITUDE gives the bits of the larger absolute value, or those of a positive NaN. */
enum { ADD_WORDS, ADD_FLOATS, MAX_WORD, MAX_FLOAT, MAX_MAGNITUDE };
XPU_FN uint32_t merge(int op, uint32_t a, uint32_t b) {
  if (op == ADD_FLOATS) return xpu_impl_bits(xpu_impl_float(a) + xpu_impl_float(b));
  if (op == MAX_FLOAT) return xpu_impl_bits(xpu_impl_max(xpu_impl_float(a), xpu_impl_float(b)));
#if defined(XPU_IMPL_CUDA) && __CUDA_ARCH__ >= 800
  if (op == MAX_MAGNITUDE) {
    asm("max.NaN.f32 %0, %1, %2;"
        : "=r"(a) : "f"(xpu_abs_f32(xpu_impl_float(a))), "f"(xpu_abs_f32(xpu_impl_float(b))));
    return a;
  }
#endif
  if (op == MAX_MAGNITUDE) return max_u32(a & 0x7FFFFFFFu, b & 0x7FFFFFFFu);
  return op == ADD_WORDS ? a + b : max_u32(a, b);
}

/* The word that changes no merge. */
XPU_FN uint32_t neutral(int op) {
  if (op == ADD_FLOATS) return 0x80000000u; /* -0.0 */
  if (op == MAX_FLOAT) return 0xFF800000u;  /* -inf */
  return 0;
}

/* Merges an array as a balanced tree of neighbours, and leaves the result in its first element. */
#define MERGE_IN_PAIRS(op, values, count)                                       \
  UNROLLED for (int gap = 1; gap < (count); gap *= 2) {                         \
    UNROLLED for (int leaf = 0; leaf < (count); leaf++)                         \
      if (leaf % (2 * gap) == 0 && leaf + gap < (count))                        \
        values[leaf] = merge(op, values[leaf], values[(leaf + gap) % (count)]); \
  }

XPU_FN uint32_t team_row(void) {
  return xpu_group_id(0) * (GROUP / TEAM) + xpu_local_id(0) / TEAM;
}

XPU_FN uint32_t team_member(void) { return xpu_local_id(0) % TEAM; }

/* Merges over aligned runs of `to` lanes. Each run of `from` lanes already agrees on one value. */
XPU_FN uint32_t lanes_merge(int op, uint32_t value, uint32_t from, uint32_t to) {
#if XPU_NATIVE_LANES
  UNROLLED for (uint32_t distance = from; distance < to; distance *= 2)
    value = merge(op, value, xpu_impl_exchange(value, distance));
#endif
  return value;
}

#ifndef BAND
#define BAND 1 /* So many neighbouring members bring the same value to a merge. */
#endif

/* From Ampere on, one instruction finds the largest of a warp's words. */
#if XPU_NATIVE_LANES && __CUDA_ARCH__ >= 800 && TEAM >= 32
XPU_FN int merges_at_once(int op) { return op == MAX_WORD; }
XPU_FN uint32_t warp_max(uint32_t value) { return __reduce_max_sync(0xFFFFFFFFu, value); }
#else
XPU_FN int merges_at_once(int op) { return 0; }
XPU_FN uint32_t warp_max(uint32_t value) { return value; }
#endif

/* Gives each member the `merge` of all members' values, in pairs of neighbours. The whole group
 * must call it, and two calls in a row must not use the same scratch. */
XPU_FN uint32_t team_merge(int op, XPU_SHARED_PTR uint32_t* scratch, uint32_t value) {
  uint32_t tid = xpu_local_id(0);
#if XPU_NATIVE_LANES
  value = merges_at_once(op) ? warp_max(value) : lanes_merge(op, value, BAND, min_u32(TEAM, 32));
#if TEAM > 32
  if (tid % 32 == 0) scratch[tid / 32] = value;
  xpu_barrier();
  /* The tree has a leaf for each warp, and is padded to a power of two. */
  enum { WARPS = TEAM / 32 };
  enum { LEAVES = WARPS > 16 ? 32 : WARPS > 8 ? 16 : WARPS > 4 ? 8 : WARPS > 2 ? 4 : 2 };
  value = tid % LEAVES < WARPS ? scratch[tid / TEAM * WARPS + tid % LEAVES] : neutral(op);
  value = merges_at_once(op) ? warp_max(value) : lanes_merge(op, value, 1, LEAVES);
#endif
#elif TEAM > 1
  /* Two rounds, each over about the square root of the team, take two barriers at any size. */
  enum { RUN = TEAM > 16 ? 16 : TEAM, RUNS = TEAM / RUN };
  uint32_t run[RUN], runs[RUNS];
  /* PoCL would repeat a plain load where its value is used, after a later merge has written. */
  volatile XPU_SHARED_PTR uint32_t* slots = scratch;
  slots[tid] = value;
  xpu_barrier();
  if (tid % RUN == 0) {
    UNROLLED for (int i = 0; i < RUN; i++) run[i] = slots[tid + i];
    MERGE_IN_PAIRS(op, run, RUN);
    slots[tid] = run[0];
  }
  xpu_barrier();
  UNROLLED for (int i = 0; i < RUNS; i++) runs[i] = slots[tid - team_member() + i * RUN];
  MERGE_IN_PAIRS(op, runs, RUNS);
  value = runs[0];
#endif
  return value;
}
