/* For a kernel that mostly waits for memory. NVIDIA's assembler otherwise aims for 32 registers,
 * and so starts each load only just before its use. */
#ifdef XPU_IMPL_CUDA
#define LATENCY_KERNEL(params) XPU_KERNEL __launch_bounds__(GROUP, 1) NAME(PARAMETERS(params))
#else
#define LATENCY_KERNEL KERNEL
#endif
