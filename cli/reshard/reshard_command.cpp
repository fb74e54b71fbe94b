#include <iostream>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/cli/commands.hpp"
#include "shardwire/cli/output_folder.hpp"
#include "shardwire/cli/reshard/hf_export.hpp"
#include "shardwire/cli/reshard/model_report.hpp"

namespace shardwire {
namespace {

void print_summary(const reshard_job& job, const json& summary, const std::string& out) {
  auto side = [&](const char* key) {
    if (!summary.value(key, "").empty())
      return printable(summary.value(key, ""));
    return job.sources() == 1 ? std::string{"one rank"} : fmt::format("{} ranks", job.sources());
  };
  std::cout << fmt::format("{} tensors, from {} to {}\n", job.tensors(), side("from"), side("to"));
  std::vector<std::vector<std::string>> rows{
      {"repeat", "bytes", "path", "seconds", "GB/s", "registrations", "verified"}};
  const auto& repeats = job.repeats();
  constexpr size_t shown_at_each_end = 5;
  for (size_t i = 0; i < repeats.size(); ++i) {
    const auto& one = repeats[i];
    if (i < shown_at_each_end || i + shown_at_each_end + 1 >= repeats.size())
      rows.push_back(
          {std::to_string(i + 1), format_bytes(one.moved.useful_bytes), path_taken(one.moved),
           fmt::format("{:.3f}", one.seconds),
           fmt::format("{:.3g}", static_cast<double>(one.moved.useful_bytes) / one.seconds / 1e9),
           std::to_string(one.registrations), summary["verified"] == true ? "yes" : "no"});
    else if (i == shown_at_each_end)
      rows.push_back({"..."});
  }
  print_table(rows);
  for (const auto& [route, bytes] : repeats.back().gpu_bytes_by_route)
    std::cout << fmt::format("GPU route {}: {}\n", route, format_bytes(bytes));
  if (!out.empty())
    std::cout << "The shards are in " << printable(out) << '\n';
  print_model_report(summary);
}

expected<void> run_hf_export(const reshard_arguments& arguments, const settings& options,
                             bool as_json) {
  progress_bar bar;
  SHARDWIRE_TRY(summary, export_hf_folder(arguments, options, bar));
  bar.clear();
  if (as_json) {
    std::cout << dump(summary) << '\n';
    return {};
  }
  std::cout << fmt::format(
      "{} tensors, {}, written in {:.3f} s and verified\n", summary["tensors"].get<int64_t>(),
      format_bytes(summary["useful_bytes"].get<int64_t>()), summary["seconds"][0].get<double>());
  std::cout << "The Hugging Face folder is " << printable(arguments.out) << '\n';
  const auto& files = summary["files"];
  auto is_config = [](const json& name) {
    return name == "config.json" || name == "adapter_config.json";
  };
  if (std::none_of(files.begin(), files.end(), is_config))
    std::cout
        << "MODEL has no config.json, which from_pretrained needs and which shows whether the "
           "model is whole; put it in MODEL's folder, and run this again\n";
  print_model_report(summary);
  return {};
}

} // namespace

std::string path_taken(const transfer_report& moved) {
  std::string path;
  for (const auto& [transport, bytes] : moved.bytes_by_transport)
    path += (path.empty() ? "" : "+") + transport;
  return path.empty() ? "none" : path;
}

expected<void> run_reshard(const reshard_arguments& arguments, const settings& options,
                           bool as_json) {
  if (arguments.format == "hf")
    return run_hf_export(arguments, options, as_json);
  if (arguments.request.to.empty())
    return fail(errc::invalid_argument,
                "--to is required; name a layout, or write one folder with --format hf");
  if (!arguments.max_shard_size.empty())
    return fail(errc::invalid_argument,
                "each rank gets one file, which cannot be divided; use --max-shard-size only with "
                "--format hf");
  progress_bar bar;
  std::unique_ptr<output_folder> out; // Outlives the ranks, which write into it.
  SHARDWIRE_TRY(job, reshard_job::prepare(arguments.request, options, bar));
  // Only a trial, so that bad input is refused early and a run that is killed leaves no draft.
  if (!arguments.out.empty())
    SHARDWIRE_CHECK(output_folder::reserve(arguments.out));
  SHARDWIRE_CHECK(job->start());
  for (int i = 1; i <= arguments.repeat; ++i)
    SHARDWIRE_CHECK(job->repeat(
        arguments.repeat == 1 ? "moving" : fmt::format("moving {}/{}", i, arguments.repeat)));
  if (!arguments.out.empty()) {
    SHARDWIRE_TRY(reserved, output_folder::reserve(arguments.out));
    out = std::move(reserved);
    SHARDWIRE_CHECK(job->save(out->draft()));
  }
  SHARDWIRE_CHECK(job->verify());
  SHARDWIRE_TRY(summary, job->describe());
  if (out)
    SHARDWIRE_CHECK(out->commit());
  bar.clear();
  if (as_json)
    std::cout << dump(summary) << '\n';
  else
    print_summary(*job, summary, arguments.out);
  return {};
}

} // namespace shardwire
