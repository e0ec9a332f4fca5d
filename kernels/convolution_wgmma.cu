// Convolutions on the loop of linear_wgmma.cuh. A tile's rows are a patch of pixels, and a step loads 64 channels
// of that patch, moved by one tap. TMA fills what lies outside the picture with zeros, which is the padding.
#include "linear_wgmma.cuh"

// A patch is of the input, and has a tile for each phase. Two patches take turns, since the two tiles of a cluster
// share their weights and so their phase. The axes of a map are channel, column within a cell, cell, and row.
// With HALF_STEPS a pixel has up to 96 channels, so the second step of each tap multiplies only 32 of them.
template <bool HALVES> struct Patches : Matrices {
  static constexpr bool HALF_STEPS = HALVES;
  static constexpr int WIDTH = 16, HEIGHT = TILE_ROWS / WIDTH;  // a warp's 16 rows are one line of it

  struct Place {
    int x, y, phase;
    DEVICE Place(const Window& window, u32 row) {
      const u32 tile = row / TILE_ROWS, across = ceil_div(window.width, WIDTH);
      const u32 patch = window.doubles ? tile / 8 * 2 + tile % 2 : tile;
      x = patch % across * WIDTH, y = patch / across * HEIGHT + row % TILE_ROWS / WIDTH;
      phase = window.doubles ? tile / 2 % 4 : 0;
    }
  };

  DEVICE static int rows(const LinearParams& op, int gemm) {
    const int pairs = ceil_div(ceil_div(op.window.width, WIDTH) * ceil_div(op.window.height, HEIGHT), 2);
    return gemm ? 0 : pairs * (op.window.doubles ? 8 : 2) * TILE_ROWS;
  }
  DEVICE static int steps(const LinearParams& op, int depth) {
    return op.window.taps() * ceil_div(op.window.channels, depth);
  }

  // A step that overhangs the channels meets the next tap's weights with zeros.
  template <class Load>
  DEVICE static void for_each_step(const LinearParams& op, const Tile& tile, int depth, Load load) {
    const Window& window = op.window;
    const Place place(window, tile.top);
#pragma unroll 1
    for (int tap = 0; tap < window.taps(); ++tap) {
      const int2 offset = window.offset(place.phase, tap);
      const int first = place.phase * op.inputs + tap * window.channels;
#pragma unroll 1
      for (int channel = 0; channel < window.channels; channel += depth)
        load(int4{channel, 0, place.x + offset.x, place.y + offset.y}, first + channel);
    }
  }

  DEVICE static int4 output_box(const LinearParams& op, int column, int row) {
    const Place place(op.window, row);
    return {column, place.phase % 2, place.x, (place.y << op.window.doubles) + place.phase / 2};
  }
};

KERNEL(convolution_wgmma_96, 1, LinearWgmma<bf16, 96, 2, true, PLAIN, Patches<false>>)
KERNEL(convolution_wgmma_192, 1, LinearWgmma<bf16, 192, 2, true, PLAIN, Patches<false>>)
KERNEL(convolution_wgmma_96_from_96, 1, LinearWgmma<bf16, 96, 2, true, PLAIN, Patches<true>>)
KERNEL(convolution_wgmma_192_from_96, 1, LinearWgmma<bf16, 192, 2, true, PLAIN, Patches<true>>)
