/* How blocks reach shared memory. With several STAGES, the next ones are on their way meanwhile.
 * With RESIDENT, there is a stage for each block, and all are quantized at the start. */
#if BULK
#include "gemm/hopper/pipeline.h"
#endif

#define PIPELINED (STAGES > 1 && !RESIDENT)
enum { STAGE = FIRST_TERM + 3 * 16 }; /* chunks */
/* A decode may have only a few blocks, so it starts with a copy into every stage. */
#define FILLS_ALL (DECODES && BULK)

/* On Hopper, each stage has an mbarrier at which its copy arrives. */
struct Arrivals { uint64_t at[STAGES]; };

struct Stages {
  Lines first;
  Arrivals* arrivals;
  uint32_t used;      /* blocks that the group's earlier tasks have passed through them */
  Bytes blocks;       /* the head's first one, unless they are pages */
  uint32_t next_page; /* On Hopper it is loaded a block ahead, so that no copy waits for it. */
};

/* Tells the compiler that a whole wave has this value, and keeps it from finding it again. */
XPU_FN uint32_t uniform(uint32_t x) {
#if TILE == MMA
  return __shfl_sync(~0u, x, 0);
#else
  return x;
#endif
}

/* Orders this thread's stores to shared memory before what wgmma and bulk copies do there. */
XPU_FN void fence_async_proxy(void) {
#if BULK
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

/* Shows what was stored to the whole group, and to wgmma. */
XPU_FN void publish_stores(void) {
  if (HOPPER) fence_async_proxy();
  xpu_barrier();
}

/* Once for each group. */
XPU_FN void init_arrivals(Arrivals* arrivals) {
#if BULK && !FUSED
  if (!xpu_local_id(0)) {
    UNROLLED for (uint64_t& barrier : arrivals->at) mbarrier_init(shared_address(&barrier), 1);
    fence_barrier_init();
  }
  xpu_barrier(); /* ptxas may let the whole warp initialize them, and racecheck then sees a race. */
#endif
}

XPU_FN Stages stages_for(const Attention* p, const Task* task, Lines smem, Arrivals* arrivals,
                         uint32_t used) {
#if PAGED
  return {smem, arrivals, used, nullptr, page_of(p, task->head, task->first_block)};
#else
  return {smem, arrivals, used, block_address(p, task->head, 0), 0};
#endif
}

/* How many blocks have passed through the stages before this one. */
XPU_FN uint32_t turn_number(const Stages* stages, const Task* task, uint32_t block) {
  return stages->used + block - task->first_block;
}

#if BULK
XPU_FN void bulk_copy(Lines to, const Words4* from, uint32_t chunks, uint32_t barrier) {
#define BULK_COPY "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
#define BULK_OPERANDS "r"(shared_address(to)), "l"(from), "r"(16 * chunks), "r"(barrier)
  if (STREAMS) {
    asm volatile(BULK_COPY ".L2::cache_hint [%0], [%1], %2, [%3], %4;"
                 :: BULK_OPERANDS, "l"(evict_first()) : "memory");
  } else {
    asm volatile(BULK_COPY " [%0], [%1], %2, [%3];" :: BULK_OPERANDS : "memory");
  }
}

/* The codes of a block's first `slots`, a multiple of 16, and all its terms. The stage's other
 * codes stay as they were, and get a weight of 0. */
XPU_FN void copy_first_slots(Lines to, const Words4* from, uint32_t slots, uint32_t barrier) {
  enum { TERM_CHUNKS = STAGE - FIRST_TERM };
  mbarrier_arrive_expect_tx(barrier, 16 * (2 * PIECES * slots + TERM_CHUNKS));
  ROLLED for (uint32_t first = 0; first < FIRST_VALUE; first += KEY_PITCH)
    bulk_copy(to + first, from + first, slots, barrier);
  bulk_copy(to + FIRST_VALUE, from + FIRST_VALUE, PIECES * slots, barrier);
  bulk_copy(to + FIRST_TERM, from + FIRST_TERM, TERM_CHUNKS, barrier);
}
#endif

/* It is called for each of a task's blocks in order, and for a few past the last. */
XPU_FN void start_copy(Stages* stages, const Attention* p, const Task* task, uint32_t block) {
  const uint32_t self = xpu_local_id(0) % GROUP, stage = turn_number(stages, task, block) % STAGES;
  if (BULK && (self || block >= task->end_block)) return; /* One thread starts the whole copy. */
#if PAGED && BULK
  const Words4* from = (const Words4*)page_address(p, task->head, stages->next_page);
  stages->next_page = page_of(p, task->head, block + 1);
#elif PAGED
  const Words4* from = (const Words4*)block_address(p, task->head, block);
#else
  const Words4* from = (const Words4*)(stages->blocks + (uint64_t)block * BLOCK_BYTES);
#endif
  Lines to = stages->first + stage * STAGE;
#if BULK
  const uint32_t barrier = shared_address(stages->arrivals->at + stage);
  const uint32_t slots = cdiv(task->head.end - block * BLOCK, 16) * 16;
  if (DECODES && slots < BLOCK) {
    copy_first_slots(to, from, slots, barrier);
  } else {
    mbarrier_arrive_expect_tx(barrier, BLOCK_BYTES);
    bulk_copy(to, from, STAGE, barrier);
  }
#else
  UNROLLED for (uint32_t i = 0; i < STAGE; i += GROUP) {
    if (block >= task->end_block || i + self >= STAGE) break;
#if PIPELINED
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;"
                 :: "r"((uint32_t)__cvta_generic_to_shared(to + self + i)), "l"(from + self + i)
                 : "memory");
#else
    const Words4& chunk = from[self + i];
    to[self + i] = {chunk.x, chunk.y, chunk.z, chunk.w};
#endif
  }
#if PIPELINED
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
#endif
}

