/* A norm or a gate, the rotation and quantize_dynamic of each row of x, or some of them, with the bits of
 * the separate ops. A gate is ACTIVATION(x), and if it MULTIPLIES, times WEIGHT. A result that is a
 * constant is not wanted. */
#include "loops/passes.h"
#if ROTATES
#include "ops/rotation.h"
#endif
#ifdef ACTIVATION
#include "ops/activations.h"
#endif
#define SHIFTED 0
#include "ops/quotient.h"
#include "ops/range.h"

enum { NORMED, X, RESULT, SCALE, WEIGHT, BIAS, EPS };
#define IS_WANTED(k) (mode_of(k) != CONSTANT)

typedef struct { float mean, inverse_deviation; } Moments;

/* Where registers allow, these are on their way while the sums are taken. */
#define FETCHES_EARLY (HELD && SPAN <= 16)
typedef struct { Fetched weight, bias; } Affine;

XPU_FN Affine fetch_affine(const Row* row) {
  const Affine affine = {fetch(WEIGHT, row), fetch(BIAS, row)};
  return affine;
}

XPU_FN float mean_of(const Sum* sum, const Row* row) {
  return xpu_div_f32(total_of(sum, row), (float)row->layout->length);
}

XPU_FN Moments moments_of(Row* row, float* v) {
  Moments moments = {0.0f, 0.0f};
  Sum sum = {{0.0f}};
  if (CENTRES) {
    EACH_ROUND(row) {
      if (!HELD) read_row(X, row, v);
      add_round(&sum, row, v, 0, 0.0f);
    }
    moments.mean = mean_of(&sum, row);
  }
  EACH_ROUND(row) {
    if (!HELD) read_row(X, row, v);
    add_round(&sum, row, v, 1, moments.mean);
  }
  const float eps = xpu_impl_float(row->layout->value[EPS]);
  moments.inverse_deviation = xpu_div_f32(1.0f, xpu_sqrt_f32(mean_of(&sum, row) + eps));
  return moments;
}

XPU_FN float normed(float x, Moments moments, const Affine* affine, int64_t j) {
  const float y = (x - moments.mean) * moments.inverse_deviation * value_of(WEIGHT, &affine->weight, j);
  return CENTRES ? y + value_of(BIAS, &affine->bias, j) : y;
}

/* The normed row may replace x, so it is stored by the last pass that reads x. */
XPU_FN void transform(const Row* row, float* v, Moments moments, Affine affine, int is_last_reading) {
  if (!HELD) read_row(X, row, v);
  if (!FETCHES_EARLY) affine = fetch_affine(row);
  if (NORMS && !IS_WANTED(RESULT)) {
    WRITE_ROW(NORMED, j, normed(v[j], moments, &affine, j));
  } else if (NORMS) {
    EACH_INSIDE(j) v[j] = normed(v[j], moments, &affine, j);
    if (IS_WANTED(NORMED) && is_last_reading) write_row(NORMED, row, v);
    round_like(X, row, v);
    clear_outside(row, v);
  }
#ifdef ACTIVATION
  EACH_SLOWLY(j) v[j] = ACTIVATION(v[j]);
  round_like(X, row, v);
  if (MULTIPLIES) {
    EACH_INSIDE(j) v[j] *= value_of(WEIGHT, &affine.weight, j);
    round_like(X, row, v);
  }
  clear_outside(row, v);
#endif
#if ROTATES
  scale_by_signs(row, v);
  hadamard(row, v);
#endif
}

/* Floats next to 1.5 * 2^23 are 1 apart, so adding it leaves the code in the lowest byte. */
XPU_FN void to_codes(const Row* row, float* v, float scale) {
#ifndef XPU_IMPL_SLOW_FMA
  if (is_moderate(scale)) {
    const float reciprocal = xpu_div_f32(1.0f, scale);
    EACH(j) v[j] = quotient_below_512(v[j], scale, reciprocal) + 0x1.8p23f;
    return;
  }
#endif
  EACH(j) v[j] = xpu_impl_float(xpu_impl_round_i8(xpu_div_f32(v[j], scale)));
}

XPU_FN void process(Row* row, float* v) {
  if (HELD) read_row(X, row, v);
  const Affine affine = fetch_affine(row);
  Moments moments = {0.0f, 0.0f};
  if (NORMS) moments = moments_of(row, v);
  Total range = {0, 0};
  EACH_ROUND(row) {
    transform(row, v, moments, affine, HELD || !IS_WANTED(SCALE));
    if (IS_WANTED(SCALE)) range.first = max_u32(range.first, round_max_abs(RESULT, row, v));
    else if (IS_WANTED(RESULT)) write_row(RESULT, row, v);
  }
  if (!IS_WANTED(SCALE)) return;

  const float scale = scale_of(range);
  if (leads_team(row)) store_bits(SCALE, row->place.address[SCALE], xpu_impl_bits(scale));
  EACH_ROUND(row) {
    if (!HELD) transform(row, v, moments, affine, 1);
    to_codes(row, v, scale);
    write_row(RESULT, row, v);
  }
}

ROW_KERNEL
