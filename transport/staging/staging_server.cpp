#include "shardwire/transport/staging/staging_server.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/cuda/work.hpp"
#include "shardwire/transport/engine/engine_core.hpp"
#include "shardwire/transport/engine/transfer.hpp"
#include "shardwire/transport/staging/chunks.hpp"
#include "shardwire/transport/staging/protocol.hpp"

namespace shardwire::staging {

namespace {

using record_list = std::vector<std::shared_ptr<const buffer_record>>;

/// One slot that a peer may read or write. It lives on the loop.
class loan final : public session, public std::enable_shared_from_this<loan> {
public:
  loan(engine_core& core, link_ptr client, loan_request asked, task forget, task evict_client)
      : client(std::move(client)),
        core_(core),
        asked_(std::move(asked)),
        forget_(std::move(forget)),
        evict_client_(std::move(evict_client)) {}

  const link_ptr client;

  future<loan_reply> begin() { return steps_.add(offer(shared_from_this())); }

  future<loan_reply> commit() {
    if (!exposed_.handle() || asked_.way != direction::write || last_copy_)
      return failed_future<loan_reply>(unreadable_message());
    last_copy_ = steps_.add(copy(shared_from_this()));
    return *last_copy_;
  }

  // It holds a buffer only while a copy is under way.
  void revoke(uint64_t) override {}

  void close() override {
    auto self = shared_from_this();
    patience_ = {};
    exposed_ = {};
    steps_.cancel(connection_lost());
    forget_();
  }

  future<void> landed() override {
    return last_copy_ ? completion_of(*last_copy_) : future<void>::of({});
  }

private:
  /// Stops at the first buffer that is refused.
  loan_reply find_buffers(record_list& found) const {
    for (const auto& [buffer, within, position] : asked_.parts) {
      auto record = core_.buffers->lend(buffer.id, buffer.generation, asked_.way);
      bool fits = record && (*record)->home != nullptr && (*record)->advertised->with(within) &&
                  position >= 0 && position % size_of(within.type) == 0 &&
                  within.bytes() <= core_.lent_slots->slot_bytes - position;
      if (!fits)
        return {record ? errc::access : record.error(), static_cast<uint32_t>(found.size())};
      found.push_back(*record);
    }
    return {};
  }

  /// `self` keeps the slot, and the frame the buffers, whatever becomes of the loan.
  future<loan_reply> copy([[maybe_unused]] std::shared_ptr<loan> self) {
    record_list records;
    if (auto verdict = find_buffers(records); verdict.refusal != errc{})
      co_return verdict;
    bool is_read = asked_.way == direction::read;
    std::vector<cuda::device_copy> copies;
    for (const auto& record : records) {
      const auto& part = asked_.parts[copies.size()];
      view tensor{record->base(), part.within};
      auto packed = chunk_part{0, part.within, {}, part.position}.on_device(memory_);
      copies.push_back(cuda::device_copy::between(record->home, is_read ? tensor : packed,
                                                  is_read ? packed : tensor));
    }
    SHARDWIRE_CO_CHECK(
        cuda::run_copies(std::move(copies), is_read ? cuda::lane::to_host : cuda::lane::from_host));
    for (uint32_t i = 0; i < records.size(); ++i)
      if (records[i]->dropped)
        co_return loan_reply{errc::stale_handle, i};
    co_return loan_reply{};
  }

  future<loan_reply> offer(std::shared_ptr<loan> self) {
    record_list records;
    if (auto verdict = find_buffers(records); verdict.refusal != errc{})
      co_return verdict;
    device_context home{std::exchange(records, {}).front()->home};
    SHARDWIRE_CO_TRY(taken, core_.lent_slots->take(client->incarnation(), home));
    memory_ = taken;
    bool is_read = asked_.way == direction::read;
    if (is_read) {
      SHARDWIRE_CO_TRY(verdict, copy(self));
      if (verdict.refusal != errc{})
        co_return verdict;
    }
    auto bytes = memory_->bytes;
    // The slot is then taken for as long as a writer might reach it.
    bytes.owner = std::const_pointer_cast<slot_memory>(memory_);
    SHARDWIRE_CO_TRY(pins, core_.pin_all({bytes}));
    auto rights = is_read ? access_rights::read_only : access_rights::read_write;
    SHARDWIRE_CO_TRY(opened, core_.expose(bytes, {rights}, pins.front()));
    exposed_ = opened;
    watch();
    co_return loan_reply{{}, 0, opened.handle().to_bytes()};
  }

  /// A client that has frozen loses its slots, and its places in the queue, once others need one.
  void watch() {
    patience_ = {*core_.loop, core_.options.frozen_after, [this] {
                   core_.lent_slots->is_starving_someone() ? task{evict_client_}() : watch();
                 }};
  }

  engine_core& core_;
  loan_request asked_;
  task forget_;
  task evict_client_;
  staging_slot memory_;
  buffer exposed_;
  timer patience_;
  task_group steps_;
  std::optional<future<loan_reply>> last_copy_;
};

/// Every loan of an engine, by number.
struct loan_table : std::enable_shared_from_this<loan_table> {
  explicit loan_table(engine_core& owner) : core(owner) {}

  bool receive(const link_ptr& from, uint64_t id, const request& asked) {
    if (std::holds_alternative<ask_slot_size>(asked)) {
      from->reply(topic::staging, id, encode(core.lent_slots->slot_bytes));
    } else if (const auto* wanted = std::get_if<loan_request>(&asked)) {
      if (wanted->way > direction::write || wanted->parts.empty() || open.contains(wanted->number))
        return false;
      auto made = open[wanted->number] = std::make_shared<loan>(
          core, from, *wanted,
          [self = shared_from_this(), number = wanted->number] { self->open.erase(number); },
          [self = shared_from_this(), from] { self->lose(from); });
      core.sessions.add(wanted->number, made);
      auto offered = made->begin();
      answer(made, id, offered);
      offered.on_done([made](const expected<loan_reply>& reply) {
        if (!reply || reply->refusal != errc{})
          made->close();
      });
    } else if (const auto* filled = std::get_if<loan_commit>(&asked)) {
      if (auto found = open.find(filled->number); found != open.end())
        answer(found->second, id, found->second->commit());
      else
        from->reply(topic::staging, id, unexpected{connection_lost()});
    } else if (auto found = open.find(std::get<loan_end>(asked).number); found != open.end()) {
      found->second->close();
    }
    return true;
  }

  static void answer(std::shared_ptr<loan> one, uint64_t id, const future<loan_reply>& step) {
    step.on_done([one = std::move(one), id](const expected<loan_reply>& reply) {
      one->client->reply(topic::staging, id, reply.map(encode<loan_reply>));
    });
  }

  void lose(const link_ptr& client) const {
    for (const auto& [number, one] : std::map{open})
      if (one->client == client)
        one->close();
  }

  engine_core& core;
  std::map<uint64_t, std::shared_ptr<loan>> open;
};

} // namespace

void serve_loans(engine_core& core) {
  auto loans = std::make_shared<loan_table>(core);
  auto receive = [loans](const link_ptr& from, uint64_t id, const std::string& bytes) {
    auto asked = decode_variant<request>(bytes);
    return asked && loans->receive(from, id, *asked);
  };
  core.links->serve(topic::staging, {receive, [loans](const link_ptr& client, const error&) {
                                       loans->lose(client);
                                     }});
}

} // namespace shardwire::staging
