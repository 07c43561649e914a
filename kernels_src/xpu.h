/* xpu.h: one kernel source for CUDA, HIP, OpenCL C and xpu's CPU backend, with the same bits.
 *
 * A dialect file gives the frame and a few primitives; the families are written once on top.
 * Names that start with xpu_impl_ or XPU_IMPL_ are private and may change.
 */
#ifndef XPU_H
#define XPU_H

#include "xpu/core.h"
#include "xpu/math.h"
#ifndef XPU_IMPL_HOST
#include "xpu/hints.h"
#include "xpu/lanes.h"
#endif

#endif
