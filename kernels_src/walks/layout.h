/* How a kernel finds and reads its four operands. xpu/walks/layout.py writes the other side.
 *
 * Operand 0 is the result. Operand k has the element type TYPEk and is laid out as MODEk.
 */
#include "elements.h"

/* Where the neighbours of an element lie, from cheapest to most general. */
#define CONSTANT 1  /* no memory: Layout.start holds the value */
#define REPEATED 2  /* the same element all along the innermost axis */
#define DENSE 3     /* one aligned run over the whole launch */
#define ADJACENT 4  /* side by side along the innermost axis, and aligned */
#define STEPPED 5   /* any stride along the innermost axis */
#define SCATTERED 6 /* neighbours may belong to the next row */
#define IS_UNIFORM(mode) ((mode) == CONSTANT || (mode) == REPEATED)

typedef struct {
  uint32_t extent, multiplier, shift, unused; /* the middle two divide by the extent */
  int64_t stride[4];
} Axis;

/* Offsets and strides are in bytes. A launch covers fewer than 2^31 elements. */
typedef struct {
  int64_t start[4];
  int64_t step[4];  /* strides along the axis that is reduced, if there is one */
  uint32_t length;  /* the extent of that axis */
  uint32_t count;   /* the product of the other extents */
  uint32_t rank;    /* axes in use, at most RANK */
  uint32_t batch;   /* CPU walks: the part of count that one work-item takes */
  Axis axes[RANK];  /* innermost first */
} Layout;

typedef struct { Bytes base[4]; } Operands;

/* A position in a launch: its flat index, its index along the innermost axis, and its addresses. */
typedef struct {
  uint32_t index, column;
  Bytes address[4];
} Place;

#define WALK_KERNEL \
  XPU_IMPL_SIZED_KERNEL(GROUP) walk(Bytes base0, Bytes base1, Bytes base2, Bytes base3, Layout layout)
#define OPERANDS {{base0, base1, base2, base3}}

XPU_FN int type_of(int k) { return k == 0 ? TYPE0 : k == 1 ? TYPE1 : k == 2 ? TYPE2 : TYPE3; }
XPU_FN int mode_of(int k) { return k == 0 ? MODE0 : k == 1 ? MODE1 : k == 2 ? MODE2 : MODE3; }
XPU_FN int size_of(int k) { return element_size(type_of(k)); }

XPU_FN Place locate(const Layout* layout, Operands operands, uint32_t index) {
  int64_t offset[4] = {0, 0, 0, 0};
  Place place;
  place.index = index;
  UNROLLED for (int d = 0; d < RANK; d++) {
    if (RANK > 4 && d >= (int)layout->rank) break;
    const Axis* axis = &layout->axes[d];
    uint32_t outer =
        d == RANK - 1 ? 0 : (xpu_impl_mul_high(index, axis->multiplier) + index) >> axis->shift;
    uint32_t coordinate = index - outer * axis->extent;
    if (d == 0) place.column = coordinate;
    UNROLLED for (int k = 0; k < 4; k++) offset[k] += coordinate * axis->stride[k];
    index = outer;
  }
  UNROLLED for (int k = 0; k < 4; k++) {
    if (mode_of(k) == DENSE) offset[k] = (int64_t)place.index * size_of(k);
    place.address[k] = operands.base[k];
    if (mode_of(k) != CONSTANT) place.address[k] += layout->start[k] + offset[k];
  }
  return place;
}

XPU_FN uint32_t load_bits(int k, Bytes p) { return read_element(type_of(k), p); }
XPU_FN void store_bits(int k, Bytes p, uint32_t bits) { write_element(type_of(k), p, bits); }
XPU_FN uint32_t decode(int k, uint32_t bits) { return decoded(type_of(k), bits); }
XPU_FN uint32_t encode(int k, uint32_t value) { return encoded(type_of(k), value); }
XPU_FN uint32_t load(int k, Bytes p) { return decode(k, load_bits(k, p)); }
XPU_FN void store(int k, Bytes p, uint32_t value) { store_bits(k, p, encode(k, value)); }

/* The value of operand k, `distance` bytes past a place. */
XPU_FN uint32_t value_at(int k, const Layout* layout, Place place, int64_t distance) {
  return mode_of(k) == CONSTANT ? (uint32_t)layout->start[k] : load(k, place.address[k] + distance);
}
