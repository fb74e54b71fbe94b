// `shardwire doctor --peer`: each step between this host and another, tried in turn.

#include <iostream>
#include <numeric>

#include "shardwire/base/async/clock.hpp"
#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/cli/commands.hpp"
#include "shardwire/cli/own_runtime.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/net/sockets/interfaces.hpp"
#include "shardwire/runtime/member/job_settings.hpp"
#include "shardwire/transport/engine/engine_core.hpp"
#include "shardwire/transport/rdma/devices.hpp"
#include "shardwire/transport/verbs/rail_choice.hpp"

namespace shardwire {
namespace {

const std::string doctor_purpose = "doctor";
constexpr int64_t fewest_words = 8 << 10;
constexpr int64_t test_words = 8 << 20;

/// Word `i` holds `i`. The first half is for reading, and the second for writing.
expected<view> make_test_tensor() {
  SHARDWIRE_TRY(made, view::allocate(dtype::i64, {2 * test_words}));
  std::iota(made.data<int64_t>(), made.data<int64_t>() + 2 * test_words, 0);
  return made;
}

double seconds_since(moment start) {
  return std::chrono::duration<double>{now() - start}.count();
}

/// Starts something on an engine's loop, and waits for its callback.
template <class T>
expected<T> on_loop_of(engine& own, const std::function<void(engine_core&, callback<T>)>& start) {
  promise<T> result;
  auto& core = own.core();
  core.loop->post([&core, start, result] {
    start(core, [result](expected<T> outcome) { result.set(std::move(outcome)); });
  });
  return result.get_future().get(3 * core.options.connect_timeout);
}

/// In Mbit/s, or 0 if the kernel does not say. It is that of the interface that the socket uses.
int interface_megabits(int socket) {
  auto own = own_addresses();
  auto found = std::ranges::find(own, local_host_of(socket), &interface_address::host);
  return found != own.end() ? static_cast<int>(megabits_of(found->interface)) : 0;
}

int rail_megabits(const settings& options) {
  int megabits = 0;
  auto choice = verbs_api::load().and_then([&](auto* api) { return choose_rails(*api, options); });
  for (const auto& port : choice ? choice->chosen : rail_list{})
    megabits += port->megabits();
  return megabits;
}

/// Runs the steps, and keeps a row for each.
class path_test {
public:
  path_test(settings options, peer_id peer)
      : options_(std::move(options)), peer_(std::move(peer)) {}

  expected<void> run() {
    SHARDWIRE_TRY(own, start_with("tcp"));
    if (!connect(*own) || !prove_token(*own) || !time_round_trips(*own))
      return {};
    auto tensor = fetch_handle(*own);
    for (const std::string name : {"libfabric", "verbs", "tcp"}) {
      SHARDWIRE_CHECK(check_interrupt());
      bool is_usual = name == "tcp" || (has_rdma_device() &&
                                        has_libfabric_only_device() == (name == libfabric_name));
      if (options_.transport == "auto" ? is_usual
                                       : options_.transport.find(name) != std::string::npos)
        try_backend(name, tensor);
    }
    return {};
  }

  json steps = json::array();

private:
  expected<std::unique_ptr<engine>> start_with(const std::string& transport) const {
    auto options = options_;
    options.transport = transport;
    // Several run at once, so none can have a port that the settings fix.
    SHARDWIRE_TRY(where, endpoint::parse(split(options.listen, ',').front()));
    options.listen = where.host;
    options.advertise.clear();
    return engine::start(options);
  }

  void add(const std::string& step, const char* state, const std::string& detail) {
    steps.push_back({{"step", step}, {"state", state}, {"detail", detail}});
  }

  template <class T>
  bool has_worked(const std::string& step, const expected<T>& outcome) {
    if (!outcome)
      add(step, "broken", outcome.error().cause);
    return outcome.has_value();
  }

  /// An address that does not work is no fault while another does.
  bool connect(engine& own) {
    std::vector<std::pair<std::string, std::string>> failures;
    for (const auto& where : std::exchange(peer_.endpoints, {})) {
      auto step = "connect to " + to_string(where);
      auto start = now();
      auto megabits = on_loop_of<int>(own, [where](engine_core& core, const callback<int>& done) {
        dial_tcp(*core.loop, {where},
                 std::min<duration>(core.options.connect_timeout, std::chrono::seconds{5}),
                 [done](const expected<dialled_socket>& made) {
                   done(made.map([](auto& one) { return interface_megabits(one.socket.get()); }));
                 });
      });
      if (!megabits) {
        failures.emplace_back(step, megabits.error().cause);
        continue;
      }
      add(step, "ok", fmt::format("{:.2f} ms", 1e3 * seconds_since(start)));
      tcp_megabits_ = peer_.endpoints.empty() ? *megabits : tcp_megabits_;
      peer_.endpoints.push_back(where);
    }
    for (const auto& [step, cause] : failures)
      add(step, peer_.endpoints.empty() ? "broken" : "unused", cause);
    return !peer_.endpoints.empty();
  }

