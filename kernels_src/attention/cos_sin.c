/* Rope's cosines and sines for the positions of packed sequences. A group takes one position. */
#include "attention/cos_sin.h"

KERNEL(const Params params) {
  wait_for_previous_grid();
  const uint32_t position = xpu_group_id(0);
  XPU_GLOBAL CosSin* row = (XPU_GLOBAL CosSin*)POINTER(COS_SIN) + cos_sin_row(position);
  for (uint32_t pair = xpu_local_id(0); pair < ROPE_PAIRS; pair += GROUP) {
    Bytes frequency = POINTER(FREQUENCIES) + pair * params.frequency_stride;
    row[cos_sin_column(pair)] = cos_sin_at(position, read_element(FLOAT32, frequency));
  }
}
