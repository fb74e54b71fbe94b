#pragma once

// Between a reader and a source, which is a publisher or a relay. A reader names its leases
// by tickets. Times are nanoseconds on the source's steady clock.

#include <variant>

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/services/run.hpp"
#include "shardwire/services/sync/publisher_handle.hpp"
#include "shardwire/services/sync/stripe_protocol.hpp"
#include "shardwire/tensor/kernels/digest.hpp"
#include "shardwire/tensor/plan/catalog.hpp"
#include "shardwire/tensor/plan/quantised_offer.hpp"
#include "shardwire/transport/executor/read_program.hpp"
#include "shardwire/transport/executor/staging_plan.hpp"

namespace shardwire::sync {

/// One flag for each buffer of a catalog.
using buffer_mask = std::vector<bool>;

inline constexpr int64_t no_version = -1;

// From the source: answers, and the three messages `parked`, `ended` and `group_state`.

/// What tells a reader whether one source's version dates from before another's restart.
struct source_history {
  int64_t now = 0;
  int64_t born = 0;
  int64_t first_version = no_version;
  std::optional<int64_t> first_served;
  std::map<int64_t, int64_t> published; ///< When some versions were.

  static void fields(auto& self, auto& visit) {
    visit(self.now, self.born, self.first_version, self.first_served, self.published);
  }
};

struct description {
  uint64_t id = 0;
  peer_id address;
  source_history life; ///< With its last versions.
  int64_t lease_term = 0;
  int64_t slot_bytes = 0;
  bool mappable = false; ///< Whether all of its memory is shareable.
  uint64_t catalog_id = 0;
  std::string names;   ///< Encoded apart, since most ranks have the same.
  std::string entries; ///< The rest of the catalog.
  run_id run;
  /// Whether it offers a checkpoint. Other processes then read nothing directly.
  bool is_in_files = false;
  bool has_deltas = false;

  static void fields(auto& self, auto& visit) {
    visit(self.id, self.address, self.life, self.lease_term, self.slot_bytes, self.mappable,
          self.catalog_id, self.names, self.entries, self.run, self.is_in_files, self.has_deltas);
  }
};

/// A `want` has to wait. No version up to `latest` can satisfy it any more.
struct parked {
  uint64_t ticket = 0;
  int64_t latest = no_version;

  static void fields(auto& self, auto& visit) { visit(self.ticket, self.latest); }
};

struct grant {
  int64_t version = 0;
  std::vector<int64_t> offered; ///< Rising.
  uint64_t catalog_id = 0;
  uint64_t memory_id = 0; ///< Equal for versions that have the same handles.
  source_history life;    ///< With this version.
  /// What is said to be as it was in `held`, or, at a relay, is not fit to serve. May be empty.
  buffer_mask left_out;
  bool is_leased = true; ///< See `want::leases_held`.

  static void fields(auto& self, auto& visit) {
    visit(self.version, self.offered, self.catalog_id, self.memory_id, self.life, self.left_out,
          self.is_leased);
  }
};

/// A lease was revoked, or a group has failed.
struct ended {
  uint64_t ticket = 0;
  error reason;

  static void fields(auto& self, auto& visit) { visit(self.ticket, self.reason); }
};

struct handles {
  std::vector<std::string> encoded;

  static void fields(auto& self, auto& visit) { visit(self.encoded); }
};

struct packed {
  std::string ring; ///< Its handle.

  static void fields(auto& self, auto& visit) { visit(self.ring); }
};

/// The values of each item's `quantised_box::measured` areas, one after another.
struct measured {
  std::vector<uint32_t> values;

  static void fields(auto& self, auto& visit) { visit(self.values); }
};

struct quantised {
  uint64_t memory_id = 0; ///< In place of the grant's.

  static void fields(auto& self, auto& visit) { visit(self.memory_id); }
};

struct deltas {
  /// For each item, the size of its delta. Nothing if the box has to be read whole.
  std::vector<std::optional<int64_t>> bytes;
  /// For each item, how many readers asked about that box at the version before.
  std::vector<uint32_t> readers;