  bool prove_token(engine& own) {
    using facts = std::pair<uint64_t, bool>;
    auto proved =
        on_loop_of<facts>(own, [peer = peer_](engine_core& core, const callback<facts>& done) {
          core.door.dial(peer, "link", [done](const expected<connection>& made) {
            done(made.map([](auto& one) { return facts{one.peer, one.tls != nullptr}; }));
          });
        });
    if (!has_worked("token", proved))
      return false;
    peer_.incarnation = proved->first;
    add("token", "ok",
        proved->second ? "proved, and messages have TLS 1.3" : "proved, with no TLS");
    return true;
  }

  bool time_round_trips(engine& own) {
    // Within a data centre it is a fraction of this, and a pull makes several.
    constexpr double slow_seconds = 5e-3;
    std::vector<double> times;
    for (int i = 0; i < 21; ++i) {
      auto start = now();
      auto answer = on_loop_of<service_reply>(own, [peer = peer_](engine_core& core, auto done) {
        core.routes->call(
            peer, {service_request::check, encode(std::vector<buffer_name>{}), std::move(done)});
      });
      if (!has_worked("round trip", answer))
        return false;
      times.push_back(seconds_since(start));
    }
    add("round trip", median(times) > slow_seconds ? "slow" : "ok",
        fmt::format("{:.3f} ms", 1e3 * median(times)));
    return true;
  }

  /// Only `doctor --serve` has one.
  expected<handle> fetch_handle(engine& own) {
    return on_loop_of<handle>(own, [peer = peer_](engine_core& core, const callback<handle>& done) {
      core.door.dial(peer, doctor_purpose, [&core, done](expected<connection> made) {
        if (!made)
          return done(unexpected{made.error()});
        auto line = std::make_shared<framed_connection>(*core.loop, std::move(*made));
        line->start(
            [line, done](const framed_message& message) {
              done(handle::from_bytes(message.payload));
              line->close();
              return true;
            },
            [done](const error& reason) { done(unexpected{reason}); });
      });
    });
  }

  void try_backend(const std::string& name, const expected<handle>& tensor) {
    auto own = start_with(name);
    auto found = own.and_then([&](auto& started) { return finish(started->locate(peer_)); });
    if (!has_worked(name, found))
      return;
    add(name, "ok", found->reason.substr(found->reason.rfind("; ") + 2));
    if (!tensor)
      return add(name + " rate", "unused", "run `shardwire doctor --serve` there to measure it");
    int megabits = name == "tcp" ? tcp_megabits_ : name == verbs_name ? rail_megabits(options_) : 0;
    for (auto way : {direction::read, direction::write}) {
      auto step = name + (way == direction::read ? " read" : " write");
      auto rate = measure(**own, *tensor, way);
      if (!rate && way == direction::write && rate.error().code == errc::unavailable) {
        add(step, "unused", "writes take another back end");
        continue;
      }
      if (!has_worked(step, rate))
        continue;
      auto share = *rate * 8e-6 / std::max(megabits, 1);
      // TCP on a fast link is held back by the processor, and that is no fault of the path.
      bool is_slow = megabits > 0 && share < 0.5 && (name != "tcp" || *rate < 5e8);
      add(step, is_slow ? "slow" : "ok",
          format_bytes(static_cast<int64_t>(*rate)) + "/s" +
              (megabits > 0
                   ? fmt::format(", {:.0f}% of the link's {:g} Gbit/s", 100 * share, megabits / 1e3)
                   : ""));
    }
  }

