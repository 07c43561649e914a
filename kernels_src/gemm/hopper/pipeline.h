/* Hopper's barriers, clusters and tensor copies. Addresses in shared memory are 32-bit numbers. */
struct alignas(64) TensorMap {
  uint8_t opaque[128];
};

XPU_FN uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

XPU_FN void mbarrier_init(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals) : "memory");
}
XPU_FN void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/* Returns once the phase of this parity is over. At first, that holds for parity 1. */
XPU_FN void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  uint32_t is_done;
  do {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(is_done)
        : "r"(barrier), "r"(parity)
        : "memory");
  } while (!is_done);
}

/* Whether the phase of this parity is over. It does not wait. */
XPU_FN bool mbarrier_test(uint32_t barrier, uint32_t parity) {
  uint32_t is_done;
  asm volatile(
      "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\n"
      "selp.u32 %0, 1, 0, p; }"
      : "=r"(is_done)
      : "r"(barrier), "r"(parity)
      : "memory");
  return is_done;
}

XPU_FN void mbarrier_arrive_expect_tx(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes)
               : "memory");
}

XPU_FN void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}

/* Arrives at the same barrier in one block of the cluster. */
XPU_FN void mbarrier_arrive_remote(uint32_t member, uint32_t barrier) {
  asm volatile("{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;\n"
               "mbarrier.arrive.shared::cluster.b64 _, [twin]; }"
               :: "r"(barrier), "r"(member) : "memory");
}

XPU_FN void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}
XPU_FN void warpgroup_sync(uint32_t name) {
  asm volatile("bar.sync %0, 128;" :: "r"(name) : "memory");
}

/* A hint for what is read once, which then pushes no code or activations out of L2. It is for bulk
 * copies alone: beside cp.async, CUDA 13 can assemble it into an illegal instruction. */
XPU_FN uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

/* Has TMA load a box, and count its bytes at the barrier. With a multicast of 2, both blocks of the
 * cluster get it. */
template <int multicast, bool evicts_first = false>
XPU_FN void tma_load(uint32_t to, uint32_t barrier, const TensorMap& map, uint3 at) {
#define TENSOR_COPY "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define COPY_OPERANDS "r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier)
  if (evicts_first) {
    asm volatile(TENSOR_COPY ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 :: COPY_OPERANDS, "l"(evict_first()) : "memory");
  } else if (multicast == 1) {
    asm volatile(TENSOR_COPY " [%0], [%1, {%2, %3, %4}], [%5];" :: COPY_OPERANDS : "memory");
  } else {
    asm volatile(TENSOR_COPY ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 :: COPY_OPERANDS, "h"((uint16_t)0b11) : "memory");
  }
}

XPU_FN void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" :: "l"(&map));
}

template <int count> XPU_FN void warpgroup_reg_dealloc() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(count));
}
template <int count> XPU_FN void warpgroup_reg_alloc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(count));
}
