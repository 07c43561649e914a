/* The kernel around an op body: the loop that the host chose, in its CPU or its GPU form.
 *
 * MAP needs apply, which takes each input's value at its operand's number.
 * ROWS and COLUMNS need TOTALS, fold and finish; on a GPU, ROWS also needs fold_chunk and MERGE.
 */
#define MAP 1
#define ROWS 2
#define COLUMNS 3

#if LOOP == MAP && CPU
#include "loops/cpu_map.h"
#elif LOOP == MAP
#include "loops/gpu_map.h"
#elif LOOP == ROWS && CPU
#include "loops/cpu_rows.h"
#elif LOOP == ROWS
#include "loops/gpu_rows.h"
#elif LOOP == COLUMNS && CPU
#include "loops/cpu_columns.h"
#elif LOOP == COLUMNS
#include "loops/gpu_columns.h"
#endif
