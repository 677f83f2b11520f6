// What the driver needs of a library of kernels. kernel.cpp makes one of collsynth's source.
#pragma once
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace stand_in {

struct Access {
    const void* start;
    size_t bytes;
    bool writes;
};

inline bool conflict(const Access& one, const Access& other) {
    const auto start = [](const Access& access) { return uintptr_t(access.start); };
    return (one.writes || other.writes) &&
           std::max(start(one), start(other)) <
               std::min(start(one) + one.bytes, start(other) + other.bytes);
}

// Whether this is device memory that no queued work is about to write.
using IsSettled = bool (*)(const void* start, size_t bytes);

// Tells the search for deadlocks that this process is not stuck.
void note_progress();

extern "C" {
// The size of a kernel's one argument, or 0 if there is no such kernel.
size_t collsynth_host_argument_bytes(const char* kernel);
void collsynth_host_run_block(const char* kernel, const void* argument, unsigned block,
                              unsigned blocks);
// Lists memory that a launch is sure to touch.
void stand_in_list_accesses(const char* kernel, const void* argument, IsSettled is_settled,
                            std::vector<Access>& accesses);
// Makes the result of a finished launch wrong.
void stand_in_spoil_result(const char* kernel, const void* argument);
}

}  // namespace stand_in
