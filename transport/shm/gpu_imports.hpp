#pragma once

#include <list>
#include <map>

#include "shardwire/transport/backend.hpp"
#include "shardwire/transport/cuda/sharing.hpp"
#include "shardwire/transport/net/control_connection.hpp"

namespace shardwire {

/// A peer's GPU memory, as far as this process has mapped it. It lives on the loop.
///
/// Freeing memory that is mapped elsewhere is undefined, so even a reader needs a grant, and gives
/// it back only when the mapping has closed. The owner may map other memory at an address
/// meanwhile, so buffers share a mapping only if their handles name the same allocations.
class gpu_imports : public std::enable_shared_from_this<gpu_imports> {
public:
  /// Gets where each piece's buffer starts.
  using ready_handler = std::function<void(const std::vector<std::byte*>&)>;

  /// `until_closed` keeps the owner from seeing a hang-up.
  gpu_imports(const backend_context& context, std::shared_ptr<control_connection> control,
              std::shared_ptr<const void> until_closed, bool is_this_process)
      : context_(context),
        control_(std::move(control)),
        until_closed_(std::move(until_closed)),
        is_this_process_(is_this_process) {}

  /// Why a piece cannot be mapped, if that is known.
  expected<void> reaches(const transfer_piece& piece) const;

  /// For a transfer that has its grants. If a buffer cannot be mapped, it is routed anew.
  void open(std::shared_ptr<transfer> work, ready_handler ready);
  void abort(transfer& work);

  /// The buffer's grant has ended. `receipt` is released when the owner may free it.
  void forget(uint64_t generation, const std::shared_ptr<const void>& receipt);

  bool receive(control_message& message);
  void close(const error& reason);

private:
  /// Every buffer that shares one reaches from its first allocation to its last, and so holds all.
  struct mapping {
    std::shared_ptr<cuda::imported> memory;
    cuda::context home = nullptr;
    uint64_t begin = 0; ///< These four are addresses in the owner.
    uint64_t first_end = 0;
    uint64_t last_begin = 0;
    uint64_t end = 0;
    std::vector<uint64_t> keys; ///< Those of the buffer that it was made for.
    std::byte* base = nullptr;
    int64_t buffers = 0;
  };

  using mapping_index = std::multimap<std::pair<cuda::context, uint64_t>, mapping>;
  using buffer_key = std::pair<uint64_t, cuda::context>;

  struct waiter {
    std::shared_ptr<transfer> work;
    ready_handler ready;
    std::vector<std::byte*> bases; ///< Null for a buffer that cannot be mapped.
    size_t looked_ahead = 0;       ///< The pieces before this have had their turn to be opened.
  };

  /// A mapping that is being made. It takes one request for every few dozen allocations.
  struct opening {
    handle buffer;
    mapping made;
    std::vector<std::shared_ptr<const void>> grants; ///< Its transfer may end first.
    bool is_asking = false;
    std::vector<cuda::exported> received;
  };

  std::optional<std::byte*> look_up(const transfer_piece& piece);
  mapping_index::iterator find_shared(const transfer_piece& piece);
  void advance();
  void open_ahead(waiter& one);
  void begin_opening(const transfer& work, const transfer_piece& piece);
  void ask_for_more(uint64_t number);
  void import_received(uint64_t number);
  void finish_opening(uint64_t number, const expected<std::byte*>& base);
  template <class T, class Next>
  void after(uint64_t number, const future<T>& step, Next next);

  backend_context context_;
  std::shared_ptr<control_connection> control_;
  std::shared_ptr<const void> until_closed_;
  bool is_this_process_;
  mapping_index mappings_;
  std::map<buffer_key, expected<mapping_index::iterator>> buffers_;
  std::list<waiter> waiting_;
  std::map<uint64_t, opening> openings_; ///< By the number that their replies have.
  uint64_t last_opening_ = 0;
};

/// The owner's side. False if the request is unreadable.
bool answer_export_request(const backend_context& context,
                           const std::shared_ptr<control_connection>& control,
                           const control_message& request);

} // namespace shardwire
