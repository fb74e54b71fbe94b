#include "shardwire/runtime/member/rendezvous.hpp"

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/runtime/calls/gather.hpp"
#include "shardwire/runtime/member/listen_choice.hpp"
#include "shardwire/runtime/mesh/mesh_names.hpp"

namespace shardwire {
namespace {

using namespace std::chrono_literals;

const std::string meeting_service = "$meeting";

/// Rank 0's side, on a port and a loop of its own.
class meeting final : public mesh_host::component {
public:
  meeting(std::unique_ptr<standalone_endpoint> office, mesh_record draft, std::string job,
          duration timeout)
      : office_(std::move(office)), record_(std::move(draft)), job_(std::move(job)) {
    record_.id = fmt::format("{:016x}", random_id());
    record_.processes.resize(record_.shape.ranks());
    record_.hosts.resize(record_.shape.ranks());
    loop().run_and_wait([&] {
      office_->calls->serve(meeting_service,
                            [this](const rpc_endpoint::call& asked) { admit(asked); });
      deadline_ = {loop(), timeout, [this] { give_up(); }};
    });
  }

  ~meeting() override { finish_closing(); }

  void begin_closing() override {}

  void finish_closing() override {
    if (!office_)
      return;
    loop().run_and_wait([this] { deadline_ = {}; });
    office_.reset();
  }

private:
  event_loop& loop() { return office_->calls->loop(); }

  void admit(const rpc_endpoint::call& asked) {
    auto guest = asked.arguments();
    if (guest.at("job") != job_ || guest.at("mesh") != json(record_.shape))
      return asked.reply(
          fail(errc::invalid_argument,
               "this rank reached a rank 0 with a different job or mesh (job '{}', mesh {}); give "
               "every rank the same mesh, and each job its own SHARDWIRE_RENDEZVOUS",
               job_, to_string(record_.shape)));
    if (is_concluded_)
      return asked.reply(fail(errc::invalid_argument,
                              "this job's ranks have met already, and a single rank cannot join "
                              "later; restart all of them"));
    record_.processes.at(guest.at("rank")) = guest.at("address");
    record_.hosts.at(guest.at("rank")) = guest.at("host");
    guests_[guest["rank"]] = asked;
    if (guests_.size() == record_.processes.size())
      conclude(record_.name.empty() ? expected<void>{} : mesh_files::store(record_));
  }

  void give_up() {
    dims missing;
    for (int64_t rank = 0; rank < std::ssize(record_.processes); ++rank)
      if (!guests_.contains(rank))
        missing.push_back(rank);
    conclude(fail(errc::deadline,
                  "rank {} never came to the rendezvous; see its output, and check "
                  "SHARDWIRE_RENDEZVOUS and that every rank has the same SHARDWIRE_TOKEN",
                  ranks_text(missing)));
  }

  void conclude(const expected<void>& outcome) {
    deadline_ = {};
    is_concluded_ = true;
    auto said = outcome.map([&] { return json(record_); });
    // Rank 0 last, since it may leave as soon as it has its answer.
    for (auto guest = guests_.rbegin(); guest != guests_.rend(); ++guest)
      guest->second.reply(said);
    guests_.clear();
  }

  std::unique_ptr<standalone_endpoint> office_;
  mesh_record record_;
  std::string job_;
  std::map<int64_t, rpc_endpoint::call> guests_;
  bool is_concluded_ = false;
  timer deadline_;
};

/// Every rank's side. It knocks until rank 0 is there.
struct guest final : mesh_host::component, std::enable_shared_from_this<guest> {
  void knock() {
    calls->ask(where, meeting_service, "join", card)
        .on_done([self = shared_from_this()](const expected<json>& said) {
          bool is_early = !said && (said.error().code == errc::peer_lost ||
                                    said.error().code == errc::unavailable ||
                                    said.error().code == errc::not_found);
          if (!said && said.error().code == errc::auth && self->token_advice)
            return self->result.set(unexpected{*self->token_advice});
          if (!is_early)
            return self->result.set(said.and_then(value_as<mesh_record>));
          if (std::chrono::steady_clock::now() > self->deadline)
            return self->result.set(fail(errc::deadline,
                                         "rank 0 is not at {} ({}); check that it has started, or "
                                         "set SHARDWIRE_RENDEZVOUS to its HOST:PORT",
                                         to_string(self->where), said.error().cause));
          self->pause = std::min<duration>(self->pause * 2, 1s);
          self->calls->loop().post([self] {
            if (!self->result.get_future().done())
              self->retry = {self->calls->loop(), self->pause, [self] { self->knock(); }};
          });
        });
  }

