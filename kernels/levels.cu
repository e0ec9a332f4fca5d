// Pixels in [-1, 1] to 8 bits a colour. A thread takes one pixel.
#include "kernel.cuh"

struct Levels {
  struct Params {
    Matrix<const float> pixels;
    Matrix<int> output;
  };
  static constexpr Geometry GEOMETRY{256, 256};

  // The product is rounded before the integer is, as on the CPU.
  DEVICE static int level(float value) { return __float2int_rn((fminf(fmaxf(value, -1), 1) + 1) * 127.5f); }

  DEVICE static void run(const Params& p) {
    const int row = blockIdx.x * blockDim.x + threadIdx.x;
    take_turn();
    if (row >= p.output.rows) return;
    const auto colours = Floats<4>::load(p.pixels[row]);
    const bool finite = isfinite(colours[0] + colours[1] + colours[2]);
    *p.output[row] = finite ? level(colours[0]) | level(colours[1]) << 8 | level(colours[2]) << 16 : -1;
  }
};

KERNEL(levels, 8, Levels)
