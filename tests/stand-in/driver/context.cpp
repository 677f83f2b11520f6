// Primary contexts, and each thread's stack of them.
#include <algorithm>

#include "driver.h"

namespace stand_in {

namespace {

Context& known_context(Context* context) {
    const bool known = std::count(contexts.begin(), contexts.end(), context);
    require(known, INVALID_CONTEXT, "that is no context");
    return *context;
}

}  // namespace

Context& current_context() {
    HostThread& thread = this_thread();
    require(!thread.contexts.empty(), INVALID_CONTEXT, "this thread has no current context");
    Context& context = *thread.contexts.back();
    require(context.references > 0, CONTEXT_IS_DESTROYED, "the current context was released");
    return context;
}

extern "C" {

Result cuDevicePrimaryCtxRetain(Context** context, int device) {
    return api(__func__, [&] {
        *context = &context_of_device(device);
        ++(*context)->references;
    });
}

Result cuDevicePrimaryCtxRelease_v2(int device) {
    return api(__func__, [&] {
        Context& context = context_of_device(device);
        require(context.references > 0, INVALID_CONTEXT, "the context is not retained");
        if (context.references == 1) wait_for(context);
        if (--context.references > 0) return;
        free_memory_of(context);
        context.peers.clear();
        for (Context* other : contexts) other->peers.erase(&context);
    });
}

Result cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
    return api(__func__, [&] { *flags = 0, *active = context_of_device(device).references > 0; });
}

// A thread's stack is its own, so these four need no lock.
Result cuCtxGetCurrent(Context** context) {
    if (!initialized) return NOT_INITIALIZED;
    const std::vector<Context*>& stack = this_thread().contexts;
    return *context = stack.empty() ? nullptr : stack.back(), SUCCESS;
}

Result cuCtxPushCurrent_v2(Context* context) {
    if (!initialized) return NOT_INITIALIZED;
    if (!std::count(contexts.begin(), contexts.end(), context)) return INVALID_CONTEXT;
    return this_thread().contexts.push_back(context), SUCCESS;
}

Result cuCtxPopCurrent_v2(Context** context) {
    if (!initialized) return NOT_INITIALIZED;
    std::vector<Context*>& stack = this_thread().contexts;
    if (stack.empty()) return INVALID_CONTEXT;
    if (context) *context = stack.back();
    return stack.pop_back(), SUCCESS;
}

Result cuCtxSetCurrent(Context* context) {
    if (!initialized) return NOT_INITIALIZED;
    cuCtxPopCurrent_v2(nullptr);
    return context ? cuCtxPushCurrent_v2(context) : SUCCESS;
}

Result cuCtxGetDevice(int* device) {
    // Callers ask this to learn whether there is a context, so having none breaks no rule.
    if (initialized && this_thread().contexts.empty()) return INVALID_CONTEXT;
    return api(__func__, [&] { *device = current_context().device; });
}

Result cuCtxGetStreamPriorityRange(int* least, int* greatest) {
    return api(__func__, [&] {
        current_context();
        if (least) *least = 0;
        if (greatest) *greatest = -5;
    });
}

Result cuCtxSynchronize() {
    return api(__func__, [&] {
        Context& context = current_context();
        for (Stream* stream : streams) {
            if (stream->context != &context || !stream->capture) continue;
            invalidate(*stream->capture, STREAM_CAPTURE_UNSUPPORTED,
                       "waits for a device while one of its streams is under capture");
        }
        forbid_under_capture();
        wait_for(context);
        instant = knob("STAND_IN_INSTANT");
    });
}

Result cuCtxEnablePeerAccess(Context* peer, unsigned flags) {
    return api(__func__, [&] {
        Context& context = current_context();
        require(flags == 0, INVALID_VALUE, "the flags must be 0");
        require(known_context(peer).references > 0, INVALID_CONTEXT, "the peer is not retained");
        require(can_be_peers(context.gpu, peer->gpu), PEER_ACCESS_UNSUPPORTED, "");
        forbid_under_capture();
        require(context.peers.insert(peer).second, PEER_ACCESS_ALREADY_ENABLED, "");
    });
}
}

}  // namespace stand_in
