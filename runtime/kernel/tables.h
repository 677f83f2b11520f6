// What the host hands to the kernel. src/tables.rs declares the same layouts.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// The unit of all transfers: one vector access.
constexpr u32 PACK_BYTES = 16;
struct alignas(PACK_BYTES) Pack {
    u64 low, high;
};

enum class Type : u32 { F16, Bf16, F32, F64, I8, U8, I32, I64, U32, U64 };
// Average is a sum in which each input is scaled as it is read.
enum class Operator : u32 { Sum, Product, Min, Max, Average };
struct Arithmetic {
    Type type;
    Operator op;
};

enum class Area : u32 { Input, Output, Scratch, Fifo, None };
struct Place {
    Area area;
    u32 chunk;
};

constexpr u32 NO_BLOCK = ~0u;

// Computes `from + with` for `count` chunks, stores it to `to`, and may send it.
struct alignas(16) Step {
    Place from, with, to;
    u32 count;
    u32 after_block, after_step;
    u8 receives, sends;
    // Whether another block waits for this step.
    u8 announces;
    u8 unused[9];
};

// Each counter has one writer and lies on the GPU that polls it. It only rises, also from launch to
// launch and from plan to plan: a launch counts from the `base` that the one before it left.
struct Connection {
    // The receiver's FIFOs, of which this connection has a share.
    u8* fifos;
    u64* sent;
    u64* consumed;
    // The chunks in one message of all connections before this one, and in one of its own.
    u32 first_chunk, slot_chunks;
};

enum class Awaited : u32 { Nothing, Step, Message, Room, Entry, Scratch };

// What a block keeps between launches. The host counts nothing, so a graph can replay a launch.
struct alignas(128) State {
    // Polled by the other blocks of the rank.
    u64 progress, scratch_done;
    // The same in all states of all ranks.
    u64 launches, base;
    u64 stuck_tile;
    u32 stuck_step;
    Awaited stuck_on;
};

struct Block {
    const Step* steps;
    // The states of the rank's blocks, of which this is number `index`.
    State* states;
    u8* scratch;
    Connection in, out;
    // The last launch that the receiver has entered.
    const u64* entered;
    // Where the rank's peers look for the last launch that it has entered.
    u64* const* greetings;
    u32 step_count, greeting_count;
    u32 rank, rank_on_gpu, index, blocks_of_rank;
    u32 uses_scratch;
    // In place, the parts at which input and output start in their one buffer.
    u32 input_start, output_start;
    u32 unused;
};

// The argument of `collsynth_run` on one GPU.
struct Launch {
    const Block* blocks;
    u64* abort;
    // Of the first rank on this GPU. Those of the next lie `rank_stride` further on.
    u8 *input, *output;
    u64 rank_stride;
    u64 part_bytes, chunk_bytes, tiles, timeout_ns;
    // Scratch starts with the spill, and then holds this many tiles of each chunk.
    u64 spill_bytes, scratch_tiles;
    // A rank's FIFOs are two halves for LL and then two for Simple. Launches take them in turn.
    u64 low_latency_half, simple_half;
    double scale;
    u32 block_count, state_count;
    u32 chunks, input_parts, in_place;
    u32 tile_bytes, most_steps, fifo_depth, low_latency;
    Arithmetic arithmetic;
    // Faults that tests inject: a rank that never starts, and random delays before steps.
    u32 absent_rank, most_delay_ns, delay_seed;
};

// The argument of `collsynth_sweep`, which does one thing to each element, outside any program.
enum class Action : u32 { Scale, Divide, Add };
struct Sweep {
    u8* to;
    const u8* from;
    u64 bytes;
    double scale;
    Action action;
    u32 divisor;
    Arithmetic arithmetic;
};

static_assert(sizeof(Step) == 48 && sizeof(State) == 128 && sizeof(Block) == 144, "see tables.rs");
static_assert(sizeof(Launch) == 168 && sizeof(Sweep) == 48, "see tables.rs");
