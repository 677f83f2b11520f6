// What NCCL's kernel does. Every rank sends straight to every rank that needs its data.
#include "nccl.h"

namespace stand_in::nccl {

namespace {

size_t part_bytes(const Call& call) { return call.count * size_of(call.reduction.type); }

size_t input_parts(const Call& call) {
    const bool is_root = call.comm->rank == call.peer;
    switch (call.kind) {
        case Kind::ReduceScatter:
        case Kind::AlltoAll: return call.comm->ranks;
        case Kind::Scatter: return is_root ? call.comm->ranks : 0;
        case Kind::Broadcast: return is_root;
        case Kind::Recv: return 0;
        default: return 1;
    }
}

size_t output_parts(const Call& call) {
    const bool is_root = call.comm->rank == call.peer;
    switch (call.kind) {
        case Kind::AllGather:
        case Kind::AlltoAll: return call.comm->ranks;
        case Kind::Gather: return is_root ? call.comm->ranks : 0;
        case Kind::Reduce: return is_root;
        case Kind::Send: return 0;
        default: return 1;
    }
}

class Collective {
  public:
    explicit Collective(const Call& call)
        : call(call),
          comm(*call.comm),
          part(part_bytes(call)),
          input(static_cast<char*>(const_cast<void*>(call.input))),
          output(static_cast<char*>(call.output)) {
        snprintf(label.data(), label.size(), "%s(count %zu, type %d, operator %d, root %d)",
                 call.name, call.count, call.reduction.type, call.reduction.op, call.peer);
    }

    void run() {
        const bool reduces = call.kind == Kind::AllReduce || call.kind == Kind::Reduce ||
                             call.kind == Kind::ReduceScatter;
        reduces ? run_reduction() : run_copies();
    }

  private:
    const Call& call;
    Communicator& comm;
    const size_t part;
    char *input, *output;
    Label label = {};
    std::vector<Transfer> transfers;

    void send(int peer, char* data, size_t bytes) {
        transfers.push_back({true, peer, data, bytes, label});
    }

    void receive(int peer, char* data, size_t bytes) {
        transfers.push_back({false, peer, data, bytes, label});
    }

    void flush() {
        exchange(comm, COLLECTIVES, transfers);
        transfers.clear();
    }

    void run_copies() {
        const bool from_root = call.kind == Kind::Broadcast || call.kind == Kind::Scatter;
        const bool splits = call.kind == Kind::AlltoAll || call.kind == Kind::Scatter;
        for (int peer = 0; peer < comm.ranks; ++peer) {
            const bool wants = call.kind != Kind::Gather || peer == call.peer;
            const bool offers = !from_root || peer == call.peer;
            if (input_parts(call) && wants) send(peer, input + splits * peer * part, part);
            if (output_parts(call) && offers)
                receive(peer, output + !from_root * peer * part, part);
        }
        flush();
    }

    // The bytes of the input that this rank reduces, as a start and a length.
    std::pair<size_t, size_t> share_of(int rank) const {
        if (call.kind == Kind::ReduceScatter) return {rank * part, part};
        if (call.kind == Kind::Reduce) return {0, rank == call.peer ? part : 0};
        const auto edge = [&](int at) {
            return call.count * at / comm.ranks * (part / call.count);
        };
        return {edge(rank), edge(rank + 1) - edge(rank)};
    }

    void run_reduction() {
        std::vector<char> scaled;
        if (call.reduction.factor) {
            scaled.assign(input, input + input_parts(call) * part);
            scale(*call.reduction.factor, input = scaled.data(), input_parts(call) * call.count);
        }
        const auto [start, bytes] = share_of(comm.rank);
        std::vector<char> shares(bytes * comm.ranks);
        for (int peer = 0; peer < comm.ranks; ++peer) {
            send(peer, input + share_of(peer).first, share_of(peer).second);
            receive(peer, shares.data() + peer * bytes, bytes);
        }
        flush();
        char* const result = call.kind == Kind::AllReduce ? output + start : output;
        reduce(call.reduction, shares.data(), comm.ranks, bytes / size_of(call.reduction.type),
               result);
        if (call.kind != Kind::AllReduce) return;
        for (int peer = 0; peer < comm.ranks; ++peer) {
            if (peer == comm.rank) continue;
            send(peer, result, bytes);
            receive(peer, output + share_of(peer).first, share_of(peer).second);
        }
        flush();
    }
};

Transfer message_of(const Call& call) {
    const bool sends = call.kind == Kind::Send;
    void* data = sends ? const_cast<void*>(call.input) : call.output;
    Transfer transfer = {sends, call.peer, static_cast<char*>(data), part_bytes(call), {}};
    snprintf(transfer.label.data(), transfer.label.size(), "a message of %zu bytes",
             transfer.bytes);
    return transfer;
}

// A group's messages are under way together, so none may touch what another receives.
void check_for_overlaps(const std::vector<Transfer>& messages, int rank) {
    const auto access = [](const Transfer& one) { return Access{one.data, one.bytes, !one.sends}; };
    for (auto one = messages.begin(); one != messages.end(); ++one) {
        for (auto other = messages.begin(); other != one; ++other) {
            const bool stays_in_place = one->peer == rank && other->peer == rank &&
                                        one->sends != other->sends && one->data == other->data;
            if (stays_in_place || !conflict(access(*one), access(*other))) continue;
            fail("a receive's buffer overlaps that of another message in its group");
        }
    }
}

}  // namespace

std::vector<Access> accesses_of(const Call& call) {
    return {{call.input, input_parts(call) * part_bytes(call), false},
            {call.output, output_parts(call) * part_bytes(call), true}};
}

void run_calls(const std::vector<Call>& calls) {
    std::vector<Transfer> messages;
    try {
        for (const Call& call : calls) {
            if (call.kind == Kind::Send || call.kind == Kind::Recv) {
                messages.push_back(message_of(call));
            } else {
                Collective(call).run();
            }
        }
        check_for_overlaps(messages, calls[0].comm->rank);
        exchange(*calls[0].comm, MESSAGES, messages);
    } catch (const Stopped&) {
        // An aborted kernel leaves its outputs as they are.
    }
}

}  // namespace stand_in::nccl
