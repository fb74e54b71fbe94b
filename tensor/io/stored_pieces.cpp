#include "shardwire/tensor/io/stored_pieces.hpp"

#include <algorithm>
#include <cstring>
#include <map>

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/convert.hpp"

namespace shardwire {
namespace {

/// The cells into which the faces of a tensor's pieces cut it. A piece is a block of whole cells.
/// Shards of a mesh are one cell each or a few, so the work is linear in their number.
class piece_grid {
public:
  explicit piece_grid(const checkpoint_tensor& tensor) {
    for (size_t i = 0; i < tensor.shape.size(); ++i) {
      auto& cuts = cuts_.emplace_back(dims{0, tensor.shape[i]});
      for (const auto& piece : tensor.pieces) {
        cuts.push_back(piece.region.offset[i]);
        cuts.push_back(piece.region.offset[i] + piece.region.shape[i]);
      }
      std::sort(cuts.begin(), cuts.end());
      cuts.erase(std::unique(cuts.begin(), cuts.end()), cuts.end());
      shape_.push_back(std::ssize(cuts) - 1);
    }
  }

  int64_t cells() const { return element_count(shape_); }

  /// A box of the tensor, counted in cells.
  box cells_of(box region) const {
    for (size_t i = 0; i < cuts_.size(); ++i) {
      auto index = [&](int64_t at) {
        return std::lower_bound(cuts_[i].begin(), cuts_[i].end(), at) - cuts_[i].begin();
      };
      auto end = index(region.offset[i] + region.shape[i]);
      region.offset[i] = index(region.offset[i]);
      region.shape[i] = end - region.offset[i];
    }
    return region;
  }

  /// The row-major number in the grid of one cell of a block, and that cell's box of the tensor.
  std::pair<int64_t, box> cell(const box& block, int64_t which) const {
    auto region = block;
    int64_t number = 0;
    int64_t step = 1;
    for (auto i = cuts_.size(); i-- > 0;) {
      auto index = block.offset[i] + which % block.shape[i];
      which /= block.shape[i];
      region.offset[i] = cuts_[i][index];
      region.shape[i] = cuts_[i][index + 1] - cuts_[i][index];
      number += index * step;
      step *= shape_[i];
    }
    return {number, std::move(region)};
  }

private:
  std::vector<dims> cuts_;
  dims shape_;
};

stored_piece part_of_piece(const stored_piece& piece, box region) {
  auto first = region.offset;
  std::transform(first.begin(), first.end(), piece.region.offset.begin(), first.begin(),
                 std::minus{});
  auto within = *piece.within.block(first, region.shape);
  return {std::move(region), piece.file, piece.position, std::move(within)};
}

} // namespace

expected<void> check_same_bytes(const std::string& tensor, const stored_piece& kept,
                                const stored_piece& replica) {
  constexpr int64_t block_size = 1 << 20;
  std::vector<std::byte> left(std::min(kept.within.bytes(), block_size));
  auto right = left;
  for (const auto& [in_replica, in_kept] :
       cut_into_blocks(replica.within, kept.within, block_size)) {
    auto packed = geometry::dense(in_kept.type, in_kept.shape);
    SHARDWIRE_CHECK(kept.file->read(kept.position, in_kept, {left.data(), packed}));
    SHARDWIRE_CHECK(replica.file->read(replica.position, in_replica, {right.data(), packed}));
    if (std::memcmp(left.data(), right.data(), packed.bytes()) != 0)
      return fail_tensor(errc::invalid_argument, tensor,
                         "{} and {} have different values for {}, so they are not of one "
                         "checkpoint; keep only the files that one run wrote",
                         kept.file->path().string(), replica.file->path().string(),
                         to_string(kept.region));
  }
  return {};
}

expected<void> check_same_samples(const std::string& tensor, const stored_piece& kept,
                                  const stored_piece& replica) {
  constexpr int64_t run = 1024;
  const auto& [offset, shape] = kept.region;
  if (kept.region.elements() <= 3 * run)
    return check_same_bytes(tensor, kept, replica);
  box sample{offset, dims(shape.size(), 1)};
  sample.shape.back() = std::min(shape.back(), run);
  for (int64_t halves : {0, 1, 2}) {
    for (size_t i = 0; i < shape.size(); ++i)
      sample.offset[i] = offset[i] + (shape[i] - sample.shape[i]) * halves / 2;
    SHARDWIRE_CHECK(
        check_same_bytes(tensor, part_of_piece(kept, sample), part_of_piece(replica, sample)));
  }
  return {};
}

expected<void> tile_pieces(checkpoint_tensor& tensor, const replica_handler& on_replica) {
  std::erase_if(tensor.pieces, [](const auto& piece) { return piece.region.elements() == 0; });
  if (element_count(tensor.shape) == 0 ||
      (tensor.pieces.size() == 1 && tensor.pieces.front().region.shape == tensor.shape))
    return {};
  piece_grid grid{tensor};
  constexpr int64_t most_cells_for_a_piece = 64;
  auto allowance = most_cells_for_a_piece * (std::ssize(tensor.pieces) + 64);
  std::map<int64_t, stored_piece> kept;
  for (const auto& piece : tensor.pieces) {
    auto block = grid.cells_of(piece.region);
    if (block.elements() > allowance)
      return fail_tensor(errc::invalid_argument, tensor.name,
                         "its box in {} does not line up with those in the other files; keep only "
                         "the files that one run wrote",
                         piece.file->path().string());
    allowance -= block.elements();
    for (int64_t i = 0; i < block.elements(); ++i) {
      auto [number, region] = grid.cell(block, i);
      auto part = part_of_piece(piece, std::move(region));
      if (auto first = kept.find(number); first != kept.end())
        SHARDWIRE_CHECK(on_replica(tensor.name, first->second, part));
      else
        kept.emplace(number, std::move(part));
    }
  }
  if (std::ssize(kept) < grid.cells()) {
    int64_t hole = 0;
    while (kept.contains(hole))
      ++hole;
    auto whole = grid.cells_of(box::whole(tensor.shape));
    return fail_tensor(errc::invalid_argument, tensor.name,
                       "no file holds {} of shape {}; add the missing rank file, and keep only the "
                       "files that one run wrote",
                       to_string(grid.cell(whole, hole).second), to_string(tensor.shape));
  }
  tensor.pieces.clear();
  for (auto& [number, piece] : kept)
    tensor.pieces.push_back(std::move(piece));
  tensor.pieces.shrink_to_fit();
  return {};
}

} // namespace shardwire
