// One rank, which makes each call once: first_calls RANK RANKS [COLLECTIVE BYTES]...
// Rank 0 writes a new id to stdout, and all read theirs from stdin. Run by bench/start_up.py.

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct { char bytes[128]; } UniqueId;
int cudaSetDevice(int device);
int ncclGetUniqueId(UniqueId* id);
int ncclCommInitRank(void** comm, int ranks, UniqueId id, int rank);
int ncclAllGather(void* input, void* output, size_t count, int type, void* comm, void* stream);
int ncclAllReduce(void* input, void* output, size_t count, int type, int op, void* comm, void* stream);
int ncclReduceScatter(void* input, void* output, size_t count, int type, int op, void* comm, void* stream);

enum { FLOAT32 = 7, SUM = 0 };

int main(int count, char** words) {
    int rank = atoi(words[1]), ranks = atoi(words[2]), status = cudaSetDevice(rank);
    UniqueId id;
    void* comm;
    if (rank == 0 && (ncclGetUniqueId(&id) || write(1, &id, sizeof id) != sizeof id)) return 2;
    if (read(0, &id, sizeof id) != sizeof id || ncclCommInitRank(&comm, ranks, id, rank)) return 2;
    for (int at = 3; at < count; at += 2) {
        size_t floats = atol(words[at + 1]) / 4;
        if (!strcmp(words[at], "allgather")) {
            status |= ncclAllGather(NULL, NULL, floats / ranks, FLOAT32, comm, NULL);
        } else if (!strcmp(words[at], "allreduce")) {
            status |= ncclAllReduce(NULL, NULL, floats, FLOAT32, SUM, comm, NULL);
        } else {
            status |= ncclReduceScatter(NULL, NULL, floats / ranks, FLOAT32, SUM, comm, NULL);
        }
    }
    return status ? 2 : 0;
}
