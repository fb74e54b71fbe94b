#include "shardwire/services/run.hpp"

#include <unistd.h>

#include <utility>
#include <vector>

#include <gtest/gtest.h>

namespace shardwire {
namespace {

using launcher_variables = std::map<std::string, std::string>;

/// The inner launcher's values win.
launcher_variables operator+(launcher_variables outer, const launcher_variables& inner) {
  for (const auto& [name, value] : inner)
    outer[name] = value;
  return outer;
}

/// Calls the function with these variables alone, whatever launched the tests.
auto with_only(const launcher_variables& variables, auto function) {
  std::vector<std::string> entries;
  for (const auto& [name, value] : variables)
    entries.push_back(std::string{name}.append("=").append(value));
  std::vector<char*> pointers(entries.size() + 1);
  for (size_t i = 0; i < entries.size(); ++i)
    pointers[i] = entries[i].data();
  auto* usual = std::exchange(environ, pointers.data());
  auto result = function();
  environ = usual;
  return result;
}

run_id run_under(const launcher_variables& variables) {
  return with_only(variables, [] { return current_run(); });
}

std::string name_under(const launcher_variables& variables) {
  return run_under(variables).name;
}

launcher_variables srun(const std::string& step, int tasks, const std::string& job = "41") {
  return {{"SLURM_JOB_ID", job},
          {"SLURM_STEP_ID", step},
          {"SLURM_STEP_NUM_TASKS", std::to_string(tasks)}};
}

/// `agent` stands for the random part of the folder that each node's torchrun makes.
launcher_variables torchrun(const std::string& agent, int nodes, const std::string& port = "29500",
                            const std::string& restarts = "0") {
  return {{"TORCHELASTIC_RUN_ID", "none"},
          {"TORCHELASTIC_RESTART_COUNT", restarts},
          {"TORCHELASTIC_ERROR_FILE", "/tmp/none_" + agent + "/attempt_" + restarts + "/0/e.json"},
          {"GROUP_WORLD_SIZE", std::to_string(nodes)},
          {"MASTER_ADDR", agent},
          {"MASTER_PORT", port}};
}

launcher_variables mesh_inside(const launcher_variables& outer, const std::string& id) {
  return outer + with_only(outer, [&] { return detail::run_variables_of_mesh(id); }) +
         launcher_variables{{"SHARDWIRE_MESH", "hosts=2"}, {"MASTER_PORT", "41000"}};
}

TEST(run, has_no_name_without_a_launcher) {
  EXPECT_EQ(run_under({}), run_id{});
  EXPECT_EQ(run_under({{"RANK", "1"}, {"MASTER_PORT", "40000"}}), run_id{});
}

TEST(run, takes_the_name_that_the_user_gives) {
  auto job =
      srun("0", 4) + launcher_variables{{"SHARDWIRE_RUN", "a"}, {"SLURM_RESTART_COUNT", "2"}};
  EXPECT_EQ(run_under(job), (run_id{"a", 2}));
  EXPECT_EQ(with_only(job, [] { return current_run("b"); }), (run_id{"b", 0}));
  EXPECT_EQ(to_string(run_under(job)), "run 'a' (restart 2)");
}

TEST(run, tells_slurm_steps_apart_unless_each_is_one_rank) {
  EXPECT_NE(name_under(srun("0", 4)), name_under(srun("1", 4)));
  EXPECT_EQ(name_under(srun("0", 1)), name_under(srun("1", 1)));
  EXPECT_NE(name_under(srun("0", 1)), name_under(srun("0", 1, "42")));
  launcher_variables array{{"SLURM_ARRAY_JOB_ID", "41"}};
  EXPECT_EQ(name_under(array + srun("0", 1)), name_under(array + srun("0", 1, "42")));
}

TEST(run, ignores_what_started_the_node_of_a_ray_worker) {
  launcher_variables ray{{"RAY_RAYLET_PID", "7"}};
  EXPECT_EQ(run_under(srun("1", 3) + ray), run_id{});
  EXPECT_EQ(name_under(mesh_inside(srun("1", 3) + ray, "m")), "mesh m");
}

TEST(run, tells_torchrun_jobs_with_the_default_id_apart) {
  EXPECT_NE(name_under(torchrun("a", 1)), name_under(torchrun("b", 1)));
  EXPECT_EQ(run_under(torchrun("a", 1, "29500", "3")), (run_id{name_under(torchrun("a", 1)), 3}));
  EXPECT_NE(name_under(torchrun("a", 2, "40001")), name_under(torchrun("a", 2, "40002")));
  EXPECT_NE(name_under(srun("0", 2) + torchrun("a", 2)),
            name_under(srun("1", 2) + torchrun("a", 2)));
  EXPECT_NE(name_under(launcher_variables{{"SHARDWIRE_JOB_UID", "x"}} + torchrun("a", 2)),
            name_under(launcher_variables{{"SHARDWIRE_JOB_UID", "y"}} + torchrun("a", 2)));
  EXPECT_EQ(name_under(torchrun("a", 2)), "");
}

TEST(run, is_one_on_all_nodes_of_a_torchrun_job) {
  auto first = torchrun("a", 3, "40001", "1");
  auto second = torchrun("b", 3, "40001");
  EXPECT_EQ(name_under(first), name_under(second));
  EXPECT_EQ(name_under(srun("0", 3) + first), name_under(srun("0", 3) + second));
  EXPECT_EQ(name_under(srun("0", 1) + first), name_under(srun("1", 2) + second));
  EXPECT_EQ(name_under(srun("0", 1) + first), name_under(second));
}

TEST(run, is_that_of_the_innermost_launcher) {
  launcher_variables pod{{"SHARDWIRE_JOB_UID", "x"}};
  launcher_variables mpirun{{"OMPI_COMM_WORLD_RANK", "0"}, {"PMIX_NAMESPACE", "77"}};
  EXPECT_EQ(name_under(pod), "kubernetes x");
  EXPECT_EQ(name_under(pod + srun("3", 2)), "slurm 41.3");
  EXPECT_EQ(name_under(pod + srun("3", 2) + mpirun), "mpirun 77");
  auto all = pod + srun("3", 2) + mpirun + torchrun("a", 1);
  EXPECT_EQ(name_under(all), "torchrun none_a");
  auto mesh = mesh_inside(all, "m") + launcher_variables{{"SHARDWIRE_GENERATION", "2"}};
  EXPECT_EQ(run_under(mesh), (run_id{"mesh m", 2}));
  EXPECT_EQ(name_under(mesh + torchrun("b", 1)), "torchrun none_b");
  EXPECT_EQ(run_under(mesh + torchrun("b", 2)), (run_id{"torchrun none in mesh m", 2}));
  EXPECT_EQ(name_under(mesh + srun("4", 2)), "slurm 41.4");
  EXPECT_EQ(name_under(mesh_inside(mesh + torchrun("b", 1), "n")), "mesh n");
}

} // namespace
} // namespace shardwire
