#include "shardwire/services/store/replicas.hpp"

#include "shardwire/base/fail.hpp"

namespace shardwire::storage {

/// Finds where the shares of a value overlap, and lists the digests that must agree there.
class replica_check::planner {
public:
  planner(const value_index& index, const draft& shares) : index_(index), shares_(shares) {}

  expected<replica_check> run() {
    for (size_t share = 0; share < shares_.size(); ++share) {
      const auto& listed = index_.catalogs[share];
      const auto& map = shares_[share].readable;
      for (const auto& entry : listed.entries) {
        if (entry.buffer >= map.blob_of.size())
          return unexpected{unreadable_message()};
        pieces_[listed.name_of(entry)].push_back({share, &entry, &listed.forms[entry.form]});
      }
    }
    for (auto& [name, pieces] : pieces_)
      compare_stored(name, pieces);
    for (const auto& one : shares_)
      for (const auto& replica : one.replicas)
        SHARDWIRE_CHECK(compare_unstored(replica));
    return std::move(made_);
  }

private:
  struct piece {
    const box& region() const { return form->region; }

    size_t share = 0;
    const catalog_entry* entry = nullptr;
    const binding_form* form = nullptr;
  };

  /// Leaves one piece for each box.
  void compare_stored(std::string_view name, std::vector<piece>& pieces) {
    auto compare = [&](const piece& first, const piece& second, const box& region) {
      made_.comparisons_.push_back(
          {std::string{name}, region, probe_of(first, region), probe_of(second, region)});
    };
    std::sort(pieces.begin(), pieces.end(),
              [](const piece& left, const piece& right) { return left.region() < right.region(); });
    std::vector<piece> distinct;
    int64_t elements = 0;
    for (const auto& one : pieces) {
      if (!distinct.empty() && distinct.back().region() == one.region()) {
        compare(distinct.back(), one, one.region());
        continue;
      }
      distinct.push_back(one);
      elements += one.region().elements();
    }
    pieces = std::move(distinct);
    // The boxes cover the tensor, so they overlap only if they have more elements than it.
    if (elements == element_count(pieces.front().form->global_shape))
      return;
    for (size_t i = 0; i < pieces.size(); ++i)
      for (size_t j = 0; j < i; ++j)
        if (overlap(pieces[i].region(), pieces[j].region()))
          compare(pieces[i], pieces[j], intersect(pieces[i].region(), pieces[j].region()));
  }

  expected<void> compare_unstored(const unstored_replica& replica) {
    box region{replica.offset, replica.shape};
    const auto& pieces = pieces_[replica.name];
    auto holds_it = [&](const piece& one) {
      return region.fits(one.form->global_shape) && overlap(one.region(), region) &&
             intersect(one.region(), region) == region;
    };
    auto holder = std::ranges::lower_bound(pieces, region, std::less{}, &piece::region);
    if (holder == pieces.end() || !holds_it(*holder))
      holder = std::ranges::find_if(pieces, holds_it);
    if (holder == pieces.end())
      return fail_tensor(errc::plan, replica.name,
                         "a writer has a replica of {}, which is no writer's shard; shard the "
                         "tensor in the same way on all writers",
                         to_string(region));
    made_.comparisons_.push_back({replica.name, region, probe_of(*holder, region), replica.sum});
    return {};
  }

  probe probe_of(const piece& one, const box& region) {
    auto [known, is_new] = probes_.try_emplace({one.entry, region});
    if (!is_new)
      return known->second;
    const auto& share = shares_[one.share];
    auto blob = share.readable.blob_of[one.entry->buffer];
    auto id = share.blobs[blob]->id;
    auto [number, is_first] = question_of_blob_.try_emplace(id, made_.questions.size());
    if (is_first)
      made_.questions.push_back({share.readable.blobs[blob].where, {id}});
    auto memory = one.form->memory;
    memory.shape = region.shape;
    memory.offset =
        one.entry->offset + share.readable.position_of[one.entry->buffer] / size_of(memory.type);
    for (size_t i = 0; i < region.offset.size(); ++i)
      memory.offset += (region.offset[i] - one.region().offset[i]) * memory.strides[i];
    auto& boxes = made_.questions[number->second].asked.boxes;
    boxes.push_back({std::move(memory), one.form->global_shape, region.offset});
    return known->second = {number->second, boxes.size() - 1};
  }

  const value_index& index_;
  const draft& shares_;
  std::unordered_map<std::string_view, std::vector<piece>> pieces_;
  std::map<std::pair<const catalog_entry*, box>, probe> probes_;
  std::map<uint64_t, size_t> question_of_blob_;
  replica_check made_;
};

expected<replica_check> replica_check::plan(const value_index& index, const draft& shares) {
  return planner{index, shares}.run();
}

expected<void> replica_check::verdict() const {
  for (const auto& one : questions)
    if (one.answer.size() != one.asked.boxes.size())
      return unexpected{unreadable_message()};
  for (const auto& [tensor, region, first, second] : comparisons_) {
    const auto* stored = std::get_if<probe>(&second);
    if (found(first) != (stored != nullptr ? found(*stored) : std::get<digest>(second)))
      return fail_tensor(errc::mismatch, tensor,
                         "the writers' replicas of {} differ; make them equal, or give each "
                         "writer's a name of its own",
                         to_string(region));
  }
  return {};
}

expected<void> check_agreement(const draft& shares) {
  constexpr size_t longest_shown = 100;
  std::unordered_map<std::string_view, std::string_view> texts;
  for (const auto& one : shares)
    for (const auto& [name, text] : one.asked.agreed)
      if (auto first = texts.try_emplace(name, text).first->second; first != text)
        return fail_tensor(errc::mismatch, name,
                           "one writer has {} for it, and another {}; make them equal, or give "
                           "each writer's a name of its own",
                           first.substr(0, longest_shown), text.substr(0, longest_shown));
  return {};
}

} // namespace shardwire::storage
