// The version, errors and their texts.
#include "nccl.h"

namespace stand_in::nccl {

namespace {

char last_error[256];

}  // namespace

Status attempt(const char* name, const std::function<void()>& body) {
    try {
        return body(), OK;
    } catch (const Refusal& refusal) {
        if (refusal.reason.empty()) return refusal.status;
        snprintf(last_error, sizeof last_error, "%s: %s", name, refusal.reason.c_str());
        complain(last_error);
        return refusal.status;
    } catch (const Stopped&) {
        return INTERNAL_ERROR;
    }
}

Status api(const char* name, const std::function<void()>& body) {
    const Status status = attempt(name, body);
    if (status != OK && status != IN_PROGRESS) fail_group(status);
    return status;
}

extern "C" {

Status ncclGetVersion(int* told) {
    if (!told) return INVALID_ARGUMENT;
    return *told = version(), OK;
}

const char* ncclGetErrorString(Status status) {
    static const char* const texts[] = {
        "no error",
        "unhandled cuda error",
        "unhandled system error",
        "internal error",
        "invalid argument",
        "invalid usage",
        "remote process exited or there was a network error",
        "NCCL operation in progress",
        "timeout",
    };
    return unsigned(status) <= TIMEOUT ? texts[status] : "unknown result code";
}

const char* ncclGetLastError(Communicator*) { return last_error; }
}

}  // namespace stand_in::nccl
