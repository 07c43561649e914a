/* The epilogue of many_rows.c, in which a tile's results are stored during the next tile.
 *
 * A warp has 16 rows, which are cut into strips of 32 columns. A strip's scores go through a slot
 * of shared memory, from which the warp stores them in pieces of four rows. With GATE, a strip has
 * the scores of two factors, and takes two slots.
 *
 * When a tile is done, its strips wait in the warp's SLOTS and in spare registers, and a stage of
 * the next tile stores one piece. Only those that find no room are stored directly, as are all of a
 * block's last tile. The activation and the residual come in as a piece is stored.
 */
#ifdef GATE
#include "ops/activations.h"
enum { FACTORS = 2 };
#else
enum { FACTORS = 1 };
#endif

enum { STRIP = 32, PIECES = 4 }; /* a strip's columns and pieces */
enum { TILE_COLUMNS = TILE_N / FACTORS }; /* of the result */
enum { STRIPS = (TILE_COLUMNS + STRIP - 1) / STRIP };
enum { SLOT_STRIPS = SLOTS / FACTORS };
/* Sums and waiting scores may take 192 registers. A short last strip takes fewer than a whole. */
enum { MAX_HELD = (192 - TILE_N + STRIPS * FACTORS * STRIP / 2) / (FACTORS * STRIP / 2) };
enum { HELD_STRIPS = STRIPS - SLOT_STRIPS < MAX_HELD ? STRIPS - SLOT_STRIPS : MAX_HELD };
enum { DIRECT_STRIPS = STRIPS - SLOT_STRIPS - HELD_STRIPS };
enum { AHEAD = 4 }; /* strips of the residual that are in flight for direct stores */
static_assert(SLOT_STRIPS > 0 && SLOT_STRIPS <= STRIPS && DIRECT_STRIPS <= AHEAD, "no such kernel");
static_assert(!HAS_OTHER || TILE_COLUMNS % STRIP == 0, "the residual is loaded in whole strips");

/* TMA is slow to fill in zeros past an edge: a tile that is half empty takes up to half as long
 * again. So the last tiles step back to end at the edges, and store only what is their own. */
struct Place {
  uint32_t row, column; /* where a tile starts, or a warp's part of it */
  uint32_t first_own_row, first_own_column;
};

/* Slots */

struct alignas(128) Slot { float4 chunks[16][8]; };

/* The XOR keeps the four rows that half a warp writes on different banks. */
XPU_FN float4* chunk_in(Slot& slot, uint32_t row, uint32_t chunk) {
  return &slot.chunks[row][chunk ^ row % 4 * 2];
}

/* In wgmma's layout, lane l has the rows l / 4 and l / 4 + 8, and of each octet of 8 columns, the
 * pair from 2 * (l % 4). */
struct Scores {
  const uint32_t (&sums)[TILE_N / 2];
  const float2* column_scales; /* They start at this lane's first pair. */
  float row_scales[2];
};

struct StripScores { float2 pairs[FACTORS][STRIP / 8][2]; };

XPU_FN StripScores scores_of(const Gemm* gemm, const Scores& scores, int strip) {
  const auto scaled = [&](uint32_t sum, float of_row, float of_column) {
    return xpu_impl_float(score(gemm, sum, {xpu_impl_bits(of_row)}, {xpu_impl_bits(of_column)}));
  };
  StripScores result = {};
  UNROLLED for (int i = 0; i < FACTORS * STRIP / 8; i++) {
    const int factor = i / 4, column = strip * STRIP + i % 4 * 8;
    if (column >= TILE_COLUMNS) continue;
    const int octet = (factor * TILE_COLUMNS + column) / 8;
    const float2 of_columns = scores.column_scales[4 * octet];
    UNROLLED for (int half = 0; half < 2; half++) {
      const uint32_t* sums = &scores.sums[4 * octet + 2 * half];
      result.pairs[factor][i % 4][half] = {scaled(sums[0], scores.row_scales[half], of_columns.x),
                                           scaled(sums[1], scores.row_scales[half], of_columns.y)};
    }
  }
  return result;
}

