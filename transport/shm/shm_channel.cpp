#include "shardwire/transport/shm/shm_channel.hpp"

#include <set>

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/copy.hpp"
#include "shardwire/transport/buffers/write_grants.hpp"
#include "shardwire/transport/device/parallel_copy.hpp"
#include "shardwire/transport/shm/gpu_imports.hpp"
#include "shardwire/transport/shm/peer_memory.hpp"

namespace shardwire {
namespace {

/// Where one piece's buffer is.
struct location {
  std::byte* mapped = nullptr; ///< Null for ordinary memory.
  uint64_t address = 0;        ///< Of ordinary memory, in the owner.
  uint64_t* guard = nullptr;
  uint64_t generation = 0;
  plain_copy plain; ///< Set for a read of mapped bytes that are contiguous on both sides.

  bool is_live() const { return std::atomic_ref{*guard}.load() == generation; }
};

/// Where all the pieces of a transfer are, for as long as these segments stay mapped.
struct locations : std::vector<location> {
  std::vector<std::pair<uint64_t, std::weak_ptr<segment_mapping>>> segments;
};

const buffer_route& route_of(const buffer_descriptor& buffer) {
  return *buffer.route(shm_name);
}

expected<void> check_generations(const transfer& work, const locations& places) {
  for (size_t i = 0; i < places.size(); ++i)
    if (!places[i].is_live())
      return stale(work.pieces[i]->buffer());
  return {};
}

bool is_on_gpu(const transfer& work) {
  return work.pieces.front()->buffer().is_on_gpu();
}

/// Carries this engine's transfers to one owner. It lives on the loop.
class shm_channel final : public channel, public std::enable_shared_from_this<shm_channel> {
public:
  shm_channel(const backend_context& context, connection dialled,
              std::shared_ptr<peer_process> process)
      : context_(context),
        owner_(dialled.peer),
        control_(std::make_shared<control_connection>(context.loop, std::move(dialled.socket))),
        grants_(control_),
        process_(std::move(process)),
        memory_(std::make_shared<peer_memory>(process_)),
        imports_(std::make_shared<gpu_imports>(context, control_, process_,
                                               process_->is_this_process())) {
    grants_.on_release = [this](uint64_t generation, const auto& receipt) {
      imports_->forget(generation, receipt);
    };
  }

  void open(callback<std::shared_ptr<channel>> done) {
    opened_ = std::move(done);
    auto self = shared_from_this();
    control_->start([self](control_message& message) { return self->receive(message); },
                    [self](const error& reason) { self->close(reason); });
    opening_ = timer{context_.loop, context_.options.connect_timeout, [self] {
                       self->close(detail::timed_out(self->context_.options.connect_timeout));
                     }};
    if (auto signal = process_->exit_signal()) {
      exit_ = watched_fd{context_.loop, std::move(signal)};
      exit_.when_readable([self] { self->close(connection_lost()); });
    }
  }

  locality where() const override {
    if (process_->is_this_process())
      return copied_by_threads(context_, reach::same_process, shm_name,
                               "it is another runtime of this process");
    return copied_by_threads(context_, reach::direct, shm_name,
                             "its shareable memory was mapped, " +
                                 (ordinary_memory_ ? "and its ordinary memory read"
                                                   : "but " + ordinary_memory_.error().cause));
  }

  expected<void> reaches(const buffer_route& route) const override {
    if (route.extents.empty() || data_segment_of(route) != ordinary_memory_key)
      return {};
    return ordinary_memory_;
  }

  expected<void> reaches_gpu(const transfer_piece& piece, const buffer_route&) const override {
    return imports_->reaches(piece);
  }

  void start(std::shared_ptr<transfer> work) override {
    if (work->way == direction::read && !is_on_gpu(*work))
      return map_then_copy(work);
    if (is_on_gpu(*work)) {
      auto goodbye = process_->open_goodbye_socket();
      if (!goodbye)
        return work->end(unexpected{goodbye.error()});
      if (*goodbye)
        control_->send(control_type::goodbye_socket, {}, std::move(*goodbye));
    }
    grants_.acquire(work, shared_from_this(), [this, work] { map_then_copy(work); });
  }

  std::shared_ptr<shortcut> make_shortcut() override { return memory_; }

  void abort(transfer& work) override {
    // Threads that are copying see `abandoned` by themselves.
    grants_.abort(work);
    imports_->abort(work);
    if (std::erase_if(waiting_, [&](const auto& one) { return one.get() == &work; }) > 0)
      work.end(aborted());
  }

