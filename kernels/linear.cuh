// The problem and the epilogue that the three linear kernels share.
#pragma once
#include "kernel.cuh"

enum Activation { NONE, GELU_TANH, GELU_ERF, SILU, SWIGLU };

struct Gemm {
  Matrix<const bf16> input, weight;  // or e4m3
  Matrix<bf16> output;               // or f32, or e4m3
  Matrix<const float> scale, bias;
  Lookup gate;
};

// As in src/backend/ops/mod.rs. A convolution is one GEMM for each phase, whose rows are `row_width` pixels to a line.
// Row (y, x) meets the input at (y, x) * stride + tap + phase - padding. A phase is a pixel of a 2 x 2 cell, and only a
// convolution that `doubles` the picture has more than the first.
struct Window {
  int channels, height, width, row_width, stride, padding, doubles;
  DEVICE int taps() const { return doubles ? 4 : 9; }
  DEVICE int2 offset(int phase, int tap) const {
    const int line = doubles ? tap / 2 : tap / 3;
    return {tap - line * (3 - doubles) + phase % 2 - padding, line + phase / 2 - padding};
  }
};

struct LinearParams {
  Gemm gemms[2];        // an absent second one has no rows
  int outputs, inputs;  // the inputs of one phase, if it is a convolution
  Activation activation;
  int accumulate, f32_output;
  Window window;
};

DEVICE float gelu_tanh(float x) {
  const float half = 0.5f * x;
  return fmaf(half, tanh_approx(x * fmaf(x * x, 0.0356774081f, 0.7978845608f)), half);
}
DEVICE float gelu_erf(float x) { return 0.5f * x * (1 + erff(x * 0.7071067812f)); }

// Finishes eight neighbouring sums of one row. Whole warps call it, and neighbouring lanes hold neighbouring columns.
// It is made before the sums, so that its loads are not waited for after them.
struct Epilogue {
  int column;
  Floats<8> bias = {};

  DEVICE Epilogue(const LinearParams& p, const Gemm& gemm, int column) : column(column) {
    if (gemm.bias && column < p.outputs) bias = Floats<8>::load(gemm.bias.data + column);
  }
  DEVICE static const float* gate_of(const Gemm& gemm, int row) {
    return gemm.gate && row < gemm.output.rows ? gemm.gate[row] : nullptr;
  }

  DEVICE void finish(const LinearParams& p, const Gemm& gemm, int row, const float* gate, Floats<8> sums) const {
    if (gemm.scale && column < p.outputs) multiply(sums, gemm.scale.data + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += bias[i];
    const auto apply = [&](auto function) {
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] = function(sums[i]);
    };
    int first = column, count = p.outputs - column;
    if (p.activation == GELU_TANH) apply([](float x) { return gelu_tanh(x); });
    else if (p.activation == GELU_ERF) apply([](float x) { return gelu_erf(x); });
    else if (p.activation == SILU) apply([](float x) { return silu(x); });
    else if (p.activation == SWIGLU) {
      apply([](float x) { return silu(x) * __shfl_down_sync(ALL_LANES, x, 1); });
      first = column / 2, count = column % 16 ? 0 : count;
    }
    if (row >= gemm.output.rows || count <= 0) return;
    if (gate) multiply(sums, gate + first);
    const int64_t offset = int64_t(row) * gemm.output.stride + first;
    if (p.f32_output) write(reinterpret_cast<float*>(gemm.output.data) + offset, sums, count, p.accumulate);
    else write(gemm.output.data + offset, sums, count, p.accumulate);
  }

 private:
  DEVICE static void multiply(Floats<8>& sums, const float* source) {
    const auto factors = Floats<8>::load(source);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] *= factors[i];
  }
  template <class T> DEVICE static void write(T* target, Floats<8> sums, int count, bool accumulate) {
    if (count < 8) {
#pragma unroll
      for (int i = 0; i < 7; ++i)
        if (i < count) target[i] = T(sums[i] + (accumulate ? float(target[i]) : 0));
      return;
    }
    if (accumulate) {
      const auto residual = Floats<8>::load(target);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] += residual[i];
    }
    sums.store(target);
  }
};
