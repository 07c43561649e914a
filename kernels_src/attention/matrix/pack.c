/* A group quantizes a block of keys and values. The values are transposed in shared memory. */
#define WRITES_VALUES 1
#include "attention/attention.h"
#include "attention/matrix/layout.h"
#include "attention/matrix/quantize.h"

XPU_FN void pack_block(Lines values, const Attention* p, PackTask task) {
  const Head head = task.head;
  if (!has_new_tokens(head, task.block)) return;
  const uint32_t self = xpu_local_id(0);
  const Lines block = (Lines)block_address(p, head, task.block);
  const uint32_t first = task.block * BLOCK;
  if (HEAD_DIM <= 128) { /* The compiler spreads the loads out. Longer heads lose by this. */
    prefetch_tokens(K_TYPE, [&](uint32_t i) { return token_address(p, K, head, first + i); });
    prefetch_tokens(V_TYPE, [&](uint32_t i) { return token_address(p, V, head, first + i); });
  }
  const Piece anchor = load_anchor(p, head, own_piece());
  if (stores_anchor(head, task.block) && self < PIECES)
    store_anchor(anchor_address(p, head, task.block), self, anchor);
  if (first < head.begin) { /* It has earlier tokens. */
    for (uint32_t i = self; i < 4 * HEAD_DIM; i += GROUP)
      values[value_line(i)] = block[FIRST_VALUE + i];
    xpu_barrier();
  }
  quantize_blocks({block, values, block + 8 * HEAD_DIM}, 0, p, head, anchor, task.block, 1);
  xpu_barrier();
  for (uint32_t i = self; i < 4 * HEAD_DIM; i += GROUP)
    block[FIRST_VALUE + i] = values[value_line(i)];
}

KERNEL(const Params params) {
  XPU_SHARED Words4 values[VALUE_CHUNKS];
  const Attention p = ATTENTION;
  wait_for_previous_grid();
#if PAGED
  const uint32_t num_tasks = num_pack_tasks(&p);
  ROLLED for (uint32_t index = xpu_group_id(0); index < num_tasks; index += xpu_num_groups(0)) {
    pack_block(values, &p, pack_task_at(&p, index));
    xpu_barrier();
  }
#else
  pack_block(values, &p, pack_task_at(&p, params.first_task + xpu_group_id(0)));
#endif
}
