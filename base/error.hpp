#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <tl/expected.hpp>

namespace shardwire {

/// Why an operation failed. The numbers travel between processes and never change.
enum class errc : uint8_t {
  invalid_argument = 1, ///< A bad argument, file or setting.
  stale_handle = 2,     ///< The buffer was dropped, or its owner restarted.
  peer_lost = 3,        ///< The peer died or cannot be reached.
  deadline = 4,         ///< Time ran out.
  cancelled = 5,        ///< The caller cancelled, or the runtime ended.
  access = 6,           ///< The buffer does not allow this access or range.
  auth = 7,             ///< The two sides hold different tokens.
  plan = 8,             ///< The sources cannot fill the destinations.
  unavailable = 9,      ///< A back end or device cannot be used here.
  limit = 10,           ///< Memory, descriptors or locked pages ran out.
  io = 11,              ///< The operating system or a device reported a fault.
  protocol = 12,        ///< The peer sent something that this version cannot read.
  not_found = 13,       ///< Nothing goes by that name.
  actor = 14,           ///< An actor failed to handle a request.
  unknown_outcome = 15, ///< An atomic, or a vote on a reshard, may or may not have taken effect.
  version_gone = 16,    ///< The sources no longer offer that version.
  mismatch = 17,        ///< Tensors that should be equal are not.
};

struct error {
  // These are not inline, since nearly every function passes errors on and would carry their code.
  error(errc kind = errc::invalid_argument, std::string reason = {}, std::string peer_address = {},
        std::string tensor_name = {});
  error(const error& other);
  error(error&& other) noexcept;
  error& operator=(const error& other);
  error& operator=(error&& other) noexcept;
  ~error();

  errc code;
  std::string cause;                ///< What went wrong and, where known, how to mend it.
  std::string peer;                 ///< The address of the other process, if one was involved.
  std::string tensor;               ///< The tensor's name, if one was involved.
  std::vector<std::string> tensors; ///< For `errc::mismatch`, every tensor that differs.
  bool is_peer_gone = false;        ///< Whether it proves that the peer's process has ended.
};

template <class T>
using expected = tl::expected<T, error>;

using unexpected = tl::unexpected<error>;

std::string_view to_string(errc code);

/// One line with the tensor, the peer and the cause.
std::string to_string(const error& failure);

} // namespace shardwire
