/* A ring of STAGES in shared memory, which producers fill. */

/* A position in the ring. A barrier's phase flips each time that the ring wraps around. */
struct PipelineState {
  uint32_t stage = 0;
  uint32_t phase = 0;

  __device__ void advance() {
    if (++stage == STAGES) {
      stage = 0;
      phase ^= 1;
    }
  }
};

#ifdef CLUSTER
/* Each warp tells the producers of all blocks of the cluster that it has read a stage. */
XPU_FN void release_stage(uint64_t* empty) {
  const uint32_t lane = xpu_local_id(0) % 32;
  if (CLUSTER == 1 && lane == 0) mbarrier_arrive(shared_address(empty));
  if (CLUSTER > 1 && lane < CLUSTER) mbarrier_arrive_remote(lane, shared_address(empty));
}
#endif
