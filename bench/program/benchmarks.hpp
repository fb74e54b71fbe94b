#pragma once

#include "shardwire/cli/commands.hpp"

namespace shardwire {

struct bench_reshard_arguments {
  std::string python;
  int repeat = 7;
  int layers = 28;
  std::string device = "cpu";
};

struct bench_tables_arguments {
  std::string python;
  int ranks = 4;
  int tables = 16;
  int rows = 65536;
  int columns = 128;
  int plans = 8;
  int steps = 9;
  int64_t seed = 0;
};

expected<void> run_bench_plan(const settings& options, bool as_json);
expected<void> run_bench_reshard(const bench_reshard_arguments& arguments, const settings& options,
                                 bool as_json);
expected<void> run_bench_tables(const bench_tables_arguments& arguments, const settings& options,
                                bool as_json);
expected<void> run_bench_registration(settings options, bool as_json);
expected<void> run_bench_transforms(settings options, bool as_json);
expected<void> run_bench_digest(settings options, bool as_json);
expected<void> run_bench_pull(const settings& options, bool as_json);
expected<void> run_bench_mesh(const settings& options, bool as_json);
expected<void> run_bench_rank();
expected<void> run_bench_gpu_rank();
expected<void> run_bench_gpu(const settings& options, bool as_json);

} // namespace shardwire
