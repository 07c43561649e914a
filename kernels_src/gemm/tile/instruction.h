/* The file of the matrix instruction that TILE names, for the signs SIGNED1 and SIGNED2. */
#define MMA 1
#define MFMA 2
#define WMMA 3

#if TILE == MMA
#include "gemm/tile/mma.h"
#elif TILE == MFMA
#include "gemm/tile/mfma.h"
#else
#include "gemm/tile/wmma.h"
#endif
