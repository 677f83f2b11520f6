// The host time of NCCL calls, on the stand-ins while those do nothing. Run by bench/library.py.
// Prints a line for each way of calling: its name, and the nanoseconds of one call.

#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

typedef struct { char bytes[128]; } UniqueId;
int cudaSetDevice(int device);
int cudaMalloc(void** address, size_t bytes);
int cudaDeviceSynchronize(void);
int ncclGetUniqueId(UniqueId* id);
int ncclCommInitRank(void** comm, int ranks, UniqueId id, int rank);
int ncclAllReduce(void* input, void* output, size_t count, int type, int op, void* comm, void* stream);
int ncclGroupStart(void);
int ncclGroupEnd(void);

// No plan sums fp8, so those calls are passed on.
enum { FLOAT32 = 7, FP8 = 10, SUM = 0, COUNT = 1024, CALLS = 100000, BATCHES = 15 };
static void *comm, *buffer;

static void check(int status) {
    if (status != 0) exit(2);
}

static void call(int type, int is_grouped) {
    if (is_grouped) check(ncclGroupStart());
    check(ncclAllReduce(buffer, buffer, COUNT, type, SUM, comm, NULL));
    if (is_grouped) check(ncclGroupEnd());
}

static void make_instant(const char* value) {
    setenv("STAND_IN_INSTANT", value, 1);
    check(cudaDeviceSynchronize());
}

static double now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static void print_time(const char* name, int type, int is_grouped) {
    double best = 1e30;
    make_instant("1");
    for (int batch = 0; batch < BATCHES; batch++) {
        double start = now_ns();
        for (int i = 0; i < CALLS; i++) call(type, is_grouped);
        double each = (now_ns() - start) / CALLS;
        if (each < best) best = each;
    }
    make_instant("0");
    printf("%s %.1f\n", name, best);
}

int main(void) {
    UniqueId id;
    check(ncclGetUniqueId(&id));
    int rank = fork() == 0;
    if (rank == 1 && !freopen("/dev/null", "w", stdout)) return 2;
    check(cudaSetDevice(rank));
    check(cudaMalloc(&buffer, 4 * COUNT));
    check(ncclCommInitRank(&comm, 2, id, rank));

    print_time("passed", FP8, 0);
    call(FLOAT32, 0);
    print_time("passed_beside_plans", FP8, 0);
    print_time("launched", FLOAT32, 0);
    print_time("passed_in_group", FP8, 1);
    print_time("launched_in_group", FLOAT32, 1);
    int status = 0;
    if (rank == 0) wait(&status);
    return status != 0 ? 2 : 0;
}
