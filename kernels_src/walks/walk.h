/* What every op body starts with. It ends with walks/kernel.h, which wraps it in a kernel. */
#include "walks/layout.h"
#if SIMD
#include "walks/runs.h"
#else
#include "walks/chunks.h"
#endif

/* The running state of a fold. An op uses the first TOTALS words, and both start at 0. */
typedef struct { uint32_t first, second; } Total;
