// Moves bytes between ranks, through rings in memory that all ranks of a communicator map.
#include <linux/futex.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>
#include <set>

#include "nccl.h"

namespace stand_in::nccl {

constexpr size_t RING_BYTES = 256 << 10;

// It is sparse: only the rings that are used take memory.
struct Segment {
    struct alignas(64) Member {
        // Rises whenever there may be something for this rank to do.
        std::atomic<uint32_t> bell;
        std::atomic<bool> claimed, left;
        int ranks;
        Place place;
        SharedRange status;
        UniqueId id;
    };
    struct Ring {
        std::atomic<uint64_t> written, read;
        char bytes[RING_BYTES];
    };
    std::atomic<int> arrived, unmapped;
    Member members[MOST_RANKS];
    Ring rings[LANES][MOST_RANKS][MOST_RANKS];
};

namespace {

// What this process's messages have sent to other nodes, and received from them.
std::atomic<uint64_t> network_bytes[2];

void ring_bell(Segment::Member& member) {
    ++member.bell;
    syscall(SYS_futex, &member.bell, FUTEX_WAKE, INT32_MAX);
}

// Returns false if a while went by in silence.
bool await_bell(Segment::Member& member, uint32_t heard) {
    const timespec nap = {0, 500'000'000};
    return syscall(SYS_futex, &member.bell, FUTEX_WAIT, heard, &nap) == 0 || errno != ETIMEDOUT;
}

// Moves what it can between `data` and the ring, and returns how much that was.
size_t move_through(Segment::Ring& ring, bool sends, char* data, size_t bytes) {
    const uint64_t written = ring.written, read = ring.read;
    const size_t at = (sends ? written : read) % RING_BYTES;
    const size_t available = sends ? RING_BYTES - (written - read) : written - read;
    const size_t moved = std::min({bytes, available, RING_BYTES - at});
    if (moved == 0) return 0;
    sends ? memcpy(ring.bytes + at, data, moved) : memcpy(data, ring.bytes + at, moved);
    (sends ? ring.written : ring.read) += moved;
    return moved;
}

// A transfer under way: its label goes first, then its data.
struct Progress {
    const Transfer& transfer;
    // Whether it is a send that may not end before its receive has started.
    const bool awaits_receive;
    Label label = transfer.label;
    size_t moved = 0;
    bool is_done = false;

    // A receive starts by taking the label. No later send writes to the ring before this one ends.
    bool may_end(const Segment::Ring& ring) const {
        return moved == sizeof label + transfer.bytes &&
               (!awaits_receive || ring.written - ring.read <= transfer.bytes);
    }

