/* With DECODES, each sequence has one new token, and this kernel also does its rope and appends it.
 *
 * A head is one tile, and its pieces are a power of two. The task that has the token's block lets that
 * arrive as it was, and then writes the token both there and into the cache. The rest of the block stays:
 * a cache starts as zeros, so its terms are numbers.
 */
#include "ops/turns.h"

enum { QUERY_ROUNDS = (SHARED + TOKENS_AT_ONCE - 1) / TOKENS_AT_ONCE };
static_assert(TEAM == PIECES && DIM / 2 <= GROUP, "a member has a piece, and a thread finds one turn");

struct Newest { Piece queries[QUERY_ROUNDS], key, value, anchor; uint32_t position, frequency; };
struct Prepared { Turn turns[DIM / 2]; Token token[PIECES]; };

/* Before the first blocks are asked for, or these loads would wait behind them. */
XPU_FN Newest load_newest(const Attention* p, Head head) {
  Newest x;
  x.position = *(const uint32_t*)address(p, STARTS, head.batch, 0, 0);
  x.frequency = ((const uint32_t*)p->base[FREQUENCIES])[xpu_local_id(0) % (DIM / 2)];
  UNROLLED for (int i = 0; i < QUERY_ROUNDS; i++) x.queries[i] = load_piece(TYPE1, row_address(p, Q, head, own_token(i)), own_piece());
  x.key = load_piece(TYPE2, address(p, K, head.batch, head.head, 0), own_piece());
  x.value = load_piece(TYPE3, address(p, V, head.batch, head.head, 0), own_piece());
  x.anchor = load_piece(FLOAT32, address(p, ANCHOR, head.batch, head.head, 0), own_piece());
  return x;
}

XPU_FN Piece turned(Piece x, const Turn* turns) {
  enum { HALF = PIECES / 2 };
  const int is_second = own_piece() >= HALF;
  UNROLLED for (int i = 0; i < 16; i++) {
    const uint32_t own = xpu_impl_bits(x.at[i]), other = xpu_impl_exchange(own, HALF);
    uint32_t first = is_second ? other : own, second = is_second ? own : other;
    turn_pair(turns[own_piece() % HALF * 16 + i], &first, &second);
    x.at[i] = xpu_impl_float(is_second ? second : first);
  }
  return x;
}

XPU_FN int appends_to(Head head, uint32_t block) { return head.begin < head.end && block == head.begin / BLOCK; }

/* Rows past the last have no query. What becomes of them reaches no result. */
XPU_FN void prepare(Prepared* prepared, Lines queries, float* scales, const Newest& x, const Attention* p, const Task* task) {
  const uint32_t self = xpu_local_id(0);
  if (self < DIM / 2) prepared->turns[self] = turn_of(x.position, x.frequency);
  xpu_barrier();
  UNROLLED for (int i = 0; i < QUERY_ROUNDS; i++) store_query(queries, scales, p, turned(x.queries[i], prepared->turns), own_token(i));
  if (!appends_to(task->head, task->end - 1)) return;

  const Piece key = turned(x.key, prepared->turns);
  Piece anchor;
  UNROLLED for (int i = 0; i < 16; i++) anchor.at[i] = task->head.begin ? x.anchor.at[i] : key.at[i];
  const Token token = token_of(rotated_key(key, anchor), x.value);
  if (self >= TEAM) return;
  prepared->token[self] = token;
  if (!task->head.begin) store_anchor(p, task->head, self, key);
}

/* The first team writes to the stage, and the second to the cache. */
XPU_FN void append(const Prepared* prepared, Lines stage, const Attention* p, Head head, uint32_t block) {
  if (!appends_to(head, block)) return;
  const Lines keys = own_token(0) ? (Lines)block_address(p, head, block) : stage;
  if (own_token(0) < 2) store_token(keys, keys + FIRST_VALUE, keys + FIRST_TERM, prepared->token[own_piece()], head.begin % BLOCK);
  xpu_barrier();
}
