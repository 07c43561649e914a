/* Passes over rows on a GPU. A team takes a row, and each member CHUNKS chunks of a tile.
 *
 * A BAND of neighbouring lanes takes CHUNKS consecutive runs of BAND chunks. So a run is whole
 * cache sectors, and a band's share is a subtree of a sum, which the team merges with one value
 * from each band. A CLUSTER of groups takes a tile in consecutive parts. A FULL row fills every
 * thread's array, and a RAGGED one may end inside a chunk.
 *
 * A cluster's groups wait for each other, so a third one on each multiprocessor pays. There are
 * registers for it if a held row of bfloat16 STAYS_PACKED, and each pass decodes it again.
 */
#include "loops/teams.h"
#include "loops/clusters.h"

#define SPAN (CHUNKS * WIDTH)
#define TILE_LENGTH (CLUSTER * TEAM * SPAN)
#define EACH(j) UNROLLED for (int j = 0; j < SPAN; j++)
#define EACH_INSIDE EACH
#define EACH_HEAVY EACH
#define ROW_ARRAY(name) float name[SPAN]

/* A thread's share of a tile, as it is stored. */
typedef struct { Chunk chunk[CHUNKS]; } Fragment;

typedef struct {
  const Layout* layout;
  Cursor cursor;
  uint32_t length; /* 0 for a team that has no row */
  uint32_t tile, tiles;
  XPU_SHARED_PTR uint32_t* scratch;
  uint32_t merges; /* how many there have been */
  Fragment* packed; /* where a row STAYS_PACKED */
} Row;

/* The column of the first element in this thread's array. */
XPU_FN uint32_t first_column(const Row* row) {
  const uint32_t chunk = team_member() / BAND * BAND * CHUNKS + team_member() % BAND;
  return (row->tile * CLUSTER + cluster_rank()) * TEAM * SPAN + chunk * WIDTH;
}

/* Element j of the array is this many columns past the first. */
XPU_FN uint32_t column_offset(int j) { return j / WIDTH * BAND * WIDTH + j % WIDTH; }

XPU_FN int is_inside(int k, const Row* row, int j) {
  if (FULL) return 1;
  const int32_t offset = column_offset(RAGGED ? j : j - j % WIDTH);
  return offset < (int32_t)(LENGTH_OF(k, row) - first_column(row));
}

XPU_FN Bytes address_of(int k, const Row* row, int j) {
  const int64_t step = mode_of(k) == ADJACENT ? size_of(k) : row->layout->step[k];
  return row->cursor.address[k] + first_column(row) * step + column_offset(j) * step;
}

XPU_FN Fragment fetch(int k, const Row* row) {
  Fragment x;
  UNROLLED for (int i = 0; i < CHUNKS; i++) {
    x.chunk[i] = zero_chunk();
    if (mode_of(k) == CONSTANT) {
      UNROLLED for (int j = 0; j < WIDTH; j++) x.chunk[i].word[j] = row->layout->value[k];
    } else if (mode_of(k) == ADJACENT) {
      if (is_inside(k, row, i * WIDTH)) x.chunk[i] = load_aligned(k, address_of(k, row, i * WIDTH));
    } else {
      UNROLLED for (int j = i * WIDTH; j < (i + 1) * WIDTH; j++) {
        if (is_inside(k, row, j))
          insert_bits(k, &x.chunk[i], j % WIDTH, load_bits(k, address_of(k, row, j)));
      }
    }
  }
  return x;
}

XPU_FN float value_of(int k, const Fragment* x, int j) {
  return xpu_impl_float(element(k, &x->chunk[j / WIDTH], j % WIDTH));
}

XPU_FN void read_tile(int k, const Row* row, float* v) {
  const Fragment x = fetch(k, row);
  EACH(j) v[j] = value_of(k, &x, j);
}

#if STAYS_PACKED
XPU_FN void hold_row(int k, Row* row, float* v) { *row->packed = fetch(k, row); }

XPU_FN const float* tile_of(int k, Row* row, float* v) {
  /* These empty statements keep the compiler from holding on to the floats of the last pass. */
  EACH(j) {
    if (j % 2) asm volatile("" : "+r"(row->packed->chunk[j / WIDTH].word[j % WIDTH / 2]));
  }
  EACH(j) v[j] = value_of(k, row->packed, j);
  return v;
}
#else
XPU_FN void hold_row(int k, Row* row, float* v) {
  if (HELD) read_tile(k, row, v);
}

XPU_FN const float* tile_of(int k, Row* row, float* v) {
  if (!HELD) read_tile(k, row, v);
  return v;
}
#endif

/* Chunk i of the array, in the type of operand k. */
XPU_FN Chunk chunk_of(int k, const float* v, int i) {
  uint32_t values[WIDTH];
  UNROLLED for (int j = 0; j < WIDTH; j++) values[j] = xpu_impl_bits(v[i * WIDTH + j]);
  return encode_chunk(k, values);
}

XPU_FN void store_tile(int k, const Row* row, const float* v) {
  if (FULL && TEAM < GROUP && !row->length) return;
  UNROLLED for (int i = 0; i < CHUNKS; i++) {
    const Chunk chunk = chunk_of(k, v, i);
    if (mode_of(k) == ADJACENT) {
      if (is_inside(k, row, i * WIDTH)) store_aligned(k, address_of(k, row, i * WIDTH), &chunk);
    } else {
      UNROLLED for (int j = i * WIDTH; j < (i + 1) * WIDTH; j++) {
        if (is_inside(k, row, j))
          store_bits(k, address_of(k, row, j), element_bits(k, &chunk, j % WIDTH));
      }
    }
  }
}
#define WRITE_TILE(k, j, value) \
  do {                          \
    EACH(j) v[j] = value;       \
    store_tile(k, row, v);      \
  } while (0)

