/* A wave's sums over a run of blocks. It has 16 rows, and WAVE_PIECES pieces of their values. */

/* With MMA, a lane's second row is one of the last 8. A decode of up to 8 query heads has nothing
 * there, and leaving it out halves the float steps. */
enum { LANE_ROWS = DECODES == 1 && GQA_RATIO <= 8 ? 1 : HELD_M };
enum { SLICES = (HEAD_DIM + SLICE - 1) / SLICE };
enum { QUERY_PIECES = SLICES * SLICE / 16 }; /* Zeros fill up a query. */
enum { FIRST_TERM = FIRST_VALUE + VALUE_CHUNKS };

#define EACH_ROW UNROLLED for (int i = 0; i < LANE_ROWS; i++)
#define EACH_HELD UNROLLED for (int e = 0; e < HELD_N; e++)
#define EACH_PIECE UNROLLED for (int piece = 0; piece < WAVE_PIECES; piece++)
#define EACH_QUARTER UNROLLED for (int j = 0; j < 4; j++) /* of a block's keys */

struct Dots { uint32_t at[LANE_ROWS][4][HELD_N]; };
#if HOPPER
#include "attention/matrix/hopper_products.h"
#else
#include "attention/matrix/wave_products.h"
#endif

typedef struct {
  uint32_t row, piece; /* its first ones, in the task */
  Lines queries;
  float query_scale[LANE_ROWS], shift[LANE_ROWS];
} Wave;

typedef struct {
  float values[LANE_ROWS][WAVE_PIECES][HELD_N], weights[LANE_ROWS][HELD_N];
  int32_t level[LANE_ROWS];
} Run;

typedef struct { float at[LANE_ROWS][4][HELD_N]; } Scores;
typedef struct { float at[HELD_N]; } Terms;

XPU_FN uint32_t row_of(const Wave* wave, int i) { return wave->row + lane_row(i); }

/* Where a lane's terms of a block begin. */
XPU_FN Lines terms_of(Lines block) { return block + FIRST_TERM + lane_column() / 4; }

XPU_FN Terms load_terms(Lines lane_terms, int which, int quarter) {
  Terms terms;
  UNROLLED for (int e = 0; e < HELD_N; e += 4) {
    const Words4 four = lane_terms[16 * which + 4 * quarter + e / 4];
    terms.at[e] = xpu_impl_float(four.x);
    terms.at[e + 1] = xpu_impl_float(four.y);
    terms.at[e + 2] = xpu_impl_float(four.z);
    terms.at[e + 3] = xpu_impl_float(four.w);
  }
  return terms;
}

XPU_FN void score_dots(Scores* scores, const Dots* dots, const Wave* wave, Lines terms) {
  EACH_QUARTER {
    const Terms key_scale = load_terms(terms, KEY_SCALE, j);
    const Terms value_log = load_terms(terms, VALUE_LOG, j);
    EACH_ROW EACH_HELD {
      const float dot = scaled(dots->at[i][j][e], key_scale.at[e]);
      scores->at[i][j][e] = score_of(dot, wave->query_scale[i], wave->shift[i], value_log.at[e]);
    }
#if SOFTCAP && TILE == WMMA /* LLVM would interleave all 32 tanhs of a lane, and spill. */
    __builtin_amdgcn_sched_barrier(0);
#endif
  }
}

XPU_FN void compute_scores(Scores* scores, const Wave* wave, Lines block) {
  Dots dots;
  multiply_keys(&dots, wave->queries, block);
  score_dots(scores, &dots, wave, terms_of(block));
}

XPU_FN void mask(Scores* scores, const Wave* wave, const Attention* p, const Task* task,
                 uint32_t block) {
  const uint32_t first = block * BLOCK + lane_column();
  EACH_ROW {
    const uint32_t row = task->row + row_of(wave, i);
    const int32_t visible = visible_to(p->params, task->head, row) - first;
    const int32_t hidden = first_visible_to(task->head, row) - first;
    Bytes bias = row_address(p, BIAS, task->head, row);
    EACH_QUARTER EACH_HELD {
      float* score = &scores->at[i][j][e];
      if (HAS_BIAS) *score = with_bias(p, bias, task->head, first + 16 * j + e, *score);
      *score = 16 * j + e < visible ? *score : -INFINITE;
      if (WINDOW && 16 * j + e < hidden) *score = -INFINITE;
    }
  }
}

