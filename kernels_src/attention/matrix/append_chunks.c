/* The kernel before decode.c, for short chunks. A group takes one KV head of one new token, and
 * applies rope. Its first waves quantize the queries, and its last appends the key and the value.
 *
 * decode.c does this itself for a single token. For 16, that doubles the time of its tasks.
 */
#define WRITES_VALUES 0
#include "attention/attention.h"
#include "attention/matrix/layout.h"
#include "attention/matrix/quantize.h"
#include "attention/matrix/decode_splits.h"
#include "attention/matrix/chunk_queries.h"

static_assert(TEAM == PIECES, "each member of a team has a piece");
static_assert(GQA_RATIO * TEAM <= GROUP - WAVE, "each query has a team");

XPU_FN void quantize_query(ChunkQuery* to, const Attention* p, Piece given, Piece anchor) {
  const float anchor_dot = NEEDS_SHIFT ? team_dot(given, anchor) : 0.0f;
  const Piece query = rotated(given);
  const uint32_t absmax = team_absmax(query);
  if (own_token(0) >= GQA_RATIO) return;
  to->codes[own_piece()] = codes_of(query, inverse_scale_of(absmax));
  if (!own_piece()) to->terms = query_terms_of(p->params, absmax, anchor_dot);
}

XPU_FN void append(Lines page, uint32_t slot, Piece key, Piece value, Piece anchor) {
  const Token token = token_of(rotated_key(key, anchor), value);
  if (own_token(0) != TEAMS - 1) return;
  store_token({page, page + FIRST_VALUE, page + 8 * HEAD_DIM}, token, slot);
  if (!slot) store_anchor((Bytes)page + BLOCK_BYTES, own_piece(), anchor);
}

KERNEL(const Params params) {
  alignas(16) XPU_SHARED CosSin cos_sin[2][ROPE_PAIRS]; /* of the token, and of position 0 */
  const Attention p = ATTENTION;
  wait_for_tables(params.paging.reads_early);
  const uint32_t group = xpu_group_id(0), token = group % DECODES, piece = own_piece();
  const uint32_t seq = group / DECODES / params.num_kv_heads;
  const Head head = decode_head(&p, seq, group / DECODES % params.num_kv_heads);
  const uint32_t position = head.begin + token;
  if (position >= head.end) {
    if (!group) wait_for_previous_grid();
    return;
  }

  const bool is_anchor_in_cache = READ_ONLY || has_cached_anchor(head);
  const Lines page = (Lines)block_address(&p, head, position / BLOCK);
  Piece anchor = {};
  if (is_anchor_in_cache) anchor = load_cached_anchor(&p, head, piece);
  ROLLED for (uint32_t i = xpu_local_id(0); i < 2 * ROPE_PAIRS; i += GROUP) {
    const uint32_t frequency = load_index(&p, FREQUENCIES, i % ROPE_PAIRS);
    cos_sin[i / ROPE_PAIRS][i % ROPE_PAIRS] = cos_sin_at(i < ROPE_PAIRS ? position : 0, frequency);
  }
  xpu_barrier();

  const bool has_key = xpu_local_id(0) >= GROUP - WAVE;
  const uint32_t row = token * GQA_RATIO + min_u32(own_token(0), GQA_RATIO - 1);
  if (has_key && READ_ONLY) return;
  wait_for_previous_grid();
  Bytes from = has_key ? token_address(&p, K, head, position) : row_address(&p, Q, head, row);
  Piece given = load_piece(FLOAT32, from, piece), value = {};
  if (has_key) value = load_value(&p, head, position, piece);
  if (!is_anchor_in_cache) {
    anchor = load_piece(FLOAT32, token_address(&p, K, head, 0), piece);
    anchor = apply_rope(anchor, nullptr, piece, cos_sin[1]);
  }
  given = apply_rope(given, nullptr, piece, cos_sin[0]);
  if (has_key) append(page, position % BLOCK, given, value, anchor);
  else quantize_query(chunk_query(&p, head, row), &p, given, anchor);
}
