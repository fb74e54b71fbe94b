#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "shardwire/cli/reshard/plan_estimate.hpp"
#include "shardwire/cli/reshard/reshard_job.hpp"

namespace shardwire {

struct reshard_arguments {
  reshard_request request;
  std::string out;
  int repeat = 1;
  std::string format = "ranks";
  std::string max_shard_size; ///< For the format "hf". Empty: the default.
};

struct plan_arguments {
  reshard_request request;
  plan_conditions given;
};

expected<void> run_reshard(const reshard_arguments& arguments, const settings& options,
                           bool as_json);
expected<void> run_plan(const plan_arguments& arguments, const settings& options, bool as_json);
expected<void> run_doctor(const settings& options, bool as_json);

/// Waits for `doctor --peer` on other hosts, until it is interrupted.
expected<void> run_doctor_server(settings options);
expected<void> run_doctor_on_peer(const std::string& address, settings options, bool as_json);

/// Such as "shm", or "tcp+verbs".
std::string path_taken(const transfer_report& moved);

inline double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

} // namespace shardwire
