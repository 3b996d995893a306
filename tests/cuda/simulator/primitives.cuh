// The host's version of rust/cuda/kernels/primitives.cuh, with the CUDA built-ins that the kernels use.
#pragma once

#include "gpu.h"

#define DEVICE inline
#define KERNEL(name, Params, max_threads, ...)                                                   \
    static void name##_body(const Params& p);                                                    \
    extern "C" const simulated::Kernel name = {                                                  \
        [](const void* params) { name##_body(*static_cast<const Params*>(params)); },            \
        sizeof(Params), max_threads};                                                            \
    static void name##_body(const Params& p)
#define SHARED(Type, name)                    \
    static_assert(sizeof(Type) <= 48 * 1024); \
    Type& name = *static_cast<Type*>(simulated::shared_memory(sizeof(Type)))
#define TABLE const
#define UNROLL
#define NO_UNROLL

#define threadIdx simulated::builtins.thread
#define blockIdx simulated::builtins.block
#define blockDim simulated::builtins.block_size
#define gridDim simulated::builtins.grid_size
#define __syncthreads simulated::sync_block
#define __syncwarp simulated::sync_warp
#define __popc __builtin_popcount
#define fabsf __builtin_fabsf
#define sqrtf __builtin_sqrtf
#define copysignf __builtin_copysignf

struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

// A GPU has only one NaN, where a CPU passes an operand's on.
#define fmaf simulated_fmaf
inline float fmaf(float a, float b, float c) {
    const float result = __builtin_fmaf(a, b, c);
    return result == result ? result : __uint_as_float(0x7fffffff);
}

template <class T>
T __ldg(const T* from) {
    return *from;
}

template <class T>
T __shfl_xor_sync(unsigned, T x, int distance) {
    return __builtin_bit_cast(T, simulated::shuffle_xor(__builtin_bit_cast(unsigned, x), distance));
}

inline unsigned __byte_perm(unsigned x, unsigned y, unsigned selector) {
    const unsigned long long bytes = static_cast<unsigned long long>(y) << 32 | x;
    unsigned result = 0;
    for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

inline unsigned __vmaxu2(unsigned a, unsigned b) {
    const auto in_half = [&](unsigned mask) { return (a & mask) > (b & mask) ? a & mask : b & mask; };
    return in_half(0xffff) | in_half(0xffff0000);
}

// Threads take turns, and never between these two accesses.
inline unsigned atomicAdd(unsigned* address, unsigned value) { return (*address += value) - value; }

inline float half_to_float(unsigned short half) { return __builtin_bit_cast(_Float16, half); }
inline unsigned short float_to_half(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }

// A real prefetch can't fault, but one beyond the weights would be a mistake all the same.
inline void prefetch_to_l2(const void* address) { *static_cast<const volatile char*>(address); }
inline void copy_async(uint4* to, const uint4* from) {
    (void)*static_cast<const volatile unsigned*>(&to->x), (void)*static_cast<const volatile unsigned*>(&from->x);
    simulated::copy_async(to, from);
}
using simulated::wait_for_copies;

template <bool A_SIGNED, bool B_SIGNED>
void mma_m8n8k16(unsigned& c0, unsigned& c1, unsigned a, unsigned b) {
    unsigned c[] = {c0, c1};
    simulated::mma(8, 16, A_SIGNED, B_SIGNED, &a, &b, c);
    c0 = c[0], c1 = c[1];
}

#if __CUDA_ARCH__ >= 800
template <bool A_SIGNED, bool B_SIGNED>
void mma_m16n8k16(unsigned (&c)[4], unsigned a0, unsigned a1, unsigned b) {
    const unsigned a[] = {a0, a1};
    simulated::mma(16, 16, A_SIGNED, B_SIGNED, a, &b, c);
}

template <bool A_SIGNED, bool B_SIGNED>
void mma_m16n8k32(unsigned (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    simulated::mma(16, 32, A_SIGNED, B_SIGNED, a, b, c);
}
#endif
