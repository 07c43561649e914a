/* Which decoding sequences are split into parts, and where their partial sums are.
 *
 * A kernel that wrote this down would delay every step. So each wave that needs to know works it
 * out from the positions, and all come to the same answer. Each of 32 lanes has every 32nd
 * sequence. Parts are numbered lane after lane, and a sequence whose parts would pass the end of
 * PARTIALS stays whole.
 */

/* A kernel begins with this. A group must still call wait_for_previous_grid before it touches
 * anything but the tables and the cached tokens. The first group calls it even if it has nothing to
 * do, since the next kernel waits for this one alone. */
XPU_FN void wait_for_tables(bool reads_early) {
#if __CUDA_ARCH__ >= 900
  if (reads_early) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
  else wait_for_previous_grid();
#endif
}

enum { MAX_ROWS = DECODES * GQA_RATIO }; /* of a sequence and a KV head */

XPU_FN uint32_t chunk_boundary(const Attention* p, uint32_t seq) {
  const int32_t token = load_index(p, CU_SEQLENS, seq);
  return token < 0 ? 0 : min_u32(token, p->params->num_tokens);
}

/* A chunk that is empty, or longer than DECODES, is padding. */
XPU_FN Head new_tokens_of(const Attention* p, uint32_t seq, uint32_t table_start) {
  if (DECODES == 1)
    return sequence_of(p->params, seq, 1, load_index(p, POSITIONS, seq), table_start);
  const uint32_t start = chunk_boundary(p, seq), count = chunk_boundary(p, seq + 1) - start;
  const uint32_t position = count - 1 < DECODES ? load_index(p, POSITIONS, start) : ~0u;
  return sequence_of(p->params, start, count, position, table_start);
}

XPU_FN Head decode_head(const Attention* p, uint32_t seq, uint32_t kv_head) {
  Head head = new_tokens_of(p, seq, load_index(p, TABLE_STARTS, seq));
  head.kv_head = kv_head;
  return head;
}

/* The blocks that a sequence's new tokens see. */
struct Span { uint32_t first, count; };

XPU_FN Span span_of(const Attention* p, uint32_t seq) {
  if (DECODES > 1) {
    const Head head = new_tokens_of(p, seq, 0);
    return {first_block_seen(head, 0), cdiv(head.end, BLOCK) - first_block_seen(head, 0)};
  }
  const uint32_t position = load_index(p, POSITIONS, seq);
  const bool is_real = position < p->params->num_keys;
  const uint32_t first = is_real ? window_start(position + 1) / BLOCK : 0;
  return {first, is_real ? position / BLOCK + 1 - first : 0};
}

XPU_FN uint32_t num_runs_of(Span span) { return cdiv(span.first % RUN + span.count, RUN); }

#define EACH_OWN_SEQ \
  ROLLED for (uint32_t seq = xpu_local_id(0) % 32; seq < p->params->paging.num_decodes; seq += 32)

struct LaneSums { uint32_t before, total; };

XPU_FN LaneSums sum_lanes(uint32_t x) {
  LaneSums sums = {0, x};
  UNROLLED for (uint32_t distance = 1; distance < 32; distance *= 2) {
    const uint32_t other = xpu_impl_exchange(sums.total, distance);
    if (xpu_local_id(0) & distance) sums.before += other;
    sums.total += other;
  }
  return sums;
}

XPU_FN uint32_t lanes_total(uint32_t x) {
#ifdef XPU_IMPL_REDUX
  return __reduce_add_sync(~0u, x);
#else
  return sum_lanes(x).total;
#endif
}

/* The step as a whole. */
struct Workload {
  uint32_t split;       /* blocks in a part: 1 if even runs would leave the device idle, else RUN */
  uint64_t all_blocks;  /* of all sequences and KV heads */
  uint32_t own_longest; /* in blocks, among this lane's sequences */
};

