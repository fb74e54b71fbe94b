#include "shardwire/runtime/calls/attachments.hpp"

#include <numeric>

#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/net/sockets/sockets.hpp"
#include "shardwire/runtime/calls/gather.hpp"
#include "shardwire/runtime/keeper/protocol.hpp"
#include "shardwire/runtime/mesh/json_values.hpp"
#include "shardwire/transport/device/block_pool.hpp"
#include "shardwire/transport/device/device_context.hpp"
#include "shardwire/transport/shm/huge_pages.hpp"
#include "shardwire/transport/shm/shareable.hpp"

namespace shardwire {
namespace {

const std::string key = "$attachment";
const std::string pickup_service = "$attachments";

/// A row-major tensor in one of an attachment's blocks, of which there is one for each device.
struct piece {
  size_t block = 0;
  int64_t position = 0;
  int gpu = -1;
  std::string type;
  dims shape;
};

struct label {
  std::vector<handle> blocks;
  std::vector<piece> pieces;
  dims sizes; ///< Of the blocks.
  int64_t id = 0;
  uint64_t pickup = 0;
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(piece, block, position, gpu, type, shape)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(label, blocks, pieces, sizes, id, pickup)

constexpr byte_range pooled_on_host{huge_page, 256 << 20};

expected<view> allocate_block(int gpu, int64_t bytes) {
  return gpu < 0 ? allocate_shareable(dtype::u8, {bytes})
                 : allocate_on_gpu(gpu, dtype::u8, {bytes});
}

expected<view> allocate_host_landing(int, int64_t bytes) {
  auto memory = bytes >= pooled_on_host.begin ? map_new_huge_pages(bytes) : nullptr;
  return memory ? view::dense(memory.get(), dtype::u8, {bytes}, memory)
                : view::allocate(dtype::u8, {bytes});
}

/// Room for each piece. Small ones on a GPU share one allocation, since each takes long to make and
/// its free waits for the whole GPU. A large one has its own, so that no other keeps it alive.
expected<std::vector<view>> allocate_landings(block_pool& on_host, const std::vector<piece>& pieces,
                                              int own_gpu) {
  constexpr int64_t small_bytes = 1 << 20;
  constexpr int64_t alignment = 3 * 256; // As `cudaMalloc`'s, and for elements of three bytes.
  std::vector<view> made(pieces.size());
  std::map<int, int64_t> shared_bytes;
  std::map<int, std::vector<std::pair<size_t, int64_t>>> sharers; // With their positions.
  std::optional<int> gpus;
  for (size_t i = 0; i < pieces.size(); ++i) {
    const auto& sent = pieces[i];
    SHARDWIRE_TRY(type, parse_dtype(sent.type));
    SHARDWIRE_TRY(bytes, byte_count(type, sent.shape));
    auto gpu = own_gpu >= 0 ? own_gpu : sent.gpu;
    if (sent.gpu >= 0 && !gpus)
      gpus = gpu_count().value_or(0);
    bool is_on_gpu = sent.gpu >= 0 && gpu < *gpus;
    if (is_on_gpu && bytes < small_bytes) {
      made[i].geometry = geometry::dense(type, sent.shape);
      sharers[gpu].emplace_back(i, shared_bytes[gpu]);
      shared_bytes[gpu] += (bytes + alignment - 1) / alignment * alignment;
      continue;
    }
    SHARDWIRE_TRY(own, is_on_gpu ? allocate_block(gpu, bytes) : on_host.take(-1, bytes));
    made[i] = own.with(geometry::dense(type, sent.shape));
  }
  for (const auto& [gpu, places] : sharers) {
    SHARDWIRE_TRY(block, allocate_on_gpu(gpu, dtype::u8, {shared_bytes[gpu]}));
    for (auto [i, position] : places)
      made[i] = dense_at(block, position, made[i].geometry.type, pieces[i].shape);
  }
  return made;
}

/// One rank's questions to its keeper about one attachment, whose blocks count as one run of bytes.
struct cached_attachment {
  future<json> ask(std::string_view verb, int64_t position = 0, int64_t length = 0,
                   const json& bytes = {}) const {
    return calls.ask(cache.keeper, arguments_service,
                     fmt::format("{} {} {} {} {}", verb, id, cache.rank, position, length), bytes);
  }