XPU_FN void round_like(int k, const Row* row, float* v) {
  if (size_of(k) != 2) return;
  Fragment x;
  UNROLLED for (int i = 0; i < CHUNKS; i++) x.chunk[i] = chunk_of(k, v, i);
  EACH(j) v[j] = value_of(k, &x, j);
}

XPU_FN void clear_outside(const Row* row, float* v) {
  if (!is_inside(RESULT, row, SPAN - 1)) {
    EACH(j) v[j] = is_inside(RESULT, row, j) ? v[j] : 0.0f;
  }
}

XPU_FN int leads_team(const Row* row) {
  return row->length && team_member() == 0 && cluster_rank() == 0;
}

/* Merges a word from each thread that shares the row. In a sum, a band has one word already. */
XPU_FN uint32_t row_merge(int op, Row* row, uint32_t word) {
  if (op != ADD_FLOATS && !merges_at_once(op)) word = lanes_merge(op, word, 1, BAND);
  const uint32_t merge_index = row->merges++;
  const uint32_t of_team = team_merge(op, row->scratch + merge_index % 2 * TEAM_WORDS, word);
  return cluster_merge(op, merge_index, of_team);
}

/* Merges the terms that are inside the row of operand k, over all threads that share the row. */
XPU_FN uint32_t tile_merge(int op, Row* row, int k, const uint32_t* terms) {
  uint32_t runs[CHUNKS];
  UNROLLED for (int i = 0; i < CHUNKS; i++) {
    uint32_t chunk[WIDTH];
    UNROLLED for (int j = i * WIDTH; j < (i + 1) * WIDTH; j++)
      chunk[j % WIDTH] = !RAGGED || is_inside(k, row, j) ? terms[j] : neutral(op);
    MERGE_IN_PAIRS(op, chunk, WIDTH);
    runs[i] = RAGGED || is_inside(k, row, i * WIDTH) ? chunk[0] : neutral(op);
    /* A sum of floats has to follow the order of the columns. Other merges cross the lanes once. */
    if (op == ADD_FLOATS) runs[i] = lanes_merge(op, runs[i], 1, BAND);
  }
  MERGE_IN_PAIRS(op, runs, CHUNKS);
  if (op == MAX_MAGNITUDE) { /* Without their signs, floats are in the order of their bits. */
    runs[0] &= 0x7FFFFFFFu;
    op = MAX_WORD;
  }
  return row_merge(op, row, runs[0]);
}

XPU_FN float tile_sum(Row* row, const float* v, int squares, float mean) {
  uint32_t terms[SPAN];
  EACH(j) terms[j] = xpu_impl_bits(squares ? (v[j] - mean) * (v[j] - mean) : v[j]);
  return xpu_impl_float(tile_merge(ADD_FLOATS, row, RESULT, terms));
}

XPU_FN float tile_max(Row* row, const float* v) {
  uint32_t terms[SPAN];
  EACH(j) terms[j] = xpu_impl_bits(v[j]);
  return xpu_impl_float(tile_merge(MAX_FLOAT, row, RESULT, terms));
}

XPU_FN uint32_t tile_find(Row* row, const float* v, float value) {
  uint32_t offset = NO_COLUMN;
  EACH(j) offset = v[j] == value ? min_u32(offset, column_offset(j)) : offset;
  /* The zeros past the end of the row may match too, but only after all of this thread's others. */
  const uint32_t column = first_column(row) + offset;
  const int is_found = offset != NO_COLUMN && column < row->length;
  return ~row_merge(MAX_WORD, row, is_found ? ~column : 0);
}

XPU_FN uint32_t tile_max_abs(int k, Row* row, const float* v) {
  uint32_t terms[SPAN];
  EACH(j) terms[j] = xpu_impl_bits(v[j]);
  return tile_merge(MAX_MAGNITUDE, row, k, terms);
}

/* Merges alternate between two parts of the scratch. Without lanes, a rotation needs a third. */
#define SCRATCH_WORDS (2 * TEAM_WORDS + (PADDED < 0 || XPU_NATIVE_LANES ? 0 : GROUP * SPAN))

#define ROW_KERNEL                                                        \
  KERNEL_OF_CLUSTERS(Layout layout) {                                     \
    XPU_SHARED uint32_t scratch[SCRATCH_WORDS];                           \
    const Pointers pointers = POINTERS;                                   \
    const uint32_t index = team_row() / CLUSTER;                          \
    const uint32_t has_row = TEAM == GROUP || index < layout.size;        \
    const Cursor cursor = locate(&layout, pointers, has_row ? index : 0); \
    const uint32_t length = has_row ? layout.length : 0;                  \
    const uint32_t tiles = HELD ? 1 : cdiv(layout.length, TILE_LENGTH);   \
    Fragment packed;                                                      \
    Row row = {&layout, cursor, length, 0, tiles, scratch, 0, &packed};   \
    ROW_ARRAY(v);                                                         \
    enter_cluster();                                                      \
    wait_for_previous_grid();                                             \
    process(&row, v);                                                     \
    leave_cluster(row.merges);                                            \
  }
