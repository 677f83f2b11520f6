// The kernel's entry points on a GPU. NVRTC compiles them for one TYPE, OPERATOR and protocol.
#include "on_gpu.h"

#include "interpreter.h"

INLINE Arithmetic arithmetic() { return {Type(TYPE), Operator(OPERATOR)}; }
INLINE u64 thread_in_grid() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }
INLINE u64 threads_in_grid() { return u64(gridDim.x) * blockDim.x; }

// Needs at least a warp, and all blocks resident at once.
extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1) collsynth_run(const Launch launch) {
    __shared__ Block block;
    __shared__ Buffers buffers;
    static_assert(sizeof block <= 32 * sizeof(u64), "one warp copies it");
    if (threadIdx.x < sizeof block / sizeof(u64)) {
        reinterpret_cast<u64*>(&block)[threadIdx.x] =
            reinterpret_cast<const u64*>(launch.blocks + blockIdx.x)[threadIdx.x];
    }
    if (threadIdx.x == blockDim.x - 1) buffers = buffers_of(launch, launch.blocks[blockIdx.x]);
    __syncthreads();
    Thread thread;
    Interpreter<LOW_LATENCY_PROTOCOL>(launch, arithmetic(), block, buffers, thread).run();
}

extern "C" __global__ void collsynth_sweep(const Sweep work) {
    sweep(work, arithmetic(), thread_in_grid(), threads_in_grid());
}
