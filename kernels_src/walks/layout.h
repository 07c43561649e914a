/* How a kernel finds and reads its four operands. xpu/walks/layout.py writes the other side.
 *
 * Operand 0 is the result. Operand k has the element type TYPEk and is laid out as MODEk. Whatever
 * its type, a value travels as one word: float32 bits for floats, else the widened integer.
 */
#include "xpu.h"

enum { INT8, UINT8, UINT16, WORD, FLOAT16, BFLOAT16, FLOAT32, FLOAT64, INT64, UINT64 };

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

typedef XPU_GLOBAL uint8_t* Bytes;
typedef struct { Bytes base[4]; } Operands;

/* A position in a launch: its flat index, its index along the innermost axis, and its addresses. */
typedef struct {
  uint32_t index, column;
  Bytes address[4];
} Place;

#define WALK_KERNEL \
  XPU_IMPL_SIZED_KERNEL(GROUP) walk(Bytes base0, Bytes base1, Bytes base2, Bytes base3, Layout layout)
#define OPERANDS {{base0, base1, base2, base3}}
#define UNROLLED _Pragma("unroll")

XPU_FN int type_of(int k) { return k == 0 ? TYPE0 : k == 1 ? TYPE1 : k == 2 ? TYPE2 : TYPE3; }
XPU_FN int mode_of(int k) { return k == 0 ? MODE0 : k == 1 ? MODE1 : k == 2 ? MODE2 : MODE3; }

XPU_FN int size_of(int k) {
  int type = type_of(k);
  if (type == INT8 || type == UINT8) return 1;
  if (type == UINT16 || type == FLOAT16 || type == BFLOAT16) return 2;
  return type >= FLOAT64 ? 8 : 4;
}

XPU_FN uint32_t least(uint32_t a, uint32_t b) { return a < b ? a : b; }
XPU_FN uint32_t greatest(uint32_t a, uint32_t b) { return a > b ? a : b; }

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

#if HAS_FLOAT64
XPU_FN uint32_t load_float64(Bytes p) { return xpu_impl_bits((float)*(XPU_GLOBAL double*)p); }
#else
/* Rounds a float64 to float32 with integers, for GPUs that have no double precision. */
XPU_FN uint32_t load_float64(Bytes p) {
  uint64_t bits = *(XPU_GLOBAL uint64_t*)p;
  uint32_t sign = (uint32_t)(bits >> 32) & 0x80000000u;
  int32_t exponent = (int32_t)(bits >> 52 & 0x7FF) - (1023 - 127);
  uint64_t unit = (uint64_t)1 << 52, fraction = bits & (unit - 1);
  if (exponent >= 255) return sign | (exponent == 1151 && fraction ? 0x7FC00000u : 0x7F800000u);
  uint32_t dropped = exponent > 0 ? 29 : least(30 - exponent, 63);
  uint64_t significand = unit | fraction;
  significand += ((uint64_t)1 << (dropped - 1)) - 1 + (significand >> dropped & 1);
  return sign | (((exponent > 0 ? exponent - 1 : 0) << 23) + (uint32_t)(significand >> dropped));
}
#endif

/* An element's stored bits, in the low end of a word. float64 does not fit, so it narrows here. */
XPU_FN uint32_t load_bits(int k, Bytes p) {
  if (size_of(k) == 1) return *p;
  if (size_of(k) == 2) return *(XPU_GLOBAL uint16_t*)p;
  return size_of(k) == 4 ? *(XPU_GLOBAL uint32_t*)p : load_float64(p);
}

XPU_FN void store_bits(int k, Bytes p, uint32_t bits) {
  if (size_of(k) == 1) *p = (uint8_t)bits;
  else if (size_of(k) == 2) *(XPU_GLOBAL uint16_t*)p = (uint16_t)bits;
  else *(XPU_GLOBAL uint32_t*)p = bits;
}

XPU_FN uint32_t decode(int k, uint32_t bits) {
  if (type_of(k) == INT8) return (uint32_t)(int32_t)(int8_t)bits;
  if (type_of(k) == FLOAT16) return xpu_impl_bits(xpu_float16_to_float((uint16_t)bits));
  if (type_of(k) == BFLOAT16) return xpu_impl_bits(xpu_bfloat16_to_float((uint16_t)bits));
  return bits;
}

XPU_FN uint32_t encode(int k, uint32_t value) {
  if (type_of(k) == FLOAT16) return xpu_float_to_float16_rn(xpu_impl_float(value));
  if (type_of(k) == BFLOAT16) return xpu_float_to_bfloat16_rn(xpu_impl_float(value));
  if (type_of(k) == FLOAT32) return xpu_impl_bits(xpu_impl_quiet(xpu_impl_float(value)));
  return size_of(k) == 1 ? value & 0xFFu : value;
}

XPU_FN uint32_t load(int k, Bytes p) { return decode(k, load_bits(k, p)); }
XPU_FN void store(int k, Bytes p, uint32_t value) { store_bits(k, p, encode(k, value)); }

/* The value of operand k, `distance` bytes past a place. */
XPU_FN uint32_t value_at(int k, const Layout* layout, Place place, int64_t distance) {
  return mode_of(k) == CONSTANT ? (uint32_t)layout->start[k] : load(k, place.address[k] + distance);
}
