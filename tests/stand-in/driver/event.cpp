// Events. Under capture an ordinary record or wait is an edge of the graph, and an external one
// acts on the event at each replay.
#include "driver.h"

namespace stand_in {

struct Event {
    Context* context;
    bool timed;
    std::shared_ptr<Mark> mark = std::make_shared<Mark>();
    // Set while its latest record is a captured one.
    std::shared_ptr<Capture> capture = {};
    size_t node = 0;
};

namespace {

constexpr unsigned EXTERNAL = 1;

std::set<Event*>& events = forever<std::set<Event*>>();

bool is_external(unsigned flags, const Stream& stream) {
    require(flags <= EXTERNAL, INVALID_VALUE, "unknown flags");
    require(!flags || stream.capture, ILLEGAL_STATE, "the external flag is only for captures");
    return flags;
}

const Mark& mark_for_host(Event* handle) {
    const Event& event = live(events, handle);
    if (event.capture)
        invalidate(*event.capture, CAPTURED_EVENT, "the event was recorded under capture");
    forbid_under_capture();
    return *event.mark;
}

void wait_for_captured(Stream& stream, const Event& event) {
    Capture& capture = *event.capture;
    require(!capture.ended, INVALID_VALUE, "the event was recorded in a capture that has ended");
    if (&stream == stream.context->legacy_stream) {
        invalidate(capture, STREAM_CAPTURE_IMPLICIT, "the legacy stream cannot join a capture");
    }
    if (!stream.capture) stream.capture = event.capture, stream.last_node = 0;
    if (stream.capture != event.capture) {
        capture.invalidated = true;
        invalidate(*stream.capture, STREAM_CAPTURE_MERGE, "would merge two captures");
    }
    capture_node(stream, {}, false, event.node);
}

}  // namespace

extern "C" {

Result cuEventCreate(Event** event, unsigned flags) {
    return api(__func__, [&] {
        require(flags < 8, INVALID_VALUE, "unknown flags");
        events.insert(*event = new Event{&current_context(), !(flags & EVENT_DISABLE_TIMING)});
    });
}

Result cuEventDestroy_v2(Event* event) {
    return api(__func__, [&] {
        delete &live(events, event);
        events.erase(event);
    });
}

Result cuEventRecordWithFlags(Event* event_handle, Stream* stream_handle, unsigned flags) {
    if (instant) return SUCCESS;
    return api(__func__, [&] {
        Event& event = live(events, event_handle);
        Stream& stream = resolve(stream_handle);
        require(event.context == stream.context, INVALID_HANDLE,
                "the event and the stream are of different contexts");
        if (!is_external(flags, stream) && stream.capture) {
            capture_node(stream, {}, false);
            event.capture = stream.capture, event.node = stream.last_node;
            return;
        }
        Work record;
        record.moves = event.mark;
        enqueue(stream, std::move(record));
        event.capture = nullptr;
    });
}

Result cuEventRecord(Event* event, Stream* stream) {
    return cuEventRecordWithFlags(event, stream, 0);
}

Result cuStreamWaitEvent(Stream* stream_handle, Event* event_handle, unsigned flags) {
    if (instant) return SUCCESS;
    return api(__func__, [&] {
        const Event& event = live(events, event_handle);
        Stream& stream = resolve(stream_handle);
        if (!is_external(flags, stream)) {
            if (event.capture) return wait_for_captured(stream, event);
            if (event.mark->task == 0) return;
            if (stream.capture) {
                invalidate(*stream.capture, STREAM_CAPTURE_ISOLATION,
                           "a stream under capture waits for an event from outside the capture");
            }
        }
        Work wait;
        wait.follows = event.mark;
        enqueue(stream, std::move(wait));
    });
}

Result cuEventQuery(Event* event) {
    if (instant) return SUCCESS;
    bool done = false;
    const Result result = api(__func__, [&] { done = query(mark_for_host(event).task); });
    return result || done ? result : NOT_READY;
}

Result cuEventSynchronize(Event* event) {
    return api(__func__, [&] { wait_for(mark_for_host(event).task); });
}

Result cuEventElapsedTime_v2(float* milliseconds, Event* start, Event* end) {
    if (instant) return *milliseconds = 0, SUCCESS;
    return api(__func__, [&] {
        const Mark &from = mark_for_host(start), &to = mark_for_host(end);
        require(start->timed && end->timed, INVALID_HANDLE, "an event has its timing disabled");
        require(start->context == end->context, INVALID_HANDLE, "the events' contexts differ");
        require(from.task && to.task, INVALID_HANDLE, "an event was never recorded");
        require(query(from.task) && query(to.task), NOT_READY, "");
        *milliseconds = (to.reached_ns - from.reached_ns) / 1e6;
    });
}

Result cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
    return cuEventElapsedTime_v2(milliseconds, start, end);
}
}

}  // namespace stand_in
