// Runs submitted work as soon as what it follows has finished and its GPU has SMs for it.
#include <signal.h>

#include <deque>
#include <utility>

#include "driver.h"

namespace stand_in {

namespace {

struct Piece {
    TaskNumber task;
    unsigned index;
};

struct Queue {
    // From number `first` on. Earlier tasks are finished.
    std::deque<Task> tasks;
    TaskNumber first = 1;
    // Pieces that hold their SMs, and that a worker is about to take.
    std::deque<Piece> starting;
    size_t idle_workers = 0;
    std::condition_variable piece_started, task_finished;
};
Queue& queue = forever<Queue>();

void work_forever();

// A piece may wait for any other, so none is left without a thread.
void start_piece(Piece piece) {
    queue.starting.push_back(piece);
    if (queue.starting.size() <= queue.idle_workers) return queue.piece_started.notify_one();
    ++queue.idle_workers;
    // The job's signals are for its own threads.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    std::thread(work_forever).detach();
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void start_what_fits(Context& context) {
    for (auto number = context.ready.begin(); number != context.ready.end();) {
        Task& task = *find_task(*number);
        const Work& work = task.work;
        const unsigned needed = work.sms_per_piece * (work.cooperative ? work.pieces : 1);
        const bool starts = needed <= context.free_sms;
        while (starts && task.started_pieces < work.pieces &&
               work.sms_per_piece <= context.free_sms) {
            context.free_sms -= work.sms_per_piece;
            start_piece({*number, task.started_pieces++});
        }
        number = task.started_pieces == work.pieces ? context.ready.erase(number) : number + 1;
    }
}

// Takes a task with nothing left to wait for, or to do, and all that this sets free in turn.
void advance(TaskNumber first) {
    for (std::deque<TaskNumber> free = {first}; !free.empty(); free.pop_front()) {
        const TaskNumber number = free.front();
        Task& task = *find_task(number);
        if (task.work.run && task.finished_pieces < task.work.pieces) {
            task.context->ready.push_back(number);
            start_what_fits(*task.context);
            continue;
        }
        task.finished = true;
        task.work.run = nullptr;
        --task.context->unfinished_tasks;
        const std::shared_ptr<Mark>& mark = task.work.moves;
        if (mark && mark->task == number) mark->reached_ns = now_ns();
        for (const TaskNumber dependent : task.dependents) {
            if (--find_task(dependent)->unmet == 0) free.push_back(dependent);
        }
        queue.task_finished.notify_all();
    }
    note_progress();
}

void work_forever() {
    std::unique_lock<std::mutex> lock(driver_lock);
    while (true) {
        queue.piece_started.wait(lock, [] { return !queue.starting.empty(); });
        const Piece piece = queue.starting.front();
        queue.starting.pop_front();
        --queue.idle_workers;
        Task& task = *find_task(piece.task);
        lock.unlock();
        task.work.run(piece.index);
        lock.lock();
        ++queue.idle_workers;
        task.context->free_sms += task.work.sms_per_piece;
        start_what_fits(*task.context);
        if (++task.finished_pieces == task.work.pieces) advance(piece.task);
    }
}

void forget_old_tasks() {
    while (!queue.tasks.empty() && queue.tasks.front().finished &&
           (queue.tasks.front().observed || queue.tasks.size() > RACE_WINDOW)) {
        queue.tasks.pop_front(), ++queue.first;
    }
}

// Who has seen a task finished knows the same of all that it follows.
void observe(TaskNumber last) {
    for (std::vector<TaskNumber> seen = {last}; !seen.empty();) {
        Task* task = find_task(seen.back());
        seen.pop_back();
        if (!task || task->observed) continue;
        task->observed = true;
        seen.insert(seen.end(), task->after.begin(), task->after.end());
    }
}

void hold_back(TaskNumber later, TaskNumber earlier) {
    Task* first = find_task(earlier);
    if (first && !first->finished) first->dependents.push_back(later), ++find_task(later)->unmet;
}

// False for the stand-in's own bookkeeping, such as a graph's edges.
bool reaches_the_gpu(const Work& work) { return !work.name.empty() || work.follows || work.moves; }

}  // namespace

TaskNumber last_task_number() { return queue.first + queue.tasks.size() - 1; }

Task* find_task(TaskNumber number) {
    return number < queue.first ? nullptr : &queue.tasks[number - queue.first];
}

TaskNumber submit(Context& context, Work work, std::vector<TaskNumber> after) {
    forget_old_tasks();
    const TaskNumber number = last_task_number() + 1;
    if (work.follows) after.push_back(work.follows->task);
    if (work.moves) work.moves->task = number;
    Task& task = queue.tasks.emplace_back(Task{&context, std::move(work), std::move(after)});
    check_for_races(number);
    for (const TaskNumber earlier : task.after) hold_back(number, earlier);
    // A program cannot rely on this order, so it is not in `after`, where races are looked for.
    if (context.has_one_queue && reaches_the_gpu(task.work)) {
        hold_back(number, std::exchange(context.last_in_queue, number));
    }
    ++context.unfinished_tasks;
    context.last_user = &this_thread();
    if (task.unmet == 0) advance(number);
    return number;
}

bool query(TaskNumber number) {
    const Task* task = find_task(number);
    if (task && !task->finished) return false;
    return observe(number), true;
}

void wait_for(TaskNumber number) {
    if (query(number)) return;
    DeadlockWatch watch;
    std::unique_lock<std::mutex> lock(driver_lock, std::adopt_lock);
    const auto finished = [&] { return query(number); };
    while (!queue.task_finished.wait_for(lock, std::chrono::milliseconds(200), finished))
        watch.look();
    lock.release();
}

void wait_for(Context& context) {
    for (TaskNumber number = last_task_number(); find_task(number); --number) {
        if (find_task(number)->context == &context) wait_for(number);
    }
}

void wait_until_reached(const Mark& mark) {
    api(__func__, [&] { wait_for(mark.task); });
}

void wait_until_idle(Context* context) {
    api(__func__, [&] { wait_for(*context); });
}

}  // namespace stand_in
