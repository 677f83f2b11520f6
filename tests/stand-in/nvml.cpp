// Stands in for NVML: a DGX H100, whose GPUs each have 18 NVLinks to its 4 switches.
// Like the real one, it shows all GPUs, whatever CUDA_VISIBLE_DEVICES says.
#include <atomic>
#include <cstring>

#include "machine.h"

namespace stand_in::nvml {

enum Status : int {
    OK = 0,
    UNINITIALIZED = 1,
    INVALID_ARGUMENT = 2,
    NO_PERMISSION = 4,
    NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7,
    DRIVER_NOT_LOADED = 9,
    GPU_IS_LOST = 15,
    VERSION_MISMATCH = 25,
};

constexpr unsigned NVLINKS = 18, REMOTE_SWITCH = 2, FABRIC_COMPLETED = 3;
constexpr unsigned SAME_CPU = 40, OTHER_CPU = 50;

struct Device {
} devices[GPUS_PER_NODE];

std::atomic<int> users;

int gpu_of(const Device* device) { return device - devices; }

Status check_library() { return users ? OK : UNINITIALIZED; }

// A GPU that falls off the bus may still have a handle, on which every query fails.
Status check(const Device* device, unsigned link = 0) {
    if (users == 0) return UNINITIALIZED;
    if (device < devices || device >= devices + GPUS_PER_NODE || link >= NVLINKS) {
        return INVALID_ARGUMENT;
    }
    return gpu_of(device) == knob("STAND_IN_LOST_GPU", -1) ? GPU_IS_LOST : OK;
}

Status check_access(int gpu) {
    return gpu == knob("STAND_IN_FORBIDDEN_GPU", -1) ? NO_PERMISSION : check_library();
}

template <class T> Status answer(Status status, T* to, const T& value) {
    if (status != OK || !to) return status ? status : INVALID_ARGUMENT;
    return *to = value, OK;
}

Status answer_text(Status status, char* to, unsigned length, const std::string& text) {
    if (status != OK || !to) return status ? status : INVALID_ARGUMENT;
    return text.size() < length ? (strcpy(to, text.c_str()), OK) : INSUFFICIENT_SIZE;
}

// nvmlPciInfo_t
struct PciInfo {
    char short_id[16];
    unsigned domain, bus, device, model, subsystem;
    char id[32];
};

PciInfo pci_info(unsigned bus, unsigned model) {
    PciInfo info = {{}, 0, bus, 0, model << 16 | 0x10de, 0, {}};
    snprintf(info.short_id, sizeof info.short_id, "0000:%02X:00.0", bus & 0xff);
    snprintf(info.id, sizeof info.id, "00000000:%02X:00.0", bus & 0xff);
    return info;
}

// nvmlGpuFabricInfo_v2_t
struct FabricInfo {
    unsigned version;
    unsigned char cluster[16];
    unsigned status, clique;
    unsigned char state;
    unsigned health;
};

template <class Matches> Status find(Device** device, Matches matches) {
    for (int gpu = 0; gpu < GPUS_PER_NODE; ++gpu) {
        if (matches(gpu)) return answer(check_access(gpu), device, devices + gpu);
    }
    return users ? NOT_FOUND : UNINITIALIZED;
}

extern "C" {

Status nvmlInitWithFlags(unsigned) {
    return knob("STAND_IN_NO_NVML") ? DRIVER_NOT_LOADED : (++users, OK);
}
Status nvmlInit_v2() { return nvmlInitWithFlags(0); }
Status nvmlInit() { return nvmlInitWithFlags(0); }
Status nvmlShutdown() { return users ? (--users, OK) : UNINITIALIZED; }

const char* nvmlErrorString(Status status) {
    return status == OK ? "Success" : status == DRIVER_NOT_LOADED ? "Driver Not Loaded" : "Error";
}

Status nvmlSystemGetDriverVersion(char* version, unsigned length) {
    return answer_text(check_library(), version, length, "595.00.00");
}

Status nvmlDeviceGetCount_v2(unsigned* count) {
    return answer<unsigned>(check_library(), count, GPUS_PER_NODE);
}

Status nvmlDeviceGetHandleByIndex_v2(unsigned index, Device** device) {
    if (index >= GPUS_PER_NODE) return INVALID_ARGUMENT;
    return answer(check_access(index), device, devices + index);
}

Status nvmlDeviceGetHandleByPciBusId_v2(const char* id, Device** device) {
    unsigned domain, bus, slot;
    if (sscanf(id, "%x:%x:%x", &domain, &bus, &slot) != 3) return INVALID_ARGUMENT;
    return find(device, [&](int gpu) { return domain == 0 && bus == pci_bus(gpu) && slot == 0; });
}

Status nvmlDeviceGetHandleByUUID(const char* text, Device** device) {
    return find(device, [&](int gpu) { return uuid_text(gpu) == text; });
}

Status nvmlDeviceGetIndex(Device* device, unsigned* index) {
    return answer<unsigned>(check(device), index, gpu_of(device));
}

Status nvmlDeviceGetName(Device* device, char* name, unsigned length) {
    return answer_text(check(device), name, length, GPU_NAME);
}

Status nvmlDeviceGetUUID(Device* device, char* text, unsigned length) {
    return answer_text(check(device), text, length, uuid_text(gpu_of(device)));
}

Status nvmlDeviceGetPciInfo_v3(Device* device, PciInfo* info) {
    return answer(check(device), info, pci_info(pci_bus(gpu_of(device)), 0x2330));
}

Status nvmlDeviceGetCudaComputeCapability(Device* device, int* major, int* minor) {
    return answer(answer(check(device), major, 9), minor, 0);
}

Status nvmlDeviceGetMaxPcieLinkGeneration(Device* device, unsigned* generation) {
    return answer(check(device), generation, 5u);
}

Status nvmlDeviceGetMaxPcieLinkWidth(Device* device, unsigned* lanes) {
    return answer(check(device), lanes, 16u);
}

Status nvmlDeviceGetTopologyCommonAncestor(Device* one, Device* other, unsigned* level) {
    const Status status = one == other ? INVALID_ARGUMENT : check(one) ? check(one) : check(other);
    return answer(status, level, gpu_of(one) / 4 == gpu_of(other) / 4 ? SAME_CPU : OTHER_CPU);
}

Status nvmlDeviceGetNvLinkState(Device* device, unsigned link, unsigned* is_active) {
    const bool is_down = gpu_of(device) == knob("STAND_IN_WEAK_GPU", -1) && link % 3 == 0;
    return answer<unsigned>(check(device, link), is_active, !is_down);
}

Status nvmlDeviceGetNvLinkRemoteDeviceType(Device* device, unsigned link, unsigned* type) {
    return answer(check(device, link), type, REMOTE_SWITCH);
}

Status nvmlDeviceGetNvLinkRemotePciInfo_v2(Device* device, unsigned link, PciInfo* info) {
    return answer(check(device, link), info, pci_info(7 + link % 4, 0x22a3));
}

// A server on its own has joined a fabric too, in a cluster whose UUID is all zeros.
Status nvmlDeviceGetGpuFabricInfoV(Device* device, FabricInfo* info) {
    constexpr unsigned VERSION = sizeof(FabricInfo) | 2 << 24;
    if (info && info->version != VERSION) return VERSION_MISMATCH;
    FabricInfo joined = {VERSION, {}, OK, Fabric().clique, FABRIC_COMPLETED, 0};
    memset(joined.cluster, Fabric().cluster, sizeof joined.cluster);
    return answer(check(device), info, joined);
}

// Always tells of none.
Status nvmlDeviceGetComputeRunningProcesses_v3(Device* device, unsigned* count, void*) {
    return answer(check(device), count, 0u);
}
}

}  // namespace stand_in::nvml
