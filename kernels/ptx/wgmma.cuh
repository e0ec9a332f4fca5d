// Hopper's warpgroup GEMMs: D[64, N] (+)= A[64, 16] B[N, 16]^T. Warp w holds rows 16 w on, laid out as in mma.cuh.
#pragma once
#include "mma.cuh"

// Bits 0-13 address / 16, 16-29 leading byte offset / 16, 32-45 stride byte offset / 16, 62-63 swizzle (1 = 128B).
struct Descriptor {
  u32 low, high;
  DEVICE Descriptor operator+(int bytes) const { return {low + bytes / 16, high}; }
  DEVICE u64 bits() const { return u64(high) << 32 | low; }
};
DEVICE Descriptor descriptor_128b(u32 address, u32 leading, u32 stride) {
  return {(address & 0x3ffff) >> 4 | leading >> 4 << 16, stride >> 4 | 1u << 30};
}
// Rows are M or N and hold 128 bytes of K. The next K step is + 32 bytes.
DEVICE Descriptor k_major(u32 address) { return descriptor_128b(address, 0, 1024); }
// Rows are K and hold 64 bf16 of N; the next 64 of N lie `box_bytes` on. The next K step is + 2048 bytes.
DEVICE Descriptor mn_major(u32 address, u32 box_bytes) { return descriptor_128b(address, box_bytes, 1024); }

// Before the first wgmma of a batch, and after any ordinary write to its accumulator or A registers.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// No instruction: stops the compiler from moving arithmetic on these registers across a wait or a fence.
template <int N> DEVICE void pin(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory");
}
template <int N> DEVICE void pin(u32 (&a)[N][4]) {
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) asm volatile("" : "+r"(a[i / 4][i % 4])::"memory");
}

#define TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define FORTY TEN() TEN(1) TEN(2) TEN(3)
#define NAMES_96 FORTY "%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_128 FORTY TEN(4) TEN(5) "%60,%61,%62,%63"
#define NAMES_192 FORTY TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) "%90,%91,%92,%93,%94,%95"
#define NAMES_256 \
  FORTY TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127"
#define D8(i)                                                                                                 \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), \
      "+f"(d[i + 7])
#define REGISTERS_96 D8(0), D8(8), D8(16), D8(24), D8(32), D8(40)
#define REGISTERS_128 REGISTERS_96, D8(48), D8(56)
#define REGISTERS_192 REGISTERS_128, D8(64), D8(72), D8(80), D8(88)
#define REGISTERS_256 REGISTERS_192, D8(96), D8(104), D8(112), D8(120)

#define WGMMA_ASM(N, types, operands, flag, transposes)                                                               \
  asm volatile("{.reg .pred p; setp.ne.b32 p, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #N types " {" NAMES_##N \
               "}, " operands ", p, 1, 1" transposes ";}"                                                             \
               : REGISTERS_##N                                                                                        \
               : "l"(a.bits()), "l"(b.bits()), "r"(int(accumulate)))
// wgmma<Operand>(d, a, b, accumulate): 32 bytes of K, both operands K-major in shared memory; the size of d picks N.
#define DEFINE_WGMMA(N, operands, flag)                                                                        \
  template <class Operand> DEVICE void wgmma(float (&d)[N / 2], Descriptor a, Descriptor b, bool accumulate) { \
    if constexpr (sizeof(Operand) == 2) WGMMA_ASM(N, "k16.f32.bf16.bf16", operands, flag, ", 0, 0");           \
    else WGMMA_ASM(N, "k32.f32.e4m3.e4m3", operands, flag, "");                                                \
  }
DEFINE_WGMMA(96, "%48, %49", "%50")
DEFINE_WGMMA(128, "%64, %65", "%66")
DEFINE_WGMMA(192, "%96, %97", "%98")
DEFINE_WGMMA(256, "%128, %129", "%130")

// N = 128, with A in registers, whose bytes lie alike for both types. An MN-major B needs both its descriptor and this
// transpose flag, which e4m3 lacks.
enum Major { K_MAJOR, MN_MAJOR };
#define WGMMA_FROM_REGISTERS(types, transpose)                                                                   \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %69, 0; wgmma.mma_async.sync.aligned.m64n128" types " {" NAMES_128 \
               "}, {%64, %65, %66, %67}, %68, p, 1, 1" transpose ";}"                                            \
               : REGISTERS_128                                                                                   \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()), "r"(int(accumulate)), "n"(int(B)))
template <class Operand, Major B> DEVICE void wgmma(float (&d)[64], const u32 (&a)[4], Descriptor b, bool accumulate) {
  static_assert(sizeof(Operand) == 2 || B == K_MAJOR);
  if constexpr (sizeof(Operand) == 2) WGMMA_FROM_REGISTERS("k16.f32.bf16.bf16", ", %70");
  else WGMMA_FROM_REGISTERS("k32.f32.e4m3.e4m3", "");
}
