/* On Hopper, two stages as a ring. A task's blocks have their turns from an even number on. One
 * copy is on its way at a time, so one mbarrier serves both stages. With RESIDENT, the stages are
 * filled once, and there is nothing to wait for.
 */
enum { WAVES = GROUP / WAVE };
static_assert(RESIDENT || STAGES == 2, "");

struct Ring {
  Lines first;
  uint32_t arrival; /* the mbarrier */
  uint32_t wave;
#if PAGED
  Head head;          /* with only what finds its pages */
  uint32_t next_page; /* It is loaded ahead, so that no copy waits for it. */
#else
  Bytes blocks;
#endif
};

/* Like `uniform`, but the result arrives in a uniform register, which spares an ordinary one. */
XPU_FN uint32_t pinned(uint32_t x) { return __reduce_max_sync(~0u, x); }
XPU_FN uint64_t pinned(uint64_t x) {
  return (uint64_t)pinned((uint32_t)(x >> 32)) << 32 | pinned((uint32_t)x);
}

XPU_FN bool is_elected(void) {
  uint32_t is_leader;
  asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(is_leader));
  return is_leader;
}

/* One wave does this, and not the same in all groups, so that the schedulers share the work. A
 * block past the end arrives at once, which saves every wave a test before it waits. */
XPU_FN void copy_block(Ring* ring, const Attention* p, uint32_t block, uint32_t end_block,
                       uint32_t turn) {
  if (ring->wave != xpu_group_id(0) % WAVES) return;
  const bool is_past_end = block >= end_block;
#if PAGED
  Bytes from = page_address(p, ring->head, ring->next_page);
  ring->next_page = page_of(p, ring->head, block + 1);
#else
  Bytes from = ring->blocks + (uint64_t)block * BLOCK_BYTES;
#endif
  if (!is_elected()) return;
  mbarrier_arrive_expect_tx(ring->arrival, is_past_end ? 0 : BLOCK_BYTES);
  if (is_past_end) return;
  bulk_copy(ring->first + turn % 2 * STAGE, (const Words4*)from, STAGE, ring->arrival);
}

/* Starts to copy a block, once all waves have reached the one before it. */
XPU_FN void refill(Ring* ring, const Attention* p, uint32_t block, uint32_t end_block,
                   uint32_t turn) {
  if (RESIDENT) return;
  xpu_barrier();
  copy_block(ring, p, block, end_block, turn);
}

XPU_FN void acquire(const Ring* ring, uint32_t turn) {
  if (!RESIDENT) mbarrier_wait(ring->arrival, turn % 2);
}

/* With several bands, a head has many blocks, and a thread asks for two tokens before it waits. */
XPU_FN void quantize_head(Lines stages, const Attention* p, Head head) {
  const uint32_t count = num_resident_blocks(head);
  if (TILE_ROWS == BAND_ROWS) return quantize_into(stages, p, head, 0, count);
  const Piece anchor = load_anchor(p, head, own_piece());
  ROLLED for (uint32_t first = 0; first < count * BLOCK; first += 2 * TEAMS) {
    Piece keys[2], values[2];
    UNROLLED for (int i = 0; i < 2; i++) {
      keys[i] = load_key(p, head, first + own_token(i), own_piece());
      values[i] = load_value(p, head, first + own_token(i), own_piece());
    }
    UNROLLED for (int i = 0; i < 2; i++) {
      const uint32_t position = first + own_token(i);
      const Lines stage = stages + position / BLOCK * STAGE;
      const Token token = token_of(rotated_key(keys[i], anchor), values[i]);
      if (has_piece() && position < count * BLOCK)
        store_token({stage, stage + FIRST_VALUE, stage + FIRST_TERM}, token, position % BLOCK);
    }
  }
  publish_stores();
}

/* The whole group calls this. */
XPU_FN Ring start_ring(const Attention* p, const Task* task, Lines smem, uint64_t* arrival) {
  if (RESIDENT) quantize_head(smem, p, task->head);
  const Lines first = (Lines)__cvta_shared_to_generic(pinned(shared_address(smem)));
  Ring ring = {first, pinned(shared_address(arrival)), pinned(xpu_local_id(0) / WAVE)};
  if (RESIDENT) return ring;
#if PAGED
  ring.head.kv_head = pinned(task->head.kv_head);
  ring.head.table_start = pinned(task->head.table_start);
  ring.next_page = page_of(p, task->head, task->first_block);
#else
  ring.blocks = (Bytes)pinned((uint64_t)block_address(p, task->head, 0));
#endif
  if (!xpu_local_id(0)) {
    mbarrier_init(ring.arrival, 1);
    fence_barrier_init();
  }
  refill(&ring, p, task->first_block, task->end_block, 0);
  return ring;
}
