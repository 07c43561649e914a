/* Loads and stores of global memory with a cache hint. An address is aligned to its whole type.
 *
 *   xpu_load_cg_T(p)      cache it only in the level that all groups share
 *   xpu_load_cs_T(p)      streaming: it will not be read again soon
 *   xpu_load_cv_T(p)      read memory again, at every call
 *   xpu_store_wt_T(p, v)  write through the caches
 */
#ifdef XPU_IMPL_OPENCL
#define XPU_IMPL_VECTOR2(T, element, builtin) typedef builtin##2 xpu_##T;
#define XPU_IMPL_VECTOR4(T, element, builtin) typedef builtin##4 xpu_##T;
#else
#define XPU_IMPL_VECTOR2(T, element, builtin) \
  struct alignas(2 * sizeof(element)) xpu_##T { element x, y; };
#define XPU_IMPL_VECTOR4(T, element, builtin) \
  struct alignas(4 * sizeof(element)) xpu_##T { element x, y, z, w; };
#endif

/* The dialect's XPU_IMPL_HINTS defines the four functions of one type. */
#define XPU_IMPL_TO_PAIRS(T, element, builtin, ptx, held, reg) \
  typedef element xpu_##T;                                     \
  XPU_IMPL_VECTOR2(T##x2, element, builtin)                    \
  XPU_IMPL_HINTS(T, 1, ptx, held, reg) XPU_IMPL_HINTS(T##x2, 2, ptx, held, reg)
#define XPU_IMPL_TO_FOURS(T, element, builtin, ptx, held, reg) \
  XPU_IMPL_TO_PAIRS(T, element, builtin, ptx, held, reg)       \
  XPU_IMPL_VECTOR4(T##x4, element, builtin) XPU_IMPL_HINTS(T##x4, 4, ptx, held, reg)

/* The name; the element in C, OpenCL C and PTX; and the register that PTX holds it in. */
XPU_IMPL_TO_FOURS(i8, int8_t, char, "s8", int32_t, "r")
XPU_IMPL_TO_FOURS(u8, uint8_t, uchar, "u8", uint32_t, "r")
XPU_IMPL_TO_FOURS(i16, int16_t, short, "s16", int32_t, "r")
XPU_IMPL_TO_FOURS(u16, uint16_t, ushort, "u16", uint32_t, "r")
XPU_IMPL_TO_FOURS(i32, int32_t, int, "s32", int32_t, "r")
XPU_IMPL_TO_FOURS(u32, uint32_t, uint, "u32", uint32_t, "r")
XPU_IMPL_TO_FOURS(f32, float, float, "f32", float, "f")
XPU_IMPL_TO_PAIRS(i64, int64_t, long, "s64", int64_t, "l")
XPU_IMPL_TO_PAIRS(u64, uint64_t, ulong, "u64", uint64_t, "l")
#if XPU_IMPL_FLOAT64
XPU_IMPL_TO_PAIRS(f64, double, double, "f64", double, "d")
#endif
