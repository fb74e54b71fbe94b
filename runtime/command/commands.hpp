#pragma once

#include <string>

#include "shardwire/runtime/command/reshard_job.hpp"

namespace shardwire {

struct reshard_arguments {
  reshard_request request;
  std::string out;
  int repeat = 1;
  bool as_json = false;
};

struct bench_reshard_arguments {
  std::string transport;
  std::string python;
  int repeat = 7;
  int layers = 28;
  bool as_json = false;
};

expected<void> run_reshard(const reshard_arguments& arguments);
expected<void> run_bench_reshard(const bench_reshard_arguments& arguments);

/// Such as "shm", or "tcp+verbs".
std::string path_taken(const transfer_report& moved);

} // namespace shardwire
