#pragma once

// Staging at the owner, for GPU memory that a peer cannot reach. A loan is one slot, exposed as a
// buffer that any back end can move. For a read the owner fills it first, and for a write it
// empties it at the client's commit. A loan has a random number, by which a fence can end it.

#include <variant>

#include "shardwire/base/encoding/wire_variant.hpp"
#include "shardwire/transport/engine/service.hpp"

namespace shardwire::staging {

/// It is answered with the size in bytes.
struct ask_slot_size {
  static void fields(auto&, auto&) {}
};

struct loan_part {
  buffer_name buffer;
  geometry within;
  int64_t position = 0;

  static void fields(auto& self, auto& visit) { visit(self.buffer, self.within, self.position); }
};

struct loan_request {
  uint64_t number = 0;
  direction way = direction::read;
  std::vector<loan_part> parts;

  static void fields(auto& self, auto& visit) { visit(self.number, self.way, self.parts); }
};

/// Has a write's slot copied to the GPU, and ends the loan.
struct loan_commit {
  uint64_t number = 0;

  static void fields(auto& self, auto& visit) { visit(self.number); }
};

/// It gets no answer.
struct loan_end {
  uint64_t number = 0;

  static void fields(auto& self, auto& visit) { visit(self.number); }
};

using request = std::variant<ask_slot_size, loan_request, loan_commit, loan_end>;

/// The answer to a `loan_request` or a `loan_commit`.
struct loan_reply {
  errc refusal{};    ///< The owner's verdict on a buffer, which ends the loan.
  uint32_t part = 0; ///< The one at fault.
  std::string slot_handle;

  static void fields(auto& self, auto& visit) { visit(self.refusal, self.part, self.slot_handle); }
};

} // namespace shardwire::staging