  rpc_endpoint& calls;
  const attachment_cache& cache;
  int64_t id = 0;
};

/// Goes on from the `kept` bytes that the keeper has, to which the host's other ranks add too.
expected<void> copy_to_keeper(const runtime_ref& wire, const label& contents,
                              const cached_attachment& cached, int64_t kept, int64_t chunk_size) {
  SHARDWIRE_TRY(chunk, view::allocate(dtype::u8, {chunk_size}));
  int64_t start = 0;
  for (size_t block = 0; block < contents.blocks.size(); start += contents.sizes[block++])
    while (kept < start + contents.sizes[block]) {
      auto length = std::min(chunk_size, start + contents.sizes[block] - kept);
      SHARDWIRE_TRY(remote, contents.blocks[block].block({kept - start}, {length}));
      SHARDWIRE_CHECK(wire.read(remote, chunk.with(geometry::dense(dtype::u8, {length})),
                                {.stream = gpu_stream::none()})
                          .get());
      const auto* first = chunk.data<uint8_t>();
      SHARDWIRE_TRY(said,
                    cached.ask("put", kept, length, json::binary({first, first + length})).get());
      kept = said.get<int64_t>();
    }
  return {};
}

expected<std::vector<view>> copy_from_keeper(const runtime_ref& wire, const label& contents,
                                             const cached_attachment& cached, block_pool& on_host,
                                             int gpu) {
  std::vector<view> blocks;
  int64_t start = 0;
  for (auto size : contents.sizes) {
    SHARDWIRE_TRY(block, view::allocate(dtype::u8, {size}));
    for (int64_t filled = 0; filled < size;) {
      SHARDWIRE_TRY(said, cached.ask("get", start + filled).get());
      const auto& bytes = said.get_binary();
      if (bytes.empty() || std::ssize(bytes) > size - filled)
        return fail(errc::protocol,
                    "the keeper's copy of its arguments is damaged; spawn it again");
      std::copy(bytes.begin(), bytes.end(), block.data<uint8_t>() + filled);
      filled += std::ssize(bytes);
    }
    blocks.push_back(std::move(block));
    start += size;
  }
  SHARDWIRE_TRY(tensors, allocate_landings(on_host, contents.pieces, gpu));
  for (size_t i = 0; const auto& one : contents.pieces) {
    const auto& landing = tensors[i++];
    auto source = dense_at(blocks.at(one.block), one.position, landing.geometry.type, one.shape);
    SHARDWIRE_CHECK(wire.convert(source, landing, gpu_stream::none()).get());
  }
  return tensors;
}

} // namespace

int64_t attachment_id(const json& value) {
  json id = value.contains(key) ? member(value[key], "id") : json{};
  return id.is_number_integer() ? id.get<int64_t>() : 0;
}

int64_t attachment_bytes(const json& value) {
  auto sizes =
      value.contains(key) ? value_as<dims>(member(value[key], "sizes")).value_or(dims{}) : dims{};
  return std::reduce(sizes.begin(), sizes.end());
}

void attachment::attach_to(json& value) const {
  if (!label.is_null())
    value[key] = label;
}

attachment_service::attachment_service(runtime_ref wire, const mesh_host& host,
                                       bool may_listen_widely)
    : wire_(std::move(wire)),
      calls_(host.calls),
      options_(host.options),
      may_listen_widely_(may_listen_widely),
      gpu_blocks_(std::make_shared<block_pool>(allocate_block, byte_range{0, 16 << 20}, 64 << 20)),
      host_blocks_(
          std::make_shared<block_pool>(allocate_block, pooled_on_host, pooled_on_host.end)),
      landings_(std::make_shared<block_pool>(allocate_host_landing, pooled_on_host,
                                             pooled_on_host.end)) {}

void attachment_service::rest_later() {
  calls_->loop().post([self = shared_from_this()] {
    if (!self->is_closed_)
      self->rest_ = {self->calls_->loop(), std::chrono::seconds{2}, [&own = *self] {
                       own.host_blocks_->rest();
                       own.landings_->rest();
                     }};
  });
}

expected<std::shared_ptr<attachment_service>> attachment_service::open(const runtime_ref& wire,
                                                                       bool may_listen_widely) {
  SHARDWIRE_TRY(host, wire.meshes());
  std::shared_ptr<attachment_service> made{new attachment_service{wire, *host, may_listen_widely}};
  SHARDWIRE_CHECK(host->keep(made));
  host->calls->loop().post([made] {
    made->calls_->serve(pickup_service, [made](const rpc_endpoint::call& asked) {
      // Posted, so that it cannot overtake the task of `hold_for_pickup`.
      made->calls_->loop().post(
          [made, id = asked.arguments().get<uint64_t>()] { made->held_.erase(id); });
      asked.reply(json{});
    });
    made->calls_->on_loss([made](uint64_t caller) {
      std::erase_if(made->held_,
                    [&](const auto& entry) { return entry.second.receiver == caller; });
    });
  });
  return made;
}

expected<buffer> attachment_service::expose(const view& block, bool is_for_other_hosts) {
  const buffer_options how{.name = "a message", .stream = gpu_stream::none()};
  const auto& own = calls_->self().endpoints;
  if (!is_for_other_hosts || !may_listen_widely_ ||
      !std::all_of(own.begin(), own.end(), std::mem_fn(&endpoint::is_loopback)))
    return wire_.expose(block, how).get();
  std::lock_guard lock{outward_mutex_};
  SHARDWIRE_CHECK(wire_.status());
  if (!outward_) {
    auto wide = options_;
    wide.listen = any_address();
    SHARDWIRE_TRY(started, engine::start(wide));
    outward_ = std::move(started);
  }
  return outward_->expose(block, how);
}

expected<attachment> attachment_service::pack(
    const std::vector<std::pair<view, gpu_stream>>& tensors, bool is_for_other_hosts) {
  label contents;
  std::vector<int> gpus;
  auto& sizes = contents.sizes;
  contents.id = static_cast<int64_t>(random_id() >> 1 | 1);
  for (const auto& [tensor, stream] : tensors) {
    int gpu = tensor.device == device{} ? -1 : tensor.device.index;
    size_t block = std::find(gpus.begin(), gpus.end(), gpu) - gpus.begin();
    if (block == gpus.size()) {
      gpus.push_back(gpu);
      sizes.push_back(0);
    }
    const auto& layout = tensor.geometry;
    contents.pieces.push_back(
        {block, sizes[block], gpu, std::string{to_string(layout.type)}, layout.shape});
    sizes[block] += aligned_for_any_dtype(layout.bytes());
  }
  std::vector<view> blocks;
  for (size_t i = 0; i < gpus.size(); ++i) {
    SHARDWIRE_TRY(block, (gpus[i] < 0 ? host_blocks_ : gpu_blocks_)->take(gpus[i], sizes[i]));
    blocks.push_back(std::move(block));
  }
  rest_later();
  std::vector<future<void>> copies;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto& [tensor, stream] = tensors[i];
    const auto& place = contents.pieces[i];
    auto copy = dense_at(blocks[place.block], place.position, tensor.geometry.type, place.shape);
    copies.push_back(wire_.convert(tensor, copy, stream));
  }
  expected<void> copied;
  for (const auto& one : copies) // All of them, so that the caller's memory is quiet.
    if (auto outcome = one.get(); !outcome)
      copied = outcome;
  SHARDWIRE_CHECK(copied);
  attachment made;
  for (const auto& block : blocks) {
    SHARDWIRE_TRY(open, expose(block, is_for_other_hosts));
    contents.blocks.push_back(made.blocks.emplace_back(std::move(open)).handle());
  }
  made.label = contents;
  return made;
}

attachment attachment_service::hold_for_pickup(const attachment& packed, uint64_t receiver) {
  auto id = random_id();
  calls_->loop().post([self = shared_from_this(), packed, receiver, id] {
    if (!self->is_closed_ && self->calls_->has_caller(receiver))
      self->held_[id] = {packed, receiver,
                         timer{self->calls_->loop(), self->options_.timeout,
                               [self, id] { self->held_.erase(id); }}};
  });
  attachment stub{packed.label};
  stub.label["pickup"] = id;
  return stub;
}

future<message> attachment_service::unpack(expected<json> value, int gpu) {
  if (!value || !value->contains(key))
    return future<message>::of(
        std::move(value).map([](json&& all) { return message{std::move(all)}; }));
  promise<message> result;
  std::lock_guard lock{allocator_mutex_};
  if (allocator_)
    allocator_->post([this, result, gpu, value = std::move(*value)]() mutable {
      auto begun = fetch(std::move(value), gpu);
      (begun ? *begun : failed_future<message>(begun.error())).on_done([result](const auto& whole) {
        result.set(whole);
      });
    });
  return result.get_future();
}

expected<future<message>> attachment_service::fetch(json value, int gpu) {
  SHARDWIRE_TRY(contents, value_as<label>(value[key]));
  value.erase(key);
  SHARDWIRE_TRY(landings, allocate_landings(*landings_, contents.pieces, gpu));
  rest_later();
  auto whole = std::make_shared<message>(message{std::move(value), std::move(landings)});
  std::vector<transfer_item> items;
  for (const auto& one : contents.pieces) {
    if (one.block >= contents.blocks.size())
      return fail(errc::protocol, "a message names a block that it lacks; run one release");
    const auto& landing = whole->tensors[items.size()];
    auto bytes = landing.geometry.bytes();
    SHARDWIRE_TRY(remote, contents.blocks[one.block].block({one.position}, {bytes}));
    items.push_back({remote, landing.with(geometry::dense(dtype::u8, {bytes}))});
  }
  SHARDWIRE_TRY(reads, batch::prepare(direction::read, items));
  auto moved = wire_.post(reads, {.stream = gpu_stream::none()});
  if (contents.pickup != 0 && !contents.blocks.empty())
    moved.on_done([calls = calls_, owner = contents.blocks.front().owner(), id = contents.pickup](
                      const auto&) { calls->ask(owner, pickup_service, "release", id); });
  return moved.then([whole](const auto&) { return expected<message>{std::move(*whole)}; });
}

expected<message> attachment_service::unpack_and_cache(const json& value, int gpu,
                                                       const attachment_cache& cache,
                                                       bool is_restarted) {
  if (attachment_id(value) == 0)
    return unpack(value, gpu).get();
  SHARDWIRE_TRY(contents, value_as<label>(value[key]));
  if (contents.sizes.size() != contents.blocks.size())
    return fail(errc::protocol, "a message lacks the sizes of its blocks; run one release");
  cached_attachment cached{*calls_, cache, contents.id};
  SHARDWIRE_TRY(kept, cached.ask("hold").get().and_then(value_as<int64_t>));
  if (is_restarted && kept == std::reduce(contents.sizes.begin(), contents.sizes.end())) {
    SHARDWIRE_TRY(tensors, copy_from_keeper(wire_, contents, cached, *landings_, gpu));
    rest_later();
    message whole{value, std::move(tensors)};
    whole.value.erase(key);
    return whole;
  }
  // A chunk must fit the queue beside this process's other calls to its keeper.
  auto chunk_size = std::clamp<int64_t>(options_.call_queue / 8, 4 << 10, 4 << 20);
  SHARDWIRE_CHECK(copy_to_keeper(wire_, contents, cached, kept, chunk_size));
  return unpack(value, gpu).get();
}

void attachment_service::uncache(const json& value, const attachment_cache& cache) {
  if (auto id = attachment_id(value); id != 0)
    cached_attachment{*calls_, cache, id}.ask("release");
}

void attachment_service::finish_closing() {
  std::unique_lock lock{allocator_mutex_};
  auto allocator = std::move(allocator_);
  lock.unlock();
  allocator.reset();
  for (const auto& pool : {gpu_blocks_, host_blocks_, landings_})
    pool->rest();
  calls_->loop().run_and_wait([this] {
    is_closed_ = true;
    held_.clear();
    rest_ = {};
  });
  std::lock_guard outward_lock{outward_mutex_};
  outward_.reset();
}

} // namespace shardwire
