// The state of the stand-in driver. One lock guards all of it.
#pragma once
#include <condition_variable>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "../device.h"

namespace stand_in {

// Makes an object that is never destroyed, since workers still run while the process exits.
template <class T> T& forever() { return *new T(); }

extern std::mutex& driver_lock;

// Submitted work is numbered from 1. 0 stands for no work.
using TaskNumber = uint64_t;

struct HostThread {
    std::vector<Context*> contexts;
    CaptureMode capture_mode = GLOBAL;
    std::map<Context*, Stream*> default_streams;
    bool waits = false;
};
HostThread& this_thread();

// A device's primary context. There are no others.
struct Context {
    int device, gpu;
    int references = 0;
    std::set<Context*> peers = {};
    size_t used_bytes = 0;
    Stream* legacy_stream = nullptr;
    unsigned free_sms = sm_count();
    // Work that waits for nothing but SMs, oldest first.
    std::vector<TaskNumber> ready = {};
    size_t unfinished_tasks = 0;
    HostThread* last_user = nullptr;
    // Whether the work of all streams takes turns, in the order in which it was queued.
    bool has_one_queue = knob("CUDA_DEVICE_MAX_CONNECTIONS") == 1;
    TaskNumber last_in_queue = 0;
};
extern std::vector<Context*>& contexts;

struct Graph {
    struct Node {
        Context* context;
        Work work;
        // Indices of earlier nodes. Node 0 is the start.
        std::vector<size_t> after;
        // False for a record or a wait, which a real graph holds as an edge.
        bool is_real;
    };
    std::vector<Node> nodes;
    std::vector<std::shared_ptr<UserObject>> user_objects = {};
};

struct Capture {
    uint64_t id;
    CaptureMode mode;
    HostThread* thread;
    Stream* origin;
    Graph* graph;
    bool invalidated = false, ended = false;
};

struct Stream {
    Context* context;
    // Whether it takes turns with the legacy stream.
    bool blocking;
    int priority = 0;
    TaskNumber last_task = 0;
    std::shared_ptr<Capture> capture = {};
    size_t last_node = 0;
};
extern std::set<Stream*>& streams;

// api.cpp
struct Refusal {
    Result result;
    // Empty where the caller broke no rule.
    std::string reason = {};
};
inline void require(bool holds, Result otherwise, const char* reason) {
    if (!holds) throw Refusal{otherwise, reason};
}
// Runs the body of an entry point under the lock, and turns a Refusal into its result.
Result api(const char* name, const std::function<void()>& body);
extern bool initialized;

template <class T> T& live(const std::set<T*>& handles, T* handle) {
    require(handles.count(handle), INVALID_HANDLE, "the handle is null, destroyed or made up");
    return *handle;
}

// device.cpp, context.cpp
Context& context_of_device(int device);
Context& current_context();

// memory.cpp
MemoryType memory_type(const void* start, size_t bytes);
bool reaches(const Context& context, const Access& access);
void free_memory_of(const Context& context);

// queue.cpp
struct Task {
    Context* context;
    Work work;
    std::vector<TaskNumber> after, dependents = {};
    unsigned unmet = 0, started_pieces = 0, finished_pieces = 0;
    bool finished = false;
    // Whether the host has seen it finished, so that all later work is ordered after it.
    bool observed = false;
    // The latest task that is known to be ordered after this one.
    TaskNumber precedes = 0;
};
TaskNumber submit(Context& context, Work work, std::vector<TaskNumber> after);
// Null once the task is finished and forgotten.
Task* find_task(TaskNumber number);
TaskNumber last_task_number();
bool query(TaskNumber number);
// These two give up the lock while they wait.
void wait_for(TaskNumber number);
void wait_for(Context& context);

// races.cpp
// Only this many of the latest tasks are compared with a new one.
constexpr size_t RACE_WINDOW = 512;
void check_for_races(TaskNumber number);
bool is_settled(const void* start, size_t bytes);

// deadlock.cpp
class DeadlockWatch {
  public:
    DeadlockWatch();
    ~DeadlockWatch();
    void look();

  private:
    uint64_t progress = 0;
    int64_t stuck_since_ns = 0;
};
int64_t now_ns();

// stream.cpp
Stream& resolve(Stream* handle);
// Returns 0 under capture.
TaskNumber enqueue(Stream& stream, Work work);

// capture.cpp
void capture_node(Stream& stream, Work work, bool is_real, size_t also_after = 0);
[[noreturn]] void invalidate(Capture& capture, Result result, const char* reason);
// For calls that a graph cannot replay, which the capture modes govern.
void forbid_under_capture();
void forbid_legacy_stream_under_capture(const Stream& stream);

// graph.cpp
extern std::set<Graph*>& graphs;

}  // namespace stand_in
