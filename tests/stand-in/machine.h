// The machine that all stand-ins describe: 8 H100s on each node. docs/testing.md lists the knobs.
#pragma once
#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>

namespace stand_in {

constexpr int GPUS_PER_NODE = 8;
constexpr int CUDA_VERSION = 13020;
constexpr char GPU_NAME[] = "NVIDIA H100 80GB HBM3 (stand-in)";

inline long knob(const char* name, long usual = 0) {
    const char* text = getenv(name);
    return text && *text ? atol(text) : usual;
}

inline size_t memory_bytes() { return size_t(knob("STAND_IN_MEMORY_MIB", 80 << 10)) << 20; }
inline unsigned sm_count() { return knob("STAND_IN_SMS", 132); }

inline uint32_t this_node() {
    const char* name = getenv("NCCL_HOSTID");
    return std::hash<std::string>()(name ? name : "");
}

// Nodes that agree in both are one NVLink domain, unless the cluster is 0.
struct Fabric {
    unsigned char cluster = knob("STAND_IN_CLUSTER");
    unsigned clique = knob("STAND_IN_CLIQUE");
};

// Here, and in all stand-ins, `gpu` is a GPU's place on its node, whichever of them are visible.
inline unsigned pci_bus(int gpu) { return 0x1a + 0x1c * gpu; }

using Uuid = std::array<unsigned char, 16>;

// The first byte tells a node's GPUs apart, so that a short prefix names one.
inline Uuid uuid(int gpu) {
    Uuid bytes;
    for (int i = 0; i < 16; ++i) bytes[i] = (this_node() >> i % 4 * 8) + 37 * i;
    bytes[0] = 0xa0 + gpu;
    return bytes;
}

inline std::string uuid_text(int gpu) {
    std::string text = "GPU-";
    for (int i = 0; i < 16; ++i) {
        char digits[3];
        snprintf(digits, sizeof digits, "%02x", uuid(gpu)[i]);
        text += (i == 4 || i == 6 || i == 8 || i == 10 ? "-" : "") + std::string(digits);
    }
    return text;
}

}  // namespace stand_in
