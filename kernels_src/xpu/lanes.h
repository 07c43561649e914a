/* Ballot, shuffle, scan, sum and maximum over the lanes of a mask. A caller outside it gets 0. */
#include "xpu/lane_group.h"

#if XPU_LANES == 32
typedef uint32_t xpu_impl_mask;
#define xpu_impl_highest(mask) (31 - xpu_impl_leading_zeros(mask))
#else
typedef uint64_t xpu_impl_mask;
#define xpu_impl_highest(mask)                                             \
  ((mask) >> 32 ? 63 - xpu_impl_leading_zeros((uint32_t)((mask) >> 32)) \
                : 31 - xpu_impl_leading_zeros((uint32_t)(mask)))
#endif

XPU_FN uint32_t xpu_lane_id(xpu_lane_group g) { return g.id; }

XPU_FN int xpu_impl_has(xpu_impl_mask mask, uint32_t lane) { return mask >> lane % XPU_LANES & 1; }

/* Hardware forbids a call from outside the mask, where the emulation needs everybody to call. */
#define XPU_IMPL_MEMBERS_ONLY(g, mask) \
  if (XPU_NATIVE_LANES && !xpu_impl_has(mask, g.id)) return 0
#define XPU_IMPL_IS_WHOLE(mask) (XPU_NATIVE_LANES && (xpu_impl_mask)(mask) == XPU_ALL_LANES)

XPU_FN uint64_t xpu_impl_ballot(xpu_lane_group g, xpu_impl_mask mask, int condition) {
  XPU_IMPL_MEMBERS_ONLY(g, mask);
  uint64_t votes = xpu_impl_vote(g, mask, condition) & mask;
  return xpu_impl_has(mask, g.id) ? votes : 0;
}
#define xpu_ballot(g, mask, condition) xpu_impl_ballot(g, mask, !!(condition))

XPU_FN uint64_t xpu_impl_fetch64(xpu_lane_group g, xpu_impl_mask mask, uint32_t lane, uint64_t x) {
  uint32_t low = xpu_impl_fetch(g, mask, lane, (uint32_t)x);
  return (uint64_t)xpu_impl_fetch(g, mask, lane, (uint32_t)(x >> 32)) << 32 | low;
}

/* The link to the last of these lanes. With none, it is the caller's own with the bit XPU_LANES. */
XPU_FN uint32_t xpu_impl_link(xpu_lane_group g, xpu_impl_mask lanes) {
  return lanes ? xpu_impl_highest(lanes) : g.id | XPU_LANES;
}

/* From the link to the active lane d before the caller, the one to that 2d before. Shuffles are what
 * a scan waits for, so short links come from the mask: `earlier` has the lanes up to the link. */
XPU_FN uint32_t xpu_impl_doubled(xpu_lane_group g, xpu_impl_mask mask, xpu_impl_mask* earlier,
                                 uint32_t link, uint32_t d) {
  if (!XPU_NATIVE_LANES || d > 2) return xpu_impl_fetch(g, mask, link, link);
  for (uint32_t i = 0; i < d; i++) {
    *earlier &= ~((xpu_impl_mask)1 << link % XPU_LANES);
    link = xpu_impl_link(g, *earlier);
  }
  return link;
}

/* Of the aligned 2d lanes around the caller, the lower half, if the caller is in the upper. */
XPU_FN xpu_impl_mask xpu_impl_lower_half(xpu_lane_group g, uint32_t d) {
  return ((xpu_impl_mask)1 << (g.id & ~(d - 1))) - ((xpu_impl_mask)1 << (g.id & ~(2 * d - 1)));
}

/* What a lane combines with its x: that of the linked lane, or else a value that changes nothing.
 * A GPU has more multipliers to spare than units that compare and select. */
#define XPU_IMPL_RIVAL(type, link, before, x) (link < XPU_LANES ? before : x)
#define XPU_IMPL_TERM(type, link, before, x)                                \
  ((type)0.5 != 0 ? (link < XPU_LANES ? before : (type)-0.0f) : before * (type)(1 - link / XPU_LANES))

