/* What the processor has, and the system keeps the registers for: a bit for each row of
 * backends/cpu/targets.py that belongs to this architecture, in their order there. */
#ifdef __x86_64__

struct Leaf { uint32_t a, b, c, d; };
static Leaf cpuid(uint32_t leaf, uint32_t part = 0) {
  Leaf r;
  __asm__("cpuid" : "=a"(r.a), "=b"(r.b), "=c"(r.c), "=d"(r.d) : "a"(leaf), "c"(part));
  return r;
}
static bool all(uint32_t word, uint32_t bits) { return (word & bits) == bits; }

EXPORT uint32_t xpu_probe() {
  enum : uint32_t { FMA = 1 << 12, MOVBE = 1 << 22, OSXSAVE = 1 << 27, AVX = 1 << 28, F16C = 1 << 29 };
  enum : uint32_t { BMI = 1 << 3 | 1 << 8, AVX2 = 1 << 5, F_DQ_CD_BW_VL = 3 << 16 | 1 << 28 | 3u << 30 };
  enum : uint32_t { LZCNT = 1 << 5, AVX512_VNNI = 1 << 11, AVX_VNNI = 1 << 4, YMM = 0x06, ZMM = 0xE6 };
  if (cpuid(0).a < 7 || !all(cpuid(1).c, FMA | MOVBE | OSXSAVE | AVX | F16C)) return 0;
  uint32_t saved, high;
  __asm__("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  const Leaf more = cpuid(7);
  const bool avx2 = all(saved, YMM) && all(more.b, BMI | AVX2) && all(cpuid(0x80000001).c, LZCNT);
  const bool avx512 = avx2 && all(saved, ZMM) && all(more.b, F_DQ_CD_BW_VL);
  const bool avx_vnni = avx2 && more.a >= 1 && all(cpuid(7, 1).a, AVX_VNNI);
  return (avx512 && all(more.c, AVX512_VNNI)) | avx_vnni << 1 | avx512 << 2 | avx2 << 3;
}

EXPORT void xpu_name(Leaf* name) {
  for (uint32_t i = 0; i < 3 && cpuid(0x80000000).a >= 0x80000004; i++) name[i] = cpuid(0x80000002 + i);
}

#elif defined(__APPLE__)

extern "C" int sysctlbyname(const char* name, void* value, size_t* size, void* replacement, size_t);
static bool has(const char* name) {
  uint32_t value = 0;
  size_t size = sizeof value;
  return !sysctlbyname(name, &value, &size, 0, 0) && value;
}

EXPORT uint32_t xpu_probe() {
  const bool sdot = has("hw.optional.arm.FEAT_DotProd");
  return (sdot && has("hw.optional.arm.FEAT_I8MM")) | sdot << 1;
}

EXPORT void xpu_name(char* name) {
  size_t size = 48;
  sysctlbyname("machdep.cpu.brand_string", name, &size, 0, 0);
}

#else

extern "C" unsigned long getauxval(unsigned long type);

EXPORT uint32_t xpu_probe() {
  enum { AT_HWCAP = 16, AT_HWCAP2 = 26, ASIMDDP = 1 << 20, I8MM = 1 << 13 };
  const bool sdot = getauxval(AT_HWCAP) & ASIMDDP;
  return (sdot && getauxval(AT_HWCAP2) & I8MM) | sdot << 1;
}

EXPORT void xpu_name(char* name) {}

#endif
