// Memory, copies and fills. A copy's direction is told by its pointers.
#include "runtime.h"

namespace stand_in {

// cudaPointerAttributes
struct PointerAttributes {
    MemoryType type;
    int device;
    const void *on_device, *on_host;
    long reserved[8];
};

namespace {

Result describe_pointer(PointerAttributes* attributes, const void* address) {
    *attributes = {UNREGISTERED, -2, nullptr, address, {}};
    if (cuPointerGetAttribute(&attributes->type, MEMORY_TYPE, address)) return SUCCESS;
    attributes->on_device = address;
    if (attributes->type == DEVICE_MEMORY) attributes->on_host = nullptr;
    return cuPointerGetAttribute(&attributes->device, DEVICE_ORDINAL, address);
}

}  // namespace

extern "C" {

Result cudaMalloc(void** address, size_t bytes) {
    return bytes ? with_context(cuMemAlloc_v2, address, bytes) : (*address = nullptr, SUCCESS);
}

Result cudaHostAlloc(void** address, size_t bytes, unsigned flags) {
    return bytes ? with_context(cuMemHostAlloc, address, bytes, flags)
                 : (*address = nullptr, SUCCESS);
}

Result cudaMallocHost(void** address, size_t bytes) { return cudaHostAlloc(address, bytes, 0); }
Result cudaFree(void* address) { return with_context(cuMemFree_v2, address); }
Result cudaFreeHost(void* address) { return with_context(cuMemFreeHost, address); }

Result cudaMallocAsync(void** address, size_t bytes, Stream* stream) {
    return with_context(cuMemAllocAsync, address, bytes, stream);
}

Result cudaFreeAsync(void* address, Stream* stream) {
    return with_context(cuMemFreeAsync, address, stream);
}

Result cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned flags) {
    return with_context(cuMemHostGetDevicePointer_v2, on_device, on_host, flags);
}

Result cudaMemGetInfo(size_t* free, size_t* total) {
    return with_context(cuMemGetInfo_v2, free, total);
}

Result cudaPointerGetAttributes(PointerAttributes* attributes, const void* address) {
    return with_driver(describe_pointer, attributes, address);
}

Result cudaIpcGetMemHandle(IpcHandle* handle, void* address) {
    return with_context(cuIpcGetMemHandle, handle, address);
}

Result cudaIpcOpenMemHandle(void** address, IpcHandle handle, unsigned flags) {
    return with_context(cuIpcOpenMemHandle_v2, address, handle, flags);
}

Result cudaIpcCloseMemHandle(void* address) { return with_context(cuIpcCloseMemHandle, address); }

Result cudaMemcpy(void* to, const void* from, size_t bytes, int) {
    return with_context(cuMemcpy, to, from, bytes);
}

Result cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, Stream* stream) {
    return with_context(cuMemcpyAsync, to, from, bytes, stream);
}

Result cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, Stream* stream) {
    return with_context(cuMemcpyAsync, to, from, bytes, stream);
}

Result cudaMemset(void* to, int value, size_t bytes) {
    return with_context(cuMemsetD8_v2, to, value, bytes);
}

Result cudaMemsetAsync(void* to, int value, size_t bytes, Stream* stream) {
    return with_context(cuMemsetD8Async, to, value, bytes, stream);
}
}

}  // namespace stand_in
