// What the host hands to the kernel. src/tables.rs declares the same layouts.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// What one vector access moves.
template <u32 COUNT> struct alignas(4 * COUNT) Words {
    u32 at[COUNT];
};
using Pack = Words<4>;
constexpr u32 PACK_BYTES = sizeof(Pack);

enum class Type : u32 { F16, Bf16, F32, F64, I8, U8, I32, I64, U32, U64 };
// Average is a sum in which each input is scaled as it is read.
enum class Operator : u32 { Sum, Product, Min, Max, Average };
struct Arithmetic {
    Type type;
    Operator op;
};

// A block's program lies in pages, each with four kinds of rows. A row names others by their
// numbers in the page.
enum RowKind : u32 { SIDES, PORTS, COUNTERS, BURSTS, ROW_KINDS };
constexpr u32 PAGE_ROWS = 128, PAGE_BURSTS = 32;

// The counters that a burst waits for, or those that it raises.
struct Counters {
    u8 first, count;
    // In this many tiles, at the launch's start for waits and at its end for signals, all are idle.
    u8 idle_tiles;
};

// Waits, makes its moves all at once, and signals. A move is what a step does to one chunk.
struct alignas(16) Burst {
    // By protocol: Simple, and then LL.
    Counters waits[2], signals[2];
    u8 first_move, moves;
    u8 flags, unused;
};
// The last two are set on the last burst of a page, and of the last page.
constexpr u8 SENDS = 1, ANNOUNCES = 2, ENDS_PAGE = 4, ENDS_TILE = 8;

enum class Area : u8 { None, Input, Output, Scratch };

// Move m sums what side 2m names, and writes the sum to all that side 2m + 1 names.
struct alignas(16) Side {
    u32 part, chunk;
    Area area;
    u8 first_port, ports;
    // In a sum of several messages, the port that is left blank to stand for the side's own chunk.
    u8 own_place;
    // The destination's old value is a term too.
    u8 accumulates;
    // The move copies a chunk onto itself if the call is in place.
    u8 same_in_place;
    u8 unused[2];
};

// A chunk of a message.
struct alignas(16) Port {
    // The receiver's FIFOs. In them, the chunk's place if the message takes its connection's first
    // slot, and the length of a slot, both in chunks.
    u8* fifos;
    u32 chunk, slot_chunks;
    // The message's number in its tile, and the messages of a tile, on this connection.
    u32 message, messages;
    u64 unused;
};

// Each counter has one writer and lies on the GPU that polls it. It only rises, also from launch to
// launch and from plan to plan: a launch counts from the `base` that the one before it left.
struct alignas(16) Counter {
    u64* address;
    // It is to reach base + tile * per_tile + first. Nobody waits for the base or less.
    int first;
    u32 per_tile;
};

enum class Awaited : u32 { Nothing, Counter, Port, Entry, Scratch };

// Of one protocol. Its launches take the two halves of its FIFOs in turn.
struct alignas(16) Launches {
    // The last one that this rank has entered, and the last that all are known to have by its end.
    u64 entered, entered_by_all;
};

// What a block keeps between launches. The host counts nothing, so a graph can replay a launch.
struct alignas(128) State {
    // Polled by the other blocks of the rank.
    u64 progress, scratch_done;
    // The same in all states of all ranks.
    Launches launches[2];
    u64 base;
    // If not 0, a block of the rank gave up, and launches from this base on do nothing.
    u64 stopped_from;
    // Where this block gave up. `stuck_on` holds an Awaited, and above it the number of its row.
    u64 stuck_tile, stuck_page, stuck_on;
};

struct alignas(16) Block {
    // The states of the rank's blocks, of which this is number `index`.
    State* states;
    u8 *fifos, *scratch;
    // Its first page is in `Launch::pages`.
    const u8* later_pages;
    // Each points to a pair of words, by protocol: the last launch that a receiver has entered, and
    // where a sender looks for the last that this rank has entered.
    u64 *const *entries, *const *greetings;
    u32 rank_on_gpu;
    // In place, the parts at which input and output start in their one buffer.
    u32 input_start, output_start;
    // For those who check the tables. The kernel goes by a flag in the last page.
    u32 page_count;
    u32 entry_count, greeting_count;
    u32 rank, index, blocks_of_rank, uses_scratch;
    u32 unused[2];
};

// The rows of one kind in each page of a plan: the byte at which they start, and their number.
struct alignas(8) Rows {
    u32 start, count;
};

struct PageLayout {
    Rows rows[ROW_KINDS];
    u32 bytes, unused;
};

// The argument of `collsynth_run` on one GPU.
struct Launch {
    // By block of the grid, so that a block can ask for all three at once. `states` is null where
    // ranks share a GPU.
    const Block* blocks;
    const u8* pages;
    State* states;
    u64* abort;
    // Of the first rank on this GPU. Those of the next lie `rank_stride` further on.
    u8 *input, *output;
    u64 rank_stride;
    // From one part to the next, and from one chunk of scratch to the next.
    u64 part_stride, scratch_stride;
    u64 part_bytes, chunk_bytes, tiles, timeout_ns;
    // Scratch starts with the spill, and then holds this many tiles of each chunk.
    u64 spill_bytes, scratch_tiles;
    // Where this protocol's two halves start in a rank's FIFOs, and the length of each.
    u64 halves_start, half_bytes;
    double scale;
    PageLayout page;
    u32 block_count, state_count;
    u32 chunks, input_parts, in_place;
    u32 tile_bytes, most_steps, fifo_depth, low_latency;
    // Whether every rank's result depends on every rank.
    u32 hears_all;
    Arithmetic arithmetic;
};

// The argument of `collsynth_run_with_faults`, which only tests launch.
struct Faults {
    // A rank that never starts, and random delays before moves.
    u32 absent_rank, most_delay_ns, delay_seed, unused;
};
struct FaultyLaunch {
    Launch launch;
    Faults faults;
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

static_assert(sizeof(Burst) == 16 && sizeof(Side) == 16 && sizeof(Port) == 32, "see tables.rs");
static_assert(sizeof(Counter) == 16 && sizeof(State) == 128 && sizeof(Block) == 96,
              "see tables.rs");
static_assert(sizeof(Launch) == 232 && sizeof(Sweep) == 48, "see tables.rs");
