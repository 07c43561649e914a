/* What the attention kernels share. xpu/kernels/attention/problem.py declares Params.
 *
 * Keys and values are quantized in blocks of 64 tokens, counted from a sequence's first real one.
 * A block has the keys' codes, the values' codes and three terms for each token, laid out as the
 * device's int8 instruction reads them. GQA_RATIO query heads attend to each KV head, whose "rows"
 * are their queries in turn. The defines say where sequences and blocks are:
 *
 *   FUSED   A group quantizes blocks for itself. Otherwise a pack kernel has put them in BLOCKS.
 *   PACKED  Sequences share one axis of tokens. STARTS and LENGTHS have their starts and ends.
 *   PAGED   They share one axis too, and BLOCKS is the KV cache, whose pages BLOCK_TABLES lists.
 *           A page is a block and then the anchor.
 *
 * These say what a query sees, and how it scores it:
 *
 *   HAS_ROPE   The kernels apply rope as they read q and k. A paged attention always has it.
 *   WINDOW     If not 0, it sees only so many keys up to its own. Tasks start at the first block
 *              that they see, but blocks and runs still count from position 0.
 *   LOOKAHEAD  If not negative, a packed query sees only so many keys after its own.
 *   SOFTCAP    If not 0, scores pass through tanh.
 *   HAS_SINKS  SINKS has a score for each query head, which joins the sum of the weights.
 *   READ_ONLY  There are no k and v. The cache has the new tokens already.
 */
#include "attention/softmax.h"

enum { UNUSED = -1 };                         /* the type of an operand that is not given */
enum { PIECES = HEAD_DIM / 16 };              /* of a head, each of 16 elements */
enum { KEY_SCALE, VALUE_LOG, VALUE_INVERSE }; /* a token's terms */
enum { HAS_BIAS = BIAS_TYPE != UNUSED };

/* A row's shift is its query's score for the anchor, which each of its scores lacks. Only a plain
 * softmax can do without it. */
#define NEEDS_SHIFT (SOFTCAP || HAS_SINKS)

typedef struct {
  const Params* params;
  Bytes base[OPERANDS];
} Attention;
#define ATTENTION {&params, POINTER_LIST}

XPU_FN Bytes address(const Attention* p, int operand, uint32_t seq, uint32_t head, uint32_t token) {
  const Strides* strides = &p->params->strides[operand];
  return p->base[operand] + seq * strides->batch + head * strides->head + token * strides->token;
}

/* One KV head of one sequence. */
typedef struct {
  uint32_t seq, kv_head;
  uint32_t start;      /* its first token in k and v */
  uint32_t begin, end; /* the positions of its tokens in k and v; earlier ones are in the cache */
#if PAGED
  uint32_t table_start;   /* in BLOCK_TABLES */
  uint32_t split;         /* what SPLIT is for the other kinds */
  uint32_t first_partial; /* if it is split */
#else
  uint32_t index; /* among the KV heads of all sequences */
#endif
} Head;

/* TILE_ROWS rows of a head, from `row` on, and the blocks that they go through. */
typedef struct {
  Head head;
  uint32_t row, first_block, end_block;
} Task;

/* How many blocks one task takes: 0 for all of them, RUN, or 1. */
XPU_FN uint32_t split_of(Head head) {
#if PAGED
  return head.split;
#else
  return SPLIT;
#endif
}

XPU_FN int is_split_by_blocks(Head head) { return (!PAGED || DECODES) && split_of(head) == 1; }

/* Which of a split's parts has this block. */
XPU_FN uint32_t part_of(Head head, uint32_t block) {
  return is_split_by_blocks(head) ? block : block / RUN;
}

/* The block after the run that has this one. Only a window makes a task start inside a run. */
XPU_FN uint32_t end_of_run(uint32_t start) { return (WINDOW ? start / RUN * RUN : start) + RUN; }

/* Packed sequences all have the same view of the tokens. */
XPU_FN uint32_t batch_index(Head head) { return PACKED ? 0 : head.seq; }

/* In k or v. Past the end this gives the last token again, so that all terms are numbers. */
XPU_FN int32_t token_at(Head head, uint32_t position) {
  const int32_t token = head.start + min_u32(position + 1, head.end) - head.begin - 1;
  return token < 0 ? 0 : token;
}

XPU_FN Bytes token_address(const Attention* p, int operand, Head head, uint32_t position) {
  return address(p, operand, batch_index(head), head.kv_head, token_at(head, position));
}

