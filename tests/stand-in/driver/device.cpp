// Which GPUs this process sees, and what they are like.
#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <sstream>

#include "driver.h"

namespace stand_in {

std::vector<Context*>& contexts = forever<std::vector<Context*>>();

namespace {

int gpu_named(const std::string& name) {
    for (int gpu = 0; gpu < GPUS_PER_NODE; ++gpu) {
        const bool is_its_uuid = name.size() >= 6 && uuid_text(gpu).rfind(name, 0) == 0;
        if (is_its_uuid || name == std::to_string(gpu)) return gpu;
    }
    return -1;
}

// As in CUDA, the list ends at the first name that is no GPU's.
std::vector<int> visible_gpus() {
    const char* setting = getenv("CUDA_VISIBLE_DEVICES");
    std::istringstream names(setting ? setting : "0,1,2,3,4,5,6,7");
    std::vector<int> gpus;
    for (std::string name; std::getline(names, name, ',') && gpu_named(name) >= 0;) {
        if (std::count(gpus.begin(), gpus.end(), gpu_named(name))) return {};
        gpus.push_back(gpu_named(name));
    }
    return gpus;
}

void start_driver() {
    for (const int gpu : visible_gpus()) contexts.push_back(new Context{int(contexts.size()), gpu});
    instant = knob("STAND_IN_INSTANT");
    initialized = !contexts.empty();
    // CUDA does not survive a fork.
    pthread_atfork(nullptr, nullptr, [] { initialized = false; });
}

// By the numbers of CUdevice_attribute. Every other one is 0.
int attribute_of(int gpu, int attribute) {
    switch (attribute) {
        case 1:
        case 2:
        case 3: return 1024;       // threads in a block, and along x and y
        case 4: return 64;         // threads along z
        case 5: return INT32_MAX;  // blocks along x
        case 6:
        case 7: return 65535;     // blocks along y and z
        case 8: return 48 << 10;  // shared memory of a block
        case 10: return 32;       // threads in a warp
        case 12:
        case 82: return 65536;      // registers of a block, and of an SM
        case 13: return 1'980'000;  // clock, in kHz
        case 16: return sm_count();
        case 33: return pci_bus(gpu);
        case 38: return 50 << 20;   // L2 cache
        case 39: return 2048;       // threads on an SM
        case 75: return 9;          // major compute capability
        case 81: return 228 << 10;  // shared memory of an SM
        case 97: return 227 << 10;  // shared memory that a block may ask for
        case 106:
            return 32;  // blocks on an SM
        // Mapped host memory, concurrent kernels, unified addresses, stream priorities,
        // cooperative launches and memory pools.
        case 19:
        case 31:
        case 41:
        case 78:
        case 95:
        case 115: return 1;
        default: return 0;
    }
}

}  // namespace

Context& context_of_device(int device) {
    require(size_t(device) < contexts.size(), INVALID_DEVICE, "there is no such device");
    return *contexts[device];
}

int gpu_of_device(int device) { return contexts.at(device)->gpu; }

bool can_be_peers(int gpu, int other) {
    const char* setting = getenv("STAND_IN_NO_PEER");
    const std::string lonely = setting ? setting : "";
    return gpu != other && lonely != "all" && gpu_named(lonely) != gpu &&
           gpu_named(lonely) != other;
}

extern "C" {

Result cuInit(unsigned flags) {
    if (flags) return INVALID_VALUE;
    static std::once_flag once;
    std::call_once(once, start_driver);
    return initialized ? SUCCESS : contexts.empty() ? NO_DEVICE : NOT_INITIALIZED;
}

Result cuDeviceGetCount(int* count) {
    return api(__func__, [&] { *count = contexts.size(); });
}

Result cuDeviceGet(int* device, int ordinal) {
    return api(__func__, [&] { *device = context_of_device(ordinal).device; });
}

Result cuDeviceGetName(char* name, int length, int device) {
    return api(__func__, [&] {
        context_of_device(device);
        snprintf(name, length, "%s", GPU_NAME);
    });
}

Result cuDeviceGetUuid_v2(void* bytes, int device) {
    return api(__func__, [&] { memcpy(bytes, uuid(context_of_device(device).gpu).data(), 16); });
}

Result cuDeviceGetUuid(void* bytes, int device) { return cuDeviceGetUuid_v2(bytes, device); }

Result cuDeviceGetPCIBusId(char* id, int length, int device) {
    return api(__func__, [&] {
        snprintf(id, length, "0000:%02X:00.0", pci_bus(context_of_device(device).gpu));
    });
}

Result cuDeviceTotalMem_v2(size_t* bytes, int device) {
    return api(__func__, [&] { context_of_device(device), *bytes = memory_bytes(); });
}

Result cuDeviceGetAttribute(int* value, int attribute, int device) {
    return api(__func__, [&] {
        require(attribute >= 1 && attribute <= 148, INVALID_VALUE, "there is no such attribute");
        *value = attribute_of(context_of_device(device).gpu, attribute);
    });
}

Result cuDeviceCanAccessPeer(int* can, int device, int peer) {
    return api(__func__, [&] {
        *can = can_be_peers(context_of_device(device).gpu, context_of_device(peer).gpu);
    });
}
}

}  // namespace stand_in
