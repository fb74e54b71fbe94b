#pragma once

// A checkpoint is served by a publisher with one version, whose buffers lie in read-only mappings.
// Only its own engine reads those. Peers go through rings, so that no NIC pins a file and no page
// fault blocks the engine's loop.
//
// The publisher compares each file's size and times with those from its opening before it grants a
// lease, sends digests or confirms. If a file shrinks during a copy, `fault_guard` catches the
// SIGBUS and maps zeros in its place, and that comparison then fails the pull. Reading with system
// calls would need no handler, but would cost one call for each row of a column shard.

#include "shardwire/tensor/io/checkpoint.hpp"
#include "shardwire/tensor/plan/weight_catalog.hpp"
#include "shardwire/transport/memory/mapped_file.hpp"

namespace shardwire::sync {

/// The files behind a checkpoint that is offered.
class checkpoint_files {
public:
  /// The mapping of a piece's file, which is made on first use.
  expected<std::shared_ptr<mapped_file>> map(const stored_piece& piece, const std::string& tensor);

  /// Equal wherever the same files are opened, and different for another checkpoint.
  std::string identity() const;

  /// Whether all that has been read so far was the files' content when they were opened. It also
  /// makes reading them safe from now on. The error lists the tensors of the file at fault.
  expected<void> check() const;

private:
  struct member {
    std::shared_ptr<mapped_file> mapping;
    std::vector<std::string> tensors;
  };

  std::map<std::filesystem::path, member> members_;
};

/// A checkpoint as weights that lie in mappings of its files.
struct mapped_checkpoint {
  weight_catalog tensors;
  std::shared_ptr<const checkpoint_files> files;

  static expected<mapped_checkpoint> open(const std::filesystem::path& path);
};

} // namespace shardwire::sync
