#include "shardwire/cli/reshard/reshard_job.hpp"

#include <sys/resource.h>
#include <sys/sysinfo.h>

#include <numeric>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/cli/peak_memory.hpp"
#include "shardwire/cli/reshard/local_shards.hpp"
#include "shardwire/cli/reshard/model_report.hpp"
#include "shardwire/transport/device/gpu.hpp"

namespace shardwire {
namespace {

constexpr int64_t max_local_ranks = 512;

int64_t sum(const dims& values) {
  return std::accumulate(values.begin(), values.end(), int64_t{0});
}

/// A file that does not exist yet counts as empty.
int64_t size_on_disk(const std::vector<std::filesystem::path>& files) {
  int64_t bytes = 0;
  for (const auto& file : files) {
    std::error_code problem;
    auto size = std::filesystem::file_size(file, problem);
    bytes += problem ? 0 : static_cast<int64_t>(size);
  }
  return bytes;
}

template <class T>
expected<std::vector<T>> decode_all(const expected<std::vector<std::string>>& answers) {
  SHARDWIRE_CHECK(answers);
  std::vector<T> values(answers->size());
  for (size_t i = 0; i < values.size(); ++i)
    if (!decode((*answers)[i], values[i]))
      return fail(errc::protocol,
                  "a rank gave an unreadable answer; run this again, and do not replace the "
                  "shardwire program while it runs");
  return values;
}

} // namespace

model_files read_output_files(const checkpoint& model, const reshard_request& request) {
  auto files = read_model_files(model);
  if (auto type = parse_dtype(request.type))
    set_config_dtype(files, *type);
  return files;
}

expected<std::unique_ptr<reshard_job>> reshard_job::prepare(const reshard_request& request,
                                                            const settings& options,
                                                            progress_bar& bar) {
  std::unique_ptr<reshard_job> job{new reshard_job{bar}};
  bar.show("preparing");
  SHARDWIRE_TRY(model, checkpoint::open(request.model));
  SHARDWIRE_TRY(result, request.result_of(model));
  SHARDWIRE_TRY(layouts, request.resolve(model, result));
  auto& [from, to] = layouts;
  if (request.from.empty() && !model.rank_files.empty())
    from = spread_over_sources(model, options.staging_budget, max_local_ranks - to.mesh.ranks());
  if (auto ranks = from.mesh.ranks() + to.mesh.ranks(); ranks > max_local_ranks)
    return fail(errc::invalid_argument,
                "these layouts need {} processes, one for each rank, and the limit is {}; use "
                "smaller meshes",
                ranks, max_local_ranks);
  SHARDWIRE_TRY(source_bytes, bytes_per_rank(model, from));
  SHARDWIRE_TRY(destination_bytes, bytes_per_rank(result, to));
  job->source_bytes_ = std::move(source_bytes);
  job->destination_bytes_ = std::move(destination_bytes);
  job->request_ = request;
  job->model_ = std::move(model);
  job->result_ = std::move(result);
  job->from_ = std::move(from);
  job->to_ = std::move(to);
  SHARDWIRE_TRY(gpus, request.device == "cuda" ? gpu_count() : 0);
  job->gpus_ = gpus;
  job->staging_budget_ = options.staging_budget;
  SHARDWIRE_CHECK(job->check_size());
  SHARDWIRE_TRY(pool, rank_pool::create(options, bar));
  job->pool_ = std::move(pool);
  return job;
}

expected<void> reshard_job::check_size() const {
  // Links, channels and the launcher's watch each take a few descriptors per peer.
  auto descriptors = 64 + 8 * (source_bytes_.size() + destination_bytes_.size());
  if (rlimit files{}; ::getrlimit(RLIMIT_NOFILE, &files) == 0 && files.rlim_cur < descriptors)
    return fail(errc::limit, "a process may open only {} files; raise `ulimit -n` to {}",
                files.rlim_cur, descriptors);
  // Shareable memory is only claimed when touched, so the alternative is the OOM killer.
  struct sysinfo host {};
  ::sysinfo(&host);
  auto memory = static_cast<int64_t>((host.totalram + host.totalswap) * host.mem_unit);
  if (auto needed = sum(source_bytes_) + sum(destination_bytes_); needed > memory)
    return fail(errc::limit,
                "the ranks need {} of memory together, and this host has {}; use fewer replicas (a "
                "smaller dp), or a host with more memory",
                format_bytes(needed), format_bytes(memory));
  return {};
}

std::vector<rank_pool::call> reshard_job::on_sources(const std::string& argument) const {
  std::vector<rank_pool::call> calls;
  calls.reserve(source_bytes_.size());
  for (size_t i = 0; i < source_bytes_.size(); ++i)
    calls.push_back({i, argument});
  return calls;
}

std::vector<rank_pool::call> reshard_job::on_destinations(const std::string& argument) const {
  std::vector<rank_pool::call> calls;
  calls.reserve(destination_bytes_.size());
  for (size_t i = 0; i < destination_bytes_.size(); ++i)
    calls.push_back({source_bytes_.size() + i, argument});
  return calls;
}

std::function<void(int64_t)> reshard_job::shown_as(std::string_view activity, int64_t before,
                                                   int64_t total) {
  if (!bar_.visible())
    return {};
  bar_.show(activity, 0, total);
  return [=, this](int64_t bytes) { bar_.show(activity, bytes - before, total); };
}

expected<void> reshard_job::assign_ranks() {
  // Each assignment lists every tensor, so only a few are made at a time.
  constexpr size_t most_bytes_at_once = 32 << 20;
  std::vector<rank_pool::call> calls;
  size_t bytes = 0;
  auto members = sources() + destination_bytes_.size();
  for (size_t member = 0; member < members; ++member) {
    bool is_source = member < sources();
    auto rank = static_cast<int64_t>(is_source ? member : member - sources());
    rank_assignment assignment{is_source ? model_outline::for_source(model_, from_, rank)
                                         : model_outline::for_destination(result_),
                               is_source ? from_ : to_, rank,
                               gpus_ > 0 ? static_cast<int32_t>(member % gpus_) : -1};
    calls.push_back({member, encode(assignment)});
    bytes += calls.back().argument.size();
    if (bytes < most_bytes_at_once && member + 1 < members)
      continue;
    SHARDWIRE_CHECK(pool_->run(rank_step::allocate, std::exchange(calls, {})));
    bytes = 0;
  }
  return {};
}

expected<void> reshard_job::start() {
  bar_.show("starting");
  SHARDWIRE_CHECK(pool_->launch(source_bytes_.size(), destination_bytes_.size()));
  SHARDWIRE_CHECK(assign_ranks());
  SHARDWIRE_TRY(handles,
                decode_all<publisher_handle>(pool_->run(
                    rank_step::load, on_sources(), shown_as("loading", 0, sum(source_bytes_)))));
  sources_ = std::move(handles);
  return {};
}

expected<void> reshard_job::repeat(std::string_view activity) {
  auto poison = static_cast<uint8_t>(0xA5 + repeats_.size());
  SHARDWIRE_CHECK(pool_->run(rank_step::poison, on_destinations(encode(poison))));
  SHARDWIRE_CHECK(pool_->run(rank_step::retract, on_sources()));
  int64_t version = std::ssize(repeats_) + 1;
  auto pulls_to_make = on_destinations(encode(pull_order{sources_, version, request_.quantize}));
  auto total = sum(destination_bytes_);
  auto progress = shown_as(activity, total * std::ssize(repeats_), total);

  auto started = std::chrono::steady_clock::now();
  SHARDWIRE_TRY(published,
                decode_all<int64_t>(pool_->run(rank_step::publish, on_sources(encode(version)))));
  auto answers = pool_->run(rank_step::pull, pulls_to_make, progress);
  // A cast may have overflowed. The verifier says so with the model's own name for the tensor.
  if (!answers && answers.error().code == errc::invalid_argument)
    SHARDWIRE_CHECK(expected_digests(
        result_, to_, [this](int64_t) { return pool_->check(); }, staging_budget_));
  SHARDWIRE_TRY(pulls, decode_all<pull_result>(answers));
  repeat_result result{
      std::chrono::duration<double>{std::chrono::steady_clock::now() - started}.count()};
  bar_.show(activity, total, total);

  result.registrations = sum(published);
  for (const auto& [report, registrations, by_route] : pulls) {
    for (const auto& [route, bytes] : by_route)
      result.gpu_bytes_by_route[route] += bytes;
    result.registrations += registrations;
    result.moved.add(report.moved);
    result.packed_bytes += report.packed_bytes;
    result.relayed_bytes += report.relayed_bytes;
  }
  SHARDWIRE_TRY(digests, pool_->run(rank_step::digest, on_destinations()));
  if (arrived_.empty() || arrived_.rbegin()->second != digests)
    arrived_[repeats_.size()] = std::move(digests);
  repeats_.push_back(std::move(result));
  verified_ = false;
  return {};
}

/// A hash of all that the rank files hold. So equal runs write equal bytes, and any others differ.
expected<std::string> reshard_job::identify_set(const model_files& files) {
  SHARDWIRE_TRY(hashes, pool_->run(rank_step::describe, on_destinations()));
  hashes.push_back(to_string(to_.mesh));
  for (const auto& digests : arrived_.rbegin()->second)
    hashes.push_back(hash_of_text(digests));
  for (const auto& [name, bytes] : files) {
    hashes.push_back(name);
    hashes.push_back(bytes ? hash_of_text(*bytes) : "");
  }
  return hash_of_text(encode(hashes));
}

expected<void> reshard_job::save(const std::filesystem::path& folder) {
  auto total = sum(destination_bytes_);
  bar_.show("writing", 0, total);
  auto small_files = read_output_files(result_, request_);
  SHARDWIRE_TRY(set, identify_set(small_files));
  SHARDWIRE_TRY(groups, group_tensors(result_, to_));
  rank_header header{set, to_.mesh, 0, count_stored_tensors(result_, groups),
                     embedded_sizes(small_files)};
  auto calls = on_destinations();
  for (auto& one : calls) {
    const auto& file =
        files_.emplace_back(folder / fmt::format("rank-{}.safetensors", header.rank));
    one.argument = encode(
        save_order{file.string(), header, embed_files(small_files, header.rank, to_.mesh.ranks())});
    ++header.rank;
  }
  std::function<void(int64_t)> progress;
  if (bar_.visible())
    progress = [this, total](int64_t) { bar_.show("writing", size_on_disk(files_), total); };
  SHARDWIRE_CHECK(pool_->run(rank_step::save, calls, progress));
  return {};
}

expected<void> reshard_job::verify() {
  int64_t total = files_.empty() ? 0 : sum(destination_bytes_);
  for (const auto& tensor : result_.tensors)
    total += tensor.bytes();
  progress_check progress = [this, total, done = int64_t{0}](int64_t bytes) mutable {
    bar_.show("verifying", done += bytes, total);
    return pool_->check();
  };
  bar_.show("verifying", 0, total);
  SHARDWIRE_CHECK(check_ties(model_, from_));
  SHARDWIRE_CHECK(check_ties(result_, to_));
  SHARDWIRE_TRY(wanted, expected_digests(result_, to_, progress, staging_budget_));
  for (const auto& [repeat, encoded] : arrived_) {
    SHARDWIRE_TRY(found, decode_all<digest_map>(encoded));
    for (size_t rank = 0; rank < wanted.size(); ++rank)
      SHARDWIRE_CHECK(
          compare_digests(wanted[rank], found[rank],
                          fmt::format("destination rank {} in repeat {}", rank, repeat + 1)));
  }
  for (size_t rank = 0; rank < files_.size(); ++rank) {
    SHARDWIRE_TRY(found, digests_of_file(files_[rank], progress));
    SHARDWIRE_CHECK(compare_digests(wanted[rank], found, files_[rank].filename()));
  }
  verified_ = !arrived_.empty();
  return {};
}

expected<json> reshard_job::describe() {
  const auto& last = repeats_.back().moved;
  json result{{"tensors", tensors()},
              {"from", request_.from.empty() ? "" : to_string(from_.mesh)},
              {"to", to_string(to_.mesh)},
              {"useful_bytes", last.useful_bytes},
              {"wire_bytes", last.wire_bytes},
              {"requests", last.requests},
              {"packed_bytes", repeats_.back().packed_bytes},
              {"relayed_bytes", repeats_.back().relayed_bytes},
              {"bytes_by_transport", last.bytes_by_transport},
              {"verified", verified_}};
  result.update(report_on_model(result_, from_, to_));
  if (gpus_ > 0)
    result["gpu_bytes_by_route"] = repeats_.back().gpu_bytes_by_route;
  for (const auto& one : repeats_) {
    result["seconds"].push_back(one.seconds);
    result["registrations"].push_back(one.registrations);
  }
  for (bool of_sources : {true, false}) {
    SHARDWIRE_TRY(peaks,
                  decode_all<int64_t>(pool_->run(rank_step::peak_memory,
                                                 of_sources ? on_sources() : on_destinations())));
    for (size_t rank = 0; rank < peaks.size(); ++rank)
      result["ranks"].push_back(
          {{"role", of_sources ? "source" : "destination"},
           {"rank", rank},
           {"shard_bytes", (of_sources ? source_bytes_ : destination_bytes_)[rank]},
           {"peak_memory_bytes", peaks[rank]}});
  }
  result["launcher_peak_memory_bytes"] = peak_resident_bytes();
  return result;
}

} // namespace shardwire
