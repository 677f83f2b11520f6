// The current device, errors, and what devices are like.
#include <cstring>
#include <mutex>
#include <utility>

#include "runtime.h"

namespace stand_in {

// cudaDeviceProp. Fields that stay 0 are lumped together.
struct Properties {
    char name[256], uuid[16], luid[12];
    size_t memory, shared_memory_per_block;
    int registers_per_block, warp_size;
    size_t pitch;
    int threads_per_block, threads_along[3], blocks_along[3];
    size_t constant_memory;
    int major, minor;
    size_t texture_alignments[2];
    int sms, integrated, maps_host_memory, texture_and_surface_limits[39];
    size_t surface_alignment;
    int concurrent_kernels, ecc, pci_bus, pci_device, pci_domain, tcc, copy_engines;
    int unified_addressing, bus_width, l2_cache, persisting_l2_cache, threads_per_sm;
    int stream_priorities, l1_caches[2];
    size_t shared_memory_per_sm;
    int registers_per_sm, managed_memory_features[8], cooperative_launch;
    size_t shared_memory_per_block_opt_in;
    int pageable_memory_features[2], blocks_per_sm, later_features[79];
};
static_assert(sizeof(Properties) == 1008);

namespace {

thread_local Result last_error = SUCCESS;

// The runtime holds one reference to each context that it has used.
Result primary_context(Context** context, int device) {
    static std::mutex lock;
    static Context* retained[GPUS_PER_NODE];
    if (unsigned(device) >= GPUS_PER_NODE) return INVALID_DEVICE;
    const std::lock_guard<std::mutex> guard(lock);
    const Result result =
        retained[device] ? SUCCESS : cuDevicePrimaryCtxRetain(&retained[device], device);
    return *context = retained[device], result;
}

Result set_device(int device) {
    Context* context;
    const Result result = primary_context(&context, device);
    return result ? result : cuCtxSetCurrent(context);
}

Result get_device(int* device) {
    const Result result = cuCtxGetDevice(device);
    return result == INVALID_CONTEXT ? (*device = 0, SUCCESS) : result;
}

Result enable_peer(int device, unsigned flags) {
    Context* peer;
    const Result result = primary_context(&peer, device);
    return result ? result : cuCtxEnablePeerAccess(peer, flags);
}

Result get_properties(Properties* properties, int device) {
    Properties& it = *properties = {};
    if (const Result result = cuDeviceGetName(it.name, sizeof it.name, device)) return result;
    cuDeviceGetUuid_v2(it.uuid, device);
    const auto attribute = [&](int number) {
        int value;
        return cuDeviceGetAttribute(&value, number, device), value;
    };
    it.memory = memory_bytes();
    it.threads_per_block = attribute(1);
    for (int axis = 0; axis < 3; ++axis) {
        it.threads_along[axis] = attribute(2 + axis), it.blocks_along[axis] = attribute(5 + axis);
    }
    it.shared_memory_per_block = attribute(8), it.warp_size = attribute(10);
    it.registers_per_block = attribute(12), it.sms = attribute(16);
    it.maps_host_memory = attribute(19), it.concurrent_kernels = attribute(31);
    it.pci_bus = attribute(33), it.l2_cache = attribute(38), it.threads_per_sm = attribute(39);
    it.unified_addressing = attribute(41), it.major = attribute(75), it.minor = attribute(76);
    it.stream_priorities = attribute(78), it.shared_memory_per_sm = attribute(81);
    it.registers_per_sm = attribute(82), it.cooperative_launch = attribute(95);
    it.shared_memory_per_block_opt_in = attribute(97), it.blocks_per_sm = attribute(106);
    return SUCCESS;
}

}  // namespace

Result remember(Result result) {
    if (result != SUCCESS && result != NOT_READY) last_error = result;
    return result;
}

Result ensure_context() {
    Context* context = nullptr;
    if (cuCtxGetCurrent(&context) == SUCCESS && context) return SUCCESS;
    return with_driver(set_device, 0);
}

extern "C" {

Result cudaGetLastError() { return std::exchange(last_error, SUCCESS); }
Result cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorName(Result result) {
    const char* name;
    return cuGetErrorName(result, &name) ? "unrecognized error code" : name;
}

const char* cudaGetErrorString(Result result) {
    const char* text;
    return cuGetErrorString(result, &text) ? "unrecognized error code" : text;
}

Result cudaDriverGetVersion(int* version) { return cuDriverGetVersion(version); }
Result cudaRuntimeGetVersion(int* version) { return cuDriverGetVersion(version); }

Result cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                        uint64_t flags, int* status) {
    return with_driver(cuGetProcAddress_v2, name, function, version, flags, status);
}

Result cudaGetDeviceCount(int* count) { return *count = 0, with_driver(cuDeviceGetCount, count); }
Result cudaSetDevice(int device) { return with_driver(set_device, device); }
Result cudaGetDevice(int* device) { return with_driver(get_device, device); }
Result cudaDeviceSynchronize() { return with_context(cuCtxSynchronize); }

Result cudaGetDeviceProperties(Properties* properties, int device) {
    return with_driver(get_properties, properties, device);
}

Result cudaDeviceGetAttribute(int* value, int attribute, int device) {
    return with_driver(cuDeviceGetAttribute, value, attribute, device);
}

Result cudaDeviceGetPCIBusId(char* id, int length, int device) {
    return with_driver(cuDeviceGetPCIBusId, id, length, device);
}

Result cudaDeviceCanAccessPeer(int* can, int device, int peer) {
    return with_driver(cuDeviceCanAccessPeer, can, device, peer);
}

Result cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
    return with_context(enable_peer, peer, flags);
}

Result cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    return with_context(cuCtxGetStreamPriorityRange, least, greatest);
}
}

}  // namespace stand_in
