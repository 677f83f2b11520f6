// Windows: each rank maps the buffers that the ranks of its team have registered.
#include <mutex>
#include <numeric>

#include "nccl.h"

namespace stand_in::nccl {

struct Window {
    const Communicator* comm;
    size_t bytes;
    // Where this rank's buffer starts in its allocation. NCCL assumes the same of every peer's.
    size_t offset = 0;
    // The start of each rank's allocation, or null outside the team.
    std::vector<void*> mappings = {};
};

namespace {

constexpr size_t WINDOW_ALIGNMENT = 4096;
constexpr int FIRST_WITH_WINDOWS = 22700, FIRST_WITH_PEER_POINTERS = 22900;

std::mutex windows_lock;
auto& windows = *new std::map<Window*, std::shared_ptr<Window>>();

void require_version(int first) {
    require(version() >= first, INVALID_USAGE, "this version of NCCL has no such function");
}

Window* remember(Window window) {
    const auto shared = std::make_shared<Window>(std::move(window));
    const std::lock_guard<std::mutex> guard(windows_lock);
    windows[shared.get()] = shared;
    return shared.get();
}

// A rank whose buffer is refused leaves before the others hear of it, and they wait on.
Window map_team(Communicator& comm, int team_size, void* start, size_t bytes) {
    Window window = {&comm, bytes};
    Mappable own;
    require_cuda(find_mappable(start, bytes, &own, &window.offset));
    require(window.offset % WINDOW_ALIGNMENT == 0, INVALID_ARGUMENT,
            "a window must start at a multiple of 4096 bytes");
    std::vector<int> everyone(comm.ranks);
    std::iota(everyone.begin(), everyone.end(), 0);
    const std::vector<Mappable> all = gather(comm, everyone, own, {"a window's registration"});
    window.mappings.resize(comm.ranks);
    for (const int peer : everyone) {
        if (peer / team_size != comm.rank / team_size) continue;
        require_cuda(map_into(comm.context, all[peer], &window.mappings[peer]));
    }
    // No rank may free its memory before all have mapped it.
    gather(comm, everyone, 0, {"the end of a window's registration"});
    return window;
}

// Takes the chosen windows off the list, and returns how many they were.
size_t deregister(const std::function<bool(const Window&)>& is_chosen) {
    std::vector<std::shared_ptr<Window>> chosen;
    std::unique_lock<std::mutex> lock(windows_lock);
    for (const auto& [handle, window] : windows) {
        if (is_chosen(*window)) chosen.push_back(window);
    }
    for (const auto& window : chosen) windows.erase(window.get());
    lock.unlock();
    for (const auto& window : chosen) {
        for (void* mapping : window->mappings) {
            if (mapping) require_cuda(unmap(mapping));
        }
    }
    return chosen.size();
}

}  // namespace

void deregister_windows(const Communicator& comm) {
    deregister([&](const Window& window) { return window.comm == &comm; });
}

extern "C" {

Status ncclCommWindowRegister(Communicator* handle, void* start, size_t bytes, Window** window,
                              int) {
    return api(__func__, [&] {
        require_version(FIRST_WITH_WINDOWS);
        const auto comm = ready(handle);
        require(window, INVALID_ARGUMENT, "a pointer is null");
        *window = nullptr;
        require(start && bytes > 0, INVALID_ARGUMENT, "the buffer is null or empty");
        if (const int team_size = window_team_size(comm->places, comm->rank)) {
            add_set_up(comm, [=] { *window = remember(map_team(*comm, team_size, start, bytes)); });
        } else if (version() < FIRST_WITH_PEER_POINTERS) {
            // These versions give a handle all the same.
            *window = remember({comm.get(), bytes});
        }
    });
}

// No other rank takes part.
Status ncclCommWindowDeregister(Communicator* handle, Window* window) {
    return attempt(__func__, [&] {
        require_version(FIRST_WITH_WINDOWS);
        const auto comm = live(handle);
        const auto is_it = [&](const Window& one) { return &one == window && one.comm == handle; };
        require(!window || deregister(is_it), INTERNAL_ERROR,
                "that is no window of this communicator");
    });
}

Status ncclGetPeerDevicePointer(Window* window, size_t offset, int peer, void** address) {
    return attempt(__func__, [&] {
        require_version(FIRST_WITH_PEER_POINTERS);
        const std::lock_guard<std::mutex> guard(windows_lock);
        require(windows.count(window), INVALID_ARGUMENT, "the window is null or deregistered");
        require(address, INVALID_ARGUMENT, "a pointer is null");
        require(size_t(peer) < window->mappings.size(), INVALID_ARGUMENT, "there is no such rank");
        char* const mapping = static_cast<char*>(window->mappings[peer]);
        require(!mapping || offset < window->bytes, INVALID_ARGUMENT, "that is past the window");
        *address = mapping ? mapping + window->offset + offset : nullptr;
    });
}
}

}  // namespace stand_in::nccl
