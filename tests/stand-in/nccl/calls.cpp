// The entry points of collectives, messages and operators, with NCCL's checks of their arguments.
#include <cstring>

#include "nccl.h"

namespace stand_in::nccl {

namespace {

void look_up_user_operator(Call& call) {
    const auto found = call.comm->user_operators.find(call.reduction.op);
    require(found != call.comm->user_operators.end(), INVALID_ARGUMENT,
            "there is no such operator");
    require(found->second.type == call.reduction.type, INVALID_ARGUMENT,
            "the operator was made for another type");
    call.reduction.op = SUM, call.reduction.factor = found->second;
}

Status issue(const char* name, Kind kind, const void* input, void* output, size_t count, Type type,
             Operator op, int peer, Communicator* comm, Stream* stream) {
    if (instant) return OK;
    return api(name, [&] {
        Call call = {name, kind, input, output, count, {type, op, {}}, peer, stream, ready(comm)};
        require(!comm->resources->stopped, INVALID_USAGE,
                "the communicator is revoked or aborted");
        require(!comm->finalized, INVALID_USAGE, "the communicator is finalized");
        require(peer >= 0 && peer < comm->ranks, INVALID_ARGUMENT, "there is no such rank");
        if (unsigned(op) >= FIRST_USER_OPERATOR) look_up_user_operator(call);
        for (const Access& access : accesses_of(call)) {
            require(can_reach(comm->context, access), INVALID_ARGUMENT,
                    "a buffer is too short, or is not memory that this GPU can reach");
        }
        if (count > 0 || kind == Kind::Send || kind == Kind::Recv) add_call(std::move(call));
    });
}

}  // namespace

// Each collective has a second form, whose last argument is a hint that changes no result.
#define WITH_AND_WITHOUT_CONFIG(KIND, OPERATOR, ROOT, ...)                                       \
    Status nccl##KIND(const void* input, void* output, size_t count, Type type, ##__VA_ARGS__,   \
                      Communicator* comm, Stream* stream) {                                      \
        return issue("nccl" #KIND, Kind::KIND, input, output, count, type, OPERATOR, ROOT, comm, \
                     stream);                                                                    \
    }                                                                                            \
    Status nccl##KIND##Config(const void* input, void* output, size_t count,                     \
                              Type type, ##__VA_ARGS__, Communicator* comm, Stream* stream,      \
                              const void*) {                                                     \
        return issue("nccl" #KIND, Kind::KIND, input, output, count, type, OPERATOR, ROOT, comm, \
                     stream);                                                                    \
    }

extern "C" {

WITH_AND_WITHOUT_CONFIG(AllReduce, op, 0, Operator op)
WITH_AND_WITHOUT_CONFIG(ReduceScatter, op, 0, Operator op)
WITH_AND_WITHOUT_CONFIG(Reduce, op, root, Operator op, int root)
WITH_AND_WITHOUT_CONFIG(AllGather, SUM, 0)
WITH_AND_WITHOUT_CONFIG(AlltoAll, SUM, 0)
WITH_AND_WITHOUT_CONFIG(Broadcast, SUM, root, int root)
WITH_AND_WITHOUT_CONFIG(Gather, SUM, root, int root)
WITH_AND_WITHOUT_CONFIG(Scatter, SUM, root, int root)

// As in NCCL, this goes through the loader, and so back into any library in front of this one.
Status ncclBcast(void* data, size_t count, Type type, int root, Communicator* comm,
                 Stream* stream) {
    return ncclBroadcast(data, data, count, type, root, comm, stream);
}

Status ncclSend(const void* data, size_t count, Type type, int peer, Communicator* comm,
                Stream* stream) {
    return issue(__func__, Kind::Send, data, nullptr, count, type, SUM, peer, comm, stream);
}

Status ncclRecv(void* data, size_t count, Type type, int peer, Communicator* comm, Stream* stream) {
    return issue(__func__, Kind::Recv, nullptr, data, count, type, SUM, peer, comm, stream);
}

Status ncclRedOpCreatePreMulSum(int* op, void* factor, Type type, int is_on_host,
                                Communicator* comm) {
    return api(__func__, [&] {
        std::map<int, Scalar>& operators = ready(comm)->user_operators;
        Scalar scalar = {type, is_on_host ? nullptr : factor, {}};
        if (is_on_host) memcpy(scalar.value, factor, size_of(type));
        for (*op = FIRST_USER_OPERATOR; !operators.emplace(*op, scalar).second;) ++*op;
    });
}

Status ncclRedOpDestroy(int op, Communicator* comm) {
    return api(__func__, [&] {
        require(live(comm)->user_operators.erase(op), INVALID_ARGUMENT,
                "there is no such operator");
    });
}
}

}  // namespace stand_in::nccl
