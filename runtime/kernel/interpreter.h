// Runs one block of a verified program: all of its steps, once for each tile.
//
// In each step the first thread waits for what the step needs, all threads move the data, and the
// first thread tells those who wait for it. A barrier lies between each of these and the next.
#pragma once
#include "transfer.h"

// One wait, with its deadline.
class Patience {
  public:
    INLINE Patience(const Launch& launch, Thread& thread) : launch(launch), thread(thread) {}

    // Passes some time until `counter` may have reached `target`. False means: give up.
    INLINE bool remains(const u64* counter, u64 target) {
        if (!idle(counter, target, ++looks)) return true;
        const u64 now = clock_ns();
        if (since == 0) since = now;
        if (i64(now - since) > i64(launch.timeout_ns)) thread.publish(launch.abort, 1);
        return acquire(launch.abort) == 0;
    }

  private:
    const Launch& launch;
    Thread& thread;
    u32 looks = 0;
    u64 since = 0;
};

// A rank's memory, by Area. Every chunk has the same length, so the chunks of an input or output
// part can reach past its end, by at most a pack each. What lies past the end is kept in `spill`.
struct Buffers {
    u8* data[3];
    u8* spill[2];
};

INLINE Buffers buffers_of(const Launch& launch, const Block& block) {
    const u64 offset = block.rank_on_gpu * launch.rank_stride;
    const u64 spill_of_part = u64(launch.chunks) * PACK_BYTES;
    const u32 input_start = launch.in_place ? block.input_start : 0;
    const u32 output_start = launch.in_place ? block.output_start : 0;
    return {{launch.input + offset + input_start * launch.part_bytes,
             launch.output + offset + output_start * launch.part_bytes,
             block.scratch + launch.spill_bytes},
            {block.scratch + input_start * spill_of_part,
             block.scratch + (launch.in_place ? output_start : launch.input_parts) * spill_of_part}};
}

// An LL flag holds 16 bits of the launch's number, so each half of the LL FIFOs is cleared before
// a number comes round again.
constexpr u64 LAUNCHES_BETWEEN_CLEARINGS = 1 << 15;

