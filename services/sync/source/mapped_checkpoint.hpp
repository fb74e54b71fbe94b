#pragma once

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
