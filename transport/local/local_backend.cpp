// Transfers whose buffer belongs to this very engine.

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/buffer_table.hpp"
#include "shardwire/transport/device/parallel_copy.hpp"

namespace shardwire {
namespace {

/// Copies between tensors of one engine. It lives on the loop.
class local_channel final : public channel {
public:
  explicit local_channel(const backend_context& context) : context_(context) {}

  locality where() const override {
    return copied_by_threads(context_, reach::same_process, "local", "it is this runtime");
  }

  expected<void> reaches(const buffer_route&) const override { return {}; }

  expected<void> reaches_gpu(const transfer_piece& piece, const buffer_route&) const override {
    auto record =
        context_.buffers.lend(piece.buffer().id, piece.buffer().generation, direction::read);
    if (record && (*record)->home != piece.home)
      return fail(errc::unavailable, "the two tensors are not in one CUDA context");
    return {};
  }

  void start(std::shared_ptr<transfer> work) override {
    std::vector<const buffer_record*> records;
    for (const auto* piece : work->pieces) {
      const auto& buffer = piece->buffer();
      auto record = context_.buffers.lend(buffer.id, buffer.generation, work->way);
      if (!record || (*record)->size() != buffer.size ||
          ((*record)->home != nullptr) != buffer.is_on_gpu())
        return work->end(refused(record ? errc::access : record.error(), buffer));
      records.push_back(record->get());
      work->held.push_back(*record);
    }
    auto finish = [work, records](expected<void> outcome) {
      for (size_t i = 0; outcome && i < records.size(); ++i)
        if (records[i]->dropped)
          outcome = stale(work->pieces[i]->buffer());
      work->end(outcome);
    };
    if (records.front()->home != nullptr) {
      std::vector<std::byte*> bases(records.size());
      std::transform(records.begin(), records.end(), bases.begin(),
                     std::mem_fn(&buffer_record::base));
      return copy_on_gpu(
          context_, work, bases, [] { return expected<void>{}; }, finish);
    }
    auto copier = [work, records](std::span<const piece_range> parts) -> expected<void> {
      for (const auto& one : parts)
        SHARDWIRE_CHECK(copy_mapped(*work, one, records[one.piece]->base()));
      return {};
    };
    copy_in_parallel(context_, work, copier, finish);
  }

  // The copying threads see `abandoned` by themselves.
  void abort(transfer&) override {}

  void close(const error&) override {
    if (on_closed)
      std::exchange(on_closed, {})(0);
  }

private:
  backend_context context_;
};

/// The back end for an engine's own buffers. It lives on the loop.
class local_backend final : public backend {
public:
  explicit local_backend(const backend_context& context) : context_(context) {}

  std::string_view name() const override { return "local"; }
  std::string_view gpu_route() const override { return "copy"; }
  bool needs_local_registration() const override { return false; }

  expected<std::unique_ptr<registration>> register_memory(const memory_range& range) override {
    return plain_registration(range);
  }

  void connect(const peer_id& peer, callback<std::shared_ptr<channel>> done) override {
    if (peer.incarnation != context_.door.self().incarnation)
      return done(fail(errc::unavailable, "it is another process"));
    done(std::make_shared<local_channel>(context_));
  }

  std::shared_ptr<session> serve(connection) override { return nullptr; }

private:
  backend_context context_;
};

} // namespace

expected<std::shared_ptr<backend>> make_local_backend(const backend_context& context) {
  return std::make_shared<local_backend>(context);
}

} // namespace shardwire
