#pragma once

#include "shardwire/transport/verbs/verbs_host.hpp"

namespace shardwire {

void open_verbs_channel(const std::shared_ptr<verbs_host>& host, connection dialled,
                        callback<std::shared_ptr<channel>> done);

} // namespace shardwire
