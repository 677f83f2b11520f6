//! NCCL's ring, as a program: one thread block for each channel, which passes each part on.

use collsynth_model::{
    Block, Buffer, Collective, Kind, Op, Program, Protocol, RankProgram, Slot, Step,
};

/// An allgather or an allreduce, in rank order. It is in place, since NCCL makes its own copy of
/// the input within its first send.
pub fn ring(kind: Kind, ranks: usize, channels: u32, protocol: Protocol) -> Program {
    let (ops, chunks) = match kind {
        Kind::Allgather => (lap(Op::Send, Op::ReceiveCopySend, ranks), channels),
        _ => {
            let summing = lap(Op::Send, Op::ReceiveReduceSend, ranks);
            let spreading = lap(Op::ReceiveReduceCopySend, Op::ReceiveCopySend, ranks);
            ([summing, spreading].concat(), channels * ranks as u32)
        }
    };
    let block = |rank: usize, channel| {
        let steps = ops.iter().chain([&Op::Receive]).enumerate().map(|(at, &op)| {
            let part = (rank + 2 * ranks - at) % ranks;
            let slot = Slot { buffer: Buffer::Output, index: part as u32 * channels + channel };
            Step::new(op, slot, slot, 1)
        });
        Block {
            send_to: vec![(rank + 1) % ranks],
            receive_from: vec![(rank + ranks - 1) % ranks],
            channel,
            steps: steps.collect(),
        }
    };
    let of_rank = |rank| RankProgram {
        scratch_chunks: 0,
        blocks: (0..channels).map(|channel| block(rank, channel)).collect(),
    };
    Program {
        collective: Collective::new(kind, ranks, 0).expect("the ranks are in range"),
        chunks,
        in_place: true,
        protocol,
        tile_bytes: 1 << 20,
        legs: None,
        ranks: (0..ranks).map(of_rank).collect(),
    }
}

/// The sends of one trip around the ring.
fn lap(first: Op, others: Op, ranks: usize) -> Vec<Op> {
    [vec![first], vec![others; ranks - 2]].concat()
}
