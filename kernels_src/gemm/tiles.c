/* A gemm in tiles of TILE_M by TILE_N, on tensor cores if MMA, and else on the int8 dot.
 *
 * 256 threads bring 64 bytes of each line (row or column) into shared memory at a time, and the next
 * ones are on their way while these are multiplied. Lines are aligned to 16 bytes, and padded to a
 * multiple of that.
 */
#include "gemm/gemm.h"

#define CHUNKS 4 /* of 16 bytes, in a line's step */
#define LINES (TILE_M + TILE_N)
#define FETCHES ((LINES * CHUNKS + GROUP - 1) / GROUP)
#define SLAB_ROWS 32

typedef XPU_SHARED_PTR Words4* Chunks;

#include "gemm/slab.h"
#if MMA
#include "gemm/mma_tile.h"
#else
#include "gemm/dot4_tile.h"
#endif

/* A thread fetches one chunk of every 64th line. */
typedef struct { Bytes line[FETCHES]; } Sources;

XPU_FN uint32_t line_of(int fetch) { return (fetch * GROUP + xpu_local_id(0)) / CHUNKS; }
XPU_FN uint32_t slot_of(int fetch) { return line_of(fetch) * PITCH + xpu_local_id(0) % CHUNKS; }
XPU_FN int has_line(int fetch) { return (fetch + 1) * GROUP <= LINES * CHUNKS || line_of(fetch) < LINES; }
XPU_FN uint32_t offset_of(uint32_t step) { return 16 * (step * CHUNKS + xpu_local_id(0) % CHUNKS); }

#if MMA && __CUDA_ARCH__ >= 800
#define STAGES 3

/* Start to copy a step, with zeros past the depth. */
XPU_FN void start_copy(Chunks stages, const Sources* from, uint32_t step, uint32_t depth) {
  uint32_t inside = offset_of(step) < depth;
  UNROLLED for (int f = 0; f < FETCHES; f++) {
    uint32_t to = __cvta_generic_to_shared(stages + step % STAGES * LINES * PITCH + slot_of(f));
    if (has_line(f))
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                   :: "r"(to), "l"(from->line[f] + inside * offset_of(step)), "r"(16 * inside) : "memory");
  }
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int pending> XPU_FN void await_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory");
}

XPU_FN void multiply(Sums* sums, Chunks stages, const Sources* from, uint32_t depth) {
  UNROLLED for (int step = 0; step < STAGES - 1; step++) start_copy(stages, from, step, depth);
  for (uint32_t step = 0; step < cdiv(depth, 16 * CHUNKS); step++) {
    await_copies<STAGES - 2>();
    xpu_barrier();
    start_copy(stages, from, step + STAGES - 1, depth);
    Chunks stage = stages + step % STAGES * LINES * PITCH;
    accumulate(sums, stage, stage + TILE_M * PITCH);
  }
  await_copies<0>();
}

#else
#define STAGES 1 /* and a second one in registers */

/* Member by member: AMD's compiler keeps a struct that is copied whole in scratch memory. */
XPU_FN void fetch(Words4* held, const Sources* from, uint32_t step, uint32_t depth) {
  UNROLLED for (int f = 0; f < FETCHES; f++) {
    held[f].x = held[f].y = held[f].z = held[f].w = 0;
    if (has_line(f) && offset_of(step) < depth) {
      const Words4 chunk = *(XPU_GLOBAL Words4*)(from->line[f] + offset_of(step));
      held[f].x = chunk.x, held[f].y = chunk.y, held[f].z = chunk.z, held[f].w = chunk.w;
    }
  }
}

XPU_FN void multiply(Sums* sums, Chunks stage, const Sources* from, uint32_t depth) {
  Words4 held[FETCHES];
  fetch(held, from, 0, depth);
  for (uint32_t step = 0; step < cdiv(depth, 16 * CHUNKS); step++) {
    xpu_barrier();
    UNROLLED for (int f = 0; f < FETCHES; f++) {
      const Words4 chunk = {held[f].x, held[f].y, held[f].z, held[f].w};
      if (has_line(f)) stage[slot_of(f)] = chunk;
    }
    xpu_barrier();
    fetch(held, from, step + 1, depth);
    accumulate(sums, stage, stage + TILE_M * PITCH);
  }
}
#endif

#define STAGE_CHUNKS (STAGES * LINES * PITCH)
#define SLAB_CHUNKS (SLAB_ROWS * SLAB_PITCH / 4)

KERNEL(const Params params) {
  XPU_SHARED Words4 room[STAGE_CHUNKS > SLAB_CHUNKS ? STAGE_CHUNKS : SLAB_CHUNKS];
  const Gemm p = GEMM;
  Spot corner = tile_at(&params, TILE_M, TILE_N, xpu_group_id(0));
  Sources from;
  UNROLLED for (int f = 0; f < FETCHES; f++)
    from.line[f] = line_of(f) < TILE_M
                       ? row_address(&p, A, corner.batch, corner.row + line_of(f))
                       : column_address(&p, B, corner.batch, corner.column + line_of(f) - TILE_M);
  Sums sums = {0};
  multiply(&sums, room, &from, params.k);

  UNROLLED for (int which = 0; which < TILE_M / SLAB_ROWS; which++, corner.row += SLAB_ROWS) {
    xpu_barrier();
    spill(&sums, which, (XPU_SHARED_PTR uint32_t*)room);
    xpu_barrier();
    finish_slab(&p, corner, (XPU_SHARED_PTR uint32_t*)room, SLAB_ROWS);
  }
}
