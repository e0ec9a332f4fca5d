// Hopper's barriers, and the ring of shared-memory slots that a producer and its consumers build from them.
#pragma once
#include "basics.cuh"

constexpr int MAX_SHARED_BYTES = 227 * 1024;

// True in one lane of a converged warp, the same lane every time.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}
// Whole warpgroups call these. 384 threads start with 168 registers each: 40 + 2 * 232 = 24 + 2 * 240 = 3 * 168.
template <int N> DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N)); }
template <int N> DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N)); }
// Named barriers; id 0 belongs to __syncthreads. `threads` counts those that arrive and those that wait.
DEVICE void barrier_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

DEVICE void mbarrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
DEVICE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEVICE void mbarrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
// Arrives on the barrier at the same offset in block `rank` of the cluster.
DEVICE void mbarrier_arrive_at(u32 barrier, int rank) {
  asm volatile(
      "{.reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a];}" ::"r"(barrier),
      "r"(rank)
      : "memory");
}
DEVICE void mbarrier_arrive_expect(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
// Returns once the phase with this parity is complete; on a fresh barrier, parity 1 passes at once.
// A deadlock becomes a launch error after 2^35 cycles, which is long enough for a sanitizer or a shared card.
// Keep it one asm block: written in C++ with __trap(), it makes ptxas spill and serialise wgmma.
DEVICE void mbarrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred p; .reg .u64 start, t;\n"
      "  mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;\n"
      "  mov.u64 start, %%clock64;\n"
      "AGAIN:\n"
      "  mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;\n"
      "  mov.u64 t, %%clock64; sub.u64 t, t, start; setp.lt.u64 p, t, 0x800000000; @p bra AGAIN;\n"
      "  trap;\n"
      "DONE:}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// SLOTS buffers of BYTES each, filled by one TMA thread per block and read by consumer warps.
// Both sides number the loads 0, 1, 2, ...; load i uses slot i % SLOTS.
template <int SLOTS, int BYTES, int CLUSTER> struct Ring {
  static constexpr int DATA_BYTES = SLOTS * BYTES, BARRIER_BYTES = 16 * SLOTS;
  u32 data, barriers;
  DEVICE u32 slot(u32 i) const { return data + i % SLOTS * BYTES; }
  DEVICE u32 full(u32 i) const { return barriers + i % SLOTS * 16; }
  DEVICE u32 empty(u32 i) const { return full(i) + 8; }

  // All threads. `readers`: the warps of one block that release each load.
  DEVICE void init(int readers) const {
    if (data % 1024) __trap();  // the swizzle is a function of the address
    if (threadIdx.x == 0) {
      for (int i = 0; i < SLOTS; ++i) mbarrier_init(full(i), 1), mbarrier_init(empty(i), readers * CLUSTER);
      fence_mbarrier_init();
    }
    CLUSTER > 1 ? cluster_sync() : __syncthreads();
  }
  // Producer. `bytes` includes those that a peer multicasts, and rows outside the tensor.
  DEVICE void acquire(u32 i, int bytes = BYTES) const {
    mbarrier_wait(empty(i), ~(i / SLOTS) & 1);
    mbarrier_arrive_expect(full(i), bytes);
  }
  // Producer, after its last load: keeps the block alive while a peer can still arrive on its barriers.
  DEVICE void drain(u32 loads) const {
#pragma unroll 1
    for (u32 i = loads; i < loads + SLOTS; ++i) mbarrier_wait(empty(i), ~(i / SLOTS) & 1);
  }
  DEVICE void wait(u32 i) const { mbarrier_wait(full(i), i / SLOTS & 1); }
  // Consumer warp. A multicast overwrites the slot in every block, so every block's producer is told.
  DEVICE void release(u32 i) const {
    if (lane_index() < CLUSTER) CLUSTER > 1 ? mbarrier_arrive_at(empty(i), lane_index()) : mbarrier_arrive(empty(i));
  }
};
