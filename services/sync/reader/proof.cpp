#include "shardwire/services/sync/reader/proof.hpp"

#include "shardwire/base/fail.hpp"

namespace shardwire::sync {
namespace {

std::vector<uint32_t> entries_in(const catalog& wanted, const buffer_mask& which) {
  std::vector<uint32_t> entries;
  for (uint32_t i = 0; i < wanted.entries.size(); ++i)
    if (which[wanted.entries[i].buffer] && !wanted.ties.contains(wanted.entries[i].name))
      entries.push_back(i);
  return entries;
}

std::vector<digest_part> whole_entries(const catalog& wanted, const buffer_set& memory,
                                       const std::vector<uint32_t>& entries) {
  std::vector<digest_part> parts;
  parts.reserve(entries.size());
  for (auto entry : entries) {
    const auto& form = wanted.forms[wanted.entries[entry].form];
    parts.push_back(part_of_entry(wanted, memory, entry, {form.region, form.memory.type}));
  }
  return parts;
}

/// The planner is a pure function, so this takes each box from the source that the plan reads.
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

} // namespace

own_digests::own_digests(mailbox& box, const catalog& wanted, const buffer_set& memory,
                         const buffer_mask& which)
    : entries_(entries_in(wanted, which)),
      running_(start_digests(box, whole_entries(wanted, memory, entries_))) {}

expected<entry_digests> own_digests::get() const {
  SHARDWIRE_TRY(values, running_.get());
  entry_digests found;
  for (size_t i = 0; i < entries_.size(); ++i)
    found[entries_[i]] = values[i];
  return found;
}

void digest_requests::send(size_t share, ask_digests asked) {
  if (asked.items.empty())
    return;
  sent_.emplace_back(share, asked.items.size());
  auto& lease = *leases_.lease(share);
  lease.digested.reset();
  lease.send(std::move(asked));
}

expected<bool> digest_requests::advance() const {
  bool has_all = true;
  for (auto [share, count] : sent_) {
    const auto& lease = *leases_.lease(share);
    const auto& answer = lease.digested;
    if (!answer && lease.failure)
      return unexpected{*lease.failure};
    if (answer && (answer->values.size() != count || answer->write_counts.size() != count))
      return unexpected{lease.to().blame(unreadable_message())};
    has_all = has_all && answer;
  }
  return has_all;
}

error digest_requests::delay() const {
  for (auto [share, count] : sent_)
    if (const auto& lease = *leases_.lease(share); !lease.digested)
      return lease.to().blame(
          make_failure(errc::deadline,
                       "it has not sent the digests of version {}; check that it is running, or "
                       "allow more time",
                       leases_.version()));
  return {errc::deadline, "the weights are still being digested; allow more time"};
}

proof::proof(mailbox& box, const catalog& wanted, const buffer_set& memory, const agreement& leases,
             terms asked)
    : wanted_(wanted),
      terms_(std::move(asked)),
      own_(box, wanted, memory, terms_.which),
      requests_(leases),
      targets_(leases.plan().shares.size()),
      asked_(ask_sources(leases)) {}

expected<void> proof::ask_sources(const agreement& leases) {
  auto& plan = leases.plan();
  SHARDWIRE_TRY(boxes, boxes_of(plan, wanted_));
  for (size_t share = 0; share < plan.shares.size(); ++share) {
    digest_request_builder asking;
    asking.request.is_fresh = terms_.is_fresh;
    for (const auto& read : boxes->by_source[plan.shares[share].index()]) {
      if (!terms_.which[wanted_.entries[read.target_entry].buffer] ||
          terms_.known.contains(read.target_entry))
        continue;
      const auto& form = boxes->forms[read.form];
      asking.add(read.source_entry, read.form, [&] {
        return digest_form{{form.first, form.to.shape}, form.to.type};
      });
      targets_[share].push_back(read.target_entry);
    }
    if (const auto* lease = leases.lease(share); !targets_[share].empty() && !lease->granted)
      return unexpected{lease->to().blame(
          make_failure(errc::version_gone,
                       "it no longer offers version {}, so nothing can prove that the weights "
                       "still hold it; pull a newer version",
                       leases.version()))};
    requests_.send(share, std::move(asking.request));
  }
  return {};
}

expected<std::optional<proof::verdict>> proof::advance() {
  SHARDWIRE_CHECK(asked_);
  SHARDWIRE_TRY(has_answers, requests_.advance());
  if (!has_answers || !own_.done())
    return std::nullopt;
  SHARDWIRE_TRY(found, own_.get());
  auto sums = terms_.hook_effects;
  for (size_t share = 0; share < targets_.size(); ++share)
    for (size_t i = 0; i < targets_[share].size(); ++i)
      sums[targets_[share][i]] += requests_.answer(share).values[i];
  verdict result{buffer_mask(terms_.which.size())};
  for (auto [entry, value] : found) {
    auto known = terms_.known.find(entry);
    if (value != (known != terms_.known.end() ? known->second : sums[entry]))
      result.differing[wanted_.entries[entry].buffer] = true;
  }
  std::erase_if(
      found, [&](const auto& one) { return result.differing[wanted_.entries[one.first].buffer]; });
  result.proved = std::move(found);
  return result;
}

} // namespace shardwire::sync
