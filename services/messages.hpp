#pragma once

#include "shardwire/actors/messages.hpp"
#include "shardwire/services/sync/publisher_handle.hpp"

CAF_BEGIN_TYPE_ID_BLOCK(shardwire_services, caf::id_block::shardwire::end)
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::publisher_handle))
CAF_END_TYPE_ID_BLOCK(shardwire_services)
