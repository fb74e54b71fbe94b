#pragma once

// A pull fetches some bytes from the trainer under a lease. All others are proved by full digests:
// those that it holds already, and those that a relay sent.

#include "shardwire/services/sync/reader/agreement.hpp"
#include "shardwire/services/sync/digests.hpp"

namespace shardwire::sync {

/// A digest for some entries of the reader's catalog.
using entry_digests = std::unordered_map<uint32_t, digest>;

/// Digests the reader's own memory, entry by entry.
class own_digests {
public:
  own_digests(mailbox& box, const catalog& wanted, const buffer_set& memory,
              const buffer_mask& which);

  bool done() const { return running_.done(); }
  void cancel(const error& reason) const { running_.cancel(reason); }

  /// Once it is done.
  expected<entry_digests> get() const;

private:
  std::vector<uint32_t> entries_;
  digest_future running_;
};

/// One request for digests to each of some leased sources.
class digest_requests {
public:
  explicit digest_requests(const agreement& leases) : leases_(leases) {}

  void send(size_t share, ask_digests asked);

  /// False until all have answered.
  expected<bool> advance() const;

  const digests& answer(size_t share) const { return *leases_.lease(share)->digested; }

  /// What it is waiting for.
  error delay() const;

private:
  const agreement& leases_;
  std::vector<std::pair<size_t, size_t>> sent_; ///< The share, and the number of items.
};

/// Builds a request in which items share their forms.
class digest_request_builder {
public:
  /// `form_key` is the caller's own number for the form, which `make_form` gives when it is new.
  template <class MakeForm>
  void add(uint32_t entry, uint32_t form_key, MakeForm make_form) {
    auto [position, is_new] = numbers_.try_emplace(form_key, request.forms.size());
    if (is_new)
      request.forms.push_back(make_form());
    request.items.push_back({entry, position->second});
  }

  ask_digests request;

private:
  std::unordered_map<uint32_t, uint32_t> numbers_;
};

/// Compares buffers of the reader with the leased version. Each source digests the boxes that the
/// plan reads from it, and their sum is the digest of the reader's own box.
class proof {
public:
  struct terms {
    buffer_mask which;
    /// What entries are known to digest to. The sources are asked only about the others.
    entry_digests known;
    /// What a hook has added to entries' digests.
    entry_digests hook_effects;
    bool is_fresh = false; ///< As in `ask_digests`.
  };

  struct verdict {
    buffer_mask differing;
    entry_digests proved;
  };

  proof(mailbox& box, const catalog& wanted, const buffer_set& memory, const agreement& leases,
        terms asked);

  /// Empty until both sides are done. A failure may come before `is_quiet`.
  expected<std::optional<verdict>> advance();

  void cancel(const error& reason) const { own_.cancel(reason); }
  bool is_quiet() const { return own_.done(); }
  error delay() const { return requests_.delay(); }

private:
  expected<void> ask_sources(const agreement& leases);

  const catalog& wanted_;
  terms terms_;
  own_digests own_;
  digest_requests requests_;
  std::vector<std::vector<uint32_t>> targets_; ///< For each share, the entry of each item.
  expected<void> asked_;
};

} // namespace shardwire::sync
