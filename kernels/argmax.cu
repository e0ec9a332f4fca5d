// Greedy sampling. A block scans one row.
#include "ranking.cuh"

struct Argmax {
  struct Params {
    Matrix<const float> logits;
    Matrix<int> output;
    int width;
  };
  static constexpr Geometry GEOMETRY{1024};

  DEVICE static void run(const Params& p) {
    __shared__ Ranked warps[32];
    take_turn();
    Ranked best = Ranked::last();
#pragma unroll 8
    for (int column = 4 * threadIdx.x; column < p.width; column += 4 * blockDim.x) {
      const auto values = Floats<4>::load(p.logits[blockIdx.x] + column);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (column + i < p.width) best.keep_better(values[i], column + i);
    }
    best = block_best(best, warps);
    if (threadIdx.x == 0) *p.output[blockIdx.x] = best.rank == Ranked::NAN_RANK ? -1 : int(best.column);
  }
};

KERNEL(argmax, 1, Argmax)