    bool advance(Segment::Ring& ring, int rank) {
        const size_t before = moved;
        if (moved < sizeof label) {
            moved += move_through(ring, transfer.sends, &label[moved], sizeof label - moved);
            if (moved < sizeof label) return moved > before;
            if (label != transfer.label) {
                fail("ranks disagree: rank " + std::to_string(rank) + " is in " +
                     &transfer.label[0] + ", and rank " + std::to_string(transfer.peer) + " in " +
                     &label[0]);
            }
        }
        const size_t at = moved - sizeof label;
        moved += move_through(ring, transfer.sends, transfer.data + at, transfer.bytes - at);
        return moved > before;
    }
};

// NCCL learns of a lost peer from its network, so never within a node. Its kernel waits on.
void look_for_lost_peer(Communicator& comm, int peer) {
    const Segment::Member& member = comm.segment.load()->members[peer];
    const bool is_gone = member.left || kill(member.status.process, 0) != 0;
    if (is_gone && member.place.node != this_node()) comm.resources->network_status = REMOTE_ERROR;
}

void check_members(const Communicator& comm, const Segment& segment) {
    std::set<std::pair<uint32_t, int>> gpus;
    for (int rank = 0; rank < comm.ranks; ++rank) {
        const Segment::Member& member = segment.members[rank];
        require(member.ranks == comm.ranks, INVALID_USAGE, "ranks disagree on their number");
        // NCCL tells communicators apart by a hash of the whole id.
        require(!memcmp(&member.id, &comm.id, sizeof comm.id), INVALID_USAGE,
                "the ranks' unique ids differ");
        const bool is_first = gpus.insert({member.place.node, member.place.gpu}).second;
        require(is_first || knob("NCCL_MULTI_RANK_GPU_ENABLE"), INVALID_USAGE, "duplicate GPU");
        introduce(member.status);
    }
}

}  // namespace

size_t segment_bytes() { return sizeof(Segment); }

void join(Communicator& comm, const Communicator* parent) {
    Segment* segment = static_cast<Segment*>(map_shared(segment_of(comm.id)));
    require(segment, SYSTEM_ERROR, "the process that made the unique id has ended");
    comm.segment = segment;
    Segment::Member& own = segment->members[comm.rank];
    require(!own.claimed.exchange(true), INVALID_USAGE, "this rank has joined already");
    own.ranks = comm.ranks, own.place = place_of(comm.device);
    own.status = own_status(), own.id = comm.id;
    ++segment->arrived;
    for (int rank = 0; rank < comm.ranks; ++rank) ring_bell(segment->members[rank]);
    for (uint32_t heard = own.bell; segment->arrived < comm.ranks; heard = own.bell) {
        if (comm.resources->aborted || (parent && parent->resources->aborted)) throw Stopped();
        await_bell(own, heard);
    }
    check_members(comm, *segment);
    for (int rank = 0; rank < comm.ranks; ++rank) {
        comm.places.push_back(segment->members[rank].place);
    }
    const auto is_here = [](const Segment::Member& one) { return one.status.process == getpid(); };
    comm.ranks_in_process = std::count_if(segment->members, segment->members + comm.ranks, is_here);
}

void wake(Communicator& comm) {
    if (Segment* segment = comm.segment) ring_bell(segment->members[comm.rank]);
}

void leave(Communicator& comm) {
    if (Segment* segment = comm.segment) segment->members[comm.rank].left = true;
}

Communicator::~Communicator() {
    Segment* mapped = segment;
    if (!mapped) return;
    if (++mapped->unmapped == ranks) madvise(mapped, sizeof(Segment), MADV_REMOVE);
    munmap(mapped, sizeof(Segment));
}

void exchange(Communicator& comm, Lane lane, const std::vector<Transfer>& transfers) {
    Segment& segment = *comm.segment;
    Segment::Member& own = segment.members[comm.rank];
    std::vector<Progress> all;
    for (const Transfer& transfer : transfers) {
        const bool leaves_node = segment.members[transfer.peer].place.node != own.place.node;
        if (leaves_node && lane == MESSAGES) network_bytes[!transfer.sends] += transfer.bytes;
        all.push_back({transfer, lane == MESSAGES && transfer.sends && leaves_node});
    }
    while (true) {
        const uint32_t heard = own.bell;
        if (lane == SET_UP ? comm.resources->aborted : comm.resources->stopped) throw Stopped();
        bool ring_is_taken[2][MOST_RANKS] = {}, moved = false;
        int awaited = -1;
        for (Progress& progress : all) {
            const bool sends = progress.transfer.sends;
            const int peer = progress.transfer.peer;
            if (progress.is_done || ring_is_taken[sends][peer]) continue;
            auto& ring = segment.rings[lane][sends ? comm.rank : peer][sends ? peer : comm.rank];
            if (progress.advance(ring, comm.rank)) moved = true, ring_bell(segment.members[peer]);
            progress.is_done = progress.may_end(ring);
            if (!progress.is_done) ring_is_taken[sends][peer] = true, awaited = peer;
        }
        if (moved) note_progress();
        if (awaited < 0) return;
        if (!moved && !await_bell(own, heard)) look_for_lost_peer(comm, awaited);
    }
}

// Not NCCL's. It stands for the counters of the NIC that this process uses.
extern "C" Status ncclStandInMessageBytes(uint64_t* sent, uint64_t* received) {
    *sent = network_bytes[0], *received = network_bytes[1];
    return OK;
}

}  // namespace stand_in::nccl
