// Groups. Nothing reaches a stream before the outermost end, and a lone call is a group of one.
#include <algorithm>
#include <future>
#include <set>
#include <thread>

#include "nccl.h"

namespace stand_in::nccl {

namespace {

constexpr unsigned KERNEL_BLOCKS = 32;

struct SetUp {
    std::shared_ptr<Communicator> comm;
    std::vector<std::function<void()>> steps = {};
    bool derives = false;
};

struct Group {
    int depth = 0;
    Status status = OK;
    std::vector<SetUp> set_ups;
    std::vector<std::function<void()>> endings;
    // Those of each communicator, in the order in which the communicators first came up.
    std::vector<std::vector<Call>> calls;
};
thread_local Group group;

// NCCL needs no current device: it switches to the communicator's.
struct OnDevice {
    explicit OnDevice(Context* context) { require_cuda(cuCtxPushCurrent_v2(context)); }
    ~OnDevice() { cuCtxPopCurrent_v2(nullptr); }
};

void order(Stream* first, Stream* second) {
    Event* event;
    require_cuda(cuEventCreate(&event, EVENT_DISABLE_TIMING));
    const Result recorded = cuEventRecord(event, first);
    const Result result = recorded ? recorded : cuStreamWaitEvent(second, event, 0);
    cuEventDestroy_v2(event);
    require_cuda(result);
}

// 0 outside capture.
uint64_t capture_of(Stream* stream) {
    CaptureStatus status;
    uint64_t id = 0;
    require_cuda(
        cuStreamGetCaptureInfo_v3(stream, &status, &id, nullptr, nullptr, nullptr, nullptr));
    return id;
}

// One kernel runs them all. It follows all their streams, and all of those follow it.
void launch_kernel(const std::vector<Call>& calls) {
    const Communicator& comm = *calls[0].comm;
    const OnDevice on_device(comm.context);
    Stream* const first = calls[0].stream;
    std::set<Stream*> others;
    Work kernel = {calls[0].name};
    for (const Call& call : calls) {
        for (const Access& access : accesses_of(call)) kernel.accesses.push_back(access);
        if (call.stream == first) continue;
        require(capture_of(call.stream) == capture_of(first), INVALID_USAGE,
                "a group's streams must all be in one capture, or all in none");
        others.insert(call.stream);
    }
    const long delay_us = knob("STAND_IN_NCCL_DELAY_US") * calls.size();
    kernel.run = [calls, delay_us](unsigned) { sleep_busily(delay_us), run_calls(calls); };
    kernel.sms_per_piece = std::min(KERNEL_BLOCKS, sm_count());
    kernel.follows = kernel.moves = comm.resources->last_kernel;
    for (Stream* other : others) order(other, first);
    require_cuda(launch(first, std::move(kernel)));
    for (Stream* other : others) order(first, other);
}

SetUp& set_up_of(const std::shared_ptr<Communicator>& comm) {
    for (SetUp& set_up : group.set_ups) {
        if (set_up.comm == comm) return set_up;
    }
    return group.set_ups.emplace_back(SetUp{comm});
}

// A blocking communicator that was well stays so, whatever fails here.
Status run_steps(const SetUp& set_up) {
    const Status status = attempt("set-up", [&] {
        for (const auto& step : set_up.steps) step();
    });
    if (set_up.comm->status == IN_PROGRESS) set_up.comm->status = status;
    return status;
}

// Each gets a thread, since one may wait for another.
Status run_set_ups(const std::vector<SetUp>& set_ups) {
    std::vector<std::future<Status>> awaited;
    Status status = OK;
    for (const SetUp& set_up : set_ups) {
        if (set_up.comm->settings.blocking) {
            awaited.push_back(std::async(std::launch::async, run_steps, set_up));
        } else {
            set_up.comm->status = status = IN_PROGRESS;
            std::thread(run_steps, set_up).detach();
        }
    }
    for (auto& result : awaited) {
        if (const Status own = result.get(); status == OK) status = own;
    }
    return status;
}

void finish_unless_in_group() {
    if (group.depth > 0) return;
    const Group ended = std::exchange(group, {});
    require(ended.status == OK, ended.status, "");
    const Status status = run_set_ups(ended.set_ups);
    for (const auto& end : ended.endings) end();
    for (const std::vector<Call>& calls : ended.calls) launch_kernel(calls);
    require(status == OK, status, "");
}

}  // namespace

void add_call(Call call) {
    const auto is_its = [&](const std::vector<Call>& calls) { return calls[0].comm == call.comm; };
    const auto found = std::find_if(group.calls.begin(), group.calls.end(), is_its);
    (found == group.calls.end() ? group.calls.emplace_back() : *found).push_back(std::move(call));
    finish_unless_in_group();
}

void add_set_up(std::shared_ptr<Communicator> comm, std::function<void()> set_up) {
    set_up_of(comm).steps.push_back(std::move(set_up));
    finish_unless_in_group();
}

// NCCL would run two of them at once, over the parent's one ring of sockets.
void add_derivation(std::shared_ptr<Communicator> parent, std::function<void()> set_up) {
    if (std::exchange(set_up_of(parent).derives, true)) {
        fail("one group splits or shrinks a communicator twice");
    }
    add_set_up(std::move(parent), std::move(set_up));
}

void add_ending(std::function<void()> end) {
    group.endings.push_back(std::move(end));
    finish_unless_in_group();
}

void set_up_together(const std::function<void()>& add_them) {
    ++group.depth;
    fail_group(attempt("set-up", add_them));
    --group.depth;
    finish_unless_in_group();
}

void fail_group(Status status) {
    if (group.depth > 0 && group.status == OK) group.status = status;
}

extern "C" {

Status ncclGroupStart() { return ++group.depth, OK; }

Status ncclGroupEnd() {
    return attempt(__func__, [] {
        require(group.depth > 0, INVALID_USAGE, "no group is open");
        --group.depth;
        finish_unless_in_group();
    });
}

// Launches nothing, and estimates a microsecond for each call.
Status ncclGroupSimulateEnd(void* info) {
    struct SimulationInfo {
        size_t size;
        unsigned magic, version;
        float microseconds;
    };
    return attempt(__func__, [&] {
        require(group.depth > 0, INVALID_USAGE, "no group is open");
        if (--group.depth > 0) return;
        size_t count = 0;
        for (const auto& calls : std::exchange(group.calls, {})) count += calls.size();
        if (info) static_cast<SimulationInfo*>(info)->microseconds = count;
        finish_unless_in_group();
    });
}
}

}  // namespace stand_in::nccl
