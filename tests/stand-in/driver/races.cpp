// Finds a missing event: two pieces of work on one GPU that touch the same memory, one of them to
// write, with nothing to order them. It goes by what was asked, so timing plays no part.
#include "driver.h"

namespace stand_in {

namespace {

const Access* first_conflict(const Work& work, const Access& access) {
    for (const Access& own : work.accesses) {
        if (conflict(own, access)) return &own;
    }
    return nullptr;
}

std::string describe(const Work& work, const Access& access) {
    char range[64];
    snprintf(range, sizeof range, "%zu bytes at %p", access.bytes, access.start);
    return work.name + (access.writes ? " writes " : " reads ") + range;
}

}  // namespace

void check_for_races(TaskNumber number) {
    Task& task = *find_task(number);
    if (task.work.accesses.empty()) return;
    task.precedes = number;
    for (TaskNumber at = number; find_task(at) && number - at <= RACE_WINDOW; --at) {
        const Task& other = *find_task(at);
        if (other.observed) continue;
        if (other.precedes == number) {
            for (const TaskNumber earlier : other.after) {
                if (Task* ancestor = find_task(earlier)) ancestor->precedes = number;
            }
        } else if (other.context == task.context) {
            for (const Access& access : task.work.accesses) {
                const Access* earlier = first_conflict(other.work, access);
                if (!earlier) continue;
                fail("missing event on device " + std::to_string(task.context->device) + ": " +
                     describe(other.work, *earlier) + ", then " + describe(task.work, access) +
                     ", and nothing orders the two");
            }
        }
    }
}

bool is_settled(const void* start, size_t bytes) {
    const Access read = {start, bytes, false};
    if (!reaches(current_context(), read)) return false;
    for (TaskNumber at = last_task_number(); find_task(at); --at) {
        if (!find_task(at)->finished && first_conflict(find_task(at)->work, read)) return false;
    }
    return true;
}

}  // namespace stand_in
