// NVLink domains as NCCL sees them, and whether they let a communicator have windows.
#include <numeric>

#include "nccl.h"

namespace stand_in::nccl {

namespace {

// Whether NCCL treats a rack as one node.
bool joins_nodes(const std::vector<Place>& places) {
    const auto has_cluster = [](const Place& place) { return place.fabric.cluster != 0; };
    return knob("NCCL_MNNVL_ENABLE", 1) && !knob("NCCL_P2P_DISABLE") &&
           std::all_of(places.begin(), places.end(), has_cluster);
}

bool in_one_rack(const Place& one, const Place& other) {
    return one.fabric.cluster == other.fabric.cluster && one.fabric.clique == other.fabric.clique;
}

// Teams are all of one size, so it divides each run of consecutive ranks in one domain.
int largest_team(const std::vector<Place>& places) {
    const bool has_racks = joins_nodes(places);
    int size = places.size();
    for (int rank = 1; rank < int(places.size()); ++rank) {
        const Place &one = places[rank - 1], &next = places[rank];
        const bool same_domain = one.node == next.node || (has_racks && in_one_rack(one, next));
        if (!same_domain) size = std::gcd(size, rank);
    }
    return size;
}

// NCCL takes it on trust for the other nodes of a rack.
bool has_peer_access(const std::vector<Place>& places, uint32_t node) {
    unsigned used = 0, reachable = ~0u;
    for (const Place& place : places) {
        if (place.node == node) used |= 1 << place.gpu, reachable &= place.reachable_gpus;
    }
    return (used & ~reachable) == 0;
}

}  // namespace

Place place_of(int device) {
    Place place = {this_node(), gpu_of_device(device), 0, {}};
    for (int gpu = 0; gpu < GPUS_PER_NODE; ++gpu) {
        if (gpu == place.gpu || can_be_peers(place.gpu, gpu)) place.reachable_gpus |= 1 << gpu;
    }
    return place;
}

int window_team_size(const std::vector<Place>& places, int rank) {
    const int size = largest_team(places);
    const bool is_enabled = knob("NCCL_WIN_ENABLE", 1) && maps_memory();
    const bool reaches_all = size == int(places.size()) || knob("STAND_IN_GIN");
    return is_enabled && reaches_all && has_peer_access(places, places[rank].node) ? size : 0;
}

}  // namespace stand_in::nccl