XPU_FN void quantize_into(Lines stage, const Attention* p, Head head, uint32_t first_block,
                          uint32_t count) {
  const BlockParts parts = {stage, stage + FIRST_VALUE, stage + FIRST_TERM};
  quantize_blocks(parts, STAGE, p, head, load_anchor(p, head, own_piece()), first_block, count);
}

/* With RESIDENT, the stages that a head fills. */
XPU_FN uint32_t num_resident_blocks(Head head) {
  return STAGES > 1 ? max_u32(cdiv(head.end, BLOCK), 1) : 1;
}

/* Before a task's first block. */
XPU_FN void fill_stages(Stages* stages, const Attention* p, const Task* task) {
  if (RESIDENT) quantize_into(stages->first, p, task->head, 0, num_resident_blocks(task->head));
#if FILLS_ALL
  if (xpu_local_id(0)) return;
  const uint32_t end = min_u32(task->first_block + STAGES, task->end_block);
  ROLLED for (uint32_t block = task->first_block; block < end; block++)
    start_copy(stages, p, task, block);
#else
  UNROLLED for (int ahead = 0; PIPELINED && ahead < STAGES - 1; ahead++)
    start_copy(stages, p, task, task->first_block + ahead);
#endif
}

/* Waits for a block. The stage of the block before it is given to a later one. */
XPU_FN Lines fetch(Stages* stages, const Attention* p, const Task* task, uint32_t block) {
  const uint32_t turn = turn_number(stages, task, block), stage = turn % STAGES;
  const Lines lines = stages->first + stage * STAGE;
  if (RESIDENT) return lines;
#if PIPELINED && !BULK
  asm volatile("cp.async.wait_group %0;" :: "n"(STAGES - 2) : "memory");
#endif
  xpu_barrier();
#if FUSED
  quantize_into(lines, p, task->head, block, 1);
  publish_stores();
#else
  if (!FILLS_ALL || block != task->first_block) start_copy(stages, p, task, block + STAGES - 1);
#if BULK
  mbarrier_wait(shared_address(stages->arrivals->at + stage), turn / STAGES % 2);
#elif STAGES == 1
  xpu_barrier();
#endif
#endif
  return lines;
}
