// What all entry points share: the lock, errors and their names, and look-up by name.
#include <dlfcn.h>
#include <unistd.h>

#include "driver.h"

namespace stand_in {

std::mutex& driver_lock = forever<std::mutex>();
std::atomic<bool> instant;
bool initialized;

HostThread& this_thread() {
    thread_local HostThread& thread = forever<HostThread>();
    return thread;
}

void complain(const std::string& message) {
    fprintf(stderr, "stand-in (process %d): %s\n", getpid(), message.c_str());
}

void fail(const std::string& message) {
    complain(message);
    _exit(FAULT_STATUS);
}

Result api(const char* name, const std::function<void()>& body) {
    try {
        require(initialized, NOT_INITIALIZED, "");
        const std::lock_guard<std::mutex> guard(driver_lock);
        body();
        return SUCCESS;
    } catch (const Refusal& refusal) {
        if (!refusal.reason.empty()) complain(name + (": " + refusal.reason));
        return refusal.result;
    }
}

extern "C" {

Result cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, SUCCESS; }

Result cuGetErrorName(Result result, const char** name) {
    switch (result) {
        case SUCCESS: return *name = "CUDA_SUCCESS", SUCCESS;
#define X(error, number) \
    case error: return *name = "CUDA_ERROR_" #error, SUCCESS;
            STAND_IN_RESULTS(X)
#undef X
    }
    return *name = nullptr, INVALID_VALUE;
}

Result cuGetErrorString(Result result, const char** text) {
    if (result == NO_DEVICE) return *text = "no CUDA-capable device is detected", SUCCESS;
    if (result == OUT_OF_MEMORY) return *text = "out of memory", SUCCESS;
    return cuGetErrorName(result, text);
}

// NVIDIA's own libraries ask for the driver's private tables. NVRTC manages without them.
Result cuGetExportTable(const void** table, const void*) { return *table = nullptr, NOT_SUPPORTED; }

// Gives the newest form of a function, whichever version is asked for.
Result cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int* status) {
    static void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    for (const char* suffix : {"_v3", "_v2", ""}) {
        if ((*function = dlsym(driver, (std::string(name) + suffix).c_str()))) break;
    }
    if (status) *status = *function == nullptr;
    return SUCCESS;
}
}

}  // namespace stand_in
