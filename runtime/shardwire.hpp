#pragma once

/// Include this header, as `"shardwire/runtime/shardwire.hpp"`, to get the runtime, weight sync,
/// the store, tables and meshes. Link the CMake target `shardwire::shardwire`.

#include "shardwire/actors/await.hpp"
#include "shardwire/actors/buffers/buffer_actor.hpp"
#include "shardwire/runtime/mesh/join.hpp"
#include "shardwire/runtime/mesh/launch.hpp"
#include "shardwire/runtime/mesh/stores.hpp"
#include "shardwire/runtime/messages.hpp"
#include "shardwire/runtime/runtime.hpp"
#include "shardwire/transport/shm/shareable.hpp"
