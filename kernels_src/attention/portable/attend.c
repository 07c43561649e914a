/* Attention on any GPU: a thread takes a row, and its neighbours read the same keys. It has no barrier,
 * since PoCL goes wrong on those in loops such as these. What a loop indexes is in the thread's room,
 * whose words lie GROUP apart. */
#include "attention/attention.h"
#include "attention/pieces.h"

typedef XPU_GLOBAL const Words4* Chunks;
typedef XPU_GLOBAL float* Room;
enum { QUERY = 0, SCORES = DIM / 4, RUN_VALUES = SCORES + BLOCK, VALUES = RUN_VALUES + DIM, ROOM_WORDS = VALUES + DIM };
#define AT(word) room[(word) * GROUP]
#define WORD_AT(word) ((XPU_GLOBAL uint32_t*)room)[(word) * GROUP]
#define EACH(i) UNROLLED for (int i = 0; i < 16; i++)

typedef struct { float weights[16]; int32_t level; } Run;

XPU_FN float quantize_query(Room room, const Params* params, Bytes query) {
  uint32_t peak = 0;
  ROLLED for (uint32_t piece = 0; piece < PIECES; piece++) peak = max_u32(peak, largest_in(rotated(load_piece(TYPE1, query, piece))));
  ROLLED for (uint32_t piece = 0, word = QUERY; piece < PIECES; piece++, word += 4) {
    const Words4 codes = codes_of(rotated(load_piece(TYPE1, query, piece)), inverse_scale_of(peak));
    WORD_AT(word) = codes.x, WORD_AT(word + 1) = codes.y, WORD_AT(word + 2) = codes.z, WORD_AT(word + 3) = codes.w;
  }
  return query_scale_of(params, peak);
}

XPU_FN float term(Chunks block, int which, uint32_t token) {
  return ((XPU_GLOBAL const float*)(block + 2 * PIECES * BLOCK))[which * BLOCK + token];
}

/* Gives the highest. */
XPU_FN float find_scores(Room room, const Attention* p, Head head, uint32_t row, uint32_t index, float query_scale) {
  Chunks block = (Chunks)block_address(p, head, index);
  const uint32_t visible = visible_to(p->params, head, row);
  float highest = -INFINITE;
  ROLLED for (uint32_t first = 0; first < BLOCK; first += 8) {
    int32_t dots[8] = {0};
    ROLLED for (uint32_t piece = 0, word = QUERY; piece < PIECES; piece++, word += 4) {
      const uint32_t x = WORD_AT(word), y = WORD_AT(word + 1), z = WORD_AT(word + 2), w = WORD_AT(word + 3);
      UNROLLED for (int j = 0; j < 8; j++) {
        Chunks key = block + (first + j) * PIECES + piece;
        dots[j] = xpu_dot_acc_ss(w, key->w, xpu_dot_acc_ss(z, key->z, xpu_dot_acc_ss(y, key->y, xpu_dot_acc_ss(x, key->x, dots[j]))));
      }
    }
    UNROLLED for (int j = 0; j < 8; j++) {
      const uint32_t token = first + j, position = index * BLOCK + token;
      float score = xpu_impl_fma((float)dots[j] * term(block, KEY_SCALE, token), query_scale, term(block, VALUE_LOG, token));
      if (TYPE8 != UNUSED) score = with_bias(p, row_address(p, BIAS, head, row), head, position, score);
      AT(SCORES + token) = score = position < visible ? score : -INFINITE;
      highest = xpu_impl_max(highest, score);
    }
  }
  return highest;
}

