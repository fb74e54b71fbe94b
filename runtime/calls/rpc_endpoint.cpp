#include "shardwire/runtime/calls/rpc_endpoint.hpp"

#include <fmt/ranges.h>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

expected<std::string> to_bytes(const json& value) {
  constexpr size_t largest = framed_connection::max_payload_size / 2;
  std::string bytes;
  json::to_cbor(value, bytes);
  if (bytes.size() > largest)
    return fail(errc::invalid_argument,
                "a message of {} is above the limit of {}; expose a tensor, and send its handle",
                format_bytes(std::ssize(bytes)), format_bytes(largest));
  return bytes;
}

} // namespace

std::shared_ptr<rpc_endpoint> rpc_endpoint::open(std::shared_ptr<link_table> links,
                                                 const settings& options) {
  std::shared_ptr<rpc_endpoint> made{new rpc_endpoint};
  made->self_ = links->self();
  made->links_ = std::move(links);
  made->out_.emplace(made->links_, options);
  made->in_.emplace(made->links_, *made->out_, options.call_queue,
                    std::bind_front(&rpc_endpoint::deliver, made.get()));
  made->loop().run_and_wait([&] {
    made->links_->serve(topic::calls, {std::bind_front(&rpc_endpoint::receive, made),
                                       [made](const link_ptr& link, const error&) {
                                         made->out_->lose(link);
                                         made->in_->lose(link);
                                       }});
  });
  return made;
}

bool rpc_endpoint::receive(const link_ptr& from, uint64_t request, std::string& message) {
  calls::frame_kind kind{};
  if (!take_suffix(message, kind))
    return false;
  if (is_closed_) {
    if (request != 0)
      from->reply(topic::calls, request, unexpected{runtime_gone()});
    return true;
  }
  if (kind == calls::frame_kind::call)
    return in_->receive(from, message);
  return decode_as<uint64_t>(message)
      .map([&](auto count) { out_->note_received(from, count); })
      .has_value();
}

expected<calls::encoded_call> rpc_endpoint::encode_call(const std::string& actor,
                                                        const std::string& endpoint,
                                                        const json& arguments) {
  SHARDWIRE_TRY(bytes, to_bytes(arguments));
  return calls::encoded_call{encode(actor, endpoint, bytes)};
}

future<json> rpc_endpoint::ask(const peer_id& peer, const std::string& actor,
                               const std::string& endpoint, const json& arguments) {
  auto encoded = encode_call(actor, endpoint, arguments);
  if (!encoded)
    return failed_future<json>(encoded.error());
  promise<json> result;
  auto send_to = [self = shared_from_this(), call = std::move(*encoded),
                  result](const peer_id& callee) mutable {
    self->send({&callee, 1}, std::move(call),
               [result](size_t, expected<json> said, int64_t) { result.set(std::move(said)); });
  };
  loop().post([links = links_, peer, result, send_to = std::move(send_to)]() mutable {
    if (peer.incarnation != 0)
      return send_to(peer);
    links->connect(peer, [result, send_to](const expected<link_ptr>& link) mutable {
      link ? send_to((*link)->address()) : result.set(unexpected{link.error()});
    });
  });
  return result.get_future();
}

void rpc_endpoint::send(std::span<const peer_id> callees, calls::encoded_call call,
                        result_handler answered) {
  out_->send(callees, std::move(call),
             [answered = std::move(answered)](size_t callee, const calls::answer& said) {
               if (said.failure)
                 return answered(callee, unexpected{*said.failure}, said.backlog);
               auto value = json::from_cbor(said.result, true, false);
               if (value.is_discarded())
                 return answered(
                     callee, fail(errc::protocol, "its answer is unreadable; run one release"), 0);
               answered(callee, std::move(value), said.backlog);
             });
}

void rpc_endpoint::serve(const std::string& name, service handler) {
  if (handler)
    services_[name] = std::make_shared<service>(std::move(handler));
  else
    services_.erase(name);
}

void rpc_endpoint::hold_calls(bool is_held) {
  if (auto waiting = std::exchange(held_, is_held ? decltype(held_){std::in_place} : std::nullopt))
    for (auto& [from, opened] : *waiting)
      deliver(from, std::move(opened));
}

void rpc_endpoint::deliver(const calls::inbox::origin& from, calls::call_request opened) {
  if (held_)
    return held_->push_back({from, std::move(opened)});
  call asked{from.link->incarnation(), std::move(opened.endpoint), std::move(opened.arguments)};
  asked.answer = [from](const expected<json>& result, int64_t backlog) {
    auto bytes = result.and_then(to_bytes);
    from.reply({bytes ? std::nullopt : std::optional{bytes.error()}, bytes ? std::move(*bytes) : "",
                backlog});
  };
  auto found = services_.find(opened.actor);
  if (found == services_.end()) {
    std::vector<std::string> names;
    for (const auto& [name, handler] : services_)
      if (!name.starts_with('$'))
        names.push_back(name);
    return asked.reply(fail(errc::not_found, "it has no actor '{}'; the nearest names are [{}]",
                            opened.actor, fmt::join(nearest_names(opened.actor, names, 3), ", ")));
  }
  try {
    (*std::shared_ptr{found->second})(asked);
  } catch (const std::exception& problem) {
    asked.reply(
        fail(errc::invalid_argument, "{} cannot take that: {}", asked.endpoint, problem.what()));
  }
}

void rpc_endpoint::retry_later(task work) {
  loop().post([self = shared_from_this(), work = std::move(work)] {
    if (self->is_closed_)
      return;
    auto entry = self->retries_.emplace(self->retries_.end());
    *entry = {self->loop(), std::chrono::seconds{1}, [self, entry, work] {
                work();
                self->retries_.erase(entry);
              }};
  });
}

void rpc_endpoint::close() {
  loop().run_and_wait([this] {
    is_closed_ = true;
    retries_.clear();
    in_->close();
    out_->close({errc::cancelled, "the runtime has ended"});
    services_.clear();
  });
}

expected<std::unique_ptr<standalone_endpoint>> standalone_endpoint::open(const settings& options) {
  SHARDWIRE_TRY(loop, event_loop::start());
  std::unique_ptr<standalone_endpoint> made{new standalone_endpoint{loop}};
  expected<void> opened;
  made->loop_->run_and_wait([&] {
    if (!(opened = made->gateway_.open(options)))
      return;
    made->links_ = std::make_shared<link_table>(made->loop_, made->gateway_, options);
    made->links_->open();
    made->calls = rpc_endpoint::open(made->links_, options);
  });
  SHARDWIRE_CHECK(opened);
  return made;
}

standalone_endpoint::~standalone_endpoint() {
  if (calls) {
    calls->close();
    static_cast<void>(start_on(*loop_, [this] { return links_->close(); }).get());
  }
  loop_->run_and_wait([this] { gateway_.close(); });
  loop_->stop();
}

} // namespace shardwire