/* An inclusive scan in log steps, for any mask. Where the order shows in the result, each lane has a
 * link to the active lane d before it, and doubles the link along with the value. A link with the
 * bit XPU_LANES set is past the first lane; it still names an active one, whose own link has that
 * bit too. Elsewhere each upper half takes the lower half's total, and no link needs a shuffle.
 *
 * Over a whole group, the scan's last value is a balanced tree, as a butterfly's is. */
#define XPU_IMPL_FOLDS(op, T, type, combine, taken, ordered)                                      \
  XPU_FN type xpu_impl_scan_##op##_##T(xpu_lane_group g, xpu_impl_mask mask, type x) {            \
    if (XPU_IMPL_IS_WHOLE(mask)) {                                                                \
      XPU_IMPL_STEPS(d) {                                                                         \
        type before = xpu_impl_fetch_##T(g, XPU_ALL_LANES, g.id - d, x);                          \
        x = g.id >= d ? combine(before, x) : x;                                                   \
      }                                                                                           \
      return x;                                                                                   \
    }                                                                                             \
    xpu_impl_mask earlier = mask & (((xpu_impl_mask)1 << g.id) - 1);                              \
    uint32_t link = xpu_impl_link(g, earlier);                                                    \
    XPU_IMPL_STEPS(d) {                                                                           \
      if (!(ordered)) link = xpu_impl_link(g, mask & xpu_impl_lower_half(g, d));                  \
      else if (d > 1) link = xpu_impl_doubled(g, mask, &earlier, link, d / 2);                    \
      type before = xpu_impl_fetch_##T(g, mask, link, x);                                         \
      x = combine(taken(type, link, before, x), x);                                               \
    }                                                                                             \
    return x;                                                                                     \
  }                                                                                               \
  XPU_FN type xpu_impl_fold_##op##_##T(xpu_lane_group g, xpu_impl_mask mask, type x) {            \
    if (XPU_IMPL_IS_WHOLE(mask)) {                                                                \
      XPU_IMPL_STEPS(d) x = combine(xpu_impl_fetch_##T(g, XPU_ALL_LANES, g.id ^ d, x), x);        \
      return x;                                                                                   \
    }                                                                                             \
    x = xpu_impl_scan_##op##_##T(g, mask, x);                                                     \
    return xpu_impl_fetch_##T(g, mask, xpu_impl_highest(mask), x);                                \
  }

#if XPU_NATIVE_LANES
#define XPU_IMPL_STEPS(d) _Pragma("unroll") for (uint32_t d = 1; d < XPU_LANES; d *= 2)
#else /* CPU compilers take long over each barrier. */
#define XPU_IMPL_STEPS(d) _Pragma("nounroll") for (uint32_t d = 1; d < XPU_LANES; d *= 2)
#endif

#define XPU_IMPL_LANE_FUNCTION(name, type, expression)        \
  XPU_FN type name(xpu_lane_group g, uint64_t mask, type x) { \
    XPU_IMPL_MEMBERS_ONLY(g, mask);                           \
    x = expression;                                           \
    return xpu_impl_has(mask, g.id) ? x : 0;                  \
  }