/* The rows that the largest head may have, and those that this one has. */
XPU_FN uint32_t max_rows(const Params* params) { return params->num_queries * GQA_RATIO; }
XPU_FN uint32_t num_rows(const Params* params, Head head) {
  return PACKED || PAGED ? (head.end - head.begin) * GQA_RATIO : max_rows(params);
}

/* In the result, q or the bias. Past the last row this gives that row again. */
XPU_FN Bytes row_address(const Attention* p, int operand, Head head, uint32_t row) {
  row = min_u32(row, num_rows(p->params, head) - 1);
  const uint32_t query_head = head.kv_head * GQA_RATIO + row % GQA_RATIO;
  const uint32_t start = (PACKED || PAGED) && operand != BIAS ? head.start : 0;
  return address(p, operand, batch_index(head), query_head, row / GQA_RATIO + start);
}

/* In q, where sequences share its axis of tokens. */
XPU_FN uint32_t token_of_row(const Params* params, Head head, uint32_t row) {
  return min_u32(row, num_rows(params, head) - 1) / GQA_RATIO + head.start;
}

/* The first key in the window that ends before the position `end`. */
XPU_FN uint32_t window_start(uint32_t end) { return WINDOW ? max_u32(end, WINDOW) - WINDOW : 0; }

/* A row may attend to the keys from this one up to `visible_to`. */
XPU_FN uint32_t first_visible_to(Head head, uint32_t row) {
  return window_start(head.begin + 1 + row / GQA_RATIO);
}

XPU_FN uint32_t first_block_seen(Head head, uint32_t row) {
  return first_visible_to(head, row) / BLOCK;
}

XPU_FN uint32_t visible_to(const Params* params, Head head, uint32_t row) {
  if (PAGED) return min_u32(head.begin + 1 + row / GQA_RATIO, head.end);
  if (LOOKAHEAD >= 0) return min_u32(row / GQA_RATIO + 1 + LOOKAHEAD, head.end);
  const int32_t last = params->num_keys - head.start;
  const int32_t query = min_u32(row / GQA_RATIO, params->num_queries - 1);
  const int32_t count = last - (int32_t)params->num_queries + 1 + query;
  return params->causal ? min_u32(head.end, count < 0 ? 0 : count) : head.end;
}

/* By the tile that starts at this row. */
XPU_FN uint32_t blocks_seen(const Params* params, Head head, uint32_t row) {
  return max_u32(cdiv(visible_to(params, head, row + TILE_ROWS - 1), BLOCK), 1);
}

XPU_FN uint32_t column_in_bias(Head head, uint32_t position) {
  return PACKED ? position : head.start + position;
}

XPU_FN float with_bias(const Attention* p, Bytes row, Head head, uint32_t position, float score) {
  const uint32_t column = min_u32(column_in_bias(head, position), p->params->num_keys - 1);
  Bytes bias = row + column * p->params->strides[BIAS].key;
  return biased(score, xpu_impl_float(decoded(BIAS_TYPE, read_element(BIAS_TYPE, bias))));
}

/* A block for a pack kernel to fill. */
typedef struct {
  Head head;
  uint32_t block;
} PackTask;

/* The first block is always written, so that there is one to read. */
XPU_FN int has_new_tokens(Head head, uint32_t block) {
  return (head.begin < head.end && block * BLOCK < head.end) || !block;
}

/* These two define the same functions: where blocks, anchors and partial sums are, and which
 * tasks a launch has. */
#if PAGED
#include "attention/paged.h"
#else
#include "attention/dense.h"
#endif

/* On a CPU, where a group's share of a launch's tasks begins. */
XPU_FN uint32_t share_begin(const Params* params, uint32_t num_tasks, uint32_t group) {
  return params->first_task + (uint64_t)num_tasks * group / xpu_num_groups(0);
}

/* A row's sum of weights with its sink's. Capped scores have their shift already. */
XPU_FN float with_sink(const Attention* p, Head head, uint32_t row, float weight, int32_t level,
                       float shift) {
#if HAS_SINKS
  const uint32_t query_head = head.kv_head * GQA_RATIO + row % GQA_RATIO;
  const float sink_score = xpu_impl_float(load_index(p, SINKS, query_head)) * LOG2_E;
  weight += sink_weight(SOFTCAP ? sink_score : sink_score - shift, level);
#endif
  return weight;
}

XPU_FN void store_mean(Bytes row, uint32_t element, float value, float inverse_weight) {
  const uint32_t mean = encoded(OUT_TYPE, mean_of(value, inverse_weight));
  write_element(OUT_TYPE, row + element * element_size(OUT_TYPE), mean);
}
