//! Collectives, messages and groups.

use std::ffi::c_int;

use collsynth_model::Kind;
use collsynth_runtime::cuda::Handle;

use super::export;
use crate::call::{Call, Message};
use crate::group::{self, Operation};

/// Each collective, its form with a config, and its arguments between the type and the handle.
/// Other functions follow in braces.
macro_rules! collectives {
    ($($kind:ident: $name:ident, $with_config:ident $(, $more:ident)*;)* { $($others:tt)* }) => {
        export! {
            $(
                fn $name(
                    input: u64, output: u64, count: usize, data_type: c_int, $($more: c_int,)*
                    comm: Handle, stream: Handle
                ) |_| {
                    let call = call(Kind::$kind, input, output, count, data_type, comm, stream);
                    group::submit(Operation::Collective(Call { $($more,)* ..call }))
                };
                fn $with_config(
                    input: u64, output: u64, count: usize, data_type: c_int, $($more: c_int,)*
                    comm: Handle, stream: Handle, config: usize
                ) |real| {
                    let call = call(Kind::$kind, input, output, count, data_type, comm, stream);
                    let call = Call { $($more,)* ..call };
                    // A peer may make this call in its plain form, which NCCL takes for the same.
                    match config {
                        0 => group::submit(Operation::Collective(call)),
                        _ => group::pass_on_with_config(call, real),
                    }
                };
            )*
            $($others)*
        }
    };
}

fn call(
    kind: Kind,
    input: u64,
    output: u64,
    count: usize,
    data_type: c_int,
    comm: Handle,
    stream: Handle,
) -> Call {
    Call { kind, input, output, count, data_type, operator: 0, root: 0, comm, stream }
}

collectives! {
    Allreduce: ncclAllReduce, ncclAllReduceConfig, operator;
    Allgather: ncclAllGather, ncclAllGatherConfig;
    ReduceScatter: ncclReduceScatter, ncclReduceScatterConfig, operator;
    Alltoall: ncclAlltoAll, ncclAlltoAllConfig;
    Broadcast: ncclBroadcast, ncclBroadcastConfig, root;
    Reduce: ncclReduce, ncclReduceConfig, operator, root;
    Gather: ncclGather, ncclGatherConfig, root;
    Scatter: ncclScatter, ncclScatterConfig, root;

    {
        fn ncclBcast(
            buffer: u64, count: usize, data_type: c_int, root: c_int, comm: Handle, stream: Handle
        ) |_| {
            let call = call(Kind::Broadcast, buffer, buffer, count, data_type, comm, stream);
            group::submit(Operation::Collective(Call { root, ..call }))
        };
        fn ncclSend(
            buffer: u64, count: usize, data_type: c_int, peer: c_int, comm: Handle, stream: Handle
        ) |_| {
            let message = Message { sends: true, buffer, count, data_type, peer, comm, stream };
            group::submit(Operation::Message(message))
        };
        fn ncclRecv(
            buffer: u64, count: usize, data_type: c_int, peer: c_int, comm: Handle, stream: Handle
        ) |_| {
            let message = Message { sends: false, buffer, count, data_type, peer, comm, stream };
            group::submit(Operation::Message(message))
        };
        fn ncclPutSignal(
            buffer: u64, count: usize, data_type: c_int, peer: c_int, window: Handle,
            offset: usize, signal: c_int, context: c_int, flags: u32, comm: Handle, stream: Handle
        ) |real| group::pass_on(comm, stream, real);
        fn ncclSignal(
            peer: c_int, signal: c_int, context: c_int, flags: u32, comm: Handle, stream: Handle
        ) |real| group::pass_on(comm, stream, real);
        fn ncclWaitSignal(
            count: c_int, signals: usize, comm: Handle, stream: Handle
        ) |real| group::pass_on(comm, stream, real);

        fn ncclGroupStart() |real| group::start(real);
        fn ncclGroupEnd() |real| group::end(real);
        fn ncclGroupSimulateEnd(estimate: usize) |real| group::simulate_end(real);
    }
}
