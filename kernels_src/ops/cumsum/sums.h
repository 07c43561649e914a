/* What the cumsum kernels share. Operand 0 is the result, 1 is x, 2 is the mask if MASKED, and
 * 3 depends on the PASS. The sums have the type SUM, and xpu/reference/scans.py gives their order.
 */
#include "loops/loop.h"

#define BLOCK 8192

#define ALONE 1     /* Rows are at most a block long. */
#define TOTALS 2    /* The same, but only each row's last sum is stored, in operand 3. */
#define CARRIED 3   /* The same, and operand 3 is added to each row. */
#define LOOK_BACK 4 /* Rows have any length, and operand 3 is the board of cumsum/look_back.h. */

typedef SUM Sum;

/* Adding -0.0 changes no float, not even another zero. With SOFT, a Sum holds a float64's bits. */
#if SOFT
#include "ops/cumsum/soft_float64.h"
#define ADD(sum, term) sum = soft_add(sum, term)
#define NOTHING SIGN64
#else
#define ADD(sum, term) sum += term
#define NOTHING (IS_FLOAT ? (Sum)-0.0f : (Sum)0)
#endif

XPU_FN Sum from_word(uint32_t word) { return IS_FLOAT ? (Sum)xpu_impl_float(word) : (Sum)word; }

XPU_FN Sum load_term(Bytes p) {
  return sizeof(Sum) == 8 ? *(XPU_GLOBAL Sum*)p : from_word(load(1, p));
}

XPU_FN Sum masked(Sum x, const Layout* layout, Place place, int64_t distance) {
  return !MASKED || value_at(2, layout, place, distance) ? x : (Sum)0;
}

XPU_FN Sum settled(Sum x) {
#if SOFT
  return (x & ~SIGN64) > INFINITY64 ? QUIET_NAN64 : x;
#elif IS_FLOAT && SUM_SIZE == 8
  return xpu_impl_quiet64(x);
#elif IS_FLOAT
  return xpu_impl_quiet(x);
#else
  return x;
#endif
}
