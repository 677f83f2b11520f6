// NCCL's calls about memory. The stand-in keeps none on a GPU and gains nothing by registration.
#include "nccl.h"

namespace stand_in::nccl {

extern "C" {

Status ncclMemAlloc(void** address, size_t bytes) {
    return api(__func__, [&] {
        use_device_0_unless_chosen();
        require(address, CUDA_ERROR, "a pointer is null");
        *address = nullptr;
        if (bytes == 0) return;
        require_cuda((maps_memory() ? allocate_mappable : cuMemAlloc_v2)(address, bytes));
    });
}

Status ncclMemFree(void* address) {
    return api(__func__, [&] {
        use_device_0_unless_chosen();
        if (address) require_cuda((maps_memory() ? unmap : cuMemFree_v2)(address));
    });
}

Status ncclCommRegister(Communicator* comm, void* start, size_t bytes, void** handle) {
    return api(__func__, [&] {
        require(can_reach(ready(comm)->context, {start, bytes, false}), INVALID_ARGUMENT,
                "that is not memory that this GPU can reach");
        *handle = start;
    });
}

Status ncclCommDeregister(Communicator* comm, void*) {
    return api(__func__, [&] { live(comm); });
}

Status ncclCommSuspend(Communicator* comm, int) {
    return api(__func__, [&] { wait_until_reached(*ready(comm)->resources->last_kernel); });
}

Status ncclCommResume(Communicator* comm) {
    return api(__func__, [&] { ready(comm); });
}

Status ncclCommMemStats(Communicator* comm, int, uint64_t* value) {
    return api(__func__, [&] { ready(comm), *value = 0; });
}
}

}  // namespace stand_in::nccl
