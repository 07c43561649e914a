/* What every op body starts with. It ends with loops/kernel.h, which wraps it in a kernel. */
#include "loops/layout.h"
#if CPU
#include "loops/runs.h"
#else
#include "loops/chunks.h"
#endif

/* The running state of a fold. An op uses the first TOTALS words, and both start at 0. */
typedef struct { uint32_t first, second; } Total;
