// Unique ids, laid out as NCCL's. They name a segment of shared memory, and no socket is opened.
#include <netinet/in.h>

#include <cstring>

#include "nccl.h"

namespace stand_in::nccl {

namespace {

// The start of an id. The rest is zeros.
struct Meeting {
    // The segment's process, and below it the segment's first page.
    uint64_t magic;
    union {
        // The port tells the segment's file.
        sockaddr_in address;
        sockaddr_in6 longest_address;
    };
    int ranks_before_growing;
};
static_assert(sizeof(Meeting) == 40);

constexpr int PAGE_NUMBER_BITS = 41, FIRST_PORT = 32768;
constexpr uint64_t PAGE_BYTES = 4096;

}  // namespace

UniqueId new_unique_id() {
    const SharedRange segment = reserve_shared(segment_bytes());
    Meeting meeting;
    memset(&meeting, 0, sizeof meeting);
    meeting.magic = uint64_t(segment.process) << PAGE_NUMBER_BITS | segment.offset / PAGE_BYTES;
    meeting.address.sin_family = AF_INET;
    meeting.address.sin_port = htons(FIRST_PORT + segment.file);
    meeting.address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    UniqueId id = {};
    memcpy(&id, &meeting, sizeof meeting);
    return id;
}

SharedRange segment_of(const UniqueId& id) {
    Meeting meeting;
    memcpy(&meeting, &id, sizeof meeting);
    require(meeting.address.sin_family == AF_INET &&
                meeting.address.sin_addr.s_addr == htonl(INADDR_LOOPBACK),
            INVALID_ARGUMENT, "that is no unique id");
    const uint64_t page = meeting.magic % (uint64_t(1) << PAGE_NUMBER_BITS);
    return {int(meeting.magic >> PAGE_NUMBER_BITS), ntohs(meeting.address.sin_port) - FIRST_PORT,
            page * PAGE_BYTES, segment_bytes()};
}

extern "C" Status ncclGetUniqueId(UniqueId* id) {
    return api(__func__, [&] {
        require(id, INVALID_ARGUMENT, "a pointer is null");
        *id = new_unique_id();
    });
}

}  // namespace stand_in::nccl
