// What PyTorch links to, and the stand-in cannot do. Each of these fails aloud.
#include "nccl.h"

namespace stand_in::nccl {

#define UNSUPPORTED(name) \
    extern "C" Status name() { return complain(#name " is not supported"), INVALID_USAGE; }

UNSUPPORTED(ncclCommGetUniqueId)
UNSUPPORTED(ncclCommGrow)
UNSUPPORTED(ncclDevCommCreate)
UNSUPPORTED(ncclDevCommDestroy)
UNSUPPORTED(ncclGetLsaMultimemDevicePointer)
UNSUPPORTED(ncclGetMultimemDeviceLeInfo)
UNSUPPORTED(ncclGetPeerDeviceLeInfo)
UNSUPPORTED(ncclPutSignal)
UNSUPPORTED(ncclSetEncryption)
UNSUPPORTED(ncclSignal)
UNSUPPORTED(ncclWaitSignal)
UNSUPPORTED(ncclWinGetUserPtr)

}  // namespace stand_in::nccl
