/* Decoding over a paged KV cache: rope, the append and attention, in one kernel.
 *
 * The first groups each take one KV head of one sequence, whole. A long sequence is left to the
 * groups after those, which are as many as the device holds at once, and take its parts in turns.
 * merge_decodes.c then adds up the parts. So the grid does not depend on any length.
 *
 * With `reads_early`, a group finds its task and asks for its pages while the previous kernel still
 * computes q, k and v.
 *
 * If DECODES is over 1, the sequences are short chunks, whose tokens CU_SEQLENS gives. Rope and the
 * append are then left to append_chunks.c.
 */
#include "attention/matrix/task.h"
#if DECODES == 1
#include "attention/matrix/new_token.h"
#else
#include "attention/matrix/short_chunk.h"
#endif
#include "attention/matrix/decode_splits.h"

/* A task without blocks is nothing to do. */
struct Work {
  Task task;
  bool has_more; /* whether the group has a task after this one */
};

/* A task leaves no registers to spare, so this waits in shared memory meanwhile. */
struct Progress {
  uint32_t index, used_stages, has_more;
};

XPU_FN uint32_t num_whole_tasks(const Params* params) {
  return params->paging.num_decodes * params->num_kv_heads;
}

XPU_FN uint32_t num_part_groups(const Params* params) {
  return xpu_num_groups(0) - num_whole_tasks(params);
}

/* Both kinds of task share this code. It runs once, so most of its time goes into fetching it. */
XPU_FN Work work_at(const Attention* p, uint32_t index) {
  const Params* params = p->params;
  const uint32_t kv_head = index % params->num_kv_heads, seq = index / params->num_kv_heads;
  const uint32_t part = seq - params->paging.num_decodes;
  const bool is_whole = seq < params->paging.num_decodes;
  Work work = {};
  if (is_whole) {
    const Head head = decode_head(p, seq, kv_head);
    work.task = {head, 0, first_block_seen(head, 0), cdiv(head.end, BLOCK)};
    if (work.task.end_block - work.task.first_block <= max_whole_blocks(params)) return work;
  }
  const Span span = {work.task.first_block, work.task.end_block - work.task.first_block};
  const Workload workload = workload_of(p);
  if (is_whole && !num_parts_of(params, workload, span)) return work;
  const Splits splits = count_splits(p, workload);
  if (!is_whole) {
    const uint32_t num_parts = min_u32(splits.parts.total, max_parts(params));
    if (part >= num_parts) return work;
    const uint32_t next = index - num_whole_tasks(params) + num_part_groups(params);
    work.has_more = next < num_parts * params->num_kv_heads;
  }

  const Split split = find_split(p, splits, [&](Split each) {
    return is_whole ? each.seq == seq : part - each.first_part < each.num_parts;
  });
  if (!is_granted(params, split)) return work;
  if (is_whole) return {};
  const Head head = split_head(p, splits, split, kv_head);
  const uint32_t first_seen = first_block_seen(head, 0);
  const uint32_t start = (part_of(head, first_seen) + part - split.first_part) * head.split;
  const uint32_t end = min_u32(start + head.split, cdiv(head.end, BLOCK));
  work.task = {head, 0, max_u32(start, first_seen), end};
  return work;
}

/* Later tasks start when the previous kernel has long ended. */
XPU_FN bool starts_early(const Params* params, uint32_t index) {
  return params->paging.reads_early && index < AHEAD;
}

ATTEND_KERNEL {
  DECLARE_SMEM;
  XPU_SHARED float query_scales[TILE_ROWS], query_shifts[TILE_ROWS];
  XPU_SHARED Arrivals arrivals;
  XPU_SHARED Prepared prepared;
  XPU_SHARED Progress saved;
  const Attention p = ATTENTION;
  const Queries queries = {smem + STAGES * STAGE, query_scales, query_shifts};
  wait_for_tables(params.paging.reads_early);
#if BULK /* A split sequence's entry is otherwise asked for only when its number is known. */
  if (params.paging.few_tasks)
    asm volatile("prefetch.global.L1 [%0];" :: "l"(p.base[TABLE_STARTS]));
#endif
  init_arrivals(&arrivals);

  Progress progress = {xpu_group_id(0)};
  ROLLED for (;; progress.index += num_part_groups(&params)) {
    const Work work = work_at(&p, progress.index);
    const Task& task = work.task;
    progress.has_more = work.has_more;
    if (task.first_block < task.end_block) {
      Stages stages = stages_for(&p, &task, smem, &arrivals, progress.used_stages);
      progress.used_stages += task.end_block - task.first_block;
      if (!xpu_local_id(0)) saved = progress;
      decode(&p, task, &stages, queries, &prepared, starts_early(&params, progress.index));
      progress = saved;
    }
    if (!progress.has_more) break;
    /* The next task's copies overwrite what this one has read, and what `append` has stored. */
    fence_async_proxy();
    xpu_barrier();
  }
  if (!xpu_group_id(0)) wait_for_previous_grid();
}
