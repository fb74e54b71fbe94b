#include "shardwire/base/async/tasks.hpp"
#include "shardwire/base/encoding/sealed.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/services/host/service_host.hpp"
#include "shardwire/services/store/getting.hpp"
#include "shardwire/services/store/putting.hpp"

namespace shardwire {
namespace {

using namespace storage;
using operation_list = std::vector<prepared_operation>;

constexpr sealed_format store_format{"SWS", 1, "store's handle"};

/// One request to a volume, for that volume or for a key.
template <class Request>
struct question {
  size_t volume = 0;
  std::string key;
  Request asked;
};

/// Each one's answer or error.
template <class Request, class Answers = std::vector<expected<typename Request::reply>>>
future<Answers> ask_all(client& runner, std::vector<question<Request>> all,
                        std::optional<duration> timeout) {
  Answers answers(all.size());
  std::vector<future<void>> pending;
  for (auto& one : all) {
    auto& answer = answers[pending.size()];
    auto start = [&one, &answer](store_operation call) {
      return call.ask(std::move(one.asked)).then([&answer](const auto& value) {
        answer = value;
        return expected<void>{};
      });
    };
    pending.push_back(runner.run({one.volume, one.key, start}, timeout));
  }
  SHARDWIRE_AWAIT(ended, when_all(pending));
  for (size_t i = 0; i < pending.size(); ++i)
    if (auto outcome = pending[i].get(); !outcome)
      answers[i] = unexpected{outcome.error()};
  co_return answers;
}

} // namespace

expected<store_handle> store_handle::from_bytes(std::string_view bytes) {
  return store_format.unpack<store_handle>(bytes);
}

std::string store_handle::to_bytes() const {
  return store_format.seal(encode(*this));
}

struct store::state : std::enable_shared_from_this<state> {
  ~state() { actor->stop({errc::cancelled, "the store was closed"}); }

  /// The store stays open until the work has ended.
  template <class Start>
  auto in_actor(Start start) {
    auto work = actor->run<client>(std::move(start));
    work.on_done([kept = shared_from_this()](const auto&) {});
    return work;
  }

  future<void> run(operation_list all, std::optional<duration> timeout) {
    return in_actor([all = std::move(all), timeout](client& runner) mutable {
      std::vector<future<void>> endings;
      for (auto& one : all)
        endings.push_back(runner.run(std::move(one), timeout));
      return when_all(endings);
    });
  }

  template <class Request>
  auto poll(std::vector<question<Request>> all, std::optional<duration> timeout) {
    return in_actor([all = std::move(all), timeout](client& runner) mutable {
      return ask_all(runner, std::move(all), timeout);
    });
  }

  template <class Request>
  auto poll_volumes(const Request& asked, std::optional<duration> timeout) {
    std::vector<question<Request>> all;
    all.reserve(handle.volumes.size());
    for (size_t i = 0; i < handle.volumes.size(); ++i)
      all.push_back({i, "", asked});
    return poll(std::move(all), timeout);
  }

  size_t home_of(std::string_view key) const {
    return short_fingerprint(key) % handle.volumes.size();
  }

  /// For how many of the keys the answer is yes.
  template <class Request>
  future<int64_t> count(const std::vector<std::string>& keys, std::optional<duration> timeout) {
    std::vector<question<Request>> all;
    all.reserve(keys.size());
    for (const auto& key : keys)
      all.push_back({home_of(key), key, Request{key}});
    return poll(std::move(all), timeout).then([](const auto& answers) -> expected<int64_t> {
      int64_t sum = 0;
      for (const auto& one : answers) {
        SHARDWIRE_CHECK(one);
        sum += *one ? 1 : 0;
      }
      return sum;
    });
  }

