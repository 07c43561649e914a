/* On Hopper a kernel may be launched while the one before it still runs, which hides most of the
 * launch. It calls this before it touches global memory, and so lets the next one set itself up. */
XPU_FN void take_turn() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
