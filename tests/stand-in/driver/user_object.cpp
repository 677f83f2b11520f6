// Objects that live as long as the graphs that hold them, and those graphs' launches.
#include "driver.h"

namespace stand_in {

struct UserObject {
    void* data;
    void (*destroy)(void*);

    // As in CUDA, on a thread of the driver's.
    ~UserObject() { std::thread(destroy, data).detach(); }
};

namespace {

// One entry for each reference that the caller holds.
auto& references = forever<std::multimap<UserObject*, std::shared_ptr<UserObject>>>();

void require_references(UserObject* object, unsigned count) {
    require(count > 0 && count <= references.count(object), INVALID_VALUE,
            "the caller holds no such references");
}

void drop_references(UserObject* object, unsigned count) {
    require_references(object, count);
    while (count-- > 0) references.erase(references.find(object));
}

}  // namespace

extern "C" {

Result cuUserObjectCreate(UserObject** object, void* data, void (*destroy)(void*), unsigned count,
                          unsigned flags) {
    return api(__func__, [&] {
        require(count > 0 && flags == 1, INVALID_VALUE, "needs a reference, and the flag 1");
        const std::shared_ptr<UserObject> made(*object = new UserObject{data, destroy});
        while (count-- > 0) references.emplace(*object, made);
    });
}

Result cuUserObjectRelease(UserObject* object, unsigned count) {
    return api(__func__, [&] { drop_references(object, count); });
}

Result cuGraphRetainUserObject(Graph* graph, UserObject* object, unsigned count, unsigned moves) {
    return api(__func__, [&] {
        require_references(object, 1);
        live(graphs, graph).user_objects.push_back(references.find(object)->second);
        if (moves) drop_references(object, count);
    });
}
}

}  // namespace stand_in
