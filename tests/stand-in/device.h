// What the stand-in driver offers the other stand-ins beyond CUDA's API.
#pragma once
#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "driver_api.h"
#include "kernel.h"
#include "machine.h"

namespace stand_in {

// Says on standard error which rule a call broke.
void complain(const std::string& message);

// Ends the process, for a fault that on a GPU would be a wrong result or a hang.
constexpr int FAULT_STATUS = 70;
[[noreturn]] void fail(const std::string& message);

// Whether launches, events, queued copies and NCCL's calls do nothing: STAND_IN_INSTANT.
extern std::atomic<bool> instant;

int gpu_of_device(int device);
bool can_be_peers(int gpu, int other);

// Memory that any process can map. It has no name in a file system, so nothing is left behind.
struct SharedRange {
    int process, file;
    uint64_t offset, bytes;
};
SharedRange reserve_shared(size_t bytes);
// Null if the range's process has ended.
void* map_shared(const SharedRange& range, void* at = nullptr);

// Memory as cuMemCreate makes it. Legacy IPC refuses it, and it lasts until its last mapping goes.
struct Mappable {
    SharedRange range, mapping_count;
};
// On the current device. All of that device's peers in this process can reach it.
Result allocate_mappable(void** address, size_t bytes);
// Tells the memory that holds these bytes, and how far into it they start.
Result find_mappable(const void* start, size_t bytes, Mappable* memory, size_t* offset);
// Only this context can reach the new mapping.
Result map_into(Context* context, const Mappable& memory, void** address);
Result unmap(void* address);

// A deadlock is looked for among processes that know each other, directly or not.
SharedRange own_status();
void introduce(const SharedRange& status_of_peer);
// A sleep that is not mistaken for a deadlock.
void sleep_busily(long microseconds);

// A point in the order of work, which moves: the latest record of an event, for instance.
struct Mark {
    uint64_t task = 0;
    int64_t reached_ns = 0;
};

// Something for a stream to do. Without `run`, it only orders other work.
struct Work {
    std::string name;
    std::vector<Access> accesses = {};
    // Is called once for each piece, each on a thread of its own.
    std::function<void(unsigned piece)> run = {};
    unsigned pieces = 1, sms_per_piece = 0;
    bool cooperative = false;
    // Both are looked at when the work is submitted, which under capture is at each replay.
    std::shared_ptr<Mark> follows = {}, moves = {};
};

// Queues a kernel, or captures it.
Result launch(Stream* stream, Work kernel);
// Whether a kernel of this context may touch this memory.
bool can_reach(Context* context, const Access& access);
void wait_until_reached(const Mark& mark);
// Waits as a free does.
void wait_until_idle(Context* context);

}  // namespace stand_in