  void close(const error& reason) override {
    auto self = shared_from_this();
    control_->close();
    exit_.close();
    opening_ = {};
    memory_->clear();
    if (opened_)
      std::exchange(opened_, {})(unexpected{reason});
    if (on_closed)
      std::exchange(on_closed, {})(0);
    grants_.close(reason);
    imports_->close(reason);
    for (const auto& work : std::exchange(waiting_, {}))
      work->end(unexpected{reason}, next_step::retry);
  }

private:
  bool receive(control_message& message) {
    uint64_t value = 0;
    bool exists = false;
    switch (message.type) {
      case control_type::hello: return opened_ && prove_access(message);
      case control_type::liveness_page:
        if (opened_)
          process_->watch_liveness_page(message.file);
        return static_cast<bool>(opened_);
      case control_type::segment_reply:
        if (!decode(message.payload, value, exists))
          return false;
        add_segment(value,
                    exists ? segment_mapping::of(message.file) : fail(errc::stale_handle, ""));
        return true;
      case control_type::segment_gone:
        if (!decode(message.payload, value))
          return false;
        memory_->remove(value);
        return true;
      case control_type::export_reply: return imports_->receive(message);
      default: return grants_.receive(message);
    }
  }

  bool prove_access(const control_message& hello) {
    uint64_t ordinary_word = 0;
    extent word;
    if (!decode(hello.payload, ordinary_word, word) || word.base % sizeof owner_ != 0)
      return false;
    auto mapped = segment_mapping::of(hello.file);
    auto* found = mapped ? (*mapped)->locate(word.base, sizeof owner_, direction::read) : nullptr;
    if (found == nullptr || *reinterpret_cast<const uint64_t*>(found) != owner_) {
      close(
          {errc::unavailable, mapped ? "its memory maps to something else" : mapped.error().cause});
      return true;
    }
    memory_->add(segment_of(word), *mapped);
    ordinary_memory_ = process_->probe(ordinary_word, owner_);
    memory_->reaches_ordinary_memory = ordinary_memory_.has_value();
    opening_ = {};
    std::exchange(opened_, {})(shared_from_this());
    return true;
  }

  void add_segment(uint64_t id, const expected<std::shared_ptr<segment_mapping>>& mapped) {
    requested_.erase(id);
    if (mapped)
      memory_->add(id, *mapped);
    for (const auto& work : std::exchange(waiting_, {})) {
      const auto* buffer = mapped ? nullptr : buffer_in(*work, id);
      if (buffer == nullptr)
        map_then_copy(work);
      else if (mapped.error().code == errc::stale_handle)
        work->end(stale(*buffer));
      else
        work->end(unexpected{mapped.error()});
    }
  }

  static const buffer_descriptor* buffer_in(const transfer& work, uint64_t segment) {
    for (const auto* piece : work.pieces)
      if (const auto& route = route_of(piece->buffer());
          data_segment_of(route) == segment || segment_of(route.guard) == segment)
        return &piece->buffer();
    return nullptr;
  }

  bool is_mapped_or_request(uint64_t segment) {
    if (memory_->find(segment))
      return true;
    if (requested_.insert(segment).second)
      control_->send(control_type::segment_request, encode(segment));
    return false;
  }

  void map_then_copy(const std::shared_ptr<transfer>& work) {
    auto places =
        work->memo != nullptr ? std::static_pointer_cast<locations>(*work->memo) : nullptr;
    if (!places || !hold(*work, *places)) {
      if (!are_mapped_or_request(*work))
        return waiting_.push_back(work);
      auto found = locate(*work);
      if (!found)
        return work->end(unexpected{found.error()});
      places = std::make_shared<locations>(std::move(*found));
      hold(*work, *places);
      if (work->memo != nullptr)
        *work->memo = places;
    }
    if (auto live = check_generations(*work, *places); !live)
      return work->end(live);
    copy(work, places);
  }

  bool are_mapped_or_request(const transfer& work) {
    bool ready = true;
    for (const auto* piece : work.pieces) {
      const auto& route = route_of(piece->buffer());
      ready &= is_mapped_or_request(segment_of(route.guard));
      if (auto segment = data_segment_of(route); segment != ordinary_memory_key)
        ready &= is_mapped_or_request(segment);
    }
    return ready;
  }

  /// False if one of the segments is no longer mapped as it was.
  bool hold(transfer& work, const locations& places) {
    return std::ranges::all_of(places.segments, [&](const auto& one) {
      const auto& mapped = memory_->find(one.first);
      work.held.push_back(mapped);
      return mapped && mapped == one.second.lock();
    });
  }

