/* A team is TEAM consecutive work-items that share one row. TEAM is a power of two up to GROUP. */

#if XPU_NATIVE_LANES
#define TEAM_SCRATCH(name) XPU_SHARED uint32_t name[(GROUP + 31) / 32]
#else
#define TEAM_SCRATCH(name) XPU_SHARED uint32_t name[GROUP]
#endif

XPU_FN uint32_t team_row(void) { return xpu_group_id(0) * (GROUP / TEAM) + xpu_local_id(0) / TEAM; }
XPU_FN uint32_t team_member(void) { return xpu_local_id(0) % TEAM; }

/* Gives each member the `merge` of all members' values. The whole group calls it, once a scratch. */
XPU_FN uint32_t team_merge(XPU_SHARED_PTR uint32_t* scratch, uint32_t value) {
  uint32_t self = xpu_local_id(0);
#if XPU_NATIVE_LANES
  UNROLLED for (uint32_t distance = 1; distance < least(TEAM, 32); distance *= 2)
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
  const uint32_t leaders = TEAM > 16 ? 16 : 1, first = self - team_member();
  scratch[self] = value;
  xpu_barrier();
  if (team_member() < leaders) {
    for (uint32_t i = leaders; i < TEAM; i += leaders) value = merge(value, scratch[self + i]);
    scratch[self] = value;
  }
  xpu_barrier();
  value = scratch[first];
  for (uint32_t i = 1; i < leaders; i++) value = merge(value, scratch[first + i]);
#endif
  return value;
}
