/* quantize_dynamic in one pass over memory: codes (operand 0), scale (2) and zero point (3) of each
 * row of x (1).
 *
 * On a GPU a team holds its row in registers, CHUNKS chunks to a thread, between finding the range
 * and dividing. Chunks are aligned in memory, so a RAGGED row starts and ends inside one. On a CPU
 * the second reading of a row comes from the cache.
 */
#include "loops/loop.h"
#include "ops/codes.h"
#include "ops/range.h"

XPU_FN void store_params(Place place, float scale, uint32_t zero_point) {
  store_bits(2, place.address[2], xpu_impl_bits(scale));
  if (SHIFTED) store_bits(3, place.address[3], zero_point);
}

#if CPU

KERNEL(Layout layout) {
  const Pointers pointers = POINTERS;
  int64_t step = stride_of(0, layout.step[0]);
  for (uint32_t row = batch_begin(&layout), end = batch_end(&layout); row < end; row++) {
    Place place = locate(&layout, pointers, row);
    Total range = {0, 0};
    VECTORISED_SUM for (int64_t j = 0; j < layout.length; j++)
      range = fold(range, value_along(1, &layout, place, j), 0);
    float scale = scale_of(range);
    uint32_t zero_point = zero_point_of(range, scale);
    store_params(place, scale, zero_point);
    VECTORISED for (int64_t j = 0; j < layout.length; j++) {
      float x = xpu_impl_float(value_along(1, &layout, place, j));
      store(0, place.address[0] + j * step, code(xpu_div_f32(x, scale), zero_point));
    }
  }
}

#else
#include "loops/teams.h"

XPU_FN int is_whole(int32_t column, int32_t length) {
  return RAGGED ? column >= 0 && column + WIDTH <= length : column < length;
}

XPU_FN int64_t offset_of(int k, const Layout* layout, int32_t column) {
  return WIDTH == 1 ? column * layout->step[k] : column * size_of(k);
}

/* Elements outside the row read as 0, which changes no range. */
XPU_FN Chunk load_part(Bytes p, int32_t column, int32_t length) {
  if (is_whole(column, length)) return load_aligned(1, p);
  Chunk x = zero_chunk();
  if (RAGGED && column < length) {
    UNROLLED for (int j = 0; j < WIDTH; j++)
      if ((uint32_t)(column + j) < (uint32_t)length)
        insert_bits(1, &x, j, load_bits(1, p + j * size_of(1)));
  }
  return x;
}

XPU_FN void store_part(Bytes p, int32_t column, int32_t length, const Chunk* codes) {
  if (!RAGGED || (is_whole(column, length) && misalignment(0, p) == 0)) {
    store_aligned(0, p, codes);
  } else {
    UNROLLED for (int j = 0; j < WIDTH; j++)
      if ((uint32_t)(column + j) < (uint32_t)length) store_bits(0, p + j, element_bits(0, codes, j));
  }
}

KERNEL(Layout layout) {
  wait_for_previous_grid();
  TEAM_SCRATCH(firsts);
  TEAM_SCRATCH(seconds);
  const Pointers pointers = POINTERS;
  int live = team_row() < layout.size;
  Place place = locate(&layout, pointers, live ? team_row() : 0);
  int32_t length = live ? layout.length : 0;
  int32_t first = team_member() * WIDTH;
  if (RAGGED) first -= (int32_t)((uint64_t)place.address[1] / size_of(1) % WIDTH);

  Chunk x[CHUNKS];
  UNROLLED for (int i = 0; i < CHUNKS; i++) {
    int32_t column = first + i * TEAM * WIDTH;
    x[i] = load_part(place.address[1] + offset_of(1, &layout, column), column, length);
  }
  Total range = {0, 0};
  UNROLLED for (int i = 0; i < CHUNKS; i++) range = fold_chunk(range, &x[i], &x[i]);
  range.first = team_merge(MERGE, firsts, range.first);
  if (SHIFTED) range.second = team_merge(MERGE, seconds, range.second);

  float scale = scale_of(range), reciprocal = xpu_div_f32(1.0f, scale);
  uint32_t zero_point = zero_point_of(range, scale);
  if (live && team_member() == 0) store_params(place, scale, zero_point);
  UNROLLED for (int i = 0; i < CHUNKS; i++) {
    int32_t column = first + i * TEAM * WIDTH;
    if (column < length) {
      Chunk codes = uniform_codes(&x[i], scale, reciprocal, zero_point);
      store_part(place.address[0] + offset_of(0, &layout, column), column, length, &codes);
    }
  }
}

#endif
