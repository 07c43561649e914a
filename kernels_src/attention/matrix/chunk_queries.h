/* The quantized queries of short chunks. WORKSPACE has one for each token and query head. */
struct ChunkQuery {
  Words4 codes[PIECES];
  QueryTerms terms;
};
static_assert(sizeof(ChunkQuery) == HEAD_DIM + 16, "the host assumes this size");

/* Past the last row this gives that row again. */
XPU_FN ChunkQuery* chunk_query(const Attention* p, Head head, uint32_t row) {
  row = min_u32(row, num_rows(p->params, head) - 1);
  const uint64_t token_head = (uint64_t)head.kv_head * p->params->num_tokens + head.start;
  return (ChunkQuery*)p->base[WORKSPACE] + token_head * GQA_RATIO + row;
}