XPU_FN void fill_slots(Slot* slots, const StripScores& strip) {
  const uint32_t lane = xpu_local_id(0) % 32;
  /* The same XOR steps from one octet to the next, since a slot's rows are aligned. */
  const uint32_t first = shared_address(chunk_in(slots[0], lane / 4, 0)) + lane % 4 * 8;
  UNROLLED for (int i = 0; i < FACTORS * STRIP / 8; i++) {
    uint8_t* to = (uint8_t*)__cvta_shared_to_generic(first ^ i % 4 * 32) + i / 4 * sizeof(Slot);
    UNROLLED for (int half = 0; half < 2; half++)
      *(float2*)(to + half * sizeof(Slot) / 2) = strip.pairs[i / 4][i % 4][half];
  }
}

/* Pieces, which are numbered through the tile. Eight lanes take a row, with 16 bytes each. */

XPU_FN Coord chunk_of(Place place, uint32_t piece) {
  const uint32_t lane = xpu_local_id(0) % 32;
  return {0, place.row + lane / 8 + piece % PIECES * 4,
          place.column + lane % 8 * 4 + piece / PIECES * STRIP};
}

XPU_FN uint32_t is_own(Place place, Coord at) {
  const bool is_in_tile = TILE_COLUMNS % STRIP == 0 || at.column < place.column + TILE_COLUMNS;
  return is_in_tile & (at.row >= place.first_own_row) & (at.column >= place.first_own_column);
}

XPU_FN float* float_at(const Gemm* gemm, int operand, Coord at) {
  const uint32_t row_stride = gemm->params->strides[operand].m;
  return (float*)(gemm->base[operand] + (uint64_t)at.row * row_stride) + at.column;
}

/* The residual may be the result's own memory, so the lane that stores a chunk also loads it. */
XPU_FN float4 load_residual(const Gemm* gemm, Place place, uint32_t piece) {
  float4 chunk = {};
  if (HAS_OTHER) {
    asm volatile("ld.global.L1::no_allocate.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(chunk.x), "=f"(chunk.y), "=f"(chunk.z), "=f"(chunk.w)
                 : "l"(float_at(gemm, OTHER, chunk_of(place, piece))));
  }
  return chunk;
}

XPU_FN float result_of(float first, float second, float residual) {
#ifdef GATE
  return GATE(first) * second; /* Only the quantizer reads it, to which all NaNs are alike. */
#else
  return xpu_impl_quiet(HAS_OTHER ? first + residual : first);
#endif
}

XPU_FN void store_piece(const Gemm* gemm, Place place, uint32_t piece, Slot* slots,
                        float4 residual) {
  const uint32_t lane = xpu_local_id(0) % 32;
  const uint32_t offset = piece % PIECES * 4 * 8;
  const float4 first = chunk_in(slots[0], lane / 8, lane % 8)[offset];
  const float4 second = chunk_in(slots[FACTORS - 1], lane / 8, lane % 8)[offset];
  const float4 chunk = {
      result_of(first.x, second.x, residual.x), result_of(first.y, second.y, residual.y),
      result_of(first.z, second.z, residual.z), result_of(first.w, second.w, residual.w)};
  /* With a branch here, the compiler would keep the main loop's state out of uniform registers. */
  const Coord at = chunk_of(place, piece);
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; @p st.global.v4.f32 [%5], {%0, %1, %2, %3}; }"
               :: "f"(chunk.x), "f"(chunk.y), "f"(chunk.z), "f"(chunk.w), "r"(is_own(place, at)),
                  "l"(float_at(gemm, OUT, at)));
}

/* Brings a strip of the residual into L2. */
XPU_FN void prefetch_strip(const Gemm* gemm, Place place, uint32_t strip) {
  const uint32_t lane = xpu_local_id(0) % 32;
  const Coord at = {0, place.row + lane / 2, place.column + strip * STRIP + lane % 2 * 16};
  if (HAS_OTHER && strip < STRIPS) prefetch_l2(float_at(gemm, OTHER, at));
}

