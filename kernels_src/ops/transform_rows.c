/* Up to three fused steps on each row of X, with the same bits as the separate ops:
 *   1. a norm, or a gate, which is ACTIVATION(X), times WEIGHT if it MULTIPLIES;
 *   2. the rotation;
 *   3. quantize_dynamic, which gives a SCALE.
 * The last step's result goes to OUT, and the norm's to NORMED. An output that is a constant is not
 * wanted.
 *
 * With ADDS_NORM, the kernel first makes X itself, as RESIDUAL + rms_norm(BRANCH), all in float32.
 * With NORMS_HEADS, a gate multiplies by the rms_norm of each head of WEIGHT, with the gains BIAS.
 */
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

#define IS_WANTED(k) (mode_of(k) != CONSTANT)

typedef struct {
  float mean;
  float rstd; /* 1 / the standard deviation */
} Moments;

/* Where registers allow, the weight and the bias are loaded while the sums are taken. */
#define FETCHES_EARLY (HELD && SPAN <= 16)
typedef struct { Fragment weight, bias; } Affine;

XPU_FN Affine fetch_affine(const Row* row) {
  const Affine affine = {fetch(WEIGHT, row), fetch(BIAS, row)};
  return affine;
}

XPU_FN float mean_of(const Sum* sum, const Row* row) {
  return xpu_div_f32(total_of(sum, row), (float)row->layout->length);
}

XPU_FN Moments moments_of(int k, int k_eps, int subtracts_mean, Row* row, float* v) {
  Moments moments = {0.0f, 0.0f};
  Sum sum = {{0.0f}};
  if (subtracts_mean) {
    EACH_TILE(row) {
      if (!HELD) read_tile(k, row, v);
      add_tile(&sum, row, v, 0, 0.0f);
    }
    moments.mean = mean_of(&sum, row);
  }
  EACH_TILE(row) {
    if (!HELD) read_tile(k, row, v);
    add_tile(&sum, row, v, 1, moments.mean);
  }
  const float eps = xpu_impl_float(row->layout->value[k_eps]);
  moments.rstd = xpu_div_f32(1.0f, xpu_sqrt_f32(mean_of(&sum, row) + eps));
  return moments;
}

XPU_FN float normed(float x, Moments moments, const Affine* affine, int64_t j) {
  const float y = (x - moments.mean) * moments.rstd * value_of(WEIGHT, &affine->weight, j);
  return SUBTRACTS_MEAN ? y + value_of(BIAS, &affine->bias, j) : y;
}

#ifdef NORMS_HEADS
/* A head is two runs of a band of lanes, so its sum needs no barrier. */
static_assert(CHUNKS % 2 == 0 && 2 * BAND * WIDTH == NORMS_HEADS, "a band must hold whole heads");

XPU_FN void multiply_by_normed_heads(const Row* row, float* v, const Affine* heads) {
  const float eps = xpu_impl_float(row->layout->value[EPS]);
  UNROLLED for (int first = 0; first < SPAN; first += 2 * WIDTH) {
    float sum = -0.0f;
    UNROLLED for (int run = first; run < first + 2 * WIDTH; run += WIDTH) {
      uint32_t squares[WIDTH];
      UNROLLED for (int j = 0; j < WIDTH; j++) {
        const float x = value_of(WEIGHT, &heads->weight, run + j);
        squares[j] = xpu_impl_bits(x * x);
      }
      MERGE_IN_PAIRS(ADD_FLOATS, squares, WIDTH);
      sum += xpu_impl_float(lanes_merge(ADD_FLOATS, squares[0], 1, BAND));
    }
    const float rstd = xpu_div_f32(1.0f, xpu_sqrt_f32(sum * (1.0f / NORMS_HEADS) + eps));
    UNROLLED for (int j = first; j < first + 2 * WIDTH; j++)
      v[j] *= value_of(WEIGHT, &heads->weight, j) * rstd * value_of(BIAS, &heads->bias, j);
  }
}
#endif

/* The normed row may replace x, so it is stored by the last pass that reads x. */
XPU_FN void transform(const Row* row, float* v, Moments moments, Affine affine,
                      int is_last_read) {
  if (!HELD) read_tile(X, row, v);
  if (!FETCHES_EARLY) affine = fetch_affine(row);
  if (NORMS && !IS_WANTED(OUT)) {
    WRITE_TILE(NORMED, j, normed(v[j], moments, &affine, j));
  } else if (NORMS) {
    EACH_INSIDE(j) v[j] = normed(v[j], moments, &affine, j);
    if (IS_WANTED(NORMED) && is_last_read) write_tile(NORMED, row, v);
    round_like(X, row, v);
    clear_outside(row, v);
  }
#ifdef ACTIVATION
  EACH_HEAVY(j) v[j] = ACTIVATION(v[j]);
  round_like(X, row, v);
#ifdef NORMS_HEADS
  multiply_by_normed_heads(row, v, &affine);
#else
  if (MULTIPLIES) {
    EACH_INSIDE(j) v[j] *= value_of(WEIGHT, &affine.weight, j);
    round_like(X, row, v);
  }
#endif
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

#ifdef ADDS_NORM
/* It leaves a held row in v. Of a longer one, each thread reads back only what it has stored. */
XPU_FN void make_x(Row* row, float* v) {
  hold_row(BRANCH, row, v);
  Fragment weight = fetch(BRANCH_WEIGHT, row), residual = fetch(RESIDUAL, row);
  const float rstd = moments_of(BRANCH, BRANCH_EPS, 0, row, v).rstd;
  EACH_TILE(row) {
    if (!HELD) read_tile(BRANCH, row, v);
    if (!FETCHES_EARLY) weight = fetch(BRANCH_WEIGHT, row), residual = fetch(RESIDUAL, row);
    EACH_INSIDE(j)
      v[j] = value_of(RESIDUAL, &residual, j) + v[j] * rstd * value_of(BRANCH_WEIGHT, &weight, j);
    write_tile(X, row, v);
    clear_outside(row, v);
  }
}
#endif

XPU_FN void process(Row* row, float* v) {
#ifdef ADDS_NORM
  const Affine affine = fetch_affine(row);
  make_x(row, v);
  if (!NORMS) return;
#else
  hold_row(X, row, v);
  const Affine affine = fetch_affine(row);
#endif
  Moments moments = {0.0f, 0.0f};
  if (NORMS) moments = moments_of(X, EPS, SUBTRACTS_MEAN, row, v);
  Accumulator range = {0, 0};
  EACH_TILE(row) {
    transform(row, v, moments, affine, HELD || !IS_WANTED(SCALE));
    if (IS_WANTED(SCALE)) range.first = max_u32(range.first, tile_max_abs(OUT, row, v));
    else if (IS_WANTED(OUT)) write_tile(OUT, row, v);
  }
  if (!IS_WANTED(SCALE)) return;

  const float scale = scale_of(range);
  if (leads_team(row)) store_bits(SCALE, row->cursor.address[SCALE], xpu_impl_bits(scale));
  EACH_TILE(row) {
    if (!HELD) transform(row, v, moments, affine, 1);
    to_codes(row, v, scale);
    write_tile(OUT, row, v);
  }
}

ROW_KERNEL
