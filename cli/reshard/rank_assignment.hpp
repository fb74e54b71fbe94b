#pragma once

// Who holds what in `shardwire reshard`, and how a rank is told.

#include "shardwire/tensor/layout/layout.hpp"

namespace shardwire {

/// The sources' layout for rank files when the user names none. It gives each of at most
/// `most_ranks` sources about an equal share, so that none holds the whole model.
layout spread_over_sources(const checkpoint& model, int64_t staging_budget, int64_t most_ranks);

/// What one rank needs to know of the model: every tensor's name and shape, and for a source where
/// its own shards are stored. Only the launcher reads headers, of which there may be hundreds.
struct model_outline {
  struct piece {
    box region;
    uint32_t file = 0;
    int64_t position = 0;
    geometry within;

    static void fields(auto& self, auto& visit) {
      visit(self.region.offset, self.region.shape, self.file, self.position, self.within);
    }
  };

  struct tensor : tensor_info {
    std::vector<piece> pieces;

    static void fields(auto& self, auto& visit) {
      visit(self.name, self.type, self.shape, self.pieces);
    }
  };

  std::vector<std::string> files;
  std::vector<tensor> tensors;

  static model_outline for_source(const checkpoint& model, const layout& where, int64_t rank);
  static model_outline for_destination(const checkpoint& model);

  /// Its tensors can load that one rank's shards, and nothing else.
  expected<checkpoint> open() const;

  static void fields(auto& self, auto& visit) { visit(self.files, self.tensors); }
};

} // namespace shardwire
