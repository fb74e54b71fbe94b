#pragma once

/// Errors are values. A call that can fail returns an `expected<T>`, which holds a result or an
/// `error`, and a call that waits returns a `future<T>` of the same. Test `error::code` to decide
/// what to do, and show `to_string(error)` to a person.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <tl/expected.hpp>

namespace shardwire {

/// Why an operation failed. The numbers travel between processes and never change.
enum class errc : uint8_t {
  /// An argument, a file or a setting is wrong.
  invalid_argument = 1,
  /// The buffer was dropped, or its owner restarted. Get a new handle from the owner.
  stale_handle = 2,
  /// The peer died or cannot be reached. `error::is_peer_gone` says whether it is known to have
  /// ended.
  peer_lost = 3,
  /// The operation's time ran out, or its peer answered nothing for `settings::frozen_after`.
  deadline = 4,
  /// The caller cancelled the operation, or the runtime ended.
  cancelled = 5,
  /// The buffer does not allow this access, as with a write to a read-only buffer or a range
  /// outside it.
  access = 6,
  /// The two processes have different tokens, the token is too short for use between hosts, or the
  /// token file cannot be used.
  auth = 7,
  /// The sources cannot fill the destinations, for example because no source has some part of a
  /// tensor.
  plan = 8,
  /// A back end or a device cannot be used here, or between these two processes.
  unavailable = 9,
  /// Memory, file descriptors or locked pages ran out, or a budget in the settings was reached.
  limit = 10,
  /// The operating system or a device reported a fault.
  io = 11,
  /// The peer sent something that this release cannot read. Usually it runs another release.
  protocol = 12,
  /// Nothing has that name.
  not_found = 13,
  /// An actor failed to handle a request, or a hook threw an exception.
  actor = 14,
  /// The operation may or may not have taken effect: an atomic was sent and no answer came, or a
  /// reshard of tables is in doubt.
  unknown_outcome = 15,
  /// The sources no longer offer that version of the weights.
  version_gone = 16,
  /// Tensors that should be equal are not. `error::tensors` lists them.
  mismatch = 17,
};

/// What went wrong, with which peer and in which tensor. It is a plain value.
struct error {
  /// Makes an error with that `code`, `cause`, `peer` and `tensor`.
  error(errc kind = errc::invalid_argument, std::string reason = {}, std::string peer_address = {},
        std::string tensor_name = {});

  // These are not inline, since nearly every function passes errors on and would carry their code.
  /// Copies or moves an error.
  error(const error& other);
  error(error&& other) noexcept;
  error& operator=(const error& other);
  error& operator=(error&& other) noexcept;
  ~error();

  /// The kind of failure.
  errc code;
  /// What went wrong and, where that is known, how to fix it. In it, "it" often stands for the
  /// `tensor` or the `peer`, so show the error with `to_string`.
  std::string cause;
  /// The address or the rank of the other process. Empty if none was involved.
  std::string peer;
  /// The tensor's name. Empty if none was involved.
  std::string tensor;
  /// For `errc::mismatch`, the name of every tensor that differs.
  std::vector<std::string> tensors;
  /// Whether the error proves that the peer's runtime has ended. Check it before a step that cannot
  /// be undone, such as discarding a peer's data. It is set only in these cases:
  ///
  /// - The peer has said that its runtime is ending, or the launcher's process on its host has seen
  ///   it exit.
  /// - Each of the peer's addresses refuses a connection, or another process answers there.
  /// - The connection to the peer was lost, and the same is true of the address that it had
  ///   reached.
  ///
  /// A lost connection alone, silence, a missing route, a host name that does not resolve and a
  /// lack of file descriptors prove nothing. The peer then counts as out of reach, and the next
  /// operation tries it again.
  bool is_peer_gone = false;
};

/// A `T`, or the `error` that prevented it. It is `tl::expected`, which works like C++23's
/// `std::expected`: test it as a `bool`, then use `*` or `error()`. `value()` throws if it holds an
/// error.
template <class T>
using expected = tl::expected<T, error>;

/// Wraps an `error` so that it converts to any `expected<T>`.
using unexpected = tl::unexpected<error>;

/// The enumerator's name, such as "stale_handle".
std::string_view to_string(errc code);

/// One line with the tensor, the peer and the cause, in the form "tensor 'NAME': peer ADDRESS:
/// CAUSE". Parts that are empty are left out.
std::string to_string(const error& failure);

} // namespace shardwire
