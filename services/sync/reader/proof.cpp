#include "shardwire/services/sync/reader/proof.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/services/sync/reader/pieces.hpp"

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

future<void> ask_one(lease& held, int64_t version, ask_digests asked, digests& answer) {
  auto count = asked.items.size();
  SHARDWIRE_AWAIT(said, held.ask(std::move(asked)));
  if (said && (said->values.size() != count || said->write_counts.size() != count))
    said = unexpected{unreadable_message()};
  if (!said && is_overdue(said.error()))
    said = fail(
        errc::deadline,
        "it has not sent the digests of version {}; check that it is running, or allow more time",
        version);
  if (!said)
    co_return unexpected{held.to().blame(said.error())};
  answer = std::move(*said);
  co_return {};
}

/// The requests of a proof, and for each share the reader's entry of each item.
struct proof_requests {
  std::vector<ask_digests> asked;
  std::vector<std::vector<uint32_t>> targets;
};

expected<proof_requests> plan_proof(const catalog& wanted, const agreement& leases,
                                    const proof_terms& terms) {
  auto& plan = leases.plan();
  SHARDWIRE_TRY(boxes, boxes_of(plan, wanted));
  proof_requests made;
  for (size_t share = 0; share < plan.shares.size(); ++share) {
    digest_request_builder asking;
    asking.request.is_fresh = terms.is_fresh;
    auto& targets = made.targets.emplace_back();
    for (const auto& read : boxes->by_source[plan.shares[share].index()]) {
      if (!terms.which[wanted.entries[read.target_entry].buffer] ||
          terms.known.contains(read.target_entry))
        continue;
      const auto& form = boxes->forms[read.form];
      asking.add(read.source_entry, read.form, [&] {
        return digest_form{{form.first, form.to.shape}, form.to.type};
      });
      targets.push_back(read.target_entry);
    }
    if (!targets.empty() && !leases.can_read(share))
      return unexpected{plan.shares[share].from()->blame(
          make_failure(errc::version_gone,
                       "it no longer offers version {}, so nothing can prove that the weights "
                       "still hold it; pull a newer version",
                       leases.version()))};
    made.asked.push_back(std::move(asking.request));
  }
  return made;
}

} // namespace

future<entry_digests> digest_own(engine& transfers, const catalog& wanted, const buffer_set& memory,
                                 const buffer_mask& which) {
  auto entries = entries_in(wanted, which);
  SHARDWIRE_AWAIT(values, start_digests(transfers, whole_entries(wanted, memory, entries)));
  SHARDWIRE_CO_TRY(
      all, explained(std::move(values), [] {
        return error{errc::deadline, "the weights are still being digested; allow more time"};
      }));
  entry_digests found;
  for (size_t i = 0; i < entries.size(); ++i)
    found[entries[i]] = all[i];
  co_return found;
}

future<std::vector<digests>> ask_for_digests(const agreement& leases,
                                             std::vector<ask_digests> requests) {
  std::vector<digests> answers(requests.size());
  std::vector<future<void>> pending;
  for (size_t share = 0; share < requests.size(); ++share)
    if (!requests[share].items.empty())
      pending.push_back(ask_one(*leases.lease_of(share), leases.version(),
                                std::move(requests[share]), answers[share]));
  SHARDWIRE_CO_CHECK(all_or_cancel(pending));
  co_return answers;
}

future<proof> prove(engine& transfers, const catalog& wanted, const buffer_set& memory,
                    const agreement& leases, proof_terms terms) {
  proof result{buffer_mask(terms.which.size())};
  if (std::ranges::find(terms.which, true) == terms.which.end())
    co_return result;
  SHARDWIRE_CO_TRY(requests, plan_proof(wanted, leases, terms));
  auto theirs = ask_for_digests(leases, std::move(requests.asked));
  auto own = digest_own(transfers, wanted, memory, terms.which);
  SHARDWIRE_CO_CHECK(all_or_cancel({completion_of(theirs), completion_of(own)}));
  auto answers = *theirs.get();
  auto& sums = terms.hook_effects;
  for (size_t share = 0; share < answers.size(); ++share)
    for (size_t i = 0; i < requests.targets[share].size(); ++i)
      sums[requests.targets[share][i]] += answers[share].values[i];
  result.proved = *own.get();
  for (auto [entry, value] : result.proved) {
    auto known = terms.known.find(entry);
    if (value != (known != terms.known.end() ? known->second : sums[entry]))
      result.differing[wanted.entries[entry].buffer] = true;
  }
  std::erase_if(result.proved, [&](const auto& one) {
    return result.differing[wanted.entries[one.first].buffer];
  });
  co_return result;
}

} // namespace shardwire::sync
