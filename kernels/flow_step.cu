// The two ends of a flow step: active corners to tokens, and guided velocities back into the corners.
// The grid is (cells, jobs).
#include "dct.cuh"

struct StepJob {
  Spectrum spectrum;
  int guided_row, null_row;
  float step, guidance;
  int rescale;
  float gain;
};

// Where a pixel of a cell's K x K tile lies in a branch's tokens.
template <int K> struct Place {
  int token, feature;
  DEVICE Place(const StepJob& job, const Cell& cell, int y, int x) {
    if constexpr (K % 2 == 0) {
      token =
          (cell.block_row * (K / 2) + y / 2) * (job.spectrum.block_cols * (K / 2)) + cell.block_col * (K / 2) + x / 2;
    } else {
      y += cell.block_row * K, x += cell.block_col * K;
      token = y / 2 * (job.spectrum.block_cols * K / 2) + x / 2;
    }
    feature = 4 * cell.channel + y % 2 * 2 + x % 2;
  }
  template <class T> DEVICE T* in(const SpectralParams& p, int first_row) const {
    return reinterpret_cast<T*>(p.other.data) + int64_t(first_row + token) * p.other.stride + feature;
  }
};

template <class T> struct BandToTokens : T {
  static constexpr int K = T::K;
  DEVICE static void run(const SpectralParams& p) {
    const auto job = *reinterpret_cast<const StepJob*>(p.jobs[blockIdx.y]);
    const auto read = [&](const Cell& cell, auto& tile) {
      T::apply_elements(p, tile, [&](int u, int v) { return cell.coefficient(p, job.spectrum, u, v); });
    };
    T::each_cell(p, job.spectrum, read, [&](const Cell& cell, const auto& tile) {
      T::template for_each<T::PATCH>([&](int y, int r, int x) {
        const auto write = [&](int first_row) {
          bf16* target = Place<K>(job, cell, y, x).template in<bf16>(p, first_row);
          if constexpr (T::PATCH == 1) *target = bf16(tile[r][x]);
          else Floats<4>{{tile[r][x], tile[r][x + 1], tile[r + 1][x], tile[r + 1][x + 1]}}.store(target);
        };
        write(job.guided_row);
        if (job.null_row >= 0) write(job.null_row);
      });
    });
  }
};

// The L2 norm of a conditioned token over that of the guided one. A step needs it on one latent only, so it is not
// tuned.
DEVICE float norm_ratio(const float* guided, const float* null, int features, float guidance) {
  float before = 0, after = 0;
#pragma unroll 1
  for (int i = 0; i < features; ++i) {
    const float mixed = fmaf(guidance, guided[i] - null[i], null[i]);
    before = fmaf(guided[i], guided[i], before), after = fmaf(mixed, mixed, after);
  }
  return after > 0 ? sqrtf(before / after) : 0;
}

template <class T> struct EulerStep : T {
  static constexpr int K = T::K;
  static constexpr int PATCHES = K / T::PATCH;

  DEVICE static void run(const SpectralParams& p) {
    const auto job = *reinterpret_cast<const StepJob*>(p.jobs[blockIdx.y]);
    const int null_row = job.null_row < 0 ? job.guided_row : job.null_row;
    const auto read = [&](const Cell& cell, auto& tile) {
      float ratios[PATCHES * PATCHES];
#pragma unroll 1
      for (int i = 0; job.rescale && i < PATCHES * PATCHES; ++i) {
        Place<K> token(job, cell, i / PATCHES * T::PATCH, i % PATCHES * T::PATCH);
        token.feature = 0;
        ratios[i] = norm_ratio(token.template in<float>(p, job.guided_row), token.template in<float>(p, null_row),
                               4 * p.channels, job.guidance);
      }
      T::apply(p, tile, [&](int y, int x) {
        const auto load = [&](int first_row) {
          const float* source = Place<K>(job, cell, y, x).template in<float>(p, first_row);
          return T::PATCH == 1 ? Floats<4>{{*source}} : Floats<4>::load(source);
        };
        Floats<4> velocity = load(job.guided_row), null = load(null_row);
        const float ratio = job.rescale ? ratios[y / T::PATCH * PATCHES + x / T::PATCH] : 1;
#pragma unroll
        for (int i = 0; i < 4; ++i) velocity[i] = fmaf(job.guidance, velocity[i] - null[i], null[i]) * ratio;
        return velocity;
      });
      T::for_each([&](int u, int r, int v) {
        tile[r][v] = job.gain * fmaf(job.step, tile[r][v], cell.coefficient(p, job.spectrum, u, v));
      });
    };
    T::each_cell(p, job.spectrum, read, [&](const Cell& cell, const auto& tile) {
      T::for_each([&](int u, int r, int v) { cell.coefficient(p, job.spectrum, u, v) = tile[r][v]; });
    });
  }
};

#define SIDE(side)                                                \
  KERNEL(band_to_tokens_##side, 4, BandToTokens<Transform<side>>) \
  KERNEL(euler_step_##side, side > 6 ? 2 : 4, EulerStep<Transform<side>>)
EVERY_SIDE(SIDE)
// The smallest tile with twice the loads in flight, and the largest with twice as many warps to an SM.
KERNEL(band_to_tokens_2_retiled, 4, BandToTokens<Transform<2, 2, 8>>)
KERNEL(band_to_tokens_16_retiled, 3, BandToTokens<Transform<16, 2>>)
KERNEL(euler_step_16_retiled, 3, EulerStep<Transform<16, 2>>)
