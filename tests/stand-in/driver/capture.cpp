// Stream capture, and what it forbids.
#include "driver.h"

namespace stand_in {

namespace {

std::set<Capture*>& open_captures = forever<std::set<Capture*>>();

Capture* capture_that_blocks(const Stream& legacy) {
    if (open_captures.empty() || &legacy != legacy.context->legacy_stream) return nullptr;
    for (const Stream* other : streams) {
        if (other->context == legacy.context && other->blocking && other->capture) {
            return other->capture.get();
        }
    }
    return nullptr;
}

bool all_leads_to(const Graph& graph, size_t end) {
    std::vector<bool> leads(graph.nodes.size());
    leads[end] = true;
    for (size_t index = graph.nodes.size(); index-- > 0;) {
        if (!leads[index] && graph.nodes[index].is_real) return false;
        if (!leads[index]) continue;
        for (const size_t earlier : graph.nodes[index].after) leads[earlier] = true;
    }
    return true;
}

}  // namespace

void invalidate(Capture& capture, Result result, const char* reason) {
    capture.invalidated = true;
    throw Refusal{result, reason};
}

void forbid_under_capture() {
    const HostThread& thread = this_thread();
    if (thread.capture_mode == RELAXED) return;
    for (Capture* capture : open_captures) {
        const bool forbids = capture->thread == &thread
                                 ? capture->mode != RELAXED
                                 : capture->mode == GLOBAL && thread.capture_mode == GLOBAL;
        if (forbids) invalidate(*capture, STREAM_CAPTURE_UNSUPPORTED, "not allowed under capture");
    }
}

void forbid_legacy_stream_under_capture(const Stream& stream) {
    if (Capture* capture = capture_that_blocks(stream)) {
        invalidate(*capture, STREAM_CAPTURE_IMPLICIT,
                   "uses the legacy stream while a blocking stream is under capture");
    }
}

void capture_node(Stream& stream, Work work, bool is_real, size_t also_after) {
    require(!stream.capture->invalidated, STREAM_CAPTURE_INVALIDATED, "");
    std::vector<Graph::Node>& nodes = stream.capture->graph->nodes;
    nodes.push_back({stream.context, std::move(work), {stream.last_node, also_after}, is_real});
    stream.last_node = nodes.size() - 1;
}

extern "C" {

Result cuThreadExchangeStreamCaptureMode(CaptureMode* mode) {
    if (unsigned(*mode) > RELAXED) return INVALID_VALUE;
    return std::swap(*mode, this_thread().capture_mode), SUCCESS;
}

Result cuStreamBeginCapture_v2(Stream* handle, CaptureMode mode) {
    return api(__func__, [&] {
        static uint64_t last_id = 0;
        Stream& stream = resolve(handle);
        require(unsigned(mode) <= RELAXED, INVALID_VALUE, "there is no such mode");
        require(&stream != stream.context->legacy_stream, STREAM_CAPTURE_UNSUPPORTED,
                "the legacy stream cannot be captured");
        require(!stream.capture, ILLEGAL_STATE, "the stream is under capture already");
        Graph* graph = new Graph{{{stream.context, {}, {}, false}}};
        graphs.insert(graph);
        stream.capture.reset(new Capture{++last_id, mode, &this_thread(), &stream, graph});
        stream.last_node = 0;
        open_captures.insert(stream.capture.get());
    });
}

Result cuStreamEndCapture(Stream* handle, Graph** result) {
    return api(__func__, [&] {
        Stream& stream = resolve(handle);
        const std::shared_ptr<Capture> capture = stream.capture;
        *result = nullptr;
        require(capture != nullptr, ILLEGAL_STATE, "the stream is not under capture");
        if (capture->origin != &stream) {
            invalidate(*capture, STREAM_CAPTURE_UNMATCHED, "the capture began on another stream");
        }
        require(capture->mode == RELAXED || capture->thread == &this_thread(),
                STREAM_CAPTURE_WRONG_THREAD, "the capture began on another thread");
        std::unique_ptr<Graph> graph(capture->graph);
        graphs.erase(graph.get());
        capture->ended = true;
        open_captures.erase(capture.get());
        for (Stream* other : streams) {
            if (other->capture == capture) other->capture = nullptr;
        }
        require(!capture->invalidated, STREAM_CAPTURE_INVALIDATED,
                "an earlier call broke the capture");
        require(all_leads_to(*graph, stream.last_node), STREAM_CAPTURE_UNJOINED,
                "work on another stream was not joined to this one");
        graphs.insert(*result = graph.release());
    });
}

// A capture's last nodes are not told.
Result cuStreamGetCaptureInfo_v3(Stream* handle, CaptureStatus* status, uint64_t* id, Graph** graph,
                                 const void** nodes, const void** edges, size_t* node_count) {
    if (instant) return *status = NOT_CAPTURING, SUCCESS;
    return api(__func__, [&] {
        const Stream& stream = resolve(handle);
        require(!capture_that_blocks(stream), STREAM_CAPTURE_IMPLICIT, "");
        const Capture* capture = stream.capture.get();
        *status = !capture ? NOT_CAPTURING : capture->invalidated ? INVALIDATED : CAPTURING;
        if (*status != CAPTURING) return;
        if (id) *id = capture->id;
        if (graph) *graph = capture->graph;
        if (nodes) *nodes = nullptr;
        if (edges) *edges = nullptr;
        if (node_count) *node_count = 0;
    });
}

Result cuStreamGetCaptureInfo_v2(Stream* stream, CaptureStatus* status, uint64_t* id, Graph** graph,
                                 const void** nodes, size_t* node_count) {
    return cuStreamGetCaptureInfo_v3(stream, status, id, graph, nodes, nullptr, node_count);
}

Result cuStreamIsCapturing(Stream* stream, CaptureStatus* status) {
    return cuStreamGetCaptureInfo_v2(stream, status, nullptr, nullptr, nullptr, nullptr);
}
}

}  // namespace stand_in
