#include "shardwire/transport/staging/lending.hpp"

#include "shardwire/transport/cuda/work.hpp"
#include "shardwire/transport/engine_core.hpp"
#include "shardwire/transport/staging/chunks.hpp"
#include "shardwire/transport/staging/loan_protocol.hpp"

namespace shardwire::staging {
namespace {

using record_list = std::vector<std::shared_ptr<const buffer_record>>;

struct loan {
  loan_request asked;
  std::optional<future<slot>> awaited;
  slot memory;
  buffer exposed;
  timer patience;
};

class lending_session final : public session, public std::enable_shared_from_this<lending_session> {
public:
  lending_session(engine_core& core, connection accepted)
      : core_(core),
        peer_(accepted.peer),
        control_(std::make_shared<control_connection>(*core.loop, std::move(accepted.socket))) {}

  void start() {
    auto self = shared_from_this();
    control_->start([self](control_message& message) { return self->receive(message); },
                    [self](const error&) { self->close(); });
    control_->send(control_type::hello, encode(core_.lent_slots->slot_bytes));
  }

  // It holds a buffer only while a copy is under way.
  void revoke(uint64_t) override {}

  void close() override {
    auto self = shared_from_this();
    control_->close();
    while (!loans_.empty())
      end(loans_.begin()->first);
  }

  future<void> landed() override {
    return copies_ == 0 ? future<void>::of({}) : awaiting_copies_.emplace_back().get_future();
  }

private:
  bool receive(const control_message& message) {
    if (loan_request asked; message.type == control_type::loan_request) {
      if (!decode(message.payload, asked) || asked.way > direction::write || asked.parts.empty() ||
          loans_.contains(asked.number))
        return false;
      begin(std::move(asked));
      return true;
    }
    uint64_t number = 0;
    if (!decode(message.payload, number))
      return false;
    if (message.type == control_type::loan_end) {
      end(number);
      return true;
    }
    auto found = loans_.find(number);
    if (message.type != control_type::loan_commit || found == loans_.end() ||
        !found->second.exposed.handle() || found->second.asked.way != direction::write)
      return false;
    copy(found->second, [this](loan& same) { answer({same.asked.number}); });
    return true;
  }

  /// `next` runs on the loop, if the loan is still there and the step has succeeded.
  template <class T, class Next>
  void after(const loan& one, const future<T>& step, const Next& next) {
    step.on_done([self = shared_from_this(), loop = core_.loop, number = one.asked.number,
                  next](const expected<T>& result) {
      loop->post([self, number, next, result] {
        if (auto found = self->loans_.find(number); found != self->loans_.end())
          result ? next(found->second, result) : self->answer({number, result.error()});
      });
    });
  }

  void answer(const loan_reply& reply) {
    control_->send(control_type::loan_reply, encode(reply));
    if (reply.slot_handle.empty())
      end(reply.number);
  }

  void end(uint64_t number) {
    if (auto ended = loans_.extract(number); ended && ended.mapped().awaited)
      ended.mapped().awaited->cancel();
  }

  bool fits(const loan_part& part, const buffer_record& record) const {
    auto type = part.within.type;
    return record.home != nullptr && record.advertised->with(part.within) && part.position >= 0 &&
           part.position % size_of(type) == 0 &&
           part.within.bytes() <= core_.lent_slots->slot_bytes - part.position;
  }

  /// Empty if it has refused the loan.
  record_list find_buffers(const loan& one) {
    record_list records;
    for (const auto& part : one.asked.parts) {
      auto record = core_.buffers->lend(part.buffer.id, part.buffer.generation, one.asked.way);
      if (!record || !fits(part, **record)) {
        refuse(one, record ? errc::access : record.error(), records.size());
        return {};
      }
      records.push_back(*record);
    }
    return records;
  }

  void refuse(const loan& one, errc verdict, size_t part) {
    answer({one.asked.number, refused(verdict, {}).value(), static_cast<uint32_t>(part)});
  }

  void begin(loan_request asked) {
    auto& one = loans_[asked.number];
    one.asked = std::move(asked);
    auto records = find_buffers(one);
    if (records.empty())
      return;
    one.awaited = core_.lent_slots->take(peer_, records.front()->home);
    after(one, *one.awaited, [this](loan& same, const expected<slot>& taken) {
      same.awaited.reset();
      same.memory = *taken;
      if (same.asked.way == direction::read)
        copy(same, [this](loan& filled) { offer(filled); });
      else
        offer(same);
    });
  }

  void copy(loan& one, const std::function<void(loan&)>& next) {
    auto records = std::make_shared<record_list>(find_buffers(one));
    if (records->empty())
      return;
    bool is_read = one.asked.way == direction::read;
    std::vector<cuda::device_copy> copies;
    for (const auto& record : *records) {
      const auto& part = one.asked.parts[copies.size()];
      view tensor{record->base(), part.within};
      auto packed = chunk_part{0, part.within, {}, part.position}.on_device(one.memory);
      copies.push_back(cuda::device_copy::between(record->home, is_read ? tensor : packed,
                                                  is_read ? packed : tensor));
    }
    auto copied =
        cuda::run_copies(std::move(copies), is_read ? cuda::lane::to_host : cuda::lane::from_host);
    ++copies_;
    // Both ends of the copy stay, whatever becomes of the loan.
    copied.on_done(
        [self = shared_from_this(), loop = core_.loop, records, memory = one.memory](const auto&) {
          loop->post([self, records] {
            if (--self->copies_ == 0)
              for (const auto& waiter : std::exchange(self->awaiting_copies_, {}))
                waiter.set({});
          });
        });
    after(one, copied, [this, records, next](loan& same, const auto&) {
      for (size_t i = 0; i < records->size(); ++i)
        if ((*records)[i]->dropped)
          return refuse(same, errc::stale_handle, i);
      next(same);
    });
  }

  void offer(loan& one) {
    auto bytes = one.memory->host;
    // The slot is then taken for as long as a writer might reach it.
    bytes.owner = std::const_pointer_cast<cuda::pinned_memory>(one.memory);
    auto known = core_.segments->find(bytes);
    auto pinned = known ? future<pin_list>::of(pin_list{known}) : core_.registrar({bytes});
    after(one, pinned, [this, bytes](loan& same, const expected<pin_list>& pins) {
      auto rights =
          same.asked.way == direction::read ? access_rights::read_only : access_rights::read_write;
      auto opened = core_.expose(bytes, {rights}, pins->front());
      if (!opened)
        return answer({same.asked.number, opened.error()});
      same.exposed = *opened;
      watch(same);
      answer({same.asked.number, std::nullopt, 0, opened->handle().to_bytes()});
    });
  }

  /// A borrower that has frozen loses its slots once others need them.
  void watch(loan& one) {
    one.patience = {*core_.loop, core_.options.frozen_after, [this, &one] {
                      core_.lent_slots->is_starving_someone() ? close() : watch(one);
                    }};
  }

  engine_core& core_;
  uint64_t peer_;
  std::shared_ptr<control_connection> control_;
  std::map<uint64_t, loan> loans_;
  int64_t copies_ = 0;
  std::vector<promise<void>> awaiting_copies_;
};

} // namespace

std::shared_ptr<session> serve_loans(engine_core& core, connection accepted) {
  auto made = std::make_shared<lending_session>(core, std::move(accepted));
  made->start();
  return made;
}

} // namespace shardwire::staging
