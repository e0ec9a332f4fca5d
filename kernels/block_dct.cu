// Pictures to masked block-DCT coefficients and back. The grid is (cells, jobs).
#include "dct.cuh"

struct PictureJob {
  Spectrum spectrum;
  int offset, height, width;
  DEVICE float& pixel(const SpectralParams& p, const Cell& cell, int y, int x) const {
    return reinterpret_cast<float*>(p.other.data)[offset + (y * width + x) * p.channels + cell.channel];
  }
};

template <class T> struct Forward : T {
  static constexpr int K = T::K;
  DEVICE static void run(const SpectralParams& p) {
    const auto job = *reinterpret_cast<const PictureJob*>(p.jobs[blockIdx.y]);
    const auto read = [&](const Cell& cell, auto& tile) {
      T::apply_elements(p, tile, [&](int y, int x) {
        return job.pixel(p, cell, min(cell.block_row * K + y, job.height - 1),
                         min(cell.block_col * K + x, job.width - 1));
      });
    };
    T::each_cell(p, job.spectrum, read, [&](const Cell& cell, const auto& tile) {
      T::for_each([&](int u, int r, int v) {
        if (u < p.side && v < p.side) cell.coefficient(p, job.spectrum, u, v) = tile[r][v];
      });
    });
  }
};

template <class T> struct Inverse : T {
  static constexpr int K = T::K;
  DEVICE static void run(const SpectralParams& p) {
    const auto job = *reinterpret_cast<const PictureJob*>(p.jobs[blockIdx.y]);
    const auto read = [&](const Cell& cell, auto& tile) {
      T::apply_elements(p, tile, [&](int u, int v) {
        return u < p.side && v < p.side ? cell.coefficient(p, job.spectrum, u, v) : 0;
      });
    };
    T::each_cell(p, job.spectrum, read, [&](const Cell& cell, const auto& tile) {
      T::for_each([&](int y, int r, int x) {
        const int row = cell.block_row * K + y, column = cell.block_col * K + x;
        if (row < job.height && column < job.width) job.pixel(p, cell, row, column) = tile[r][x];
      });
    });
  }
};

#define BLOCK(side)                                             \
  KERNEL(block_dct_forward_##side, 4, Forward<Transform<side>>) \
  KERNEL(block_dct_inverse_##side, side == 8 ? 5 : 4, Inverse<Transform<side>>)
BLOCK(2)
BLOCK(4)
BLOCK(8)
BLOCK(16)
// These give a thread half as much of a tile, so that twice as many warps fit an SM.
KERNEL(block_dct_inverse_8_retiled, 16, Inverse<Transform<8, 4>>)
KERNEL(block_dct_forward_16_retiled, 4, Forward<Transform<16, 2>>)
KERNEL(block_dct_inverse_16_retiled, 4, Inverse<Transform<16, 2>>)
