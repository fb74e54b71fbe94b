#include "shardwire/runtime/keeper/protocol.hpp"

namespace shardwire {

SHARDWIRE_DEFINE_JSON(keeper_orders, settings, token, index, forks)
SHARDWIRE_DEFINE_JSON(keeper_greeting, index, address, free_port, host)
SHARDWIRE_DEFINE_JSON(keeper_job, record, program, environment, directory, log_folder, bind,
                      restarts, backoff_ms, torch_port, grace_ms, is_on_slurm)
SHARDWIRE_DEFINE_JSON(log_position, inode, offset, check)
SHARDWIRE_DEFINE_JSON(log_request, rank, from, tail, follows)
SHARDWIRE_DEFINE_JSON(log_page, next, text, follows_gap, has_more, has_ended)
SHARDWIRE_DEFINE_JSON(keeper_news, version, ranks)
SHARDWIRE_DEFINE_JSON(rank_line, rank, is_error, text)
SHARDWIRE_DEFINE_JSON(output_page, next, lines)

} // namespace shardwire
