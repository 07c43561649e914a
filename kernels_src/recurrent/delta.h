/* What the kernels of the gated delta rule share. xpu/reference/recurrent.py has the steps.
 *
 * The columns of a head's matrix never meet. So a group takes one STRIP of them, for one sequence,
 * and keeps it close from the first token to the last. A product with the matrix is summed in RUNS
 * runs of rows. */
#include "recurrent/sequences.h"

enum { RUN = KEY_DIM / RUNS }; /* rows */

/* A group's share. Its offsets are in floats, within one token or one state. */
typedef struct { uint32_t head, key_offset, value_offset; int64_t state_offset; } Task;

/* Groups take the sequences in turns. A batch ends with its longest, and those start first. */
XPU_FN uint32_t own_turn(DeltaParams params) {
  return xpu_group_id(0) / (params.num_heads * params.strips);
}

XPU_FN uint32_t own_sequence(DeltaParams params) {
  return params.batch.num_seqs - 1 - own_turn(params);
}

XPU_FN Task own_task(DeltaParams params) {
  const uint32_t strips = params.num_heads * params.strips, strip = xpu_group_id(0) % strips;
  Task task;
  task.head = strip / params.strips;
  task.key_offset = task.head / params.heads_per_key * KEY_DIM;
  task.value_offset = strip * STRIP;
  task.state_offset = (int64_t)strip * KEY_DIM * STRIP;
  return task;
}

XPU_FN int64_t result_offset(DeltaParams params, Task task, uint32_t token) {
  return (int64_t)token * params.num_heads * params.strips * STRIP + task.value_offset;
}

/* The numbers of one token and head. They hold the lengths of q and k, which stay as they are. */
typedef struct { float decay, read, write, query; } Scales;

XPU_FN float softplus(float x) {
  const float small = xpu_impl_exp_of_negative(-xpu_abs_f32(x));
  const float near_one = 1.0f + small;
  return (x > 0.0f ? x : 0.0f) + (xpu_impl_log(near_one) + (small - (near_one - 1.0f)));
}

XPU_FN float inverse_length(float squares) {
  return xpu_div_f32(1.0f, xpu_sqrt_f32(squares + 1e-6f));
}

/* `rate` is exp(a_log), and `a` has its bias. */
XPU_FN Scales scales_of(float rate, float a, float b, float query_squares, float key_squares) {
  const float decay = xpu_impl_exp(-(rate * softplus(a)));
  const float key_scale = inverse_length(key_squares);
  Scales scales;
  scales.decay = decay < 0x1p-64f ? 0.0f : decay;
  scales.read = scales.decay * key_scale;
  scales.write = sigmoid_f32(b) * key_scale;
  scales.query = inverse_length(query_squares) * xpu_div_f32(1.0f, xpu_sqrt_f32((float)KEY_DIM));
  return scales;
}

#define SUM_OF_RUNS(x) (((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7])))
