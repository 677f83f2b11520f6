// collsynth's kernels for the stand-in driver: their own source, and what memory they touch.
#include <set>

#include "../../runtime/kernel/host.cpp"
#include "kernel.h"

using stand_in::Access;

namespace {

bool is_run(const char* kernel) { return strcmp(kernel, "collsynth_run") == 0; }

// The parts of the caller's buffers that a launch reads and writes.
struct Parts {
    std::set<u8*> read, written;

    void add(const Launch& launch, const Block& block) {
        const Buffers buffers = buffers_of(launch, block);
        const auto note = [&](std::set<u8*>& parts, Place place, u32 count) {
            if (place.area != Area::Input && place.area != Area::Output) return;
            for (u32 chunk = place.chunk; chunk < place.chunk + count; ++chunk) {
                parts.insert(buffers.data[u32(place.area)] +
                             chunk / launch.chunks * launch.part_bytes);
            }
        };
        for (const Step* step = block.steps; step < block.steps + block.step_count; ++step) {
            note(read, step->from, step->count);
            note(read, step->with, step->count);
            note(written, step->to, step->count);
        }
    }
};

void list_accesses(const Launch& launch, stand_in::IsSettled is_settled,
                   std::vector<Access>& accesses) {
    const size_t table_bytes = launch.block_count * sizeof(Block);
    accesses.push_back({launch.blocks, table_bytes, false});
    accesses.push_back({launch.abort, sizeof(u64), false});
    if (!is_settled(launch.blocks, table_bytes)) return;
    Parts parts;
    std::set<const void*> counters;
    for (const Block* block = launch.blocks; block < launch.blocks + launch.block_count; ++block) {
        const size_t step_bytes = block->step_count * sizeof(Step);
        if (is_settled(block->steps, step_bytes)) parts.add(launch, *block);
        // All launches of a communicator share these, so no two of them may be unordered.
        if (block->index == 0) accesses.push_back({block->states, sizeof(State), true});
        counters.insert({block->in.sent, block->in.consumed, block->out.sent, block->out.consumed});
    }
    // Some counters lie on other GPUs. Listing them as read has the driver check for peer access.
    counters.erase(nullptr);
    for (const void* counter : counters) accesses.push_back({counter, sizeof(u64), false});
    for (const u8* part : parts.read) accesses.push_back({part, launch.part_bytes, false});
    for (const u8* part : parts.written) accesses.push_back({part, launch.part_bytes, true});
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
    Parts parts;
    for (u32 block = 0; block < launch.block_count; ++block)
        parts.add(launch, launch.blocks[block]);
    if (parts.written.empty() || launch.part_bytes == 0) return;
    (*parts.written.rbegin())[launch.part_bytes - 1] ^= 0x11;
}

// The linker sends the kernel's futex calls here. A block that wakes others has got further.
long __real_syscall(long number, ...);
long __wrap_syscall(long number, long address, int operation, long value, long timeout) {
    if (number == SYS_futex && operation == FUTEX_WAKE) stand_in::note_progress();
    return __real_syscall(number, address, operation, value, timeout);
}
}
