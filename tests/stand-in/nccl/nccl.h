// The stand-in NCCL's types and state. Layouts and numbers are those of NCCL's own header.
#pragma once
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "../device.h"

namespace stand_in::nccl {

enum Status : int {
    OK,
    CUDA_ERROR,
    SYSTEM_ERROR,
    INTERNAL_ERROR,
    INVALID_ARGUMENT,
    INVALID_USAGE,
    REMOTE_ERROR,
    IN_PROGRESS,
    TIMEOUT,
};
enum Type : int { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, F8_E4M3, F8_E5M2, TYPES };
enum Operator : int { SUM, PRODUCT, MAX, MIN, AVERAGE, FIRST_USER_OPERATOR };

struct UniqueId {
    char bytes[128];
};

// The start of ncclConfig_t.
struct Config {
    size_t size;
    unsigned magic, version;
    int blocking, cluster_size, least_blocks, most_blocks;
    const char* network;
    int split_share, traffic_class;
    const char* name;
    int collnet, block_policy, shrink_share;
};

constexpr int MOST_RANKS = 64;

inline int version() { return knob("STAND_IN_NCCL_VERSION", 23203); }

// errors.cpp
struct Refusal {
    Status status;
    std::string reason;
};
inline void require(bool holds, Status otherwise, const char* reason) {
    if (!holds) throw Refusal{otherwise, reason};
}
inline void require_cuda(Result result) { require(!result, CUDA_ERROR, "a CUDA call failed"); }
Status attempt(const char* name, const std::function<void()>& body);
// As `attempt`, but a failure also fails the enclosing group.
Status api(const char* name, const std::function<void()>& body);

// The factor of a PreMulSum, which lies in `value` unless it is on the device.
struct Scalar {
    Type type;
    const void* on_device;
    char value[8];
};

// settings.cpp
struct Settings {
    bool blocking = true;
    // Whether the communicators that are split or shrunk from this one share its resources.
    bool split_shares = false, shrink_shares = false;
};
Settings settings_of(const Config* config, const Settings& inherited = {});

// domains.cpp
// Where a rank's GPU is.
struct Place {
    uint32_t node;
    int gpu;
    // A bit for each GPU of the node that this one can reach.
    unsigned reachable_gpus;
    Fabric fabric;
};
Place place_of(int device);
inline bool maps_memory() { return knob("NCCL_CUMEM_ENABLE", 1); }
// How many consecutive ranks map each other's windows, or 0 if this rank gets no windows.
int window_team_size(const std::vector<Place>& places, int rank);

// transport.cpp
struct Segment;
enum Lane { COLLECTIVES, MESSAGES, SET_UP, LANES };

// A child has its own, unless its parent's settings say that they share them.
struct Resources {
    // Set by an abort or a revocation. It ends the kernels.
    std::atomic<bool> stopped = false, aborted = false;
    std::atomic<Status> network_status = OK;
    // NCCL runs the kernels in the order of their launch, on whichever streams.
    std::shared_ptr<Mark> last_kernel = std::make_shared<Mark>();
};

struct Communicator : std::enable_shared_from_this<Communicator> {
    int rank = 0, ranks = 0, device = 0;
    std::atomic<unsigned> ranks_in_process = 1;
    std::vector<Place> places;
    UniqueId id = {};
    Context* context = nullptr;
    Settings settings;
    bool finalized = false;
    // That of its set-up.
    std::atomic<Status> status = IN_PROGRESS;
    std::shared_ptr<Resources> resources = std::make_shared<Resources>();
    std::atomic<Segment*> segment = nullptr;
    std::map<int, Scalar> user_operators;

    ~Communicator();
};

// Goes before each message, so that ranks whose calls differ are found out.
using Label = std::array<char, 96>;

struct Transfer {
    bool sends;
    int peer;
    char* data;
    size_t bytes;
    Label label;
};

// Thrown out of a wait by an abort.
struct Stopped {};

size_t segment_bytes();
// Waits for all ranks, or for an abort of the communicator or of its parent.
void join(Communicator& comm, const Communicator* parent = nullptr);
void leave(Communicator& comm);
void wake(Communicator& comm);
// Makes all transfers at once. Those with one peer keep their order.
void exchange(Communicator& comm, Lane lane, const std::vector<Transfer>& transfers);

// One value of each of these ranks. The hosts wait for each other.
template <class Value>
std::vector<Value> gather(Communicator& comm, const std::vector<int>& ranks, Value own,
                          const Label& label) {
    std::vector<Value> all(ranks.size());
    std::vector<Transfer> transfers;
    for (size_t i = 0; i < ranks.size(); ++i) {
        transfers.push_back({true, ranks[i], reinterpret_cast<char*>(&own), sizeof own, label});
        transfers.push_back({false, ranks[i], reinterpret_cast<char*>(&all[i]), sizeof own, label});
    }
    exchange(comm, SET_UP, transfers);
    return all;
}

// unique_id.cpp
UniqueId new_unique_id();
SharedRange segment_of(const UniqueId& id);

// arithmetic.cpp
size_t size_of(Type type);
struct Reduction {
    Type type;
    Operator op;
    std::optional<Scalar> factor;
};
// `inputs` holds `count` elements of each rank.
void reduce(const Reduction& reduction, const char* inputs, int ranks, size_t count, char* output);
void scale(const Scalar& factor, char* data, size_t count);

// collectives.cpp
enum class Kind {
    AllReduce,
    Reduce,
    ReduceScatter,
    AllGather,
    Broadcast,
    AlltoAll,
    Gather,
    Scatter,
    Send,
    Recv,
};

struct Call {
    const char* name;
    Kind kind;
    const void* input;
    void* output;
    size_t count;
    Reduction reduction;
    // The root, or the other end of a message.
    int peer;
    Stream* stream;
    std::shared_ptr<Communicator> comm = {};
};
std::vector<Access> accesses_of(const Call& call);
// The kernel: runs the calls that one group makes on one communicator.
void run_calls(const std::vector<Call>& calls);

// communicator.cpp
std::shared_ptr<Communicator> live(Communicator* handle);
// Fails unless the communicator is set up and well.
std::shared_ptr<Communicator> ready(Communicator* handle);
// NCCL sits on the CUDA runtime, for which that is the default.
void use_device_0_unless_chosen();

// windows.cpp
void deregister_windows(const Communicator& comm);

// group.cpp
// Outside a group, these act at once.
void add_call(Call call);
void add_set_up(std::shared_ptr<Communicator> comm, std::function<void()> set_up);
void add_derivation(std::shared_ptr<Communicator> parent, std::function<void()> set_up);
void add_ending(std::function<void()> end);
// As a group around `add_them`.
void set_up_together(const std::function<void()>& add_them);
void fail_group(Status status);

extern "C" {
Status ncclCommGetAsyncError(Communicator* comm, Status* status);
}

}  // namespace stand_in::nccl
