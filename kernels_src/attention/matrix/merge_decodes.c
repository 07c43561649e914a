/* The kernel after decode.c. It merges the rows of the sequences that were split. A row of single
 * blocks takes a whole group. A row of runs takes one wave, since a batch may have thousands.
 */
#include "attention/attention.h"
#include "attention/matrix/decode_splits.h"
#include "attention/matrix/merge_blocks.h"
#ifdef XPU_IMPL_CUDA
#define ROW_THREADS 32
#else
#define ROW_THREADS 64 /* the widest wave */
#endif
#include "attention/merge_runs.h"

KERNEL(const Params params) {
  XPU_SHARED MergeScratch scratch;
  const Attention p = ATTENTION;
  const uint32_t seq_rows = params.num_kv_heads * MAX_ROWS, num_groups = xpu_num_groups(0);
  wait_for_tables(params.paging.reads_early);
  const Splits splits = count_splits(&p, workload_of(&p));
  const bool has_blocks = splits.workload.split == 1;
  const uint32_t wave = has_blocks ? 0 : xpu_local_id(0) / ROW_THREADS;
  const uint32_t first = wave * num_groups + xpu_group_id(0);
  const uint32_t step = has_blocks ? num_groups : GROUP / ROW_THREADS * num_groups;
  ROLLED for (uint32_t index = first; index < splits.ranks.total * seq_rows; index += step) {
    const uint32_t rank = index / seq_rows, row = index % MAX_ROWS;
    const auto has_rank = [&](Split each) { return each.rank == rank; };
    const Split split = find_split(&p, splits, has_rank);
    if (!is_granted(&params, split)) break; /* Nor is any later one. */
    const Head head = split_head(&p, splits, split, index % seq_rows / MAX_ROWS);
    if (DECODES > 1 && row >= num_rows(&params, head)) continue;
    wait_for_previous_grid();
    if (has_blocks) merge_blocks(&scratch, &p, head, row);
    else merge_runs(&p, head, row);
  }
  if (!xpu_group_id(0)) wait_for_previous_grid();
}