/* `fold` is the prefix of the sum and the maximum, which some hardware has in one instruction. */
#define XPU_IMPL_LANES(T, type, fetch, to_bits, from_bits, plus, larger, settle, fold)            \
  XPU_FN type xpu_impl_fetch_##T(xpu_lane_group g, xpu_impl_mask mask, uint32_t lane, type x) {   \
    return from_bits(fetch(g, mask, lane, to_bits(x)));                                           \
  }                                                                                               \
  XPU_FN type xpu_shuffle_##T(xpu_lane_group g, uint64_t mask, uint32_t lane, type x) {           \
    XPU_IMPL_MEMBERS_ONLY(g, mask);                                                               \
    x = xpu_impl_fetch_##T(g, mask, lane, x);                                                     \
    return (lane < XPU_LANES) & xpu_impl_has(mask, lane) & xpu_impl_has(mask, g.id) ? x : 0;      \
  }                                                                                               \
  XPU_IMPL_FOLDS(add, T, type, plus, XPU_IMPL_TERM, (type)0.5 != 0)                               \
  XPU_IMPL_FOLDS(max, T, type, larger, XPU_IMPL_RIVAL, 0)                                         \
  XPU_IMPL_LANE_FUNCTION(xpu_first_lane_##T, type,                                                \
                         xpu_impl_fetch_##T(g, mask, xpu_impl_highest(mask & (0 - mask)), x))     \
  XPU_IMPL_LANE_FUNCTION(xpu_lane_scan_##T, type, settle(xpu_impl_scan_add_##T(g, mask, x)))      \
  XPU_IMPL_LANE_FUNCTION(xpu_lane_sum_##T, type, settle(fold##_add_##T(g, mask, x)))              \
  XPU_IMPL_LANE_FUNCTION(xpu_lane_max_##T, type, settle(fold##_max_##T(g, mask, x)))

#define XPU_IMPL_SAME(x) (x)
#define XPU_IMPL_WRAP32(a, b) ((uint32_t)(a) + (uint32_t)(b))
#define XPU_IMPL_WRAP64(a, b) ((uint64_t)(a) + (uint64_t)(b))
#define XPU_IMPL_INTEGER_LANES(T, type, fetch, add, fold)                                  \
  XPU_FN type xpu_impl_max_##T(type a, type b) { return a > b ? a : b; }                   \
  XPU_IMPL_LANES(T, type, fetch, XPU_IMPL_SAME, XPU_IMPL_SAME, (type)add, xpu_impl_max_##T, \
                 XPU_IMPL_SAME, fold)

#if XPU_NATIVE_LANES && defined(XPU_IMPL_REDUX)
XPU_IMPL_INTEGER_LANES(i32, int32_t, xpu_impl_fetch, XPU_IMPL_WRAP32, xpu_impl_redux)
XPU_IMPL_INTEGER_LANES(u32, uint32_t, xpu_impl_fetch, XPU_IMPL_WRAP32, xpu_impl_redux)
#else
XPU_IMPL_INTEGER_LANES(i32, int32_t, xpu_impl_fetch, XPU_IMPL_WRAP32, xpu_impl_fold)
XPU_IMPL_INTEGER_LANES(u32, uint32_t, xpu_impl_fetch, XPU_IMPL_WRAP32, xpu_impl_fold)
#endif
XPU_IMPL_INTEGER_LANES(i64, int64_t, xpu_impl_fetch64, XPU_IMPL_WRAP64, xpu_impl_fold)
XPU_IMPL_INTEGER_LANES(u64, uint64_t, xpu_impl_fetch64, XPU_IMPL_WRAP64, xpu_impl_fold)
XPU_IMPL_LANES(f32, float, xpu_impl_fetch, xpu_impl_bits, xpu_impl_float, xpu_impl_add, xpu_max_f32,
               xpu_impl_quiet, xpu_impl_fold)

#if XPU_IMPL_FLOAT64
XPU_FN double xpu_impl_quiet64(double x) {
  return x != x ? xpu_impl_double((uint64_t)0x7FF80000u << 32) : x;
}
XPU_FN double xpu_impl_max_f64(double a, double b) {
  if (a == b) return xpu_impl_double(xpu_impl_bits64(a) & xpu_impl_bits64(b));
  return a > b || b != b ? a : b;
}
XPU_IMPL_LANES(f64, double, xpu_impl_fetch64, xpu_impl_bits64, xpu_impl_double, xpu_impl_add64,
               xpu_impl_max_f64, xpu_impl_quiet64, xpu_impl_fold)
#endif
