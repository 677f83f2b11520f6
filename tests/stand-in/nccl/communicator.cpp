// A communicator's life: how it is made, split, shrunk and ended.
#include <algorithm>
#include <mutex>

#include "nccl.h"

namespace stand_in::nccl {

namespace {

constexpr int NO_COLOR = -1, SHRINK_ABORT = 1;

std::mutex registry_lock;
auto& registry = *new std::map<Communicator*, std::shared_ptr<Communicator>>();

// The reference is never given back, like the CUDA runtime's own.
std::shared_ptr<Communicator> new_communicator(int device, Settings settings) {
    const auto comm = std::make_shared<Communicator>();
    comm->device = device, comm->settings = settings;
    require_cuda(cuDevicePrimaryCtxRetain(&comm->context, device));
    return comm;
}

Communicator* publish(const std::shared_ptr<Communicator>& comm) {
    const std::lock_guard<std::mutex> guard(registry_lock);
    registry[comm.get()] = comm;
    return comm.get();
}

int current_device() {
    int device;
    return use_device_0_unless_chosen(), require_cuda(cuCtxGetDevice(&device)), device;
}

void start_rank(Communicator** handle, int ranks, const UniqueId& id, int rank, int device,
                const Config* config) {
    require(handle && rank >= 0 && rank < ranks, INVALID_ARGUMENT, "there is no such rank");
    require(ranks <= MOST_RANKS, INVALID_ARGUMENT, "the stand-in takes at most 64 ranks");
    const auto comm = new_communicator(device, settings_of(config));
    comm->rank = rank, comm->ranks = ranks, comm->id = id;
    *handle = publish(comm);
    add_set_up(comm, [comm] { join(*comm); });
}

Status init_rank(const char* name, Communicator** handle, int ranks, const UniqueId& id, int rank,
                 const Config* config) {
    return api(name, [&] { start_rank(handle, ranks, id, rank, current_device(), config); });
}

struct Wish {
    int color, key, old_rank;
    // The new communicator uses that of its rank 0.
    UniqueId id;
};

// The wishes of this rank's color, in the order of the new ranks.
std::vector<Wish> compare_wishes(Communicator& parent, const std::vector<int>& members, Wish own) {
    std::vector<Wish> wishes = gather(parent, members, own, {"a split"});
    const auto differs = [&](const Wish& wish) { return wish.color != own.color; };
    wishes.erase(std::remove_if(wishes.begin(), wishes.end(), differs), wishes.end());
    std::stable_sort(wishes.begin(), wishes.end(), [](auto& a, auto& b) { return a.key < b.key; });
    return wishes;
}

// As in NCCL, the new handle stays null until the set-up has ended.
void derive(const std::shared_ptr<Communicator>& parent, const std::set<int>& absent, int color,
            int key, Communicator** handle, const Config* config, bool shares) {
    require(handle, INVALID_ARGUMENT, "a pointer is null");
    *handle = nullptr;
    std::vector<int> members;
    for (int rank = 0; rank < parent->ranks; ++rank) {
        if (!absent.count(rank)) members.push_back(rank);
    }
    const auto child = new_communicator(parent->device, settings_of(config, parent->settings));
    if (shares && !parent->resources->stopped) child->resources = parent->resources;
    add_derivation(parent, [=] {
        const auto wishes =
            compare_wishes(*parent, members, {color, key, parent->rank, new_unique_id()});
        if (color == NO_COLOR) return;
        child->ranks = wishes.size(), child->id = wishes[0].id;
        while (wishes[child->rank].old_rank != parent->rank) ++child->rank;
        join(*child, parent.get());
        child->status = OK;
        *handle = publish(child);
    });
}

// This waits for the communicator's queued kernels, and so for whatever is queued before them.
void stop_kernels(Communicator& comm) {
    comm.resources->stopped = true;
    wake(comm);
    wait_until_reached(*comm.resources->last_kernel);
}

// Empty until all ranks that this process has in the communicator have been retired.
std::vector<std::shared_ptr<Communicator>> retire(const std::shared_ptr<Communicator>& comm) {
    static auto& retired = *new std::map<std::string, std::vector<std::shared_ptr<Communicator>>>();
    const std::lock_guard<std::mutex> guard(registry_lock);
    registry.erase(comm.get());
    const std::string id(comm->id.bytes, sizeof comm->id);
    retired[id].push_back(comm);
    if (retired[id].size() < comm->ranks_in_process) return {};
    return std::move(retired.extract(id).mapped());
}

// As in NCCL, a process's last rank does this for all of them. The others wait for nothing.
void reclaim(const std::shared_ptr<Communicator>& last) {
    const auto comms = retire(last);
    for (const auto& comm : comms) wait_until_reached(*comm->resources->last_kernel), leave(*comm);
    for (const auto& comm : comms) deregister_windows(*comm);
    // NCCL frees device memory, which waits for everyone's kernels.
    for (const auto& comm : comms) wait_until_idle(comm->context);
}

void end(const std::shared_ptr<Communicator>& comm) {
    const bool waits_for_group = version() >= 22200;
    waits_for_group ? add_ending([comm] { reclaim(comm); }) : reclaim(comm);
}

}  // namespace

void use_device_0_unless_chosen() {
    Context* context;
    require_cuda(cuInit(0));
    require_cuda(cuCtxGetCurrent(&context));
    if (context) return;
    require_cuda(cuDevicePrimaryCtxRetain(&context, 0));
    require_cuda(cuCtxSetCurrent(context));
}

std::shared_ptr<Communicator> live(Communicator* handle) {
    const std::lock_guard<std::mutex> guard(registry_lock);
    const auto found = registry.find(handle);
    require(found != registry.end(), INVALID_ARGUMENT, "the communicator is null or destroyed");
    return found->second;
}

std::shared_ptr<Communicator> ready(Communicator* handle) {
    const auto comm = live(handle);
    // As in NCCL, this goes through the loader, and so back into any library in front of this one.
    Status status = OK;
    ncclCommGetAsyncError(handle, &status);
    require(status != IN_PROGRESS, INVALID_ARGUMENT, "the communicator is not set up yet");
    require(status == OK, status, "the communicator has failed");
    return comm;
}

extern "C" {

Status ncclCommInitRank(Communicator** comm, int ranks, UniqueId id, int rank) {
    return init_rank(__func__, comm, ranks, id, rank, nullptr);
}

Status ncclCommInitRankConfig(Communicator** comm, int ranks, UniqueId id, int rank,
                              Config* config) {
    return init_rank(__func__, comm, ranks, id, rank, config);
}

Status ncclCommInitRankScalable(Communicator** comm, int ranks, int rank, int id_count,
                                UniqueId* ids, Config* config) {
    if (!ids || id_count < 1 || id_count > ranks) return INVALID_ARGUMENT;
    return init_rank(__func__, comm, ranks, ids[0], rank, config);
}

Status ncclCommInitAll(Communicator** comms, int ranks, const int* devices) {
    return api(__func__, [&] {
        require(comms && ranks >= 0, INVALID_ARGUMENT, "there are no communicators to make");
        require_cuda(cuInit(0));
        const UniqueId id = new_unique_id();
        set_up_together([&] {
            for (int rank = 0; rank < ranks; ++rank) {
                start_rank(comms + rank, ranks, id, rank, devices ? devices[rank] : rank, nullptr);
            }
        });
    });
}

Status ncclCommSplit(Communicator* comm, int color, int key, Communicator** child, Config* config) {
    return api(__func__, [&] {
        const auto parent = ready(comm);
        derive(parent, {}, color, key, child, config, parent->settings.split_shares);
    });
}

Status ncclCommShrink(Communicator* comm, int* excluded, int count, Communicator** child,
                      Config* config, int flags) {
    return api(__func__, [&] {
        const auto parent = flags & SHRINK_ABORT ? live(comm) : ready(comm);
        require(excluded && count > 0, INVALID_ARGUMENT, "no rank is excluded");
        const std::set<int> absent(excluded, excluded + count);
        require(!absent.count(parent->rank), INVALID_ARGUMENT, "this rank is excluded");
        if (flags & SHRINK_ABORT) stop_kernels(*parent);
        derive(parent, absent, 0, parent->rank, child, config, parent->settings.shrink_shares);
    });
}

Status ncclCommFinalize(Communicator* comm) {
    return !comm ? OK : api(__func__, [&] {
        require(!std::exchange(ready(comm)->finalized, true), INVALID_ARGUMENT, "finalized twice");
        wait_until_reached(*comm->resources->last_kernel);
    });
}

Status ncclCommDestroy(Communicator* handle) {
    return !handle ? OK : api(__func__, [&] { end(live(handle)); });
}

Status ncclCommAbort(Communicator* handle) {
    return !handle ? OK : api(__func__, [&] {
        const auto comm = live(handle);
        comm->resources->aborted = comm->resources->stopped = true;
        wake(*comm);
        end(comm);
    });
}

Status ncclCommRevoke(Communicator* comm, int flags) {
    return api(__func__, [&] {
        require(flags == 0, INVALID_ARGUMENT, "the flags must be 0");
        stop_kernels(*live(comm));
    });
}

Status ncclCommGetAsyncError(Communicator* handle, Status* status) {
    return attempt(__func__, [&] {
        const auto comm = live(handle);
        *status = comm->status;
        if (*status == OK) *status = comm->resources->network_status;
    });
}

Status ncclCommCount(Communicator* comm, int* ranks) {
    return attempt(__func__, [&] { *ranks = ready(comm)->ranks; });
}

Status ncclCommUserRank(Communicator* comm, int* rank) {
    return attempt(__func__, [&] { *rank = ready(comm)->rank; });
}

Status ncclCommCuDevice(Communicator* comm, int* device) {
    return attempt(__func__, [&] { *device = ready(comm)->device; });
}
}

}  // namespace stand_in::nccl
