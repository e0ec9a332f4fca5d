// Hopper's tensor copies. Coordinates count elements, innermost first. Loads zero-fill outside the tensor.
// Stores clip, but along a row only at a multiple of 16 bytes.
#pragma once
#include "basics.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

#define TMA_LOAD(rank) "cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes"
// With CLUSTER > 1 the box lands at `target` in every block of the cluster and counts on each block's `barrier`.
template <int CLUSTER = 1> DEVICE void tma_load(u32 target, u32 barrier, const TensorMap& map, int2 at) {
  if constexpr (CLUSTER == 1)
    asm volatile(TMA_LOAD(2) " [%0], [%2, {%3, %4}], [%1];" ::"r"(target), "r"(barrier), "l"(&map), "r"(at.x), "r"(at.y)
                 : "memory");
  else
    asm volatile(TMA_LOAD(2) ".multicast::cluster [%0], [%2, {%3, %4}], [%1], %5;" ::"r"(target), "r"(barrier),
                 "l"(&map), "r"(at.x), "r"(at.y), "h"(uint16_t((1 << CLUSTER) - 1))
                 : "memory");
}
template <int CLUSTER = 1> DEVICE void tma_load(u32 target, u32 barrier, const TensorMap& map, int4 at) {
  if constexpr (CLUSTER == 1)
    asm volatile(TMA_LOAD(4) " [%0], [%2, {%3, %4, %5, %6}], [%1];" ::"r"(target), "r"(barrier), "l"(&map), "r"(at.x),
                 "r"(at.y), "r"(at.z), "r"(at.w)
                 : "memory");
  else
    asm volatile(TMA_LOAD(4) ".multicast::cluster [%0], [%2, {%3, %4, %5, %6}], [%1], %7;" ::"r"(target), "r"(barrier),
                 "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "h"(uint16_t((1 << CLUSTER) - 1))
                 : "memory");
}
DEVICE void tma_store(u32 source, const TensorMap& map, int2 at) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%2, %3}], [%0];" ::"r"(source), "l"(&map),
               "r"(at.x), "r"(at.y)
               : "memory");
}
DEVICE void tma_store(u32 source, const TensorMap& map, int4 at) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::"r"(source),
               "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
               : "memory");
}
// Adds in L2, so a residual is never loaded into an SM.
DEVICE void tma_add(u32 source, const TensorMap& map, int2 at) {
  asm volatile("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%1, {%2, %3}], [%0];" ::"r"(source),
               "l"(&map), "r"(at.x), "r"(at.y)
               : "memory");
}
DEVICE void tma_add(u32 source, const TensorMap& map, int4 at) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::"r"(source),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
      : "memory");
}
DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Until all but this thread's last PENDING groups have finished reading shared memory.
template <int PENDING> DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
// In every writing thread, between its shared-memory writes and the barrier before TMA reads them.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The inverse of load_fragment.
DEVICE void store_fragment(u32 address, const u32 (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(r[0]), "r"(r[1]),
               "r"(r[2]), "r"(r[3])
               : "memory");
}

// A ragged map reaches a row by three axes. The box starts `count` before the end of the first, which pushes its tail
// outside the tensor, so exactly `count` rows are read or written. The second slides it to `row`, RAGGED_ROWS too far,
// and the third takes those back by wrapping round the address space.
constexpr int RAGGED_ROWS = 1 << 30;
DEVICE int4 ragged(int column, int row, int count) { return {column, RAGGED_ROWS - count, row + count, RAGGED_ROWS}; }
