/* On Hopper, two stages as a ring with no barrier of the whole group. A task's blocks have their
 * turns from 0 on, and a wave releases each when it is done with it. With RESIDENT, the stages are
 * filled once, and there is nothing to wait for.
 *
 * The four waves take turns to start the copies. So each always fills the same stage, in the same
 * phase of its barriers, and none falls behind the others.
 */
enum { WAVES = GROUP / WAVE };
static_assert(RESIDENT || (STAGES == 2 && WAVES == 4), "");

struct RingBarriers { uint64_t full[2], empty[2]; };

struct Ring {
  Lines first;
  uint32_t barriers; /* in shared memory */
  uint32_t wave;
  uint32_t next_block; /* that this wave copies */
  uint32_t next_page;  /* It is loaded ahead, so that no copy waits for it. */
  Bytes next_address;  /* unless blocks are pages */
};

XPU_FN uint32_t full_barrier(const Ring* ring, uint32_t turn) {
  return ring->barriers + turn % 2 * 8;
}
XPU_FN uint32_t empty_barrier(const Ring* ring, uint32_t turn) {
  return full_barrier(ring, turn) + 16;
}

XPU_FN bool is_elected(void) {
  uint32_t is_leader;
  asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(is_leader));
  return is_leader;
}

/* Starts to copy this block, if the turn is this wave's. */
XPU_FN void refill(Ring* ring, const Attention* p, const Head& head, uint32_t block) {
  if (RESIDENT || block != ring->next_block) return;
  ring->next_block += WAVES;
#if PAGED
  Bytes from = page_address(p, head, ring->next_page);
  ring->next_page = page_of(p, head, ring->next_block);
#else
  Bytes from = ring->next_address;
  ring->next_address += WAVES * BLOCK_BYTES;
#endif
  mbarrier_wait(empty_barrier(ring, ring->wave), 1 - ring->wave / 2);
  if (!is_elected()) return;
  const uint32_t barrier = full_barrier(ring, ring->wave);
  mbarrier_arrive_expect_tx(barrier, BLOCK_BYTES);
  bulk_copy(ring->first + ring->wave % 2 * STAGE, (const Words4*)from, STAGE, barrier);
}

XPU_FN void acquire(const Ring* ring, uint32_t turn) {
  if (!RESIDENT) mbarrier_wait(full_barrier(ring, turn), turn / 2 % 2);
}

/* Every lane arrives, because compute-sanitizer lets none speak for another's reads. */
XPU_FN void release(const Ring* ring, uint32_t turn) {
  if (!RESIDENT) mbarrier_arrive(empty_barrier(ring, turn));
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
XPU_FN Ring start_ring(const Attention* p, const Task* task, Lines smem, RingBarriers* barriers) {
  if (RESIDENT) quantize_head(smem, p, task->head);
  const Lines first = (Lines)__cvta_shared_to_generic(uniform(shared_address(smem)));
  Ring ring = {first, uniform(shared_address(barriers)), uniform(xpu_local_id(0) / WAVE)};
  if (RESIDENT) return ring;
  ring.next_block = task->first_block + ring.wave;
#if PAGED
  ring.next_page = page_of(p, task->head, ring.next_block);
#else
  ring.next_address = block_address(p, task->head, ring.next_block);
#endif
  if (!xpu_local_id(0)) {
    UNROLLED for (int stage = 0; stage < 2; stage++) {
      mbarrier_init(full_barrier(&ring, stage), 1);
      mbarrier_init(empty_barrier(&ring, stage), GROUP);
    }
    fence_barrier_init();
  }
  xpu_barrier();
  refill(&ring, p, task->head, task->first_block);
  return ring;
}
