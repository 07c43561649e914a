/* On Hopper, a cluster of up to 8 groups runs at once, and each group can write to the others'
 * shared memory.
 *
 * To merge, each group sends its value to every group, and waits at an mbarrier that counts the
 * bytes which it receives. So no group ends while a value is on its way to it. barrier.cluster
 * would do that too, but it waits for all of the groups' stores.
 */
XPU_FN uint32_t cluster_rank(void) { return xpu_group_id(0) % CLUSTER; }

#if CLUSTER > 1
#include "gemm/hopper/pipeline.h"
#if STAYS_PACKED
#define CLUSTER_BOUNDS XPU_KERNEL __launch_bounds__(GROUP, 3)
#elif CHUNKS == 2 /* Few rows have such teams. As in latency.h, all their loads start at once. */
#define CLUSTER_BOUNDS XPU_KERNEL __launch_bounds__(GROUP, 1)
#else
#define CLUSTER_BOUNDS XPU_IMPL_SIZED_KERNEL(GROUP)
#endif
#define KERNEL_OF_CLUSTERS(params) CLUSTER_BOUNDS __cluster_dims__(CLUSTER) NAME(PARAMETERS(params))

/* A mailbox has a slot for each group's value. Merges alternate between two, since no group can be
 * more than one merge ahead of another. */
__shared__ struct {
  uint64_t barrier;
  uint32_t value[8];
} mailboxes[2];

XPU_FN void enter_cluster(void) {
  if (xpu_local_id(0) == 0) {
    UNROLLED for (auto& box : mailboxes) mbarrier_init(shared_address(&box.barrier), 1);
    fence_barrier_init();
  }
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

/* Waits until every group has set up its mailboxes. */
XPU_FN void wait_for_cluster(void) { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/* Like team_merge, for one value from each group. `merge_index` counts the calls. A barrier of the
 * group must come between two of them. */
XPU_FN uint32_t cluster_merge(int op, uint32_t merge_index, uint32_t value) {
  const uint32_t tid = xpu_local_id(0);
  auto& box = mailboxes[merge_index % 2];
  const uint32_t barrier = shared_address(&box.barrier);
  if (merge_index == 0) wait_for_cluster();
  if (tid < CLUSTER) {
    const uint32_t slot = shared_address(&box.value[cluster_rank()]);
    asm volatile(
        "{ .reg .b32 to, barrier;\n"
        "mapa.shared::cluster.u32 to, %0, %2;\n"
        "mapa.shared::cluster.u32 barrier, %1, %2;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %3, [barrier]; }"
        :: "r"(slot), "r"(barrier), "r"(tid), "r"(value) : "memory");
  }
  if (tid == 0) mbarrier_arrive_expect_tx(barrier, 4 * CLUSTER);
  mbarrier_wait(barrier, merge_index / 2 % 2);
  uint32_t values[CLUSTER];
  UNROLLED for (int rank = 0; rank < CLUSTER; rank++) values[rank] = box.value[rank];
  MERGE_IN_PAIRS(op, values, CLUSTER);
  return values[0];
}

XPU_FN void leave_cluster(uint32_t merges) {
  if (merges == 0) wait_for_cluster();
}
#else
#define KERNEL_OF_CLUSTERS KERNEL
XPU_FN void enter_cluster(void) {}
XPU_FN uint32_t cluster_merge(int op, uint32_t merge_index, uint32_t value) { return value; }
XPU_FN void leave_cluster(uint32_t merges) {}
#endif
