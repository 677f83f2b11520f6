// Works out every address of a page for one tile, a thread for each row, into shared memory. What
// is then left for a burst to do is to wait, to move data and to signal.
#pragma once
#include "arithmetic.h"

template <class T> INLINE T least(T a, T b) { return a < b ? a : b; }

// The data that one access to a FIFO carries. Under LL the other half is flags.
INLINE constexpr u32 unit_bytes(bool low_latency) {
    return low_latency ? PACK_BYTES / 2 : PACK_BYTES;
}

struct alignas(16) ResolvedPort {
    u8* address;
    // Under LL, what marks the lines of this message.
    u32 flag;
    u32 row;
};

struct alignas(16) ResolvedCounter {
    u64* address;
    u64 value;
};

// The flags of a side.
constexpr u32 HAS_CHUNK = 1, HAS_PORTS = 2, HAS_MANY_PORTS = 4, IS_INPUT = 8, ACCUMULATES = 32;
// Vector accesses reach all of its chunk, and it does not accumulate.
constexpr u32 IS_WHOLE = 16;

// A side's chunk is `data[i]` below `inside`, and `spill[i]` from there on. Every chunk has the
// same length, so those of an input or output part can reach past its end, by at most a pack each.
struct alignas(16) ResolvedSide {
    u8* data;
    u32 flags;
    Near<ResolvedPort> ports;
    u32 port_count, own_place;
    // The leading bytes that vector accesses can reach.
    u32 vector_bytes;
    u32 inside;
    u8* spill;
};

// The flags of a burst, beside those in its row. Short means a unit at most for each thread.
constexpr u32 IS_SHORT = 16;
// Its signals need a fence, or outnumber the threads.
constexpr u32 HAS_SLOW_SIGNALS = 32;
constexpr u32 ENDS_LAUNCH = 64;

struct alignas(16) ResolvedBurst {
    Near<ResolvedCounter> waits, signals;
    u32 wait_count, signal_count;
    Near<ResolvedSide> sides;
    u32 move_count;
    // The block's threads form groups of 2^`group_shift`, which take the moves in turn.
    u32 group_shift, group_mask;
    u32 bytes, flags;
    // The signals that a thread each can give at once: all or none.
    u32 quick_signals;
};

// Where a block is.
struct Position {
    u64 launch_number, base, tile;
    u32 scratch_tile, page;
    // The length of this tile.
    u32 bytes;
};

// What a block keeps in shared memory.
struct Shared {
    ResolvedBurst bursts[PAGE_BURSTS];
    // A thread reads some rows before it knows whether it needs them, also a few past the last.
    ResolvedSide sides[PAGE_ROWS + 2];
    ResolvedPort ports[PAGE_ROWS + 8];
    ResolvedCounter counters[PAGE_ROWS + 1];
    Block block;
    Position at;

    INLINE State& own_state() const { return block.states[block.index]; }
};

// Where a part of the input or the output starts, in parts from the caller's pointer.
INLINE u32 part_of(const Launch& launch, const Block& block, const Side& side) {
    const u32 start = side.area == Area::Input ? block.input_start : block.output_start;
    return side.part + (launch.in_place ? start : 0);
}

INLINE u8* address_of_part(const Launch& launch, const Block& block, const Side& side) {
    u8* const buffer = side.area == Area::Input ? launch.input : launch.output;
    return buffer + block.rank_on_gpu * launch.rank_stride +
           part_of(launch, block, side) * launch.part_stride;
}

