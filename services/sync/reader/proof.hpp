#pragma once

/// A pull trusts only the bytes that it reads from the trainer under a lease. It *proves* all
/// others: it compares their digest with the trainer's, and fetches them if the two differ. These
/// digests cover every element, so a single changed element always shows. A pull proves:
///
/// - the weights, when the version that is already held is pulled or staged again;
/// - the tensors that the trainer calls `unchanged`;
/// - everything that a relay sent;
/// - the weights to which a delta is applied.
///
/// An ordinary pull has none of these, and computes no full digest. A proof reads the tensors once
/// on each side, and a publisher remembers its digests for other subscribers of that version.
///
/// A proof needs the trainer to offer the version still, unless the subscriber has the digests from
/// an earlier proof or from `verify`. With neither, pulling or verifying the held version fails
/// with a version-gone error. A pull that has all the digests takes no lease unless it finds
/// something to repair. If the trainer no longer offers the version by then, the pull fails with a
/// mismatch error.
///
/// The application runs between `stage` and `commit`. So `commit` checks again the weights that
/// `stage` skipped or fetched a delta for, and fails with a mismatch error if they have changed.

#include "shardwire/services/sync/digests.hpp"
#include "shardwire/services/sync/reader/agreement.hpp"

namespace shardwire::sync {

/// A digest for some entries of the reader's catalog.
using entry_digests = std::unordered_map<uint32_t, digest>;

// These are coroutines, whose references must outlive them.

/// Digests some buffers of the reader's own memory, entry by entry.
future<entry_digests> digest_own(engine& transfers, const catalog& wanted, const buffer_set& memory,
                                 const buffer_mask& which);

/// Sends each share's source its request, unless that has no item, and gives their answers.
future<std::vector<digests>> ask_for_digests(const agreement& leases,
                                             std::vector<ask_digests> requests);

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

struct proof_terms {
  buffer_mask which;
  /// What entries are known to digest to. The sources are asked only about the others.
  entry_digests known;
  /// What a hook has added to entries' digests.
  entry_digests hook_effects;
  bool is_fresh = false; ///< As in `ask_digests`.
};

struct proof {
  buffer_mask differing;
  entry_digests proved;
};

/// Compares buffers of the reader with the leased version. Each source digests the boxes that the
/// plan reads from it, and their sum is the digest of the reader's own box.
future<proof> prove(engine& transfers, const catalog& wanted, const buffer_set& memory,
                    const agreement& leases, proof_terms terms);

} // namespace shardwire::sync