  expected<locations> locate(const transfer& work) const {
    locations places;
    places.reserve(work.pieces.size());
    std::set<uint64_t> used;
    auto find = [&](uint64_t segment, uint64_t offset, uint64_t length, direction way) {
      const auto& mapped = memory_->find(segment);
      if (used.insert(segment).second)
        places.segments.emplace_back(segment, mapped);
      return mapped->locate(offset, length, way);
    };
    for (const auto* piece : work.pieces) {
      const auto& buffer = piece->buffer();
      const auto& route = route_of(buffer);
      auto& where = places.emplace_back();
      where.guard = reinterpret_cast<uint64_t*>(
          find(segment_of(route.guard), route.guard.base, sizeof(uint64_t), direction::read));
      where.generation = buffer.generation;
      where.address = route.extents.empty() ? 0 : route.extents.front().base;
      auto segment = data_segment_of(route);
      if (segment != ordinary_memory_key)
        where.mapped = find(segment, where.address, buffer.size, work.way);
      if (where.guard == nullptr || (segment != ordinary_memory_key && where.mapped == nullptr))
        return refused(errc::access, buffer);
      if (where.mapped != nullptr && work.way == direction::read && !piece->is_cast() &&
          piece->pattern.loops.empty())
        where.plain = {where.mapped + piece->remote_offset, piece->local.data()};
    }
    return places;
  }

  void copy(const std::shared_ptr<transfer>& work, const std::shared_ptr<const locations>& places) {
    auto copier = [work, places,
                   process = process_](std::span<const piece_range> parts) -> expected<void> {
      std::vector<peer_process::stretch> ordinary;
      std::vector<plain_copy> plain;
      for (const auto& one : parts) {
        const auto& where = (*places)[one.piece];
        const auto* piece = work->pieces[one.piece];
        if (!where.is_live())
          return stale(piece->buffer());
        if (auto [begin, end] = one.range; where.plain.source != nullptr) {
          plain.push_back({where.plain.source + begin, where.plain.target + begin, end - begin});
        } else if (where.mapped == nullptr) {
          ordinary.push_back({piece, where.address, one.range});
        } else {
          if (const auto* next = &one + 1; next != parts.data() + parts.size())
            prefetch_mapped(*work, *next, (*places)[next->piece].mapped);
          SHARDWIRE_CHECK(copy_mapped(*work, one, where.mapped));
        }
      }
      copy_each(plain, stores_for(work->size));
      return process->copy(work->way, ordinary);
    };
    auto finish = [self = shared_from_this(), work, places](const expected<void>& copied) {
      auto live = check_generations(*work, *places);
      // A dead owner's words keep their values, so they alone prove nothing.
      if (live && !self->process_->alive()) {
        self->close(connection_lost());
        return work->end(unexpected{connection_lost()}, next_step::retry);
      }
      work->end(live ? copied : live);
    };
    if (!is_on_gpu(*work))
      return copy_in_parallel(context_, work, copier, finish);
    // One piece in turn, since all of them for each batch would cost their number squared.
    auto check_one = [&same = *work, places, turn = size_t{0}]() mutable -> expected<void> {
      auto index = turn++ % places->size();
      return (*places)[index].is_live() ? expected<void>{} : stale(same.pieces[index]->buffer());
    };
    imports_->open(work, [this, work, check_one, finish](const auto& buffers) {
      copy_on_gpu(context_, work, buffers, check_one, finish);
    });
  }

  backend_context context_;
  uint64_t owner_;
  std::shared_ptr<control_connection> control_;
  grant_holder grants_;
  std::shared_ptr<peer_process> process_;
  std::shared_ptr<peer_memory> memory_;
  std::shared_ptr<gpu_imports> imports_;
  watched_fd exit_;
  callback<std::shared_ptr<channel>> opened_;
  timer opening_;
  expected<void> ordinary_memory_;
  std::set<uint64_t> requested_;
  std::vector<std::shared_ptr<transfer>> waiting_;
};

} // namespace

void open_shm_channel(const backend_context& context, connection dialled,
                      callback<std::shared_ptr<channel>> done) {
  auto process = peer_process::behind(dialled.socket.get());
  if (!process)
    return done(unexpected{process.error()});
  std::make_shared<shm_channel>(context, std::move(dialled), *process)->open(std::move(done));
}

} // namespace shardwire
