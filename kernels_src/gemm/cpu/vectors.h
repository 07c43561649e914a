/* A CPU's vectors of words, and the int8 dot on them: VNNI, AVX2's pmaddwd, or plain OpenCL C. */
#if VNNI
#define LANES 16
typedef uint16 Vector;
#else
#define LANES 8
typedef uint8 Vector;
#endif
#define VECTOR_BYTES (4 * LANES)

#define JOINED(name, size) name##size
#define SIZED(name, size) JOINED(name, size)

typedef Vector __attribute__((aligned(1))) LooseVector;
typedef uint32_t __attribute__((aligned(1))) LooseWord;

/* VNNI multiplies unsigned by signed bytes. For any other pair, b's top bits are flipped first. That
 * adds to each sum what a column of flipped zeros would give. */
#define FLIP (VNNI && SIGNED1 == SIGNED2 ? 0x80808080u : 0u)

/* Every kernel here calls this. PoCL 4 to 6 look for calls to these two functions, and where one of
 * them does not exist, they take inline assembly for a call to it and abort the process. */
#if defined(XPU_IMPL_POCL_4_TO_6) && (VNNI || AVX2)
#define STAND_IN(name) \
  __attribute__((weak, noinline)) void* name(size_t size, size_t alignment, size_t extra) { return 0; }
STAND_IN(__pocl_local_mem_alloca)
STAND_IN(__pocl_work_group_alloca)
XPU_FN void allow_assembly(void) { __pocl_local_mem_alloca(4, 4, 0), __pocl_work_group_alloca(4, 4, 0); }
#else
XPU_FN void allow_assembly(void) {}
#endif

#if VNNI
XPU_FN Vector dots(Vector sums, Vector a, Vector flipped_b) {
  Vector u = SIGNED1 ? flipped_b : a, s = SIGNED1 ? a : flipped_b;
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(u), "v"(s));
  return sums;
}
#else
/* The even or the odd bytes, as 16-bit numbers. */
XPU_FN short16 widened(Vector bytes, int is_odd, int is_signed) {
  ushort16 high = is_odd ? as_ushort16(bytes) : as_ushort16(bytes) << (ushort)8;
  return is_signed ? as_short16(high) >> (short)8 : as_short16(high >> (ushort)8);
}

XPU_FN Vector pair_dots(short16 a, short16 b) {
#if AVX2
  Vector sums;
  __asm__("vpmaddwd %2, %1, %0" : "=x"(sums) : "x"(a), "x"(b));
  return sums;
#else
  int16 products = convert_int16(a) * convert_int16(b);
  return as_uint8(products.even + products.odd);
#endif
}

XPU_FN Vector dots(Vector sums, Vector a, Vector b) {
  return sums + pair_dots(widened(a, 0, SIGNED1), widened(b, 0, SIGNED2)) +
         pair_dots(widened(a, 1, SIGNED1), widened(b, 1, SIGNED2));
}
#endif

XPU_FN Vector evens(Vector a, Vector b) { return (Vector)(a.even, b.even); }
XPU_FN Vector odds(Vector a, Vector b) { return (Vector)(a.odd, b.odd); }

XPU_FN Vector load_vector(Bytes p) { return *(XPU_GLOBAL LooseVector*)p; }

/* Up to `count` bytes, then zeros. */
XPU_FN Vector load_some(Bytes p, uint32_t count) {
  if (count >= VECTOR_BYTES) return load_vector(p);
  union { Vector whole; uint8_t bytes[VECTOR_BYTES]; } v = {(Vector)0};
#if VNNI
  __asm__("kmovq %2, %%k1; vmovdqu8 (%1), %0 %{%%k1%}%{z%}"
          : "=v"(v.whole) : "r"(p), "r"(((uint64_t)1 << count) - 1) : "k1");
#else
  for (uint32_t i = 0; i < count; i++) v.bytes[i] = p[i];
#endif
  return v.whole;
}

/* Into L2. On Zen 4, prefetching into L1 makes a search of one query take a third longer. */
XPU_FN void prefetch_l2(Bytes p) {
#if VNNI || AVX2
  __asm__ volatile("prefetcht1 %0" :: "m"(*p));
#endif
}

XPU_FN uint32_t total(Vector v) {
  uint8 eight = v.s01234567;
#if LANES == 16
  eight += v.hi;
#endif
  uint4 four = eight.lo + eight.hi;
  return four.x + four.y + four.z + four.w;
}

/* What the flip adds to each sum of a row. */
XPU_FN uint32_t excess_of(Bytes row, uint32_t depth) {
  Vector sums = 0;
  for (uint32_t k = 0; FLIP && k < depth; k += VECTOR_BYTES)
    sums = dots(sums, load_some(row + k, depth - k), (Vector)FLIP);
  return total(sums);
}
