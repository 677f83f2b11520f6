// Device memory, pinned host memory, and their sharing between processes.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "driver.h"

namespace stand_in {

namespace {

constexpr size_t GUARD_BYTES = 64 << 10;
// New memory holds rubbish, as on a GPU. Only its ends get any, which keeps large buffers cheap.
constexpr size_t RUBBISH_BYTES = 1 << 20;

constexpr size_t MAPPING_GRANULE = 2 << 20;

enum class Origin { Device, Pool, Pinned, Imported, Mappable, Mapped };

struct Allocation {
    Context& context;
    const Origin origin;
    const SharedRange range;
    const size_t bytes;
    char* start;
    unsigned times_opened = 1;
    // The devices that are let in to a pool's memory, or to mappable memory.
    std::shared_ptr<std::set<int>> guests;
    // Only for mappable memory: its mappings in all processes.
    SharedRange count_range = {};
    std::atomic<int>* mapping_count = nullptr;

    Allocation(Context& context, Origin origin, SharedRange range, size_t bytes)
        : context(context), origin(origin), range(range), bytes(bytes) {
        void* room = mmap(nullptr, range.bytes + GUARD_BYTES, PROT_NONE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        require(room != MAP_FAILED, OUT_OF_MEMORY, "");
        start = static_cast<char*>(map_shared(range, room));
        if (!start) munmap(room, range.bytes + GUARD_BYTES);
        require(start, INVALID_HANDLE, "the process that made this memory has ended");
        context.used_bytes += device_bytes();
    }

    ~Allocation() {
        const bool is_last = mapping_count ? --*mapping_count == 0 : origin != Origin::Imported;
        if (is_last) madvise(start, range.bytes, MADV_REMOVE);
        if (mapping_count) munmap(mapping_count, count_range.bytes);
        munmap(start, range.bytes + GUARD_BYTES);
        context.used_bytes -= device_bytes();
    }

    void count_mapping(const SharedRange& count) {
        mapping_count = static_cast<std::atomic<int>*>(map_shared(count_range = count));
        if (!mapping_count) fail("cannot map shared memory");
        ++*mapping_count;
    }

    size_t device_bytes() const {
        const bool is_borrowed = origin == Origin::Imported || origin == Origin::Mapped;
        return is_borrowed || origin == Origin::Pinned ? 0 : range.bytes;
    }
};

struct Export {
    SharedRange range;
    uint32_t node;
    int gpu;
    uint64_t bytes;
    SharedRange status;
};
static_assert(sizeof(Export) == sizeof(IpcHandle));

auto& allocations = forever<std::map<const void*, std::shared_ptr<Allocation>>>();

Allocation* allocation_at(const void* address) {
    const auto next = allocations.upper_bound(address);
    if (next == allocations.begin()) return nullptr;
    Allocation& found = *std::prev(next)->second;
    return address < found.start + found.bytes ? &found : nullptr;
}

bool holds(const Allocation& allocation, const void* start, size_t bytes) {
    return bytes <= size_t(allocation.start + allocation.bytes - static_cast<const char*>(start));
}

void* allocate(Context& context, Origin origin, size_t bytes) {
    require(bytes > 0, INVALID_VALUE, "asks for 0 bytes");
    const bool fits = bytes <= memory_bytes() && context.used_bytes + bytes <= memory_bytes();
    require(fits || origin == Origin::Pinned, OUT_OF_MEMORY, "");
    const auto made = std::make_shared<Allocation>(context, origin, reserve_shared(bytes), bytes);
    const size_t rubbish = std::min(bytes, RUBBISH_BYTES);
    memset(made->start, 0xdb, rubbish);
    memset(made->start + bytes - rubbish, 0xdb, rubbish);
    allocations[made->start] = made;
    return made->start;
}

std::shared_ptr<Allocation> starting_at(void* address, const std::set<Origin>& origins) {
    const auto found = allocations.find(address);
    require(found != allocations.end() && origins.count(found->second->origin), INVALID_VALUE,
            "no memory of that kind starts at this address");
    return found->second;
}

// As in CUDA, this waits for all work on the device, and so hangs behind a kernel that spins.
void release(const std::shared_ptr<Allocation>& allocation) {
    forbid_under_capture();
    if (allocation->origin != Origin::Pool) wait_for(allocation->context);
    allocations.erase(allocation->start);
}

}  // namespace

struct Location {
    int type, device;
};
constexpr int DEVICE_LOCATION = 1;

struct PoolProperties {
    int allocation_type, handle_types;
    Location location;
    char rest[72];
};

struct AccessDescription {
    Location location;
    int flags;
};

struct Pool {
    int device;
    std::shared_ptr<std::set<int>> guests = std::make_shared<std::set<int>>();
};

MemoryType memory_type(const void* start, size_t bytes) {
    const Allocation* allocation = allocation_at(start);
    if (!allocation) return UNREGISTERED;
    require(holds(*allocation, start, bytes), INVALID_VALUE, "reaches past an allocation's end");
    return allocation->origin == Origin::Pinned ? HOST_MEMORY : DEVICE_MEMORY;
}

bool reaches(const Context& context, const Access& access) {
    if (access.bytes == 0) return true;
    const Allocation* allocation = allocation_at(access.start);
    if (!allocation || !holds(*allocation, access.start, access.bytes)) return false;
    if (&allocation->context == &context || allocation->origin == Origin::Pinned) return true;
    if (allocation->guests) return allocation->guests->count(context.device);
    // Peer access covers neither pools nor what another context has imported.
    return allocation->origin == Origin::Device && context.peers.count(&allocation->context);
}

bool can_reach(Context* context, const Access& access) {
    const std::lock_guard<std::mutex> guard(driver_lock);
    return reaches(*context, access);
}

void free_memory_of(const Context& context) {
    for (auto entry = allocations.begin(); entry != allocations.end();) {
        entry = &entry->second->context == &context ? allocations.erase(entry) : std::next(entry);
    }
}

Result allocate_mappable(void** address, size_t bytes) {
    return api("cuMemCreate", [&] {
        forbid_under_capture();
        Context& context = current_context();
        const size_t granules = (bytes - 1) / MAPPING_GRANULE + 1;
        *address = allocate(context, Origin::Mappable, granules * MAPPING_GRANULE);
        Allocation& made = *allocations[*address];
        made.count_mapping(reserve_shared(sizeof(int)));
        made.guests = std::make_shared<std::set<int>>();
        for (const Context* other : contexts) {
            if (can_be_peers(other->gpu, context.gpu)) made.guests->insert(other->device);
        }
    });
}

Result find_mappable(const void* start, size_t bytes, Mappable* memory, size_t* offset) {
    return api("cuMemRetainAllocationHandle", [&] {
        const Allocation* found = allocation_at(start);
        require(found && found->mapping_count, INVALID_VALUE, "needs ncclMemAlloc's memory");
        require(holds(*found, start, bytes), INVALID_VALUE, "reaches past an allocation's end");
        *memory = {found->range, found->count_range};
        *offset = static_cast<const char*>(start) - found->start;
    });
}

Result map_into(Context* context, const Mappable& memory, void** address) {
    return api("cuMemMap", [&] {
        const auto made = std::make_shared<Allocation>(*context, Origin::Mapped, memory.range,
                                                       memory.range.bytes);
        made->count_mapping(memory.mapping_count);
        allocations[*address = made->start] = made;
    });
}

// CUDA may or may not wait for the device here. So earlier work on the memory must be known to
// have ended, and all other work is waited for.
Result unmap(void* address) {
    return api("cuMemUnmap", [&] {
        const auto mapping = starting_at(address, {Origin::Mappable, Origin::Mapped});
        submit(mapping->context, {"an unmapping", {{address, mapping->bytes, true}}}, {});
        wait_for(mapping->context);
        allocations.erase(address);
    });
}

extern "C" {

Result cuMemAlloc_v2(void** address, size_t bytes) {
    return api(__func__, [&] {
        forbid_under_capture();
        *address = allocate(current_context(), Origin::Device, bytes);
    });
}

Result cuMemFree_v2(void* address) {
    return api(__func__, [&] {
        current_context();
        if (address) release(starting_at(address, {Origin::Device, Origin::Pool}));
    });
}

Result cuMemAllocAsync(void** address, size_t bytes, Stream* handle) {
    return api(__func__, [&] {
        Stream& stream = resolve(handle);
        if (!stream.capture) forbid_under_capture();
        *address = allocate(*stream.context, Origin::Pool, bytes);
        enqueue(stream, {"an allocation", {{*address, bytes, true}}});
    });
}

Result cuMemPoolCreate(Pool** pool, const PoolProperties* properties) {
    return api(__func__, [&] {
        const bool is_plain = properties->allocation_type == 1 && properties->handle_types == 0;
        require(is_plain && properties->location.type == DEVICE_LOCATION, NOT_SUPPORTED,
                "the stand-in has only pools of pinned device memory that is not shared");
        for (char unused : properties->rest) require(!unused, INVALID_VALUE, "the rest must be 0");
        *pool = new Pool{contexts.at(properties->location.device)->device};
    });
}

Result cuMemPoolSetAccess(Pool* pool, const AccessDescription* map, size_t count) {
    return api(__func__, [&] {
        for (const AccessDescription* access = map; access < map + count; ++access) {
            const int device = access->location.device;
            require(access->location.type == DEVICE_LOCATION && access->flags == 3, NOT_SUPPORTED,
                    "the stand-in only lets devices read and write");
            require(device == pool->device ||
                        can_be_peers(contexts.at(device)->gpu, contexts[pool->device]->gpu),
                    INVALID_DEVICE, "the device is no peer of the pool's");
            pool->guests->insert(device);
        }
    });
}

// Its allocations outlive it.
Result cuMemPoolDestroy(Pool* pool) { return delete pool, SUCCESS; }

Result cuMemAllocFromPoolAsync(void** address, size_t bytes, Pool* pool, Stream* handle) {
    return api(__func__, [&] {
        Stream& stream = resolve(handle);
        if (!stream.capture) forbid_under_capture();
        *address = allocate(*contexts[pool->device], Origin::Pool, bytes);
        allocations[*address]->guests = pool->guests;
        enqueue(stream, {"an allocation", {{*address, bytes, true}}});
    });
}

Result cuMemFreeAsync(void* address, Stream* handle) {
    return api(__func__, [&] {
        Stream& stream = resolve(handle);
        if (!stream.capture) forbid_under_capture();
        const auto freed = starting_at(address, {Origin::Device, Origin::Pool});
        // The memory lasts as long as the work that holds it.
        enqueue(stream, {"a free", {{address, freed->bytes, true}}, [freed](unsigned) {}});
        allocations.erase(address);
    });
}

Result cuMemHostAlloc(void** address, size_t bytes, unsigned flags) {
    return api(__func__, [&] {
        require(flags < 8, INVALID_VALUE, "unknown flags");
        forbid_under_capture();
        *address = allocate(current_context(), Origin::Pinned, bytes);
    });
}

Result cuMemHostGetDevicePointer_v2(void** on_device, void* on_host, unsigned flags) {
    return api(__func__, [&] {
        current_context();
        require(flags == 0, INVALID_VALUE, "the flags must be 0");
        require(memory_type(on_host, 1) == HOST_MEMORY, INVALID_VALUE, "the memory is not pinned");
        *on_device = on_host;
    });
}

Result cuMemFreeHost(void* address) {
    return api(__func__, [&] {
        current_context();
        if (address) release(starting_at(address, {Origin::Pinned}));
    });
}

Result cuMemGetInfo_v2(size_t* free, size_t* total) {
    return api(__func__, [&] {
        *total = memory_bytes();
        *free = *total - std::min(*total, current_context().used_bytes);
    });
}

Result cuPointerGetAttribute(void* value, int attribute, const void* address) {
    return api(__func__, [&] {
        const Allocation* allocation = allocation_at(address);
        require(allocation, INVALID_VALUE, "");
        require(attribute == MEMORY_TYPE || attribute == DEVICE_ORDINAL, NOT_SUPPORTED,
                "the stand-in knows only a pointer's memory type and device");
        *static_cast<int*>(value) =
            attribute == MEMORY_TYPE ? memory_type(address, 1) : allocation->context.device;
    });
}

Result cuIpcGetMemHandle(IpcHandle* handle, void* address) {
    return api(__func__, [&] {
        current_context();
        const Allocation* own = allocation_at(address);
        require(own && own->origin == Origin::Device, INVALID_VALUE, "needs cuMemAlloc's memory");
        const Export exported = {own->range, this_node(), own->context.gpu, own->bytes,
                                 own_status()};
        memcpy(handle, &exported, sizeof exported);
    });
}

Result cuIpcOpenMemHandle_v2(void** address, IpcHandle handle, unsigned flags) {
    return api(__func__, [&] {
        Context& context = current_context();
        Export from;
        memcpy(&from, &handle, sizeof from);
        require(flags == 1, INVALID_VALUE, "the flags must be CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS");
        forbid_under_capture();
        require(from.node == this_node() || knob("STAND_IN_ONE_HOST"), INVALID_HANDLE,
                "the handle is not from this node");
        require(from.range.process != getpid(), INVALID_CONTEXT, "this process made the handle");
        require(!knob("STAND_IN_NO_IPC"), NOT_SUPPORTED, "");
        require(from.gpu == context.gpu || can_be_peers(context.gpu, from.gpu),
                PEER_ACCESS_UNSUPPORTED, "");
        for (const auto& [start, open] : allocations) {
            if (&open->context != &context ||
                memcmp(&open->range, &from.range, sizeof from.range)) {
                continue;
            }
            ++open->times_opened, *address = open->start;
            return;
        }
        const auto made =
            std::make_shared<Allocation>(context, Origin::Imported, from.range, from.bytes);
        allocations[*address = made->start] = made;
        introduce(from.status);
    });
}

Result cuIpcCloseMemHandle(void* address) {
    return api(__func__, [&] {
        current_context();
        const auto open = starting_at(address, {Origin::Imported});
        if (open->times_opened == 1) return release(open);
        --open->times_opened;
    });
}
}

}  // namespace stand_in
