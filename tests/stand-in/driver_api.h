// CUDA's driver API, as far as the other stand-ins call it. Layouts and numbers are cuda.h's.
// A CUdeviceptr is passed like any pointer, so it is declared as one.
#pragma once
#include <cstddef>
#include <cstdint>

namespace stand_in {

// The runtime API gives these errors the same numbers.
#define STAND_IN_RESULTS(X)                                                                     \
    X(INVALID_VALUE, 1) X(OUT_OF_MEMORY, 2) X(NOT_INITIALIZED, 3) X(NO_DEVICE, 100)             \
    X(INVALID_DEVICE, 101) X(INVALID_IMAGE, 200) X(INVALID_CONTEXT, 201)                        \
    X(PEER_ACCESS_UNSUPPORTED, 217) X(INVALID_HANDLE, 400) X(ILLEGAL_STATE, 401)                \
    X(NOT_FOUND, 500) X(NOT_READY, 600) X(PEER_ACCESS_ALREADY_ENABLED, 704)                     \
    X(CONTEXT_IS_DESTROYED, 709) X(COOPERATIVE_LAUNCH_TOO_LARGE, 720) X(NOT_SUPPORTED, 801)     \
    X(STREAM_CAPTURE_UNSUPPORTED, 900) X(STREAM_CAPTURE_INVALIDATED, 901)                       \
    X(STREAM_CAPTURE_MERGE, 902) X(STREAM_CAPTURE_UNMATCHED, 903)                               \
    X(STREAM_CAPTURE_UNJOINED, 904) X(STREAM_CAPTURE_ISOLATION, 905)                            \
    X(STREAM_CAPTURE_IMPLICIT, 906) X(CAPTURED_EVENT, 907) X(STREAM_CAPTURE_WRONG_THREAD, 908)

enum Result : int {
    SUCCESS = 0,
#define X(name, number) name = number,
    STAND_IN_RESULTS(X)
#undef X
};

enum CaptureMode : int { GLOBAL, THREAD_LOCAL, RELAXED };
enum CaptureStatus : int { NOT_CAPTURING, CAPTURING, INVALIDATED };
enum MemoryType : int { UNREGISTERED, HOST_MEMORY, DEVICE_MEMORY };
enum PointerAttribute : int { MEMORY_TYPE = 2, DEVICE_ORDINAL = 9 };
constexpr unsigned EVENT_DISABLE_TIMING = 2;

struct Context;
struct Stream;
struct Event;
struct Graph;
struct Executable;
struct UserObject;
struct IpcHandle {
    char bytes[64];
};

extern "C" {
Result cuInit(unsigned flags);
Result cuDriverGetVersion(int* version);
Result cuGetErrorName(Result result, const char** name);
Result cuGetErrorString(Result result, const char** text);
Result cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags,
                           int* status);

Result cuDeviceGetCount(int* count);
Result cuDeviceGetName(char* name, int length, int device);
Result cuDeviceGetUuid_v2(void* bytes, int device);
Result cuDeviceGetPCIBusId(char* id, int length, int device);
Result cuDeviceGetAttribute(int* value, int attribute, int device);
Result cuDeviceCanAccessPeer(int* can, int device, int peer);

Result cuDevicePrimaryCtxRetain(Context** context, int device);
Result cuCtxGetCurrent(Context** context);
Result cuCtxSetCurrent(Context* context);
Result cuCtxPushCurrent_v2(Context* context);
Result cuCtxPopCurrent_v2(Context** context);
Result cuCtxGetDevice(int* device);
Result cuCtxSynchronize();
Result cuCtxEnablePeerAccess(Context* peer, unsigned flags);
Result cuCtxGetStreamPriorityRange(int* least, int* greatest);

Result cuMemAlloc_v2(void** address, size_t bytes);
Result cuMemFree_v2(void* address);
Result cuMemAllocAsync(void** address, size_t bytes, Stream* stream);
Result cuMemFreeAsync(void* address, Stream* stream);
Result cuMemHostAlloc(void** address, size_t bytes, unsigned flags);
Result cuMemHostGetDevicePointer_v2(void** on_device, void* on_host, unsigned flags);
Result cuMemFreeHost(void* address);
Result cuMemGetInfo_v2(size_t* free, size_t* total);
Result cuPointerGetAttribute(void* value, int attribute, const void* address);
Result cuIpcGetMemHandle(IpcHandle* handle, void* address);
Result cuIpcOpenMemHandle_v2(void** address, IpcHandle handle, unsigned flags);
Result cuIpcCloseMemHandle(void* address);

Result cuMemcpy(void* to, const void* from, size_t bytes);
Result cuMemcpyAsync(void* to, const void* from, size_t bytes, Stream* stream);
Result cuMemsetD8_v2(void* to, unsigned char value, size_t bytes);
Result cuMemsetD8Async(void* to, unsigned char value, size_t bytes, Stream* stream);

Result cuStreamCreateWithPriority(Stream** stream, unsigned flags, int priority);
Result cuStreamDestroy_v2(Stream* stream);
Result cuStreamGetPriority(Stream* stream, int* priority);
Result cuStreamGetCtx(Stream* stream, Context** context);
Result cuStreamQuery(Stream* stream);
Result cuStreamSynchronize(Stream* stream);
Result cuStreamWaitEvent(Stream* stream, Event* event, unsigned flags);
Result cuLaunchHostFunc(Stream* stream, void (*function)(void*), void* data);

Result cuEventCreate(Event** event, unsigned flags);
Result cuEventDestroy_v2(Event* event);
Result cuEventRecord(Event* event, Stream* stream);
Result cuEventRecordWithFlags(Event* event, Stream* stream, unsigned flags);
Result cuEventQuery(Event* event);
Result cuEventSynchronize(Event* event);
Result cuEventElapsedTime_v2(float* milliseconds, Event* start, Event* end);

Result cuThreadExchangeStreamCaptureMode(CaptureMode* mode);
Result cuStreamBeginCapture_v2(Stream* stream, CaptureMode mode);
Result cuStreamEndCapture(Stream* stream, Graph** graph);
Result cuStreamIsCapturing(Stream* stream, CaptureStatus* status);
Result cuStreamGetCaptureInfo_v3(Stream* stream, CaptureStatus* status, uint64_t* id, Graph** graph,
                                 const void** nodes, const void** edges, size_t* node_count);
Result cuGraphGetNodes(Graph* graph, void** nodes, size_t* count);
Result cuGraphInstantiateWithFlags(Executable** executable, Graph* graph, uint64_t flags);
Result cuGraphLaunch(Executable* executable, Stream* stream);
Result cuGraphExecDestroy(Executable* executable);
Result cuGraphDestroy(Graph* graph);
Result cuUserObjectCreate(UserObject** object, void* data, void (*destroy)(void*), unsigned count,
                          unsigned flags);
Result cuUserObjectRelease(UserObject* object, unsigned count);
Result cuGraphRetainUserObject(Graph* graph, UserObject* object, unsigned count, unsigned flags);
}

}  // namespace stand_in