  void begin_closing() override {
    calls->loop().run_and_wait([this] {
      result.set(fail(errc::cancelled, "the runtime has ended"));
      retry = {};
    });
  }

  void finish_closing() override {}

  std::shared_ptr<rpc_endpoint> calls;
  peer_id where;
  json card;
  std::optional<error> token_advice; ///< If the token is this host's own.
  std::chrono::steady_clock::time_point deadline;
  duration pause = 10ms;
  timer retry;
  promise<mesh_record> result;
};

error advice_on_sharing_a_token(const std::string& launcher) {
  return make_failure(errc::auth,
                      "rank 0 holds another token, not this rank's, because hosts that share no "
                      "home folder each create their own; make one with `openssl rand -hex 32`, "
                      "and give it to every rank as SHARDWIRE_TOKEN, {}",
                      launcher == "srun"         ? "which srun passes on once it is exported"
                      : launcher == "mpirun"     ? "as with `mpirun -x SHARDWIRE_TOKEN`"
                      : launcher == "Kubernetes" ? "from a Secret"
                                                 : "exported on each host before torchrun starts");
}

/// If the rank listens on just the addresses that lead to the rendezvous, so does the meeting.
std::string meeting_listen(const settings& options, const rank_placement& own) {
  const auto& first = own.rendezvous.front();
  if (own.is_one_host && first.is_loopback())
    return to_string(first);
  std::vector<std::string> hosts(own.rendezvous.size());
  std::ranges::transform(own.rendezvous, hosts.begin(), &endpoint::host);
  auto toward = listen_toward(hosts);
  auto listened = split(options.listen, ',');
  std::string addresses;
  for (auto host : split(toward, ',')) {
    if (std::ranges::count(listened, host) == 0)
      return to_string(endpoint{any_address(), first.port});
    addresses +=
        (addresses.empty() ? "" : ",") + to_string(endpoint{std::string{host}, first.port});
  }
  return addresses;
}

expected<void> open_meeting(mesh_host& host, const rank_placement& own, mesh_record draft,
                            duration timeout) {
  auto options = host.options;
  options.listen = meeting_listen(options, own);
  options.advertise.clear();
  auto office = standalone_endpoint::open(options);
  if (!office)
    return fail(errc::invalid_argument,
                "rank 0 cannot wait for the others: {}; set SHARDWIRE_RENDEZVOUS to HOST:PORT with "
                "a free port",
                office.error().cause.substr(0, office.error().cause.find(';')));
  return host.keep(
      std::make_shared<meeting>(std::move(*office), std::move(draft), own.job, timeout));
}

} // namespace

future<mesh_record> meet(mesh_host& host, const rank_placement& own, mesh_record draft,
                         duration timeout) {
  auto self = std::make_shared<guest>();
  self->calls = host.calls;
  self->where = {0, own.rendezvous};
  self->card = {{"job", own.job},
                {"mesh", draft.shape},
                {"rank", own.rank},
                {"address", host.calls->self()},
                {"host", own_host_name()}};
  if (host.options.token.empty())
    self->token_advice = advice_on_sharing_a_token(own.launcher);
  self->deadline =
      std::chrono::steady_clock::now() + std::min<duration>(timeout, std::chrono::years{100});
  auto cleared = own.rank == 0 && !draft.name.empty() ? free_name(host.calls, draft.name)
                                                      : future<void>::of({});
  auto opened = host.keep(self);
  if (opened && own.rank == 0)
    opened = open_meeting(host, own, std::move(draft), timeout);
  if (!opened)
    return failed_future<mesh_record>(opened.error());
  cleared.on_done(
      [self](const auto&) { self->knock(); }); // A name that is taken fails every rank later.
  return self->result.get_future();
}

} // namespace shardwire
