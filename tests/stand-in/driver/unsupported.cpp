// What PyTorch links to or looks up, and the stand-in cannot do. Each of these fails aloud.
#include "driver.h"

namespace stand_in {

#define UNSUPPORTED(name) \
    extern "C" Result name() { return complain(#name " is not supported"), NOT_SUPPORTED; }

UNSUPPORTED(cuFuncGetAttribute)
UNSUPPORTED(cuFuncSetAttribute)
UNSUPPORTED(cuFuncSetCacheConfig)
UNSUPPORTED(cuLaunchKernelEx)
UNSUPPORTED(cuLinkAddData_v2)
UNSUPPORTED(cuLinkComplete)
UNSUPPORTED(cuLinkCreate_v2)
UNSUPPORTED(cuModuleLoad)
UNSUPPORTED(cuModuleLoadDataEx)
UNSUPPORTED(cuTensorMapEncodeTiled)

}  // namespace stand_in
