/* mma.sync with a weight as its tall operand, and 8 rows as its narrow one, from Ampere on. */
#include "gemm/signs.h"

/* A lane gives 16 codes of its two columns, and the same 16 of its row. A sum does not care about
 * the order of its products, so the four lanes that feed a line may give any codes of it. The sums
 * are those of the first column by the lane's two rows of the result, and then of the second. */
template <bool are_signed>
XPU_FN void add_column_products(int32_t (&sums)[4], Words4 first, Words4 second, Words4 row) {
#define COLUMN_MMA(sign, x, y)                                                   \
  asm("mma.sync.aligned.m16n8k32.row.col.s32" sign A_SIGN                        \
      ".s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"               \
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])               \
      : "r"(first.x), "r"(second.x), "r"(first.y), "r"(second.y), "r"(row.x), "r"(row.y))
  if (are_signed) {
    COLUMN_MMA(".s8", x, y);
    COLUMN_MMA(".s8", z, w);
  } else {
    COLUMN_MMA(".u8", x, y);
    COLUMN_MMA(".u8", z, w);
  }
#undef COLUMN_MMA
}
