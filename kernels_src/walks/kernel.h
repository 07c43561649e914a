/* The kernel around an op body: the walk that the host chose, in its CPU or its GPU form.
 *
 * MAP needs apply. ROWS and COLUMNS need TOTALS, fold and finish; on a GPU, ROWS also needs
 * fold_chunk and merge.
 */
#define MAP 1
#define ROWS 2
#define COLUMNS 3

#if WALK == MAP && SIMD
#include "walks/cpu_map.h"
#elif WALK == MAP
#include "walks/gpu_map.h"
#elif WALK == ROWS && SIMD
#include "walks/cpu_rows.h"
#elif WALK == ROWS
#include "walks/gpu_rows.h"
#elif WALK == COLUMNS && SIMD
#include "walks/cpu_columns.h"
#elif WALK == COLUMNS
#include "walks/gpu_columns.h"
#endif
