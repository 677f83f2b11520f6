// Streams, and the order that the legacy stream adds among them.
#include <algorithm>

#include "driver.h"

namespace stand_in {

std::set<Stream*>& streams = forever<std::set<Stream*>>();

namespace {

constexpr uintptr_t LEGACY_HANDLE = 1, PER_THREAD_HANDLE = 2;
constexpr unsigned NON_BLOCKING = 1;

Stream* new_stream(Context& context, bool blocking) {
    return *streams.insert(new Stream{&context, blocking}).first;
}

// A task that finishes when the stream's work so far has.
TaskNumber end_of(Stream& stream) {
    if (stream.capture) {
        invalidate(*stream.capture, STREAM_CAPTURE_UNSUPPORTED, "waits for a stream under capture");
    }
    forbid_under_capture();
    return &stream == stream.context->legacy_stream ? enqueue(stream, {}) : stream.last_task;
}

}  // namespace

Stream& resolve(Stream* handle) {
    if (uintptr_t(handle) > PER_THREAD_HANDLE) return live(streams, handle);
    Context& context = current_context();
    Stream*& stream = uintptr_t(handle) <= LEGACY_HANDLE ? context.legacy_stream
                                                         : this_thread().default_streams[&context];
    return *(stream ? stream : stream = new_stream(context, true));
}

TaskNumber enqueue(Stream& stream, Work work) {
    if (stream.capture) return capture_node(stream, std::move(work), true), 0;
    forbid_legacy_stream_under_capture(stream);
    const Stream* legacy = stream.context->legacy_stream;
    std::vector<TaskNumber> after = {stream.last_task};
    if (&stream == legacy) {
        for (const Stream* other : streams) {
            if (other->context == stream.context && other->blocking)
                after.push_back(other->last_task);
        }
    } else if (legacy && stream.blocking) {
        after.push_back(legacy->last_task);
    }
    return stream.last_task = submit(*stream.context, std::move(work), std::move(after));
}

extern "C" {

Result cuStreamCreateWithPriority(Stream** stream, unsigned flags, int priority) {
    return api(__func__, [&] {
        require(flags <= NON_BLOCKING, INVALID_VALUE, "unknown flags");
        *stream = new_stream(current_context(), flags != NON_BLOCKING);
        (*stream)->priority = std::clamp(priority, -5, 0);
    });
}

Result cuStreamCreate(Stream** stream, unsigned flags) {
    return cuStreamCreateWithPriority(stream, flags, 0);
}

// Its work goes on.
Result cuStreamDestroy_v2(Stream* handle) {
    return api(__func__, [&] {
        Stream& stream = live(streams, handle);
        if (stream.capture && stream.capture->origin == handle) {
            invalidate(*stream.capture, STREAM_CAPTURE_UNSUPPORTED, "the stream is under capture");
        }
        if (Stream* legacy = stream.context->legacy_stream; legacy && stream.blocking) {
            legacy->last_task = submit(*stream.context, {}, {legacy->last_task, stream.last_task});
        }
        streams.erase(handle);
        delete handle;
    });
}

Result cuStreamGetPriority(Stream* stream, int* priority) {
    return api(__func__, [&] { *priority = resolve(stream).priority; });
}

Result cuStreamGetCtx(Stream* stream, Context** context) {
    return api(__func__, [&] { *context = resolve(stream).context; });
}

Result cuStreamQuery(Stream* stream) {
    bool done = false;
    const Result result = api(__func__, [&] { done = query(end_of(resolve(stream))); });
    return result || done ? result : NOT_READY;
}

Result cuStreamSynchronize(Stream* stream) {
    return api(__func__, [&] { wait_for(end_of(resolve(stream))); });
}

Result cuLaunchHostFunc(Stream* stream, void (*function)(void*), void* data) {
    return api(__func__, [&] {
        enqueue(resolve(stream), {"a host function", {}, [=](unsigned) { function(data); }});
    });
}
}

}  // namespace stand_in
