#include "shardwire/cli/reshard/hf_export.hpp"

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/cli/output_folder.hpp"
#include "shardwire/cli/peak_memory.hpp"
#include "shardwire/cli/reshard/model_report.hpp"
#include "shardwire/tensor/io/hf_folder.hpp"

namespace shardwire {
namespace {

constexpr int64_t default_hf_shard_bytes = 5'000'000'000;

expected<hf_folder_options> hf_options_of(const reshard_arguments& arguments,
                                          const settings& options) {
  if (arguments.out.empty())
    return fail(errc::invalid_argument, "--format hf writes a folder; name it with --out");
  if (arguments.repeat != 1 || arguments.request.device != "cpu")
    return fail(errc::invalid_argument,
                "--format hf copies from file to file, with no ranks; leave out --repeat and "
                "--device");
  const auto& text = arguments.max_shard_size;
  auto limit = text.empty() ? default_hf_shard_bytes : parse_bytes(text).value_or(0);
  if (limit < 1)
    return fail(errc::invalid_argument,
                "--max-shard-size is '{}', which is not a size; give one such as 5GB", text);
  return hf_folder_options{limit, std::min<int64_t>(options.staging_budget / 2, 32 << 20)};
}

progress_check progress_of(progress_bar& bar, std::string_view activity, int64_t total) {
  bar.show(activity, 0, total);
  return [&bar, activity, total, done = int64_t{0}](int64_t bytes) mutable {
    bar.show(activity, done += bytes, total);
    return check_interrupt();
  };
}

expected<void> verify_hf_folder(const checkpoint& model, const layout& where,
                                const std::vector<std::filesystem::path>& files,
                                const progress_check& progress, int64_t staging_budget) {
  SHARDWIRE_TRY(wanted, expected_digests(model, where, progress, staging_budget));
  digest_map found;
  for (const auto& file : files) {
    SHARDWIRE_TRY(digests, digests_of_file(file, progress));
    found.merge(digests);
  }
  return compare_digests(wanted.front(), found, "the Hugging Face folder");
}

} // namespace

expected<json> export_hf_folder(const reshard_arguments& arguments, const settings& options,
                                progress_bar& bar) {
  SHARDWIRE_TRY(how, hf_options_of(arguments, options));
  bar.show("preparing");
  SHARDWIRE_TRY(opened, checkpoint::open(arguments.request.model));
  SHARDWIRE_TRY(model, arguments.request.result_of(opened));
  SHARDWIRE_TRY(layouts, arguments.request.resolve(opened, model));
  const auto& where = layouts.to;
  SHARDWIRE_CHECK(check_hf_layout(model, where));
  int64_t read_bytes = 0;
  int64_t written_bytes = 0;
  for (size_t i = 0; i < model.tensors.size(); ++i)
    if (const auto& tensor = model.tensors[i]; !where.mapping_of(i).ignored) {
      read_bytes += tensor.bytes();
      written_bytes +=
          element_count(tensor.shape) * size_of(where.mapping_of(i).type.value_or(tensor.type));
    }
  auto small_files = read_output_files(model, arguments.request);

  SHARDWIRE_TRY(out, output_folder::reserve(arguments.out));
  how.progress = progress_of(bar, arguments.request.quantize.empty() ? "writing" : "quantising",
                             written_bytes);
  auto started = std::chrono::steady_clock::now();
  SHARDWIRE_TRY(files, write_hf_folder(out->draft(), model, where, small_files, how));
  std::chrono::duration<double> taken = std::chrono::steady_clock::now() - started;
  SHARDWIRE_CHECK(verify_hf_folder(model, where, files,
                                   progress_of(bar, "verifying", read_bytes + written_bytes),
                                   options.staging_budget));
  SHARDWIRE_CHECK(out->commit());

  auto names = json::array();
  for (const auto& file : files)
    names.push_back(file.filename().string());
  for (const auto& [name, bytes] : small_files)
    names.push_back(name);
  json writer{{"role", "destination"},
              {"rank", 0},
              {"shard_bytes", 0},
              {"peak_memory_bytes", peak_resident_bytes()}};
  json summary{{"tensors", model.tensors.size()},
               {"from", ""},
               {"to", to_string(where.mesh)},
               {"useful_bytes", written_bytes},
               {"wire_bytes", 0},
               {"requests", 0},
               {"packed_bytes", 0},
               {"relayed_bytes", 0},
               {"bytes_by_transport", json::object()},
               {"verified", true},
               {"seconds", json::array({taken.count()})},
               {"registrations", json::array({0})},
               {"ranks", json::array({writer})},
               {"launcher_peak_memory_bytes", writer["peak_memory_bytes"]},
               {"files", names}};
  summary.update(report_on_model(model, layouts.from, where));
  return summary;
}

} // namespace shardwire
