#pragma once

// The settings that follow from a process's place in a job, whether or not it joins a mesh.

#include "shardwire/base/settings.hpp"

namespace shardwire {

/// `settings::from_environment`. If a launcher says that the job has several hosts, and the user
/// has not said where to listen, it listens where those hosts can reach it.
expected<settings> job_settings();

/// Whether SHARDWIRE_LISTEN or the settings file says where to listen, even if that is the default.
bool is_listen_chosen();

/// The PCI address of the GPU that this process will use, or nothing if that cannot be told.
std::string own_gpu_address();

} // namespace shardwire