XPU_FN Workload workload_of(const Attention* p) {
  enum { LOADS = DECODES == 1 ? 8 : 1 }; /* that a lane has in flight */
  const uint32_t num_decodes = p->params->paging.num_decodes;
  uint32_t blocks = 0, runs = 0, longest = 0;
  ROLLED for (uint32_t first = xpu_local_id(0) % 32; first < num_decodes; first += 32 * LOADS) {
    UNROLLED for (uint32_t i = 0; i < LOADS; i++) {
      const uint32_t seq = first + 32 * i;
      const Span loaded = span_of(p, min_u32(seq, num_decodes - 1));
      const Span own = {seq < num_decodes ? loaded.first : 0, seq < num_decodes ? loaded.count : 0};
      blocks += own.count;
      runs += num_runs_of(own);
      longest = max_u32(longest, own.count);
    }
  }
  const uint64_t num_kv_heads = p->params->num_kv_heads;
  const bool are_few = lanes_total(runs) * num_kv_heads <= p->params->paging.few_tasks;
  return {are_few ? 1u : (uint32_t)RUN, lanes_total(blocks) * num_kv_heads, longest};
}

/* Up to here a sequence stays whole whatever the others are, so its group need not look at them.
 * A window mostly starts inside a block, and so has one more. */
XPU_FN uint32_t max_whole_blocks(const Params* params) {
  return (params->paging.few_tasks ? 2 : RUN) + (WINDOW != 0);
}

/* 0 for a sequence that stays whole. Splitting into runs pays for one that would still be running
 * when the device has done everything else. */
XPU_FN uint32_t num_parts_of(const Params* params, Workload workload, Span span) {
  if (WINDOW && span.count <= max_whole_blocks(params)) return 0;
  if (workload.split == 1) return max_whole_blocks(params) < span.count ? span.count : 0;
  const uint64_t alone = (uint64_t)(max_u32(span.count, RUN) - RUN) * params->paging.min_tasks;
  return alone > workload.all_blocks ? num_runs_of(span) : 0;
}

/* A sequence that wants to be split. */
struct Split {
  uint32_t seq, rank; /* The rank counts only such sequences. */
  uint32_t first_part, num_parts;
};

XPU_FN uint32_t max_parts(const Params* params) { return params->paging.max_partials / MAX_ROWS; }

XPU_FN bool is_granted(const Params* params, Split split) {
  return split.num_parts && (uint64_t)split.first_part + split.num_parts <= max_parts(params);
}

struct Splits {
  Workload workload;
  LaneSums parts, ranks;
};

XPU_FN Splits count_splits(const Attention* p, Workload workload) {
  const Span longest = {0, workload.own_longest};
  if (!lanes_total(num_parts_of(p->params, workload, longest))) return {workload};
  uint32_t parts = 0, count = 0;
  EACH_OWN_SEQ {
    const uint32_t own = num_parts_of(p->params, workload, span_of(p, seq));
    parts += own;
    count += own != 0;
  }
  return {workload, sum_lanes(parts), sum_lanes(count)};
}

/* The one for which matches(split) holds. If there is none, the result has no parts. */
template <class Matches>
XPU_FN Split find_split(const Attention* p, const Splits& splits, Matches matches) {
  Split own = {0, splits.ranks.before, splits.parts.before, 0}, match = {};
  EACH_OWN_SEQ {
    own.seq = seq;
    own.num_parts = num_parts_of(p->params, splits.workload, span_of(p, seq));
    if (own.num_parts && matches(own)) match = own;
    own.first_part += own.num_parts;
    own.rank += own.num_parts != 0;
  }
  const uint32_t seq = min_u32(lanes_total(match.seq), p->params->paging.num_decodes - 1);
  return {seq, 0, lanes_total(match.first_part), lanes_total(match.num_parts)};
}

XPU_FN Head split_head(const Attention* p, const Splits& splits, Split split, uint32_t kv_head) {
  Head head = decode_head(p, split.seq, kv_head);
  head.split = splits.workload.split;
  head.first_partial = split.first_part * MAX_ROWS;
  return head;
}
