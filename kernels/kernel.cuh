// What a kernel shares with its launcher in src/backend/cuda. The ops themselves are defined in src/backend/ops.
#pragma once
#include "ptx/basics.cuh"

// A tensor. An absent one has no data.
template <class T> struct Matrix {
  T* data;
  int rows, stride;
  DEVICE T* operator[](int row) const { return data + int64_t(row) * stride; }
  DEVICE explicit operator bool() const { return data != nullptr; }
  // For a parameter whose element type the kernel's name decides.
  template <class Element> DEVICE Matrix<Element> as() const { return {(Element*)data, rows, stride}; }
};

struct Lookup {
  Matrix<const float> table;
  Matrix<const int> index;
  DEVICE const float* operator[](int row) const { return table[index ? *index[row] : 0]; }
  DEVICE explicit operator bool() const { return bool(table); }
};

// The launcher reads this from the module, so that no size is written down twice.
struct Geometry {
  int threads;
  int tile_rows = 1, tile_cols = 1;  // one block's share of the work, in its op's own units
  int shared_bytes = 0;
  int cluster = 1;
  int store_cols = 0;   // of a TMA store box
  int weight_rows = 0;  // of a TMA box of weights
  int parameter_bytes = 0;

  template <class Params> __host__ __device__ constexpr Geometry taking() const {
    Geometry geometry = *this;
    geometry.parameter_bytes = sizeof(Params);
    return geometry;
  }
};

DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return shared_address(dynamic_shared);
}

// Exports a struct that has Params, GEOMETRY and run() under a name that profilers can show.
#define KERNEL(name, blocks_per_sm, ...)                                                     \
  extern "C" {                                                                               \
  __device__ Geometry name##_geometry = __VA_ARGS__::GEOMETRY.taking<__VA_ARGS__::Params>(); \
  __global__ void __launch_bounds__(__VA_ARGS__::GEOMETRY.threads, blocks_per_sm)            \
      name(const __grid_constant__ __VA_ARGS__::Params params) {                             \
    __VA_ARGS__::run(params);                                                                \
  }                                                                                          \
  }
