#include "shardwire/runtime/member/rendezvous.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/runtime/calls/gather.hpp"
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
               "rank 0 there is of job '{}' with mesh {}; give every rank one mesh, and "
               "each job its own SHARDWIRE_RENDEZVOUS",
               job_, to_string(record_.shape)));
    if (is_concluded_)
      return asked.reply(
          fail(errc::invalid_argument, "this job's ranks have met already; restart all of them"));
    record_.processes.at(guest.at("rank")) = guest.at("address");
    guests_[guest["rank"]] = asked;
    if (guests_.size() == record_.processes.size())
      conclude(record_.name.empty() ? expected<void>{} : mesh_files::store(record_));
  }

  void give_up() {
    dims missing;
    for (int64_t rank = 0; rank < std::ssize(record_.processes); ++rank)
      if (!guests_.contains(rank))
        missing.push_back(rank);
    conclude(
        fail(errc::deadline,
             "rank {} never came to the rendezvous; see its output, and check SHARDWIRE_RENDEZVOUS",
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
          if (!is_early)
            return self->result.set(said.and_then(value_as<mesh_record>));
          if (std::chrono::steady_clock::now() > self->deadline)
            return self->result.set(
                fail(errc::deadline,
                     "rank 0 is not at {} ({}); set SHARDWIRE_RENDEZVOUS to its HOST:PORT",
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
  std::chrono::steady_clock::time_point deadline;
  duration pause = 10ms;
  timer retry;
  promise<mesh_record> result;
};

expected<void> open_meeting(mesh_host& host, const rank_placement& own, mesh_record draft,
                            duration timeout) {
  auto options = host.options;
  options.listen = to_string(endpoint{
      own.is_one_host && own.rendezvous.is_loopback() ? own.rendezvous.host : any_address(),
      own.rendezvous.port});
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
  self->where = {0, {own.rendezvous}};
  self->card = {
      {"job", own.job}, {"mesh", draft.shape}, {"rank", own.rank}, {"address", host.calls->self()}};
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
