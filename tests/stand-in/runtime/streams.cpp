// Streams, events and graphs.
#include "runtime.h"

namespace stand_in {

extern "C" {

Result cudaStreamCreateWithPriority(Stream** stream, unsigned flags, int priority) {
    return with_context(cuStreamCreateWithPriority, stream, flags, priority);
}

Result cudaStreamCreateWithFlags(Stream** stream, unsigned flags) {
    return cudaStreamCreateWithPriority(stream, flags, 0);
}

Result cudaStreamCreate(Stream** stream) { return cudaStreamCreateWithFlags(stream, 0); }
Result cudaStreamDestroy(Stream* stream) { return with_driver(cuStreamDestroy_v2, stream); }
Result cudaStreamQuery(Stream* stream) { return with_context(cuStreamQuery, stream); }
Result cudaStreamSynchronize(Stream* stream) { return with_context(cuStreamSynchronize, stream); }

Result cudaStreamGetPriority(Stream* stream, int* priority) {
    return with_context(cuStreamGetPriority, stream, priority);
}

Result cudaStreamWaitEvent(Stream* stream, Event* event, unsigned flags) {
    return with_context(cuStreamWaitEvent, stream, event, flags);
}

Result cudaLaunchHostFunc(Stream* stream, void (*function)(void*), void* data) {
    return with_context(cuLaunchHostFunc, stream, function, data);
}

Result cudaEventCreateWithFlags(Event** event, unsigned flags) {
    return with_context(cuEventCreate, event, flags);
}

Result cudaEventRecordWithFlags(Event* event, Stream* stream, unsigned flags) {
    return with_context(cuEventRecordWithFlags, event, stream, flags);
}

Result cudaEventCreate(Event** event) { return cudaEventCreateWithFlags(event, 0); }
Result cudaEventRecord(Event* event, Stream* stream) {
    return with_context(cuEventRecord, event, stream);
}
Result cudaEventDestroy(Event* event) { return with_driver(cuEventDestroy_v2, event); }
Result cudaEventQuery(Event* event) { return with_driver(cuEventQuery, event); }
Result cudaEventSynchronize(Event* event) { return with_driver(cuEventSynchronize, event); }

Result cudaEventElapsedTime(float* milliseconds, Event* start, Event* end) {
    return with_driver(cuEventElapsedTime_v2, milliseconds, start, end);
}

Result cudaThreadExchangeStreamCaptureMode(CaptureMode* mode) {
    return with_driver(cuThreadExchangeStreamCaptureMode, mode);
}

Result cudaStreamBeginCapture(Stream* stream, CaptureMode mode) {
    return with_context(cuStreamBeginCapture_v2, stream, mode);
}

Result cudaStreamEndCapture(Stream* stream, Graph** graph) {
    return with_context(cuStreamEndCapture, stream, graph);
}

Result cudaStreamIsCapturing(Stream* stream, CaptureStatus* status) {
    return with_context(cuStreamIsCapturing, stream, status);
}

Result cudaStreamGetCaptureInfo(Stream* stream, CaptureStatus* status, uint64_t* id, Graph** graph,
                                const void** nodes, const void** edges, size_t* node_count) {
    return with_context(cuStreamGetCaptureInfo_v3, stream, status, id, graph, nodes, edges,
                        node_count);
}

Result cudaGraphGetNodes(Graph* graph, void** nodes, size_t* count) {
    return with_driver(cuGraphGetNodes, graph, nodes, count);
}

Result cudaGraphInstantiateWithFlags(Executable** executable, Graph* graph, uint64_t flags) {
    return with_context(cuGraphInstantiateWithFlags, executable, graph, flags);
}

Result cudaGraphInstantiate(Executable** executable, Graph* graph, uint64_t flags) {
    return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

Result cudaGraphLaunch(Executable* executable, Stream* stream) {
    return with_context(cuGraphLaunch, executable, stream);
}

Result cudaGraphExecDestroy(Executable* executable) {
    return with_driver(cuGraphExecDestroy, executable);
}

Result cudaGraphDestroy(Graph* graph) { return with_driver(cuGraphDestroy, graph); }

Result cudaUserObjectCreate(UserObject** object, void* data, void (*destroy)(void*), unsigned count,
                            unsigned flags) {
    return with_driver(cuUserObjectCreate, object, data, destroy, count, flags);
}

Result cudaUserObjectRelease(UserObject* object, unsigned count) {
    return with_driver(cuUserObjectRelease, object, count);
}

Result cudaGraphRetainUserObject(Graph* graph, UserObject* object, unsigned count, unsigned flags) {
    return with_driver(cuGraphRetainUserObject, graph, object, count, flags);
}
}

}  // namespace stand_in
