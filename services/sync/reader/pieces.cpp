#include "shardwire/services/sync/reader/pieces.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/services/sync/digests.hpp"

namespace shardwire::sync {

expected<const read_plan*> boxes_of(sync_plan& plan, const catalog& wanted) {
  if (!plan.boxes) {
    std::vector<const catalog*> offers;
    offers.reserve(plan.planned.offers.size());
    for (const auto& one : plan.planned.offers)
      offers.push_back(one.get());
    auto options = plan.planned.options;
    options.merges = options.compares_replicas = false;
    SHARDWIRE_TRY(made, plan_reads(offers, wanted, options));
    plan.boxes = std::move(made);
  }
  return &*plan.boxes;
}

expected<std::vector<piece>> cut_into_pieces(
    sync_plan& plan, const catalog& wanted,
    const std::function<std::vector<box>(uint32_t target_entry, const box&)>& cut) {
  SHARDWIRE_TRY(boxes, boxes_of(plan, wanted));
  std::vector<piece> pieces;
  std::map<std::pair<box, dtype>, uint32_t> forms;
  for (uint32_t share = 0; share < plan.shares.size(); ++share)
    for (const auto& read : boxes->by_source[plan.shares[share].index()]) {
      const auto& form = boxes->forms[read.form];
      for (auto& region : cut(read.target_entry, {form.first, form.to.shape})) {
        auto number = forms.try_emplace({region, form.to.type}, forms.size()).first->second;
        pieces.push_back(
            {share, {read.source_entry, read.target_entry, std::move(region)}, number});
      }
    }
  return pieces;
}

digest_form digest_form_of(const catalog& wanted, const piece& one) {
  return {one.read.region, wanted.forms[wanted.entries[one.read.target_entry].form].memory.type};
}

digest_part own_part(const catalog& wanted, const buffer_set& memory, const piece& one) {
  return part_of_entry(wanted, memory, one.read.target_entry, digest_form_of(wanted, one));
}

std::vector<ask_digests> requests_about(const catalog& wanted, size_t shares,
                                        const std::vector<const piece*>& pieces) {
  std::vector<digest_request_builder> builders(shares);
  for (const auto* one : pieces)
    builders[one->share].add(one->read.source_entry, one->form,
                             [&] { return digest_form_of(wanted, *one); });
  std::vector<ask_digests> requests;
  requests.reserve(shares);
  for (auto& one : builders)
    requests.push_back(std::move(one.request));
  return requests;
}

} // namespace shardwire::sync
