// The order of logits: the larger first, and of equal ones the lower column.
#pragma once
#include "kernel.cuh"

struct Ranked {
  static constexpr u32 NAN_RANK = ~0u;
  u32 rank, column;

  // An integer that orders as the float does, with NaN above all. Adding zero makes -0 equal to 0.
  DEVICE static u32 rank_of(float value) {
    const u32 bits = __float_as_uint(value + 0.0f);
    return isnan(value) ? NAN_RANK : bits ^ (bits >> 31 ? ~0u : 1u << 31);
  }
  // It comes after every float.
  DEVICE static Ranked last() { return {0, ~0u}; }
  DEVICE bool beats(float value, u32 other_column) const {
    return rank > rank_of(value) || (rank == rank_of(value) && column < other_column);
  }
  // Columns must come in rising order.
  DEVICE void keep_better(float value, u32 other_column) {
    if (rank_of(value) > rank) *this = {rank_of(value), other_column};
  }
};

DEVICE Ranked warp_best(Ranked own) {
  const u32 best = __reduce_max_sync(ALL_LANES, own.rank);
  return {best, __reduce_min_sync(ALL_LANES, own.rank == best ? own.column : ~0u)};
}

// For a block of 32 warps. Every thread gets the result.
DEVICE Ranked block_best(Ranked own, Ranked (&warps)[32]) {
  own = warp_best(own);
  if (lane_index() == 0) warps[threadIdx.x / 32] = own;
  __syncthreads();
  return warp_best(warps[lane_index()]);
}