/* Several chains of maxima end sooner, and one takes fewer registers. */
template <int chains = HELD_N> XPU_FN float lane_max(const Scores* scores, int i) {
  float highest[chains];
  EACH_QUARTER EACH_HELD {
    const float score = scores->at[i][j][e];
    highest[e % chains] = j || e >= chains ? xpu_impl_max(highest[e % chains], score) : score;
  }
  UNROLLED for (int e = 1; e < chains; e++) highest[0] = xpu_impl_max(highest[0], highest[e]);
  return highest[0];
}

XPU_FN float row_max(float highest) {
  UNROLLED for (int other = 1; other < ROW_LANES; other *= 2)
    highest = xpu_impl_max(highest, exchanged(highest, other));
  return highest;
}

/* For each row, sums over the keys that are equal modulo 16. */
struct Columns { float at[LANE_ROWS][HELD_N]; };

/* A block's weights: their codes, and their totals. */
XPU_FN WeightFragments weigh(Columns* totals, const Scores* scores, const float* offsets,
                             Lines terms) {
  WeightCodes codes = {};
  EACH_QUARTER {
    const Terms inverse = load_terms(terms, VALUE_INVERSE, j);
    EACH_ROW {
      float weights[HELD_N];
      EACH_HELD {
        float* total = &totals->at[i][e];
        weights[e] = weight_of(scores->at[i][j][e], offsets[i]);
        *total = j ? xpu_impl_fma(weights[e], inverse.at[e], *total) : weights[e] * inverse.at[e];
      }
      UNROLLED for (int e = 0; e < HELD_N; e += 4)
        codes.at[j][i][e / 4] = codes_of_weights(weights + e);
    }
  }
  return fragments_of(&codes);
}

XPU_FN void add_totals(Run* run, const Columns* totals, const float* scales) {
  EACH_ROW EACH_HELD
    run->weights[i][e] = xpu_impl_fma(totals->at[i][e], scales[i], run->weights[i][e]);
}

/* A block that is a task of its own cannot know the level before it. Its sums stay unscaled, and
 * its "level" is its highest score, from which merge_blocks.h finds both. */
XPU_FN void add_block(Run* run, const Scores* scores, const Wave* wave, Lines block, int is_first,
                      int is_alone) {
  Scaling scalings[LANE_ROWS];
  int has_risen = 0;
  EACH_ROW {
    const float max_score = row_max(lane_max(scores, i));
    scalings[i] = scaling_of(max_score, run->level[i]);
    if (is_alone) {
      scalings[i].scale = 1.0f;
      scalings[i].level = xpu_impl_bits(max_score);
    }
    has_risen |= scalings[i].level != run->level[i];
  }
  if (has_risen && !is_first) { /* A level is 16 log2 units, so this is rare. */
    EACH_ROW {
      const float rescale = rescaling(run->level[i] - scalings[i].level);
      EACH_PIECE EACH_HELD run->values[i][piece][e] *= rescale;
      EACH_HELD run->weights[i][e] *= rescale;
    }
  }
  EACH_ROW run->level[i] = scalings[i].level;

  float offsets[LANE_ROWS], scales[LANE_ROWS];
  EACH_ROW offsets[i] = scalings[i].offset;
  EACH_ROW scales[i] = scalings[i].scale;
  Columns totals;
  WeightFragments weights = weigh(&totals, scores, offsets, terms_of(block));
  add_totals(run, &totals, scales);
  const Lines values = block + FIRST_VALUE + wave->piece * PIECE_PITCH;
  multiply_values(&weights, values, [&](int piece, int i, int e, float product) {
    run->values[i][piece][e] = xpu_impl_fma(product, scalings[i].scale, run->values[i][piece][e]);
  });
}

/* A row's 16 sums of weights, added in pairs. */
XPU_FN float total_weight(Run* run, int i) {
  float* sums = run->weights[i];
  UNROLLED for (int gap = 1; gap < HELD_N; gap *= 2) {
    EACH_HELD if (e % (2 * gap) == 0) sums[e] += sums[e ^ gap];
  }
  UNROLLED for (int other = 1; other < ROW_LANES; other *= 2) sums[0] += exchanged(sums[0], other);
  return sums[0];
}