  /// Bytes per second, of the first size that takes long enough to tell.
  static expected<double> measure(engine& own, const handle& remote, direction way) {
    SHARDWIRE_TRY(whole, view::allocate(dtype::i64, {test_words}));
    SHARDWIRE_TRY(half, remote.slice(0, way == direction::read ? 0 : test_words,
                                     (way == direction::read ? 1 : 2) * test_words));
    const transfer_options limits{4 * own.core().options.connect_timeout};
    for (int64_t words = fewest_words;; words *= 2) {
      SHARDWIRE_TRY(there, half.slice(0, 0, std::min(words, test_words)));
      SHARDWIRE_TRY(here, whole.slice(0, 0, std::min(words, test_words)));
      std::vector<transfer_item> items(std::max<int64_t>(words / test_words, 1), {there, here});
      SHARDWIRE_TRY(prepared, batch::prepare(way, items));
      // Each write has values of its own, so that no earlier one can pass for it.
      std::span values{here.data<int64_t>(), static_cast<size_t>(std::min(words, test_words))};
      auto first = static_cast<int64_t>(random_id() >> 2);
      if (way == direction::write)
        std::iota(values.begin(), values.end(), first);
      else
        std::ranges::fill(values, -1);
      auto start = now();
      SHARDWIRE_CHECK(finish(own.post(prepared, limits)));
      auto seconds = seconds_since(start);
      if (way == direction::write) {
        // Only its end is read back, since the other direction may be far slower.
        SHARDWIRE_TRY(end_there,
                      there.slice(0, std::ssize(values) - fewest_words, std::ssize(values)));
        SHARDWIRE_TRY(end_here,
                      here.slice(0, std::ssize(values) - fewest_words, std::ssize(values)));
        std::ranges::fill(values.last(fewest_words), -1);
        SHARDWIRE_CHECK(finish(own.read(end_there, end_here, limits)));
      }
      for (auto next = way == direction::write ? first : 0; auto value : values)
        if (value != next++)
          return fail(errc::io, "wrong bytes arrived; check the NICs, the cables and the switches");
      if (seconds > 0.4)
        return static_cast<double>(words * sizeof(int64_t)) / seconds;
    }
  }

  settings options_;
  peer_id peer_;
  int tcp_megabits_ = 0;
};

/// A provider of libfabric that runs on sockets is reached at the address that is listened on.
settings open_to_other_hosts(settings options) {
  if (!is_listen_chosen() && options.listen == settings{}.listen)
    options.listen = any_address();
  return options;
}

} // namespace

expected<void> run_doctor_server(settings options) {
  SHARDWIRE_TRY(own, engine::start(open_to_other_hosts(std::move(options))));
  SHARDWIRE_TRY(tensor, make_test_tensor());
  SHARDWIRE_TRY(exposed, own->expose(tensor, {access_rights::read_write}));
  auto& core = own->core();
  core.loop->run_and_wait([&] {
    core.door.serve(doctor_purpose, [&core, bytes = exposed.handle().to_bytes()](connection made) {
      auto line = std::make_shared<framed_connection>(*core.loop, std::move(made));
      line->start([](const framed_message&) { return false; }, [](const error&) {});
      line->send(0, bytes);
    });
    core.door.protect(doctor_purpose, traffic::control);
  });
  std::cout << "On the other host, with the same token, run:\n  shardwire doctor --peer '"
            << to_string(peer_id{0, own->self().endpoints}) << "'\nCtrl-C ends this.\n"
            << std::flush;
  while (check_interrupt())
    std::this_thread::sleep_for(std::chrono::milliseconds{100});
  return {};
}

expected<void> run_doctor_on_peer(const std::string& address, settings options, bool as_json) {
  SHARDWIRE_TRY(peer, peer_id::parse(address));
  options.log_level = "off";
  if (options.transport == libfabric_name &&
      !std::ranges::all_of(peer.endpoints, &endpoint::is_loopback))
    options = open_to_other_hosts(std::move(options));
  path_test test{std::move(options), peer};
  SHARDWIRE_CHECK(test.run());
  auto first = [&](const char* state) {
    auto found =
        std::ranges::find_if(test.steps, [&](const json& one) { return one["state"] == state; });
    return found != test.steps.end() ? (*found)["step"] : json{};
  };
  std::vector<std::vector<std::string>> rows;
  for (const auto& one : test.steps)
    rows.push_back({printable(one.value("step", "")), one.value("state", ""),
                    printable(one.value("detail", ""))});
  if (as_json) {
    std::cout << dump({{"steps", test.steps}, {"broken", first("broken")}, {"slow", first("slow")}})
              << '\n';
    return {};
  }
  for (const auto& line : table_lines(rows, "<<<"))
    std::cout << line << '\n';
  if (auto broken = first("broken"); !broken.is_null())
    return fail(errc::unavailable, "the first step that is broken is '{}'; its row says why",
                broken.get<std::string>());
  auto slow = first("slow");
  std::cout << (slow.is_null()
                    ? "Every step works.\n"
                    : fmt::format("The first slow step is '{}'.\n", slow.get<std::string>()));
  return {};
}

} // namespace shardwire