  static void fields(auto& self, auto& visit) { visit(self.bytes, self.readers); }
};

/// Both have an element for each item that was asked for.
struct digests {
  std::vector<digest> values;
  std::vector<int64_t> write_counts; ///< When the version was published; -1 with no counter.

  static void fields(auto& self, auto& visit) { visit(self.values, self.write_counts); }
};

/// Where the ranks of a generator stand together. It is sent whenever that changes.
struct group_state {
  uint64_t ticket = 0;
  bool has_all_ranks = false;
  int64_t version = no_version; ///< The highest that any has named.
  bool is_filled = false;       ///< Whether all have filled that version, which ends the pull.

  static void fields(auto& self, auto& visit) {
    visit(self.ticket, self.has_all_ranks, self.version, self.is_filled);
  }
};

// From the reader.

struct describe {
  using reply = description;

  static void fields(auto&, auto&) {}
};

/// The last version that it has published, or `no_version`.
struct ask_latest {
  using reply = int64_t;

  static void fields(auto&, auto&) {}
};

enum class choice : uint8_t { exactly, newest_from, oldest_from };

/// Asks for a lease, now or as soon as such a version is published.
struct want {
  using reply = grant;

  uint64_t ticket = 0;
  choice which = choice::newest_from;
  int64_t version = 0;
  int64_t held = no_version; ///< What the reader has from this source already.
  std::string swarm;         ///< A relay answers only if this names its swarm.
  /// False if the reader can prove `held` alone. That version is then granted with no lease, which
  /// saves the release.
  bool leases_held = true;

  static void fields(auto& self, auto& visit) {
    visit(self.ticket, self.which, self.version, self.held, self.swarm, self.leases_held);
  }
};

/// It is answered for any ticket, and so also shows that the source runs.
struct renew {
  using reply = void;

  uint64_t ticket = 0;

  static void fields(auto& self, auto& visit) { visit(self.ticket); }
};

struct release {
  uint64_t ticket = 0;
  bool has_cut_reads = false; ///< Requests for their bytes may then still be on the way.

  static void fields(auto& self, auto& visit) { visit(self.ticket, self.has_cut_reads); }
};

/// Ends a lease, and asks whether it has held until now.
struct confirm {
  using reply = void;

  uint64_t ticket = 0;

  static void fields(auto& self, auto& visit) { visit(self.ticket); }
};

/// Asks whether a lease has held until now for these buffers. It goes on, and gives up its ring.
struct confirm_part {
  using reply = void;

  uint64_t ticket = 0;
  std::vector<uint32_t> buffers;

  static void fields(auto& self, auto& visit) { visit(self.ticket, self.buffers); }
};

struct ask_handles {
  using reply = handles;

  uint64_t ticket = 0;
  std::vector<uint32_t> buffers;

  static void fields(auto& self, auto& visit) { visit(self.ticket, self.buffers); }
};

/// The reader must have finished with what the slot held before.
struct pack {
  using reply = packed;

  uint64_t ticket = 0;
  uint32_t slot = 0;
  std::vector<pack_part> parts;

  static void fields(auto& self, auto& visit) { visit(self.ticket, self.slot, self.parts); }
};

struct measured_entry {
  uint32_t entry = 0; ///< In the catalog as it was described.
  quant_format format{};

  static void fields(auto& self, auto& visit) { visit(self.entry, self.format); }
};

/// Asks for what other boxes of some tensors need in order to be quantised.
struct measure {
  using reply = measured;

  uint64_t ticket = 0;
  std::vector<measured_entry> items;

  static void fields(auto& self, auto& visit) { visit(self.ticket, self.items); }
};

/// From here on, the lease's entries and buffers are those of the rules' `quantised_offer`.
struct quantise {
  using reply = quantised;

  uint64_t ticket = 0;
  std::vector<quantise_rule> rules;
  std::vector<uint32_t> items;  ///< Those of the offer that the reader uses.
  std::vector<uint32_t> shared; ///< The merged values of their `quantised_box::needed` areas.

