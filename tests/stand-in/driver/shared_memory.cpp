// Each process has one sparse file in memory, which the others open through /proc.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "driver.h"

namespace stand_in {

SharedRange reserve_shared(size_t bytes) {
    static std::mutex lock;
    static SharedRange latest;
    const std::lock_guard<std::mutex> guard(lock);
    if (latest.process != getpid())
        latest = {getpid(), memfd_create("stand-in", MFD_CLOEXEC), 0, 0};
    const size_t page = getpagesize();
    latest.offset += latest.bytes;
    latest.bytes = (bytes + page - 1) / page * page;
    if (ftruncate(latest.file, latest.offset + latest.bytes)) fail("cannot make shared memory");
    return latest;
}

void* map_shared(const SharedRange& range, void* at) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", range.process, range.file);
    const int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0) return nullptr;
    const int flags = MAP_SHARED | (at ? MAP_FIXED : 0);
    void* start = mmap(at, range.bytes, PROT_READ | PROT_WRITE, flags, file, range.offset);
    close(file);
    if (start == MAP_FAILED) return nullptr;
    madvise(start, range.bytes, MADV_DONTDUMP);
    return start;
}

}  // namespace stand_in