XPU_FN void add_block(Run* run, Room room, Chunks block, float highest, int is_first) {
  const Peak peak = peak_of(highest, run->level);
  const float factor = fading(run->level - peak.level);
  float totals[16] = {0};
  ROLLED for (uint32_t first = 0; first < BLOCK; first += 16) { /* The codes take the scores' place. */
    float weights[16];
    EACH(i) {
      weights[i] = weight_of(AT(SCORES + first + i), peak.offset);
      totals[i] = xpu_impl_fma(weights[i], term(block, VALUE_INVERSE, first + i), totals[i]);
    }
    UNROLLED for (int i = 0; i < 16; i += 4) AT(SCORES + (first + i) / 4) = xpu_impl_float(codes_of_weights(weights + i));
  }
  EACH(i) run->weights[i] = xpu_impl_fma(totals[i], peak.scale, run->weights[i] * factor);
  run->level = peak.level;

  uint32_t codes[16];
  EACH(i) codes[i] = xpu_impl_bits(AT(SCORES + i));
  ROLLED for (uint32_t d = 0; d < DIM; d++) {
    int32_t sum = 0;
    UNROLLED for (int i = 0; i < 16; i += 4) {
      Chunks v = block + PIECES * BLOCK + 4 * d + i / 4;
      sum = xpu_dot_acc_us(codes[i + 3], v->w, xpu_dot_acc_us(codes[i + 2], v->z, xpu_dot_acc_us(codes[i + 1], v->y, xpu_dot_acc_us(codes[i], v->x, sum))));
    }
    AT(RUN_VALUES + d) = xpu_impl_fma((float)sum, peak.scale, is_first ? 0.0f : AT(RUN_VALUES + d) * factor);
  }
}

#ifdef XPU_IMPL_CUDA /* Or ptxas spills, to fit more groups. */
XPU_KERNEL __launch_bounds__(GROUP, 1) NAME(PARAMETERS(const Params params)) {
#else
KERNEL(const Params params) {
#endif
  const Attention p = ATTENTION;
  wait_for_previous_grid();
  /* A task is one row, so a group may span heads or runs. */
  const uint32_t index = xpu_group_id(0) * GROUP + xpu_local_id(0);
  if (index >= params.tasks) return;
  const Task task = task_at(&p, params.first + index);
  if (task.first >= task.end) return;
  Room room = (Room)p.base[ROOM] + (uint64_t)xpu_group_id(0) * ROOM_WORDS * GROUP + xpu_local_id(0);
  const float query_scale = quantize_query(room, &params, row_address(&p, Q, task.head, task.row));

  float weight = 0.0f;
  int32_t level = LOWEST_LEVEL;
  ROLLED for (uint32_t start = task.first; start < task.end; start += RUN) {
    Run run = {{0}, LOWEST_LEVEL};
    ROLLED for (uint32_t block = start; block < min_u32(start + RUN, task.end); block++) {
      const float highest = find_scores(room, &p, task.head, task.row, block, finite_scale(query_scale));
      add_block(&run, room, (Chunks)block_address(&p, task.head, block), highest, block == start);
    }
    UNROLLED for (int gap = 1; gap < 16; gap *= 2) EACH(i) if (i % (2 * gap) == 0) run.weights[i] += run.weights[i ^ gap];
    const Join join = join_of(level, run.level);
    weight = joined(join, weight, run.weights[0]), level = join.level;
    ROLLED for (uint32_t d = 0; d < DIM; d++) AT(VALUES + d) = joined(join, start == task.first ? 0.0f : AT(VALUES + d), AT(RUN_VALUES + d));
  }

  weight = with_fault(weight, query_scale);
#if SPLIT
  XPU_GLOBAL float* partial = partial_of(&p, task.head_index, task.row, task.first / RUN);
  ROLLED for (uint32_t d = 0; d < DIM; d++) partial[d] = AT(VALUES + d);
  partial[PARTIAL_WEIGHT] = weight, partial[PARTIAL_LEVEL] = xpu_impl_float(level);
#else
  const float inverse = inverse_of(weight);
  Bytes to = row_address(&p, OUT, task.head, task.row);
  ROLLED for (uint32_t d = 0; d < DIM; d++) write_element(TYPE0, to + d * element_size(TYPE0), encoded(TYPE0, mean_of(AT(VALUES + d), inverse)));
#endif
}