template <bool LOW_LATENCY> class Interpreter {
  public:
    INLINE Interpreter(const Launch& launch, Arithmetic arithmetic, const Block& block,
                       const Buffers& buffers, Thread& thread)
        : launch(launch), arithmetic(arithmetic), block(block), buffers(buffers), thread(thread) {}

    INLINE void run() {
        State& state = block.states[block.index];
        // Launches that were queued behind a stuck one must not hide where it stuck.
        if (block.rank == launch.absent_rank || state.stuck_on != Awaited::Nothing) return;
        launch_number = state.launches + 1, base = state.base;
        if (block.index == 0) enter();
        const bool leads = thread.index() == 0;
        const bool reuses_scratch = launch.scratch_tiles < launch.tiles;
        if (leads && reuses_scratch && !block.uses_scratch) {
            thread.publish(&state.scratch_done, base + launch.tiles);
        }
        for (tile = 0; tile < launch.tiles && block.step_count > 0; ++tile) {
            number = 0;
            const bool needs_room = block.uses_scratch && tile >= launch.scratch_tiles;
            if (needs_room && !thread.all(scratch_is_free())) return give_up(state, Awaited::Scratch);
            for (; number < block.step_count; ++number) {
                const Step step = block.steps[number];
                const Awaited missing = leads ? wait_for(step) : Awaited::Nothing;
                if (!thread.all(missing == Awaited::Nothing)) return give_up(state, missing);
                if (launch.most_delay_ns) delay_at_random();
                if (!thread.all(move(step))) return give_up(state, Awaited::Message);
                received += step.receives;
                sent += step.sends;
                if (leads) announce(step, state);
            }
            if (leads && reuses_scratch && block.uses_scratch) {
                thread.fence_gpu();
                thread.publish(&state.scratch_done, base + tile + 1);
            }
            if (++scratch_tile == launch.scratch_tiles) scratch_tile = 0;
        }
        leave();
    }

  private:
    const Launch& launch;
    const Arithmetic arithmetic;
    const Block& block;
    const Buffers& buffers;
    Thread& thread;
    u64 launch_number, base, tile;
    u64 sent = 0, received = 0;
    u32 number, scratch_tile = 0;
    // The first thread's last reading, which spares it most looks at memory.
    u64 seen_consumed = 0;

    // Tells the peers that this rank is done with the launch before, and so with the half of its
    // FIFOs that the next launch fills.
    INLINE void enter() {
        if (launch_number % LAUNCHES_BETWEEN_CLEARINGS < 2 && launch_number > 1) {
            u8* const half = block.in.fifos + (~launch_number & 1) * launch.low_latency_half;
            for (u64 at = thread.index() * PACK_BYTES; at < launch.low_latency_half;
                 at += thread.count() * PACK_BYTES) {
                store_line(half + at, {});
            }
            thread.all(true);
        }
        for (u32 peer = thread.index(); peer < block.greeting_count; peer += thread.count()) {
            thread.fence_system();
            thread.publish(block.greetings[peer], launch_number);
        }
    }

    // The next launch may have more blocks, so this one also counts in the states that it leaves idle.
    INLINE void leave() {
        thread.all(true);
        for (u32 index = block.index + thread.index() * block.blocks_of_rank;
             index < launch.state_count; index += thread.count() * block.blocks_of_rank) {
            block.states[index].launches = launch_number;
            block.states[index].base = base + launch.tiles * launch.most_steps;
        }
    }

    // What a block's `progress` is once it has done this step on the current tile.
    INLINE u64 progress_after(u32 step) const { return base + tile * launch.most_steps + step + 1; }

    INLINE bool reaches(const u64* counter, u64 target, u64& seen) {
        Patience patience(launch, thread);
        while (seen < target) {
            seen = acquire(counter);
            if (seen < target && !patience.remains(counter, target)) return false;
        }
        return true;
    }

    INLINE bool reaches(const u64* counter, u64 target) {
        u64 seen = 0;
        return reaches(counter, target, seen);
    }

    // Waits until the rank's blocks are done with the tile whose scratch this one takes over. That
    // tile waits for no later one, so this adds no deadlock.
    INLINE bool scratch_is_free() {
        const u64 target = base + tile + 1 - launch.scratch_tiles;
        for (u32 other = thread.index(); other < block.blocks_of_rank; other += thread.count()) {
            if (!reaches(&block.states[other].scratch_done, target)) return false;
        }
        return true;
    }

    // Returns what did not come in time.
    INLINE Awaited wait_for(const Step& step) {
        if (step.sends && sent == 0 && !reaches(block.entered, launch_number - 1)) {
            return Awaited::Entry;
        }
        if (step.sends && sent >= launch.fifo_depth &&
            !reaches(block.out.consumed, base + sent + 1 - launch.fifo_depth, seen_consumed)) {
            return Awaited::Room;
        }
        if (step.after_block != NO_BLOCK &&
            !reaches(&block.states[step.after_block].progress, progress_after(step.after_step))) {
            return Awaited::Step;
        }
        if (!LOW_LATENCY && step.receives && !reaches(block.in.sent, base + received + 1)) {
            return Awaited::Message;
        }
        return Awaited::Nothing;
    }

    INLINE void announce(const Step& step, State& state) {
        if (!LOW_LATENCY && (step.receives || step.sends)) {
            thread.fence_system();
        } else if (step.announces) {
            thread.fence_gpu();
        }
        if (step.sends) thread.publish(block.out.sent, base + sent);
        if (step.announces) thread.publish(&state.progress, progress_after(number));
        if (step.receives) thread.publish(block.in.consumed, base + received);
    }

    INLINE void give_up(State& state, Awaited missing) {
        if (thread.index() != 0) return;
        state.stuck_tile = tile, state.stuck_step = number, state.stuck_on = missing;
    }

    // Holds back about one thread in four, for a random time.
    INLINE void delay_at_random() {
        u64 random = progress_after(number) << 32 ^ u64(block.rank) << 21 ^ block.index << 10;
        random = (random ^ thread.index() ^ launch.delay_seed) * 0x9e3779b97f4a7c15;
        random = (random ^ random >> 32) * 0x9e3779b97f4a7c15;
        if (random >> 62 == 0) sleep_ns(u32(random >> 30) % launch.most_delay_ns);
    }

    // The current tile, `bytes` long, of chunk number `chunk` in a connection's message.
    INLINE Span in_fifo(const Connection& connection, u64 message, u32 chunk, u32 bytes) const {
        const u64 odd = launch_number & 1;
        const u64 half = LOW_LATENCY ? odd * launch.low_latency_half
                                     : 2 * launch.low_latency_half + odd * launch.simple_half;
        const u64 before = u64(connection.first_chunk) * launch.fifo_depth +
                           (u32(message) & (launch.fifo_depth - 1)) * connection.slot_chunks;
        const u64 data_bytes = before * launch.tile_bytes + u64(chunk) * bytes;
        return {connection.fifos + half + data_bytes * (1 + LOW_LATENCY), nullptr, bytes};
    }

    // The current tile, `bytes` long, of an operand's chunk number `chunk`.
    INLINE Span locate(Place place, u32 chunk, u32 bytes) const {
        if (place.area == Area::None) return {nullptr, nullptr, bytes};
        if (place.area == Area::Fifo) return in_fifo(block.in, received, chunk, bytes);
        u8* const data = buffers.data[u32(place.area)];
        const u32 index = place.chunk + chunk;
        if (place.area == Area::Scratch) {
            const u64 tiles_before = index * launch.scratch_tiles + scratch_tile;
            return {data + tiles_before * launch.tile_bytes, nullptr, bytes};
        }
        const u32 part = index / launch.chunks;
        const u64 in_part =
            (index - part * launch.chunks) * launch.chunk_bytes + tile * launch.tile_bytes;
        const u64 spill_before = u64(part) * launch.chunks * PACK_BYTES;
        const u64 left = launch.part_bytes - least(in_part, launch.part_bytes);
        return {data + part * launch.part_bytes + in_part,
                buffers.spill[u32(place.area)] + i64(spill_before + in_part - launch.part_bytes),
                u32(least<u64>(left, bytes))};
    }

    // NVRTC 12.9 crashes if this is written as a conditional among the fields of a Transfer.
    INLINE Span outgoing(const Step& step, u32 chunk, u32 bytes) const {
        if (!step.sends) return {nullptr, nullptr, bytes};
        return in_fifo(block.out, sent, chunk, bytes);
    }

    INLINE u32 flag(u64 message) const { return u32(launch_number) << 16 | u32(message + 1); }

    // Returns false if a message did not come in time.
    INLINE bool move(const Step& step) {
        if (step.from.area == Area::None) return true;
        const u32 bytes = least<u64>(launch.tile_bytes, launch.chunk_bytes - tile * launch.tile_bytes);
        // Where a tile is too short for all threads, groups of them take several chunks at once.
        const u32 shift = ceil_log2(least(bytes / PACK_BYTES, thread.count()));
        const u32 first = (thread.index() & ((1 << shift) - 1)) * PACK_BYTES;
        const u32 groups = thread.count() >> shift;
        const bool only_copies = !step.sends && step.with.area == Area::None;
        for (u32 chunk = thread.index() >> shift; chunk < step.count; chunk += groups) {
            const Transfer transfer = {
                arithmetic,
                locate(step.from, chunk, bytes),
                locate(step.with, chunk, bytes),
                locate(step.to, chunk, bytes),
                outgoing(step, chunk, bytes),
                bytes,
                first,
                PACK_BYTES << shift,
                launch.scale,
                step.from.area == Area::Input,
                step.with.area == Area::Input,
            };
            if (only_copies && arithmetic.op != Operator::Average && transfer.from.is(transfer.to)) {
                continue;
            }
            if constexpr (LOW_LATENCY) {
                Patience patience(launch, thread);
                const auto keep_waiting = [&] {
                    return patience.remains(block.in.sent, base + received + 1);
                };
                if (!move_low_latency(transfer, step.receives, flag(received), flag(sent),
                                      keep_waiting)) {
                    return false;
                }
            } else {
                move_simple(transfer);
            }
        }
        return true;
    }
};
