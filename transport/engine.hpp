#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardwire/transport/batch.hpp"
#include "shardwire/transport/buffer.hpp"
#include "shardwire/transport/counters.hpp"
#include "shardwire/transport/future.hpp"
#include "shardwire/transport/settings.hpp"

namespace shardwire {

struct transfer_options {
  /// From the call on. The default is `settings::timeout`.
  std::optional<duration> timeout;
  /// Nothing is touched until this is done, such as the work that fills or last reads the memory.
  std::optional<future<void>> ready;
};

struct engine_core;

/// Moves tensors to and from the buffers of peers. Thread-safe, and free of actors.
///
/// A transfer succeeds only if every byte came from, or went to, a buffer that still lived.
/// Whatever its result, it has stopped touching local memory by then; after an error the
/// destination may be partly written.
class engine {
public:
  static expected<std::unique_ptr<engine>> start(const settings& options);

  engine(const engine&) = delete;
  engine& operator=(const engine&) = delete;

  /// Fails what is pending and drops every buffer. Do not destroy it from a future's callback.
  ~engine();

  const peer_id& self() const;

  /// The back ends that work in this process, in the order in which they are tried.
  std::vector<std::string> transports() const;

  counters statistics() const;

  /// Opens a tensor to peers. It blocks while memory is registered.
  expected<buffer> expose(const view& tensor, const buffer_options& options = {});

  future<transfer_report> post(const batch& prepared, const transfer_options& options = {});

  future<transfer_report> read(std::span<const transfer_item> items,
                               const transfer_options& options = {});
  future<transfer_report> write(std::span<const transfer_item> items,
                                const transfer_options& options = {});
  future<transfer_report> read(const handle& source, const view& target,
                               const transfer_options& options = {});
  future<transfer_report> write(const handle& target, const view& source,
                                const transfer_options& options = {});

  /// For the layers above, and not part of the interface.
  engine_core& core() { return *core_; }

private:
  explicit engine(std::unique_ptr<engine_core> core);

  std::unique_ptr<engine_core> core_;
};

} // namespace shardwire
