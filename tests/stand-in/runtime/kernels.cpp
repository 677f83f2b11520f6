// Kernels that nvcc compiled into the job, such as PyTorch's. A launch takes its place in a stream
// or a graph, and computes nothing.
#include "runtime.h"

namespace stand_in {

struct Dimensions {
    unsigned x, y, z;
};

// The start of cudaLaunchConfig_t.
struct LaunchConfig {
    Dimensions grid, block;
    size_t shared_bytes;
    Stream* stream;
};

// The start of cudaFuncAttributes, and room for the rest.
struct FunctionAttributes {
    size_t shared_bytes, constant_bytes, local_bytes;
    int threads_per_block, registers, ptx_version, binary_version, rest[26];
};
static_assert(sizeof(FunctionAttributes) == 144);

namespace {

// What stands between <<< and >>>. Arguments are evaluated after it, and may launch too.
thread_local std::vector<LaunchConfig> configurations;

Result skip_kernel(Stream* stream) {
    return with_context(launch, stream, Work{"a skipped kernel"});
}

}  // namespace

extern "C" {

void** __cudaRegisterFatBinary(void*) {
    static void* handle;
    return &handle;
}

void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}

Result __cudaGetKernel(const void** kernel, const void* function) {
    return *kernel = function, SUCCESS;
}

unsigned __cudaPushCallConfiguration(Dimensions grid, Dimensions block, size_t shared_bytes,
                                     Stream* stream) {
    return configurations.push_back({grid, block, shared_bytes, stream}), 0;
}

Result __cudaPopCallConfiguration(Dimensions* grid, Dimensions* block, size_t* shared_bytes,
                                  Stream** stream) {
    const LaunchConfig last = configurations.back();
    configurations.pop_back();
    *grid = last.grid, *block = last.block, *shared_bytes = last.shared_bytes,
    *stream = last.stream;
    return SUCCESS;
}

Result __cudaLaunchKernel(const void*, Dimensions, Dimensions, void**, size_t, Stream* stream) {
    return skip_kernel(stream);
}

Result cudaLaunchKernel(const void*, Dimensions, Dimensions, void**, size_t, Stream* stream) {
    return skip_kernel(stream);
}

Result cudaLaunchCooperativeKernel(const void*, Dimensions, Dimensions, void**, size_t,
                                   Stream* stream) {
    return skip_kernel(stream);
}

Result cudaLaunchKernelExC(const LaunchConfig* config, const void*, void**) {
    return skip_kernel(config->stream);
}

Result cudaFuncSetAttribute(const void*, int, int) { return SUCCESS; }

Result cudaFuncGetAttributes(FunctionAttributes* attributes, const void*) {
    return *attributes = {0, 0, 0, 1024, 32, 90, 90, {}}, SUCCESS;
}

Result cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
    return *blocks = 1, SUCCESS;
}

Result cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t,
                                                              unsigned) {
    return *blocks = 1, SUCCESS;
}
}

}  // namespace stand_in
