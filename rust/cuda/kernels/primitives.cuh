// Everything that is written in PTX, or that only a CUDA compiler understands.
//
// The tests replace this one file with a version for the host, which also defines CUDA's built-in
// variables and functions, and run all the other files as they are.
#pragma once

#define DEVICE __device__ __forceinline__
// The last arguments are the most threads of a block, and perhaps the blocks that must fit on one
// multiprocessor. Together they decide the registers of a thread.
#define KERNEL(name, Params, ...) \
    extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(const __grid_constant__ Params p)
// A kernel's shared memory is one struct, of at most the 48 KiB that need no opting in.
#define SHARED(Type, name) __shared__ Type name
// A constant array in global memory, where threads can read different elements at once.
#define TABLE __device__ const
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

DEVICE float half_to_float(unsigned short half) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
    return x;
}

// Rounds to nearest, with ties to even.
DEVICE unsigned short float_to_half(float x) {
    unsigned short half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
    return half;
}

DEVICE void prefetch_to_l2(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(address)));
}

// Starts to copy 16 aligned bytes from global to shared memory. Other threads may read them once
// this thread has called `wait_for_copies` and all have passed a barrier.
DEVICE void copy_async(uint4* to, const uint4* from) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :
                 : "r"((unsigned)__cvta_generic_to_shared(to)), "l"(__cvta_generic_to_global(from))
                 : "memory");
#else
    *to = __ldg(from);
#endif
}

DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" : : : "memory");
#endif
}

// The int8 tensor-core instructions: `c += a * b`, modulo 2^32. mma.cuh has their fragments' layout.
#define WITH_TYPES(instruction)                     \
    if constexpr (A_SIGNED && B_SIGNED) {           \
        instruction("s8.s8");                       \
    } else if constexpr (A_SIGNED) {                \
        instruction("s8.u8");                       \
    } else if constexpr (B_SIGNED) {                \
        instruction("u8.s8");                       \
    } else {                                        \
        instruction("u8.u8");                       \
    }

template <bool A_SIGNED, bool B_SIGNED>
DEVICE void mma_m8n8k16(unsigned& c0, unsigned& c1, unsigned a, unsigned b) {
#define M8N8K16(types)                                                \
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32." types ".s32" \
                 " {%0, %1}, {%2}, {%3}, {%0, %1};"                   \
                 : "+r"(c0), "+r"(c1)                                 \
                 : "r"(a), "r"(b))
    WITH_TYPES(M8N8K16)
}

#if __CUDA_ARCH__ >= 800
template <bool A_SIGNED, bool B_SIGNED>
DEVICE void mma_m16n8k16(unsigned (&c)[4], unsigned a0, unsigned a1, unsigned b) {
#define M16N8K16(types)                                                \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.s32." types ".s32" \
                 " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
                 : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])      \
                 : "r"(a0), "r"(a1), "r"(b))
    WITH_TYPES(M16N8K16)
}

template <bool A_SIGNED, bool B_SIGNED>
DEVICE void mma_m16n8k32(unsigned (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
#define M16N8K32(types)                                                             \
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32." types ".s32"              \
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])                   \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
    WITH_TYPES(M16N8K32)
}
#endif