template <bool LOW_LATENCY> struct Resolver {
    const Launch& launch;
    const Arithmetic arithmetic;
    const Block& block;
    const Position& at;
    const Thread& thread;
    Shared& shared;

    // In a full block each kind of row has warps of its own, so all rows are fetched at once.
    INLINE void resolve(const u8* page) const {
        u32 number = thread.index();
        // Asked for before anything waits for the caller's loads.
        RowBits bits = fetch(page, number);
        ROLLED for (;;) {
            const u32 kind = number / PAGE_ROWS, row = number % PAGE_ROWS;
            if (row < launch.page.rows[kind].count) {
                if (kind == SIDES) {
                    resolve(row, bit_cast<Side>(bits.at[0]));
                } else if (kind == PORTS) {
                    resolve(row, bit_cast<Port>(bits));
                } else if (kind == COUNTERS) {
                    resolve(row, bit_cast<Counter>(bits.at[0]));
                } else {
                    resolve(row, bit_cast<Burst>(bits.at[0]));
                }
            }
            if ((number += thread.count()) >= ROW_KINDS * PAGE_ROWS) return;
            bits = fetch(page, number);
        }
    }

  private:
    // A port is two packs long, and all other rows one.
    using RowBits = Lanes<Pack, Port>;

    INLINE RowBits fetch(const u8* page, u32 number) const {
        const u32 kind = number / PAGE_ROWS, row = number % PAGE_ROWS, is_port = kind == PORTS;
        const Rows rows = launch.page.rows[kind];
        const u8* const start = page + (rows.start + (row * PACK_BYTES << is_port));
        RowBits bits = {};
        if (row < rows.count) {
            bits = {{load_constant(start), load_constant(start + is_port * PACK_BYTES)}};
        }
        return bits;
    }

    INLINE void resolve(u32 row, const Side side) const {
        const bool scales = arithmetic.op == Operator::Average;
        const bool vanishes = side.same_in_place && launch.in_place && !scales;
        const bool has_chunk = side.area != Area::None && !vanishes;
        const bool is_callers = side.area == Area::Input || side.area == Area::Output;

        u8* const in_scratch = block.scratch + launch.spill_bytes +
                               side.chunk * launch.scratch_stride +
                               u64(at.scratch_tile) * launch.tile_bytes;

        const u64 in_part = side.chunk * launch.chunk_bytes + at.tile * launch.tile_bytes;
        const i64 left = launch.part_bytes - in_part;
        u8* const data = is_callers ? address_of_part(launch, block, side) + in_part : in_scratch;
        const u32 inside = !is_callers || left >= at.bytes ? at.bytes : left < 0 ? 0 : u32(left);
        const bool is_aligned = !is_callers || u64(data) % PACK_BYTES == 0;

        const bool follows_input = side.area == Area::Output && !launch.in_place;
        const u32 spill_part =
            part_of(launch, block, side) + (follows_input ? launch.input_parts : 0);
        const u32 vector_bytes = is_aligned ? inside - inside % PACK_BYTES : 0;
        const bool is_whole = vector_bytes == at.bytes && !side.accumulates;
        const u32 flags = (has_chunk ? HAS_CHUNK : 0) | (side.ports > 0 ? HAS_PORTS : 0) |
                          (side.ports > 1 ? HAS_MANY_PORTS : 0) |
                          (scales && side.area == Area::Input ? IS_INPUT : 0) |
                          (side.accumulates ? ACCUMULATES : 0) | (is_whole ? IS_WHOLE : 0);
        u8* const spill = block.scratch + u64(spill_part * launch.chunks) * PACK_BYTES - left;
        const auto ports = Near<ResolvedPort>::to(shared.ports + side.first_port);
        shared.sides[row] = ResolvedSide{data,           flags,        ports,  side.ports,
                                         side.own_place, vector_bytes, inside, spill};
    }

    INLINE void resolve(u32 row, const Port port) const {
        const u32 message = u32(at.tile) * port.messages + port.message;
        const u32 chunk = port.chunk + (message & (launch.fifo_depth - 1)) * port.slot_chunks;
        const u64 half = launch.halves_start + (at.launch_number & 1 ? launch.half_bytes : 0);
        shared.ports[row] = {
            port.fifos + half + u64(chunk) * (launch.tile_bytes * (1 + LOW_LATENCY)),
            u32(at.launch_number) << 16 | (message + 1), row};
    }

    INLINE void resolve(u32 row, const Counter counter) const {
        const i64 count = at.tile * counter.per_tile + counter.first;
        shared.counters[row] = {counter.address, count > 0 ? at.base + count : 0};
    }

    INLINE void resolve(u32 row, const Burst burst) const {
        const Counters waits = burst.waits[LOW_LATENCY], signals = burst.signals[LOW_LATENCY];
        const u32 group_threads = thread.count() >> ceil_log2(burst.moves);
        const u32 group_shift = ceil_log2(group_threads);
        const bool is_short = at.bytes <= group_threads * unit_bytes(LOW_LATENCY);
        const bool ends_launch = (burst.flags & ENDS_TILE) && at.tile + 1 == launch.tiles;
        const u32 signal_count = launch.tiles - at.tile <= signals.idle_tiles ? 0 : signals.count;
        const bool is_slow =
            !LOW_LATENCY || (burst.flags & ANNOUNCES) || signals.count > thread.count();
        const u32 flags = burst.flags | (is_short ? IS_SHORT : 0) |
                          (is_slow ? HAS_SLOW_SIGNALS : 0) | (ends_launch ? ENDS_LAUNCH : 0);
        shared.bursts[row] = ResolvedBurst{
            Near<ResolvedCounter>::to(shared.counters + waits.first),
            Near<ResolvedCounter>::to(shared.counters + signals.first),
            at.tile < waits.idle_tiles ? 0u : waits.count,
            signal_count,
            Near<ResolvedSide>::to(shared.sides + 2 * burst.first_move),
            burst.moves,
            group_shift,
            (1u << group_shift) - 1,
            at.bytes,
            flags,
            is_slow ? 0 : signal_count,
        };
    }
};
