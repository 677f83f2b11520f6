// An NCCL of any number of ranks, whose calls do nothing. Used by bench/start_up.py.

#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>

typedef struct { char bytes[128]; } UniqueId;
typedef struct { int rank, ranks; } Comm;
int cudaGetDevice(int* device);

int ncclGetVersion(int* version) { return *version = 22809, 0; }

int ncclGetUniqueId(UniqueId* id) {
    struct sockaddr_in root = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    memset(id, 0, sizeof *id);
    memcpy(id->bytes + 8, &root, sizeof root);
    return 0;
}

int ncclCommInitRank(Comm** comm, int ranks, UniqueId id, int rank) {
    *comm = malloc(sizeof **comm);
    **comm = (Comm){rank, ranks};
    return 0;
}

int ncclCommSplit(Comm* parent, int color, int key, Comm** child) { return *child = parent, 0; }
int ncclCommUserRank(Comm* comm, int* rank) { return *rank = comm->rank, 0; }
int ncclCommCount(Comm* comm, int* ranks) { return *ranks = comm->ranks, 0; }
int ncclCommCuDevice(Comm* comm, int* device) { return cudaGetDevice(device); }

int ncclGroupStart() { return 0; }
int ncclGroupEnd() { return 0; }
int ncclSend() { return 0; }
int ncclRecv() { return 0; }
int ncclAllGather() { return 0; }
int ncclReduceScatter() { return 0; }
int ncclAllReduce() { return 0; }
