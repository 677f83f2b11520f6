// The stand-in CUDA runtime is a thin layer over the driver, whose error numbers it shares.
#pragma once
#include "../device.h"

namespace stand_in {

// Keeps a failure for cudaGetLastError.
Result remember(Result result);
// Makes device 0's context current, unless this thread has one.
Result ensure_context();

// Both call the driver. The first is for calls that need no context.
template <class... Parameters, class... Arguments>
Result with_driver(Result (*call)(Parameters...), Arguments... arguments) {
    const Result started = cuInit(0);
    return remember(started ? started : call(arguments...));
}

template <class... Parameters, class... Arguments>
Result with_context(Result (*call)(Parameters...), Arguments... arguments) {
    const Result started = ensure_context();
    return remember(started ? started : call(arguments...));
}

}  // namespace stand_in
