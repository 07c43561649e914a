/* A stable counting sort of `items` pairs by their EXPERT_IDS. It fills `limit` BLOCKS, of up to
 * `length` rows each.
 *
 * On a GPU each expert has a group, which counts the pairs of all experts for itself. So one launch
 * does it all, and no group waits for another. A CPU sorts on one core.
 */
#include "experts/group.h"

typedef XPU_GLOBAL uint32_t* Words;
typedef struct { uint32_t row, block; } Start; /* of an expert */

XPU_FN uint32_t expert_of(Bytes ids, uint32_t pair) {
  return min_u32(((Words)ids)[pair], EXPERTS - 1);
}

XPU_FN void place(Bytes tokens, Bytes rows, uint32_t pair, uint32_t row) {
  ((Words)tokens)[row] = pair / TOP_K;
  ((Words)rows)[pair] = row;
}

XPU_FN void put_block(Bytes blocks, uint32_t index, uint32_t expert, uint32_t start, uint32_t end) {
  ((Words)blocks)[3 * index] = expert;
  ((Words)blocks)[3 * index + 1] = start;
  ((Words)blocks)[3 * index + 2] = end;
}

/* Gives the start of the next expert. The height is a power of two, which saves a division. */
XPU_FN Start after(Start start, uint32_t pairs, uint32_t height) {
  const uint32_t blocks = (pairs + height - 1) >> (31 - xpu_impl_leading_zeros(height));
  const Start next = {start.row + pairs, start.block + blocks};
  return next;
}

/* The last expert also clears the blocks that are left over. */
XPU_FN void list_blocks(Bytes blocks, const Sizes* sizes, uint32_t expert, Start start,
                        Start next) {
  SHARED_OUT(i, next.block - start.block) {
    const uint32_t top = start.row + i * sizes->length;
    put_block(blocks, start.block + i, expert, top, min_u32(top + sizes->length, next.row));
  }
  if (expert == EXPERTS - 1)
    SHARED_OUT(i, sizes->limit - next.block) put_block(blocks, next.block + i, 0, 0, 0);
}

#if CPU
KERNEL(const Sizes sizes) {
  uint32_t counts[EXPERTS] = {};
  uint32_t next_rows[EXPERTS];
  for (uint32_t pair = 0; pair < sizes.items; pair++)
    counts[expert_of(POINTER(EXPERT_IDS), pair)]++;
  Start start = {0, 0};
  for (uint32_t expert = 0; expert < EXPERTS; expert++) {
    const Start next = after(start, counts[expert], sizes.length);
    list_blocks(POINTER(BLOCKS), &sizes, expert, start, next);
    next_rows[expert] = start.row;
    start = next;
  }
  for (uint32_t pair = 0; pair < sizes.items; pair++)
    place(POINTER(TOKENS), POINTER(ROWS), pair, next_rows[expert_of(POINTER(EXPERT_IDS), pair)]++);
}

#else
/* The experts of WIDTH pairs. A warp's lanes read different lines, so wide loads save L1's time. */
XPU_FN void load_experts(uint32_t* experts, Bytes ids, uint32_t first) {
#if WIDTH == 4
  const Words4 words = *(XPU_GLOBAL Words4*)((Words)ids + first);
  experts[0] = min_u32(words.x, EXPERTS - 1), experts[1] = min_u32(words.y, EXPERTS - 1);
  experts[2] = min_u32(words.z, EXPERTS - 1), experts[3] = min_u32(words.w, EXPERTS - 1);
#else
  experts[0] = expert_of(ids, first);
#endif
}

/* Each thread takes a run of neighbouring pairs, and places them after those of earlier threads. */
KERNEL(const Sizes sizes) {
  XPU_SHARED uint32_t counts[EXPERTS];
  XPU_SHARED uint32_t matches[GROUP];
  const uint32_t expert = xpu_group_id(0);
  /* Runs of an odd number of loads start in different banks. */
  const uint32_t run = (cdiv(sizes.items, GROUP * WIDTH) | 1) * WIDTH;
  const uint32_t first = own_thread() * run;
  const uint32_t end = min_u32(first + run, sizes.items);
  SHARED_OUT(i, EXPERTS) counts[i] = 0;
  xpu_barrier();
  wait_for_previous_grid();

  uint32_t own_matches = 0, ids[WIDTH];
  _Pragma("unroll 4") for (uint32_t pair = first; pair < end; pair += WIDTH) {
    load_experts(ids, POINTER(EXPERT_IDS), pair);
    UNROLLED for (int i = 0; i < WIDTH; i++) {
      if (ids[i] <= expert) xpu_atomic_add_u32(&counts[ids[i]], 1);
      own_matches += ids[i] == expert;
    }
  }
  matches[own_thread()] = own_matches;
  xpu_barrier();

  /* A group without pairs runs this loop too, since PoCL crashes on it inside a branch. */
  Start start = {0, 0};
  _Pragma("unroll 8") for (uint32_t i = 0; i < expert; i++)
    start = after(start, counts[i], sizes.length);
  list_blocks(POINTER(BLOCKS), &sizes, expert, start, after(start, counts[expert], sizes.length));
  if (!own_matches) return;
  uint32_t row = start.row;
  _Pragma("unroll 8") for (uint32_t i = 0; i < own_thread(); i++) row += matches[i];
  _Pragma("unroll 4") for (uint32_t pair = first; pair < end; pair += WIDTH) {
    load_experts(ids, POINTER(EXPERT_IDS), pair);
    UNROLLED for (int i = 0; i < WIDTH; i++) {
      if (ids[i] == expert) place(POINTER(TOKENS), POINTER(ROWS), pair + i, row++);
    }
  }
}
#endif
