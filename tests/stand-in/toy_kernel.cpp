// A kernel for the stand-ins' own tests. Each block adds 1 to `raised`, and then waits until
// `awaited` has reached `target`.
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "kernel.h"

namespace stand_in {

struct Toy {
    std::atomic<int>*raised, *awaited;
    long target;
};

size_t collsynth_host_argument_bytes(const char* kernel) {
    return strcmp(kernel, "collsynth_toy") == 0 ? sizeof(Toy) : 0;
}

void collsynth_host_run_block(const char*, const void* argument, unsigned, unsigned) {
    const Toy& toy = *static_cast<const Toy*>(argument);
    ++*toy.raised;
    while (*toy.awaited < toy.target) usleep(1000);
}

void stand_in_list_accesses(const char*, const void* argument, IsSettled,
                            std::vector<Access>& accesses) {
    accesses.push_back({static_cast<const Toy*>(argument)->raised, sizeof(int), true});
}

void stand_in_spoil_result(const char*, const void* argument) {
    *static_cast<const Toy*>(argument)->raised = -1;
}

}  // namespace stand_in
