/* x = what was rotated to give y */
#include "loops/passes.h"
#include "ops/rotation.h"

XPU_FN void process(Row* row, float* v) {
  EACH_ROUND(row) {
    read_row(1, row, v);
    hadamard(row, v);
    scale_by_signs(row, v);
    write_row(0, row, v);
  }
}

ROW_KERNEL
