// Graphs. A launch submits all nodes anew, in the order of their capture.
#include "driver.h"

namespace stand_in {

struct Executable {
    Graph graph;
    // Launches of one executable follow each other, on whichever streams.
    std::shared_ptr<Mark> last_launch = std::make_shared<Mark>();
};

std::set<Graph*>& graphs = forever<std::set<Graph*>>();

namespace {

std::set<Executable*>& executables = forever<std::set<Executable*>>();

void replay(const Executable& executable, Stream& stream) {
    Work start, end;
    start.follows = end.moves = executable.last_launch;
    std::vector<TaskNumber> tasks = {enqueue(stream, start)};
    const std::vector<Graph::Node>& nodes = executable.graph.nodes;
    for (auto node = nodes.begin() + 1; node != nodes.end(); ++node) {
        std::vector<TaskNumber> after;
        for (const size_t earlier : node->after) after.push_back(tasks[earlier]);
        tasks.push_back(submit(*node->context, node->work, after));
    }
    end.run = [alive = executable.graph.user_objects](unsigned) {};
    stream.last_task = submit(*stream.context, end, tasks);
}

}  // namespace

extern "C" {

Result cuGraphGetNodes(Graph* graph, void** nodes, size_t* count) {
    return api(__func__, [&] {
        size_t found = 0;
        for (Graph::Node& node : live(graphs, graph).nodes) {
            if (!node.is_real || (nodes && found == *count)) continue;
            if (nodes) nodes[found] = &node;
            ++found;
        }
        *count = found;
    });
}

Result cuGraphInstantiateWithFlags(Executable** executable, Graph* graph, uint64_t) {
    return api(__func__, [&] {
        current_context();
        executables.insert(*executable = new Executable{live(graphs, graph)});
    });
}

Result cuGraphUpload(Executable* executable, Stream* stream) {
    return api(__func__, [&] { live(executables, executable), resolve(stream); });
}

Result cuGraphLaunch(Executable* executable, Stream* handle) {
    if (instant) return SUCCESS;
    return api(__func__, [&] {
        Stream& stream = resolve(handle);
        if (stream.capture) {
            invalidate(*stream.capture, STREAM_CAPTURE_UNSUPPORTED, "the stream is under capture");
        }
        replay(live(executables, executable), stream);
    });
}

Result cuGraphExecDestroy(Executable* executable) {
    return api(__func__, [&] {
        delete &live(executables, executable);
        executables.erase(executable);
    });
}

Result cuGraphDestroy(Graph* graph) {
    return api(__func__, [&] {
        delete &live(graphs, graph);
        graphs.erase(graph);
    });
}
}

}  // namespace stand_in
