// 3 x 3 convolutions on the loop of linear_wgmma.cuh. A tile's rows are a patch of pixels, and a step loads 64 channels
// of that patch, moved by one tap. TMA fills what lies outside the picture with zeros, which is the padding.
#include "linear_wgmma.cuh"

// A patch is of the input. When the picture is doubled it has four tiles, one for each output pixel of a 2 x 2 cell.
// The axes of a map are channel, column within a cell, cell, and row.
struct Patches : Matrices {
  static constexpr int WIDTH = 16, HEIGHT = TILE_ROWS / WIDTH;  // a warp's 16 rows are one line of it

  struct Place {
    int x, y, cell_x, cell_y;
    DEVICE Place(const Window& window, u32 row) {
      const u32 tile = row / TILE_ROWS, patch = tile >> 2 * window.shift, across = ceil_div(window.width, WIDTH);
      x = patch % across * WIDTH, y = patch / across * HEIGHT + row % TILE_ROWS / WIDTH;
      cell_x = tile & window.shift, cell_y = tile >> 1 & window.shift;
    }
  };

  DEVICE static int rows(const LinearParams& op, int gemm) {
    const int patches = ceil_div(op.window.width, WIDTH) * ceil_div(op.window.height, HEIGHT);
    return gemm ? 0 : (patches << 2 * op.window.shift) * TILE_ROWS;
  }
  DEVICE static int steps(const LinearParams& op, int depth) { return 9 * ceil_div(op.window.channels, depth); }

  // A step that overhangs the channels meets the next tap's weights with zeros.
  template <class Load>
  DEVICE static void for_each_step(const LinearParams& op, const Tile& tile, int depth, Load load) {
    const Window& window = op.window;
    const Place place(window, tile.top);
#pragma unroll 1
    for (int tap = 0; tap < 9; ++tap) {
      const int x = place.x + ((place.cell_x + tap % 3 - 1) >> window.shift),
                y = place.y + ((place.cell_y + tap / 3 - 1) >> window.shift);
#pragma unroll 1
      for (int channel = 0; channel < window.channels; channel += depth)
        load(int4{channel, 0, x, y}, tap * window.channels + channel);
    }
  }

  DEVICE static int4 output_box(const LinearParams& op, int column, int row) {
    const Place place(op.window, row);
    return {column, place.cell_x, place.x, (place.y << op.window.shift) + place.cell_y};
  }
};

KERNEL(convolution_wgmma_96, 1, LinearWgmma<bf16, 96, 2, true, PLAIN, Patches>)
KERNEL(convolution_wgmma_192, 1, LinearWgmma<bf16, 192, 2, true, PLAIN, Patches>)
