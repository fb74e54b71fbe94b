#pragma once

// Between `shardwire reshard` and its ranks, which are a mesh. Each hosts one actor of `rank_type`,
// which takes (step, encoded argument) and answers with an encoded result.

#include <string>

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/cli/reshard/rank_assignment.hpp"
#include "shardwire/services/sync/subscriber.hpp"
#include "shardwire/tensor/io/rank_metadata.hpp"

namespace shardwire {

inline const std::string rank_type = "reshard_rank";

enum class rank_step : uint32_t {
  progress,    ///< -> bytes loaded or moved so far. Answered even while another step runs.
  allocate,    ///< rank_assignment ->
  load,        ///< -> publisher_handle
  retract,     ///< ->
  publish,     ///< version -> registrations made
  poison,      ///< byte ->
  pull,        ///< pull_order -> pull_result
  digest,      ///< -> digest_map
  describe,    ///< -> a hash of where the rank's tensors lie in the model's
  save,        ///< save_order ->
  peak_memory, ///< -> bytes
};

template <>
struct wire_fields<placement::section> {
  static void apply(auto& self, auto& visit) { visit(self.size, self.copies); }
};

template <>
struct wire_fields<placement> {
  static void apply(auto& self, auto& visit) {
    visit(self.what, self.dimension, self.split_factor, self.copies, self.coordinate, self.sections,
          self.applies_last);
  }
};

template <>
struct wire_fields<tensor_mapping> {
  static void apply(auto& self, auto& visit) {
    visit(self.ignored, self.type, self.transpose, self.into, self.concat, self.order,
          self.stack_number);
  }
};

template <>
struct wire_fields<tied_name> {
  static void apply(auto& self, auto& visit) { visit(self.name, self.to); }
};

struct rank_assignment {
  model_outline model;
  layout where;
  int64_t rank = 0;
  int32_t gpu = -1;

  static void fields(auto& self, auto& visit) {
    visit(self.model, self.where.mesh.names, self.where.mesh.sizes, self.where.tensors,
          self.where.mappings, self.where.ties, self.rank, self.gpu);
  }
};

struct pull_order {
  std::vector<publisher_handle> sources;
  int64_t version = 0;
  std::string quantize; ///< The format of the tensors that the rank keeps quantised, if any.

  static void fields(auto& self, auto& visit) { visit(self.sources, self.version, self.quantize); }
};

struct save_order {
  std::string file;
  rank_header header;
  std::map<std::string, std::string> embedded; ///< Further entries of the file's metadata.

  static void fields(auto& self, auto& visit) {
    visit(self.file, self.header.set, self.header.mesh.names, self.header.mesh.sizes,
          self.header.rank, self.header.model_tensors, self.header.files, self.embedded);
  }
};

struct pull_result {
  pull_report report;
  int64_t registrations = 0;
  std::map<std::string, int64_t> gpu_bytes_by_route;

  static void fields(auto& self, auto& visit) {
    visit(self.report, self.registrations, self.gpu_bytes_by_route);
  }
};

/// The life of one rank's process.
[[noreturn]] void run_rank();

} // namespace shardwire
