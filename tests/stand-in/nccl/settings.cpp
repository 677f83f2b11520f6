// A communicator's settings. The environment beats its config, which replaces its parent's.
#include <cstring>

#include "nccl.h"

namespace stand_in::nccl {

namespace {

constexpr unsigned CONFIG_MAGIC = 0xcafebeef;
constexpr int UNSET = INT32_MIN;

// An older config is shorter.
Settings read_config(const Config& given) {
    require(given.magic == CONFIG_MAGIC, INVALID_ARGUMENT,
            "the config does not come from NCCL_CONFIG_INITIALIZER");
    Config config = {};
    memcpy(&config, &given, std::min(given.size, sizeof config));
    const auto is_on = [](int value) { return value != UNSET && value != 0; };
    return {config.blocking != 0, is_on(config.split_share), is_on(config.shrink_share)};
}

}  // namespace

Settings settings_of(const Config* config, const Settings& inherited) {
    const Settings asked = config ? read_config(*config) : inherited;
    return {knob("NCCL_COMM_BLOCKING", asked.blocking) != 0,
            knob("NCCL_COMM_SPLIT_SHARE_RESOURCES", asked.split_shares) != 0,
            knob("NCCL_COMM_SHRINK_SHARE_RESOURCES", asked.shrink_shares) != 0};
}

}  // namespace stand_in::nccl