/* What the end of a tile needs is asked for shortly before, or a and b would push it out of L2
 * again. A strip in every other stage leaves them enough of the memory's speed. */
XPU_FN void prefetch_residual(const Gemm* gemm, Place place, bool is_last, uint32_t stages_left) {
  const uint32_t count = is_last ? STRIPS : DIRECT_STRIPS + 1;
  if (HAS_OTHER && stages_left % 2 && stages_left / 2 - 1 < count)
    prefetch_strip(gemm, place, count - stages_left / 2);
}

/* Direct stores */

struct Residuals { float4 chunks[AHEAD][PIECES]; };

XPU_FN void load_strip(const Gemm* gemm, Place place, Residuals& residuals, int strip) {
  UNROLLED for (int i = 0; i < PIECES; i++)
    residuals.chunks[strip % AHEAD][i] = load_residual(gemm, place, strip * PIECES + i);
}

XPU_FN Residuals first_residuals(const Gemm* gemm, Place place, bool is_last) {
  Residuals residuals = {};
  UNROLLED for (int strip = 0; strip < AHEAD && strip < STRIPS; strip++) {
    if (strip < DIRECT_STRIPS || is_last) load_strip(gemm, place, residuals, strip);
  }
  return residuals;
}

template <int first, int end>
XPU_FN void store_strips(const Gemm* gemm, Place place, const Scores& scores, Residuals& residuals,
                         Slot* slots, bool is_last) {
  UNROLLED for (int strip = first; strip < end; strip++) {
    const StripScores own = scores_of(gemm, scores, strip);
    __syncwarp();
    fill_slots(slots, own);
    __syncwarp();
    UNROLLED for (int i = 0; i < PIECES; i++)
      store_piece(gemm, place, strip * PIECES + i, slots, residuals.chunks[strip % AHEAD][i]);
    if (is_last && strip + AHEAD < STRIPS) load_strip(gemm, place, residuals, strip + AHEAD);
  }
}

/* Stores during the next tile */

struct Waiting {
  Place place;
  uint32_t pieces; /* These are the tile's last. */
  float4 residual; /* of the first of them */
  StripScores held[HELD_STRIPS ? HELD_STRIPS : 1];
};

XPU_FN void keep_waiting(const Gemm* gemm, Waiting& waiting, Place place, const Scores& scores,
                         Slot* slots) {
  waiting.place = place;
  waiting.pieces = (STRIPS - DIRECT_STRIPS) * PIECES;
  waiting.residual = load_residual(gemm, place, DIRECT_STRIPS * PIECES);
  UNROLLED for (int i = 0; i < HELD_STRIPS; i++)
    waiting.held[i] = scores_of(gemm, scores, STRIPS - HELD_STRIPS + i);
  __syncwarp();
  UNROLLED for (int i = 0; i < SLOT_STRIPS; i++)
    fill_slots(slots + i * FACTORS, scores_of(gemm, scores, DIRECT_STRIPS + i));
  __syncwarp();
}

XPU_FN void store_waiting_piece(const Gemm* gemm, Waiting& waiting, Slot* slots) {
  const uint32_t piece = STRIPS * PIECES - waiting.pieces--;
  const uint32_t strip = piece / PIECES;
  if (strip < STRIPS - HELD_STRIPS) slots += (strip - DIRECT_STRIPS) * FACTORS;
  if (piece % PIECES == 0) {
    prefetch_strip(gemm, waiting.place, strip + 1);
    __syncwarp();
    /* Registers cannot be indexed at run time, so each strip has its own copy of this code. */
    UNROLLED for (int i = 0; i < HELD_STRIPS; i++) {
      if (strip == STRIPS - HELD_STRIPS + i) fill_slots(slots, waiting.held[i]);
    }
    __syncwarp();
  }
  store_piece(gemm, waiting.place, piece, slots, waiting.residual);
  if (waiting.pieces) waiting.residual = load_residual(gemm, waiting.place, piece + 1);
}
