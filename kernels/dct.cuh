// A K x K transform in one thread's registers, and the thread layout that the spectral kernels share.
//
// A thread owns one channel of one block. Channels are innermost in coefficients, pictures and tokens alike, so a
// warp's accesses are contiguous in all three.
#pragma once
#include "kernel.cuh"

struct Spectrum {
  int offset, block_rows, block_cols;
};

struct SpectralParams {
  float* coefficients;
  Matrix<const int> jobs;
  Matrix<char> other;  // pictures, tokens or velocities
  int channels, block, side;
  float basis[16 * 16];  // [output][input], K to a row, scale included; a constant-bank operand of each FMA
};

// One channel of one block of a workspace.
struct Cell {
  int index, count, channel, block_row, block_col;
  DEVICE Cell(const SpectralParams& p, const Spectrum& spectrum, int index)
      : index(index), count(spectrum.block_rows * spectrum.block_cols * p.channels) {
    const u32 block = u32(index) / p.channels;
    channel = index - block * p.channels, block_row = block / u32(max(spectrum.block_cols, 1)),
    block_col = block - block_row * spectrum.block_cols;
  }
  DEVICE explicit operator bool() const { return index < count; }
  DEVICE float& coefficient(const SpectralParams& p, const Spectrum& spectrum, int u, int v) const {
    return p.coefficients[spectrum.offset + index + (u * p.block + v) * count];
  }
};

// Beyond 8 x 8 a tile does not fit a thread, so each warp of a block reads four of its columns and makes four rows.
// Small tiles go several to a thread, to keep enough loads in flight.
template <int SIDE
, int THREAD_ROWS = (SIDE <= 8 ? SIDE : 4), int THREAD_CELLS = (SIDE <= 2 ? 4 : 1) > struct Transform {
  static constexpr int K = SIDE
  , ROWS = THREAD_ROWS, CELLS = THREAD_CELLS;
  static constexpr int PARTS = ceil_div(K, ROWS), LANES = PARTS > 1 ? 32 : 128;
  // An even tile is whole tokens, and is read as their 2 x 2 patches.
  static constexpr int PATCH = K % 2 ? 1 : 2;
  static constexpr Geometry GEOMETRY{LANES * PARTS, 1, LANES * CELLS};
  using Params = SpectralParams;
  using Tile = float[ROWS][K];

  DEVICE static int cell_index(int i) { return (blockIdx.x * CELLS + i) * LANES + threadIdx.x % LANES; }

  // basis x input, for the ROWS columns from `first` on. Columns past the tile repeat its last ones.
  template <class Load>
  DEVICE static void transform_columns(const Params& p, float (&out)[K][ROWS], int first, Load load) {
#pragma unroll
    for (int x = 0; x < ROWS; x += PATCH)
#pragma unroll
      for (int y = 0; y < K; y += PATCH) {
        const Floats<4> patch = load(y, K % ROWS ? min(first + x, K - PATCH) : first + x);
#pragma unroll
        for (int i = 0; i < PATCH * PATCH; ++i)
#pragma unroll
          for (int r = 0; r < K; ++r)
            out[r][x + i % PATCH] = fmaf(p.basis[r * K + y + i / PATCH], patch[i], out[r][x + i % PATCH]);
      }
  }

  // Trades this warp's columns for its rows.
  DEVICE static void exchange(const float (&columns)[K][ROWS], Tile& rows, int first) {
    __shared__ float whole[PARTS * ROWS][PARTS * ROWS][LANES];
    const int lane = threadIdx.x % LANES;
#pragma unroll
    for (int i = 0; i < K * ROWS; ++i) whole[i / ROWS][first + i % ROWS][lane] = columns[i / ROWS][i % ROWS];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ROWS * K; ++i) rows[i / K][i % K] = whole[min(first + i / K, K - 1)][i % K][lane];
  }

  // This thread's rows of basis x input x basis^T. `load(y, x)` gives the patch of the input there, row by row.
  template <class Load> DEVICE static void apply(const Params& p, Tile& tile, Load load) {
    Tile half = {};
    if constexpr (PARTS == 1) {
      transform_columns(p, half, 0, load);
    } else {
      const int first = warp_index() * ROWS;
      float columns[K][ROWS] = {};
      transform_columns(p, columns, first, load);
      exchange(columns, half, first);
    }
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
#pragma unroll
      for (int column = 0; column < K; ++column) {
        tile[r][column] = 0;
#pragma unroll
        for (int x = 0; x < K; ++x) tile[r][column] = fmaf(p.basis[column * K + x], half[r][x], tile[r][column]);
      }
  }

  // As `apply`, from single elements.
  template <class Load> DEVICE static void apply_elements(const Params& p, Tile& tile, Load element) {
    apply(p, tile, [&](int y, int x) {
      Floats<4> patch;
#pragma unroll
      for (int i = 0; i < PATCH * PATCH; ++i) patch[i] = element(y + i / PATCH, x + i % PATCH);
      return patch;
    });
  }

  // Calls `visit(y, r, x)` for every STEP-th row and column of this thread's part; y is the row in the whole tile.
  template <int STEP = 1, class Visit> DEVICE static void for_each(Visit visit) {
    const int first = PARTS > 1 ? threadIdx.x / LANES * ROWS : 0;  // no shuffle: only some lanes may be here
#pragma unroll
    for (int r = 0; r < ROWS; r += STEP)
#pragma unroll
      for (int x = 0; x < K; x += STEP)
        if (K % ROWS == 0 || first + r < K) visit(first + r, r, x);
  }

  // Runs `read(cell, tile)` for all of this thread's cells, and only then `write(cell, tile)`, which might alias them.
  template <class Read, class Write>
  DEVICE static void each_cell(const Params& p, const Spectrum& spectrum, Read read, Write write) {
    Tile tiles[CELLS];
    let_next_kernel_start();
    wait_for_previous_kernel();
    const int last = spectrum.block_rows * spectrum.block_cols * p.channels - 1;
    if (cell_index(0) - int(threadIdx.x % LANES) > last) return;
#pragma unroll
    for (int i = 0; i < CELLS; ++i) read(Cell(p, spectrum, min(cell_index(i), last)), tiles[i]);
#pragma unroll
    for (int i = 0; i < CELLS; ++i)
      if (cell_index(i) <= last) write(Cell(p, spectrum, min(cell_index(i), last)), tiles[i]);
  }
};

#define EVERY_SIDE(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15) X(16)
