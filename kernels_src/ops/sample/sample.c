/* Picks a token from each row of logits, and gives its logprob.
 *
 * A group takes one row after another, so the workspace grows with the device and not with the
 * batch. An earlier kernel has found each row's maximum, and its id. So a plain greedy row is not
 * read here, and one with only a temperature or min_p is read once. top_k and top_p each add about
 * three passes.
 */
#define TEAM GROUP
#include "loops/teams.h"
#include "ops/sample/row.h"
#include "ops/sample/running_sum.h"
#include "ops/sample/select.h"
#include "ops/sample/penalties.h"
#include "ops/sample/random.h"

/* The lowest id that has the largest logit, or NO_TOKEN if all are -inf. */
XPU_FN uint32_t greedy_token(const Row* row, XPU_SHARED_PTR uint32_t* scratch) {
  uint32_t token = NO_TOKEN;
  EACH_TILE(first, row) {
    float tile[TILE];
    load_tile(tile, row, first, GROUP, row->vocab_size);
    uint32_t match = TILE;
    EACH_IN_TILE(i) match = min_u32(match, tile[i] == row->max_logit ? i : TILE);
    if (match < TILE) {
      token = first + match * GROUP;
      break;
    }
  }
  return ~team_merge(MAX_WORD, scratch, ~token);
}

/* Which tokens may be drawn. */
typedef struct {
  uint64_t last_key;   /* from top_k and top_p */
  uint32_t min_weight; /* from min_p */
} Filter;

/* So many neighbouring threads share a part of the ids. */
enum { PART_THREADS = GROUP < 32 ? GROUP : 32 };

/* The total weight of the ids first, first + PART_THREADS and so on, before `end`. */
XPU_FN uint64_t sum_weights(const Row* row, Filter filter, uint32_t first, uint32_t end) {
  uint64_t total = 0;
  ROLLED for (; first < end; first += TILE * PART_THREADS) {
    float tile[TILE];
    load_tile(tile, row, first, PART_THREADS, end);
    if (can_skip_tile(tile, 0, filter.last_key)) continue;
    EACH_IN_TILE(i) {
      uint32_t weight = 0;
      if (token_key(tile[i], first + i * PART_THREADS) <= filter.last_key) {
        weight = weight_of(row, tile[i]);
      }
      total += weight >= filter.min_weight ? weight : 0;
    }
  }
  return total;
}

/* The first id at which the running sum of the weights passes total * word / 2^32, or NO_TOKEN if
 * all logits are -inf. Each round sums the parts of a range of ids, and goes on in one of them. */
XPU_FN uint32_t draw_token(Sums sums, const Row* row, Filter filter, uint32_t word) {
  const uint32_t first_part = xpu_local_id(0) / PART_THREADS;
  const uint32_t lane = xpu_local_id(0) % PART_THREADS;
  Target target = {word, 1};
  uint32_t first = 0;
  uint32_t end = row->vocab_size;
  ROLLED do {
    const uint32_t part_length = cdiv(end - first, PARTS);
    ROLLED for (uint32_t part = first_part; part < PARTS; part += GROUP / PART_THREADS) {
      const uint32_t part_first = first + part * part_length;
      const uint32_t part_end = min_u32(part_first + part_length, end);
      const uint64_t total = sum_weights(row, filter, part_first + lane, part_end);
      set_entry(sums, part * PART_THREADS + lane, total);
    }
    const Crossing crossing = find_part(sums, PART_THREADS, target);
    if (!crossing.value) return NO_TOKEN;
    first += crossing.index * part_length;
    end = min_u32(first + part_length, end);
    target.fraction = 0;
    target.amount = crossing.needed;
  } while (end - first > 1);
  return first;
}

XPU_FN uint32_t random_token(Sums sums, const Row* row, Params params, uint32_t last_token) {
  Filter filter = {LAST_FINITE_KEY, params->min_p};
  if (params->top_k && params->top_k < row->vocab_size) {
    const Target top_k = {0, params->top_k};
    filter.last_key = select_best(sums, row, BY_COUNT, top_k, filter.last_key);
  }
  if (params->top_p) {
    const Target top_p = {params->top_p, 0};
    filter.last_key = select_best(sums, row, BY_WEIGHT, top_p, filter.last_key);
  }
  return draw_token(sums, row, filter, random_word(params, last_token));
}

KERNEL(const SampleShape shape) {
  GROUP_MEMORY SumsStorage sums;
  GROUP_MEMORY uint32_t scratch[TEAM_WORDS];
  XPU_GLOBAL uint32_t* results = (XPU_GLOBAL uint32_t*)POINTER(RESULTS);
  const XPU_GLOBAL float* all_logits = (XPU_GLOBAL float*)POINTER(LOGITS);
  const XPU_GLOBAL Normalizer* normalizers = (XPU_GLOBAL Normalizer*)POINTER(NORMALIZERS);
  const XPU_GLOBAL uint32_t* argmaxes = (XPU_GLOBAL uint32_t*)POINTER(ARGMAX);
  const XPU_GLOBAL SamplingRow* all_params = (XPU_GLOBAL SamplingRow*)POINTER(PARAMS);
  const XPU_GLOBAL uint32_t* last_tokens = (XPU_GLOBAL uint32_t*)POINTER(LAST_TOKENS);
  const XPU_GLOBAL uint32_t* extra_words = (XPU_GLOBAL uint32_t*)POINTER(EXTRAS);
  XPU_GLOBAL float* adjusted_logits = (XPU_GLOBAL float*)POINTER(ADJUSTED_LOGITS);
  XPU_GLOBAL uint32_t* occurrences = (XPU_GLOBAL uint32_t*)POINTER(OCCURRENCES);
  wait_for_previous_grid();

  ROLLED for (uint32_t index = xpu_group_id(0); index < shape.rows; index += xpu_num_groups(0)) {
    const XPU_GLOBAL float* logits = all_logits + (uint64_t)index * shape.vocab_size;
    const Normalizer normalizer = normalizers[index];
    const uint32_t argmax = argmaxes[index];
    const Params params = all_params + index;
    const uint32_t last_token = last_tokens[index];

    uint32_t token = NO_TOKEN;
    if (has_logprobs(normalizer)) {
      Row row = {logits, shape.vocab_size, normalizer.max_logit, params->temperature};
      const int is_adjusted = params->num_biases || has_penalties(params) || params->mask_start;
      if (is_adjusted) {
        const uint64_t start = (uint64_t)xpu_group_id(0) * shape.workspace_length;
        const Workspace workspace = {adjusted_logits + start, occurrences + start};
        const Extras extras = extras_of(params, extra_words, shape.extras_length, shape.vocab_size);
        adjust_logits(&row, params, extras, last_token, workspace, scratch);
      }
      if (params->temperature == 0.0f) token = is_adjusted ? greedy_token(&row, scratch) : argmax;
      else token = random_token(&sums, &row, params, last_token);
    }
    group_barrier(); /* The next row uses the same scratch and workspace. */

    if (xpu_local_id(0) == 0) {
      XPU_GLOBAL uint32_t* result = results + (uint64_t)index * (2 + 2 * shape.top_logprobs);
      result[0] = token;
      result[1] = logprob_bits(logits, normalizer, token);
    }
  }
}
