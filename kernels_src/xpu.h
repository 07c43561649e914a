/* xpu.h: one kernel source for CUDA, HIP and OpenCL C, with the same bits from each.
 *
 * A dialect file gives the frame and a few primitives; the families are written once on top.
 * Names that start with xpu_impl_ or XPU_IMPL_ are private and may change.
 */
#ifndef XPU_H
#define XPU_H

#include "xpu/core.h"
#ifndef XPU_IMPL_HOST
#include "xpu/hints.h"
#include "xpu/lanes.h"
#endif

#endif