  store_handle handle;
  std::shared_ptr<service_ref> actor;
};

expected<store> store::open(service_host& host, store_handle volumes) {
  std::vector<place> places;
  std::set<uint64_t> seen{0};
  for (const auto& one : volumes.volumes) {
    if (!seen.insert(one.id).second)
      return fail(errc::invalid_argument, "volume {} is empty or a repeat; list each volume once",
                  places.size());
    places.push_back({std::ssize(places), one});
  }
  if (places.empty())
    return fail(errc::invalid_argument, "the store has no volume; pass the volumes' handles");
  SHARDWIRE_TRY(actor, host.spawn({}, [places](service_actor& self) {
    return std::make_unique<client>(self, places);
  }));
  auto made = std::make_shared<state>();
  made->handle = std::move(volumes);
  made->actor = std::move(actor);
  return store{std::move(made)};
}

const store_handle& store::handle() const {
  return state_->handle;
}

size_t store::home_of(std::string_view key) const {
  return state_->home_of(key);
}

future<void> store::put_batch(const std::vector<put_request>& all,
                              const put_options& options) const {
  operation_list puts;
  std::set<std::string_view> seen{""};
  auto run = current_run(options.run);
  for (const auto& one : all) {
    auto made =
        seen.insert(one.key).second
            ? make_put(home_of(one.key), one, options, run)
            : fail_tensor(errc::invalid_argument, one.key,
                          "a key is empty or comes twice; give each value a key of its own");
    if (!made)
      return failed_future<void>(made.error());
    puts.push_back(std::move(*made));
  }
  return state_->run(std::move(puts), options.timeout);
}

future<std::vector<stored_value>> store::get_batch(const std::vector<get_request>& all,
                                                   const get_options& options) const {
  auto values = std::make_shared<std::vector<stored_value>>(all.size());
  operation_list gets;
  for (const auto& one : all) {
    auto made = make_get(home_of(one.key), one, options, {values, &(*values)[gets.size()]});
    if (!made)
      return failed_future<std::vector<stored_value>>(made.error());
    gets.push_back(std::move(*made));
  }
  promise<std::vector<stored_value>> result;
  auto whole = state_->run(std::move(gets), options.timeout);
  result.on_cancel(whole.weak_cancel());
  whole.on_done([result, values](const expected<void>& outcome) {
    result.set(outcome.map([&] { return std::move(*values); }));
  });
  return result.get_future();
}

future<void> store::put(const std::string& key, const view& tensor,
                        const put_options& options) const {
  return put_batch({{key, {{key, tensor}}}}, options);
}

future<void> store::put_state_dict(const std::string& key, weights tensors,
                                   const put_options& options) const {
  return put_batch({{key, std::move(tensors), true}}, options);
}

future<view> store::get(const std::string& key, std::vector<index_range> slice,
                        const get_options& options) const {
  return get_batch({{.key = key, .fetch = {"*"}, .slice = std::move(slice)}}, options)
      .then([key](const std::vector<stored_value>& values) -> expected<view> {
        const auto& tensors = values.front().fetched;
        if (tensors.size() != 1 || !tensors.contains(key))
          return fail_tensor(errc::invalid_argument, key,
                             "the value is not a single tensor; use get_state_dict");
        return tensors.at(key);
      });
}

future<void> store::get_into(const std::string& key, const view& into,
                             const get_options& options) const {
  return get_batch({{key, {{key, into}}}}, options).then([](const auto&) {
    return expected<void>{};
  });
}

future<stored_value> store::get_state_dict(const std::string& key, weights into,
                                           const get_options& options) const {
  std::vector<std::string> fetch(into.empty() ? 1 : 0, "*");
  return get_batch({{key, std::move(into), fetch}}, options).then([](const auto& values) {
    return expected<stored_value>{values.front()};
  });
}

future<int64_t> store::erase(const std::vector<std::string>& keys,
                             std::optional<duration> timeout) const {
  return state_->count<erase_key>(keys, timeout);
}

future<bool> store::exists(const std::string& key, std::optional<duration> timeout) const {
  return state_->count<has_key>({key}, timeout).then([](int64_t found) {
    return expected<bool>{found > 0};
  });
}

future<std::vector<std::string>> store::keys(const std::string& prefix, bool skip_lost,
                                             std::optional<duration> timeout) const {
  return state_->poll_volumes(list_keys{prefix}, timeout)
      .then([skip_lost](const auto& answers) -> expected<std::vector<std::string>> {
        std::vector<std::string> all;
        for (const auto& one : answers) {
          if (!one && skip_lost && is_loss(one.error()))
            continue;
          SHARDWIRE_CHECK(one);
          all.insert(all.end(), one->keys.begin(), one->keys.end());
        }
        std::sort(all.begin(), all.end());
        return all;
      });
}

future<std::vector<expected<volume_usage>>> store::usage(std::optional<duration> timeout) const {
  return state_->poll_volumes(ask_usage{}, timeout);
}

void store::disown_waiting_shards() const {
  state_->actor->visit<client>([](client& runner) { runner.withdraws_at_end = true; });
}

} // namespace shardwire
