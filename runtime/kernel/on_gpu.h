// All that the kernel needs from a GPU, every fence included. on_host.h is its twin.
#pragma once
#include "tables.h"

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

template <class To, class From> INLINE To bit_cast(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// Data bypasses L1, which is not coherent and would never be hit.
INLINE Pack load_pack(const u8* at) {
    Pack pack;
    asm volatile("ld.global.cg.v2.u64 {%0, %1}, [%2];"
                 : "=l"(pack.low), "=l"(pack.high) : "l"(at) : "memory");
    return pack;
}

INLINE void store_pack(u8* at, Pack pack) {
    asm volatile("st.global.v2.u64 [%0], {%1, %2};"
                 :: "l"(at), "l"(pack.low), "l"(pack.high) : "memory");
}

// Each half of a line arrives whole, with no order between them.
INLINE Pack load_line(const u8* at) {
    Pack line;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(line.low), "=l"(line.high) : "l"(at) : "memory");
    return line;
}

INLINE void store_line(u8* at, Pack line) {
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};"
                 :: "l"(at), "l"(line.low), "l"(line.high) : "memory");
}

INLINE u64 acquire(const u64* counter) {
    u64 value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(counter) : "memory");
    return value;
}

INLINE u64 clock_ns() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

INLINE void sleep_ns(u32 ns) { __nanosleep(ns); }

// Called between two looks at what `counter` will announce. True when it is time to read the clock.
INLINE bool idle(const u64*, u64, u32 looks) { return looks % 1024 == 0; }

INLINE u32 ceil_log2(u32 number) { return 32 - __clz(number - 1); }

// Products that are never fused with a sum, which would round differently from rank to rank.
INLINE float multiply(float a, float b) { return __fmul_rn(a, b); }
INLINE double multiply(double a, double b) { return __dmul_rn(a, b); }

INLINE float half_to_float(u16 half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

INLINE u16 float_to_half(float value) {
    u16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}

struct Thread {
    INLINE u32 index() const { return threadIdx.x; }
    // A power of two.
    INLINE u32 count() const { return blockDim.x; }

    // A barrier of the block, which also tells whether every thread passed `true`.
    INLINE bool all(bool vote) { return __syncthreads_and(vote); }

    // After a barrier, these order all of the block's accesses before what this thread publishes.
    INLINE void fence_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
    INLINE void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

    INLINE void publish(u64* counter, u64 value) {
        asm volatile("st.relaxed.sys.global.u64 [%0], %1;" :: "l"(counter), "l"(value) : "memory");
    }
};