  static void fields(auto& self, auto& visit) {
    visit(self.ticket, self.rules, self.items, self.shared);
  }
};

/// What the digests of many tensors have in common.
struct digest_form {
  box region; ///< In the whole tensor.
  dtype type = dtype::u8;
  int64_t samples = 0; ///< As in `digest_part`.

  static void fields(auto& self, auto& visit) {
    visit(self.region.offset, self.region.shape, self.type, self.samples);
  }
};

struct digest_item {
  uint32_t entry = 0; ///< In the source's catalog.
  uint32_t form = 0;

  static void fields(auto& self, auto& visit) { visit(self.entry, self.form); }
};

/// Asks for digests of a leased version. A lease has one such request open at a time.
struct ask_digests {
  using reply = digests;

  uint64_t ticket = 0;
  std::vector<digest_form> forms;
  std::vector<digest_item> items;
  bool is_fresh = false; ///< Whether to read the memory again, even if another reader has asked.

  static void fields(auto& self, auto& visit) {
    visit(self.ticket, self.forms, self.items, self.is_fresh);
  }
};

/// Asks how some boxes have changed since they had these digests. The source also notes how they
/// are now, for the next version.
struct ask_deltas {
  using reply = deltas;

  /// The most elements of one box.
  static constexpr int64_t largest_box = 2 << 20;

  uint64_t ticket = 0;
  std::vector<digest_form> forms;
  std::vector<digest_item> items;
  std::vector<digest> held; ///< For each item. Empty if the reader has nothing yet.

  static void fields(auto& self, auto& visit) {
    visit(self.ticket, self.forms, self.items, self.held);
  }
};

/// As `pack`, from one buffer of bytes in which the lease's last deltas follow each other.
struct pack_deltas {
  using reply = packed;

  uint64_t ticket = 0;
  uint32_t slot = 0;
  std::vector<pack_part> parts;

  static void fields(auto& self, auto& visit) { visit(self.ticket, self.slot, self.parts); }
};

/// Tells the other ranks of a generator, through a publisher, how far this rank's pull has come.
/// It is sent again whenever that changes. Releasing the ticket fails the pull for all of them.
struct group_progress {
  uint64_t ticket = 0;
  std::string group;
  int64_t rank = 0;
  int64_t size = 0;
  bool is_first = false;
  int64_t version = no_version; ///< This rank can get no lower one.
  bool is_filled = false;       ///< Whether it has all the bytes of that version.
  bool starts_again = false;    ///< It leaves to plan anew, and the others should wait for it.

  static void fields(auto& self, auto& visit) {
    visit(self.ticket, self.group, self.rank, self.size, self.is_first, self.version,
          self.is_filled, self.starts_again);
  }
};

using request = std::variant<describe, want, renew, release, confirm, ask_handles, pack, join,
                             ask_digests, group_progress, confirm_part, measure, quantise,
                             ask_deltas, pack_deltas, ask_stripe, ask_latest>;

// From an application's own actors, to a publisher or a subscriber.

/// As `publisher::publish`, for weights that were captured and are ready.
struct publish_version {
  using reply = void;

  int64_t version = 0;

  static void fields(auto& self, auto& visit) { visit(self.version); }
};

struct retract_version {
  using reply = void;

  static void fields(auto&, auto&) {}
};

/// As `subscriber::pull`, or as `stage`, with the configured timeout.
struct pull_version {
  using reply = int64_t;

  std::optional<int64_t> version;
  bool is_staging = false;

  static void fields(auto& self, auto& visit) { visit(self.version, self.is_staging); }
};

struct commit_stage {
  using reply = int64_t;

  static void fields(auto&, auto&) {}
};

using publisher_request = std::variant<publish_version, retract_version>;
using subscriber_request = std::variant<pull_version, commit_stage>;

/// Everything but the names.
std::string encode_entries(const catalog& contents);
expected<catalog> decode_entries(std::string_view bytes,
                                 std::shared_ptr<const catalog::name_list> names);

/// The name under which the source of that handle is found.
std::string actor_name(const publisher_handle& source);

} // namespace shardwire::sync
