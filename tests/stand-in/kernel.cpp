// collsynth's kernels for the stand-in driver: their own source, and what memory they touch.
#include <map>
#include <set>

#include "../../runtime/kernel/host.cpp"
#include "kernel.h"

using stand_in::Access;

namespace {

// With faults or without: either argument starts with a Launch.
bool is_run(const char* kernel) { return strcmp(kernel, "collsynth_sweep") != 0; }

template <class Row, class Visitor> void visit_rows(const u8* page, Rows rows, Visitor visit) {
    const Row* const first = reinterpret_cast<const Row*>(page + rows.start);
    for (u32 row = 0; row < rows.count; ++row) visit(row, first[row]);
}

// Stretches of memory, by their starts and ends. Those that touch are joined.
struct Stretches {
    std::map<u8*, u8*> ends;

    void add(u8* start, u8* end) {
        if (start >= end) return;
        auto next = ends.upper_bound(start);
        if (next != ends.begin() && std::prev(next)->second >= start) start = (--next)->first;
        for (; next != ends.end() && next->first <= end; next = ends.erase(next)) {
            end = std::max(end, next->second);
        }
        ends[start] = end;
    }
};

// The chunks that a launch reads and writes, and its counters.
struct Touched {
    Stretches read, written, written_scratch;
    std::set<const u64*> counters;

    explicit Touched(const Launch& launch) {
        for (u64 number = 0; number < launch.block_count; ++number) {
            const Block& block = launch.blocks[number];
            add(launch, block, launch.pages + number * launch.page.bytes);
            for (u64 later = 0; later + 1 < block.page_count; ++later) {
                add(launch, block, block.later_pages + later * launch.page.bytes);
            }
        }
        counters.erase(nullptr);
    }

    void add(const Launch& launch, const Block& block, const u8* page) {
        visit_rows<Side>(page, launch.page.rows[SIDES], [&](u32 row, const Side& side) {
            const bool is_read = row % 2 == 0;
            if (side.area == Area::Scratch) {
                u8* const start =
                    block.scratch + launch.spill_bytes + side.chunk * launch.scratch_stride;
                (is_read ? read : written_scratch).add(start, start + launch.scratch_stride);
            } else if (side.area != Area::None && !vanishes(launch, side)) {
                u8* const part = address_of_part(launch, block, side);
                const u64 start = side.chunk * launch.chunk_bytes;
                const u64 end = least(start + launch.chunk_bytes, launch.part_bytes);
                (is_read ? read : written).add(part + start, part + end);
            }
        });
        visit_rows<Counter>(page, launch.page.rows[COUNTERS],
                            [&](u32, const Counter& counter) { counters.insert(counter.address); });
    }

    static bool vanishes(const Launch& launch, const Side& side) {
        return side.same_in_place && launch.in_place && launch.arithmetic.op != Operator::Average;
    }
};

void list_accesses(const Launch& launch, stand_in::IsSettled is_settled,
                   std::vector<Access>& accesses) {
    const size_t table_bytes = launch.block_count * sizeof(Block);
    const size_t page_bytes = size_t(launch.block_count) * launch.page.bytes;
    accesses.push_back({launch.blocks, table_bytes, false});
    accesses.push_back({launch.pages, page_bytes, false});
    accesses.push_back({launch.abort, sizeof(u64), false});
    if (!is_settled(launch.blocks, table_bytes) || !is_settled(launch.pages, page_bytes)) return;
    for (const Block* block = launch.blocks; block < launch.blocks + launch.block_count; ++block) {
        // All launches of a communicator share these, so no two of them may be unordered.
        if (block->index == 0) accesses.push_back({block->states, sizeof(State), true});
    }
    const Touched touched(launch);
    // Some counters lie on other GPUs. Listing them as read has the driver check for peer access.
    for (const u64* counter : touched.counters) accesses.push_back({counter, sizeof(u64), false});
    const auto list = [&](const Stretches& stretches, bool writes) {
        for (const auto& [start, end] : stretches.ends) {
            accesses.push_back({start, size_t(end - start), writes});
        }
    };
    list(touched.read, false);
    list(touched.written, true);
    list(touched.written_scratch, true);
}

}  // namespace

extern "C" {

void stand_in_list_accesses(const char* kernel, const void* argument,
                            stand_in::IsSettled is_settled, std::vector<Access>& accesses) {
    if (is_run(kernel)) {
        return list_accesses(*static_cast<const Launch*>(argument), is_settled, accesses);
    }
    const Sweep& one = *static_cast<const Sweep*>(argument);
    accesses.push_back({one.to, one.bytes, true});
    if (one.from) accesses.push_back({one.from, one.bytes, false});
}

void stand_in_spoil_result(const char* kernel, const void* argument) {
    if (!is_run(kernel)) return;
    const Launch& launch = *static_cast<const Launch*>(argument);
    const Touched touched(launch);
    if (!touched.written.ends.empty()) touched.written.ends.rbegin()->second[-1] ^= 0x11;
}

// The linker sends the kernel's futex calls here. A block that wakes others has got further.
long __real_syscall(long number, ...);
long __wrap_syscall(long number, long address, int operation, long value, long timeout) {
    if (number == SYS_futex && operation == FUTEX_WAKE) stand_in::note_progress();
    return __real_syscall(number, address, operation, value, timeout);
}
}
