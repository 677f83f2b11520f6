// Copies and fills. Each waits only as far as "API synchronization behavior" in CUDA's manual says.
#include <cstring>

#include "driver.h"

namespace stand_in {

namespace {

enum Side { ANYWHERE, ON_HOST, ON_DEVICE };

MemoryType checked_type(const void* start, size_t bytes, Side side) {
    const MemoryType type = memory_type(start, bytes);
    require(start, INVALID_VALUE, "a pointer is null");
    require(side != ON_DEVICE || type != UNREGISTERED, INVALID_VALUE, "not a device pointer");
    require(side != ON_HOST || type != DEVICE_MEMORY, INVALID_VALUE, "not a host pointer");
    return type;
}

struct Copy {
    void* to;
    Side to_side;
    const void* from;
    Side from_side;
    size_t bytes;

    Result queued(const char* name, Stream* stream) const {
        return instant ? SUCCESS : issue(name, stream, false);
    }
    Result blocking(const char* name) const { return issue(name, nullptr, true); }

    Result issue(const char* name, Stream* handle, bool blocks) const {
        return api(name, [&] {
            current_context();
            Stream& stream = resolve(handle);
            if (bytes == 0) return;
            const MemoryType target = checked_type(to, bytes, to_side);
            const MemoryType source = checked_type(from, bytes, from_side);
            if (blocks) forbid_under_capture();
            Work work = {"a copy", {}, [*this](unsigned) { memmove(to, from, bytes); }};
            if (target != UNREGISTERED) work.accesses.push_back({to, bytes, true});
            if (source != UNREGISTERED) work.accesses.push_back({from, bytes, false});
            if (source == UNREGISTERED && !stream.capture) {
                // Pageable memory is staged, and the call may return before the data has arrived.
                if (blocks) wait_for(enqueue(stream, {}));
                const std::string staged(static_cast<const char*>(from), bytes);
                work.run = [to = to, staged](unsigned) {
                    memcpy(to, staged.data(), staged.size());
                };
            }
            const TaskNumber task = enqueue(stream, std::move(work));
            const bool pinned = target == HOST_MEMORY || source == HOST_MEMORY;
            if (target == UNREGISTERED || (blocks && pinned)) wait_for(task);
        });
    }
};

}  // namespace

extern "C" {

Result cuMemcpy(void* to, const void* from, size_t bytes) {
    return Copy{to, ANYWHERE, from, ANYWHERE, bytes}.blocking(__func__);
}

Result cuMemcpyHtoD_v2(void* to, const void* from, size_t bytes) {
    return Copy{to, ON_DEVICE, from, ON_HOST, bytes}.blocking(__func__);
}

Result cuMemcpyDtoH_v2(void* to, const void* from, size_t bytes) {
    return Copy{to, ON_HOST, from, ON_DEVICE, bytes}.blocking(__func__);
}

Result cuMemcpyDtoD_v2(void* to, const void* from, size_t bytes) {
    return Copy{to, ON_DEVICE, from, ON_DEVICE, bytes}.blocking(__func__);
}

Result cuMemcpyAsync(void* to, const void* from, size_t bytes, Stream* stream) {
    return Copy{to, ANYWHERE, from, ANYWHERE, bytes}.queued(__func__, stream);
}

Result cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    return Copy{to, ON_DEVICE, from, ON_HOST, bytes}.queued(__func__, stream);
}

Result cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    return Copy{to, ON_HOST, from, ON_DEVICE, bytes}.queued(__func__, stream);
}

Result cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    return Copy{to, ON_DEVICE, from, ON_DEVICE, bytes}.queued(__func__, stream);
}

Result cuMemsetD8Async(void* to, unsigned char value, size_t bytes, Stream* handle) {
    return api(__func__, [&] {
        current_context();
        Stream& stream = resolve(handle);
        if (bytes == 0) return;
        checked_type(to, bytes, ON_DEVICE);
        enqueue(stream,
                {"a fill", {{to, bytes, true}}, [=](unsigned) { memset(to, value, bytes); }});
    });
}

// Despite its name, this does not wait either.
Result cuMemsetD8_v2(void* to, unsigned char value, size_t bytes) {
    return cuMemsetD8Async(to, value, bytes, nullptr);
}
}

}  // namespace stand_in
