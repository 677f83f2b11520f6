// Tells a deadlock from a late rank.
//
// A process is stuck while it waits in CUDA and has no idle GPU that another of its threads could
// still give work. A late rank is not stuck: it is somewhere else. When all processes that know
// each other have been stuck for a while, and no work has got further, nothing ever will.
#include <algorithm>
#include <cstring>

#include "driver.h"

namespace stand_in {

namespace {

constexpr int64_t SECOND_NS = 1'000'000'000;
constexpr unsigned MOST_PEERS = 1024;

// What a process shows the others.
struct Status {
    std::atomic<uint64_t> progress;
    std::atomic<int64_t> last_stuck_ns;
    std::atomic<bool> deadlocked;
    std::atomic<unsigned> peer_count;
    SharedRange peers[MOST_PEERS];

    void add_peer(const SharedRange& peer) {
        const auto is_it = [&](const SharedRange& known) { return known.process == peer.process; };
        if (std::any_of(peers, peers + std::min(peer_count.load(), MOST_PEERS), is_it)) return;
        peers[peer_count++ % MOST_PEERS] = peer;
    }
};

// Null if the process ended before this one first looked.
Status* status_at(const SharedRange& range) {
    static std::mutex lock;
    static auto& mapped = forever<std::map<int, Status*>>();
    const std::lock_guard<std::mutex> guard(lock);
    Status*& status = mapped[range.process];
    return status ? status : status = static_cast<Status*>(map_shared(range));
}

Status& status() {
    static Status& own = *status_at(own_status());
    return own;
}

// Empty if one of them has ended.
std::vector<Status*> all_acquainted() {
    std::vector<Status*> all = {&status()};
    for (size_t next = 0; next < all.size(); ++next) {
        for (unsigned i = 0; i < std::min(all[next]->peer_count.load(), MOST_PEERS); ++i) {
            Status* peer = status_at(all[next]->peers[i]);
            if (!peer) return {};
            if (!std::count(all.begin(), all.end(), peer)) all.push_back(peer);
        }
    }
    return all;
}

bool is_stuck() {
    return std::all_of(contexts.begin(), contexts.end(), [](const Context* context) {
        return context->unfinished_tasks > 0 || !context->last_user || context->last_user->waits;
    });
}

[[noreturn]] void report_deadlock() {
    std::string running, queued;
    for (TaskNumber number = last_task_number(); find_task(number); --number) {
        const Task& task = *find_task(number);
        if (task.finished || !task.work.run) continue;
        const std::string line =
            task.work.name + " on device " + std::to_string(task.context->device);
        if (task.started_pieces) running = "\n  spinning: " + line + running;
        if (!task.started_pieces) queued = "\n  first of those that cannot start: " + line;
    }
    fail("deadlock: every rank waits for a GPU, and no kernel gets further" + running + queued);
}

}  // namespace

int64_t now_ns() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

SharedRange own_status() {
    static const SharedRange range = reserve_shared(sizeof(Status));
    return range;
}

void introduce(const SharedRange& status_of_peer) {
    status().add_peer(status_of_peer);
    if (Status* peer = status_at(status_of_peer)) peer->add_peer(own_status());
}

void note_progress() { status().progress.fetch_add(1, std::memory_order_relaxed); }

void sleep_busily(long microseconds) {
    for (constexpr long SLICE = 100'000; microseconds > 0; microseconds -= SLICE) {
        std::this_thread::sleep_for(std::chrono::microseconds(std::min(microseconds, SLICE)));
        note_progress();
    }
}

DeadlockWatch::DeadlockWatch() { this_thread().waits = true; }

DeadlockWatch::~DeadlockWatch() { this_thread().waits = false; }

void DeadlockWatch::look() {
    if (status().deadlocked) report_deadlock();
    const int64_t now = now_ns(), patience = knob("STAND_IN_DEADLOCK_SECONDS", 10) * SECOND_NS;
    if (is_stuck()) status().last_stuck_ns = now;
    const std::vector<Status*> all = all_acquainted();
    bool all_stuck = !all.empty();
    uint64_t total = 0;
    for (const Status* one : all) {
        total += one->progress;
        all_stuck &= now - one->last_stuck_ns < SECOND_NS;
    }
    if (!all_stuck || total != progress) stuck_since_ns = now;
    progress = total;
    if (patience == 0 || stuck_since_ns == 0 || now - stuck_since_ns < patience) return;
    for (Status* one : all) one->deadlocked = true;
    report_deadlock();
}

}  // namespace stand_in
