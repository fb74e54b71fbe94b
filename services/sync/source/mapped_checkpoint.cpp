#include "shardwire/services/sync/source/mapped_checkpoint.hpp"

#include "shardwire/base/encoding/sealed.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/services/sync/digests.hpp"
#include "shardwire/services/sync/reader/tied_head.hpp"

namespace shardwire::sync {
namespace {

/// Every piece is a shard, so that several processes which open one checkpoint are replicas.
expected<void> add_pieces(const std::string& name, const checkpoint_tensor& tensor,
                          checkpoint_files& files, weights& all) {
  if (tensor.bytes() == 0) {
    all.push_back({name, {nullptr, geometry::dense(tensor.type, tensor.shape)}});
    return {};
  }
  for (const auto& piece : tensor.pieces) {
    SHARDWIRE_TRY(mapping, files.map(piece, name));
    all.push_back(weight::shard_at(name, {mapping->base() + piece.position, piece.within, mapping},
                                   tensor.shape, piece.region.offset));
  }
  return {};
}

/// Lets either name fill a tied destination, though each keeps its own bytes.
void declare_tie(catalog& contents, const std::string& one, const std::string& other) {
  auto number = [&](const std::string& name) {
    return static_cast<uint32_t>(std::ranges::find(*contents.names, name) -
                                 contents.names->begin());
  };
  auto [first, second] = std::ranges::minmax({number(one), number(other)});
  contents.ties.try_emplace(second, first);
}

} // namespace

expected<std::shared_ptr<mapped_file>> checkpoint_files::map(const stored_piece& piece,
                                                             const std::string& tensor) {
  auto& [mapping, tensors] = members_[piece.file->path()];
  if (!mapping) {
    SHARDWIRE_TRY(made, mapped_file::of(piece.file));
    mapping = made;
  }
  if (tensors.empty() || tensors.back() != tensor)
    tensors.push_back(tensor);
  return mapping;
}

std::string checkpoint_files::identity() const {
  std::string all;
  for (const auto& [path, one] : members_)
    all += one.mapping->identity() + '\n';
  return fmt::format("checkpoint {:016x}", short_fingerprint(all));
}

expected<void> checkpoint_files::check() const {
  fault_guard::renew_handler();
  for (const auto& [path, one] : members_)
    if (auto same = one.mapping->check(); !same) {
      auto failure = mismatch_of(one.tensors, same.error().cause);
      failure.code = same.error().code;
      return unexpected{std::move(failure)};
    }
  return {};
}

expected<mapped_checkpoint> mapped_checkpoint::open(const std::filesystem::path& path) {
  SHARDWIRE_TRY(model, checkpoint::open_sampling(path));
  SHARDWIRE_TRY(head, find_tied_head(model));
  auto files = std::make_shared<checkpoint_files>();
  weights all;
  all.reserve(model.tensors.size() + 1);
  for (const auto& tensor : model.tensors)
    SHARDWIRE_CHECK(add_pieces(tensor.name, tensor, *files, all));
  if (head && !head->is_stored)
    SHARDWIRE_CHECK(add_pieces(head->name, *head->embedding, *files, all));
  SHARDWIRE_TRY(tensors, catalog_offered(all));
  if (head)
    declare_tie(tensors.contents, head->name, head->embedding->name);
  return mapped_checkpoint{std::move(tensors), std::move(files)};
}

} // namespace shardwire::sync
