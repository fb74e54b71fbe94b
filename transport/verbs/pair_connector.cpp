#include "shardwire/transport/verbs/pair_connector.hpp"

#include "shardwire/base/fail.hpp"

namespace shardwire {

void pair_connector::connect(const std::shared_ptr<queue_pair>& pair,
                             const queue_pair_address& other, const callback<void>& done,
                             int attempt) {
  // About as long as a NIC goes on sending to a peer that does not answer.
  constexpr int most_attempts = 7;
  auto finish = [=, this](std::shared_ptr<queue_pair>& held, const expected<void>& outcome) {
    bool is_wanted = held.use_count() > 1 && !is_closed_;
    if (is_wanted && !outcome && outcome.error().code == errc::deadline &&
        attempt + 1 < most_attempts)
      return connect(std::exchange(held, {}), other, done, attempt + 1);
    held.reset(); // Whoever drops a connected pair relies on its being destroyed at once.
    if (is_wanted)
      done(outcome ? outcome : fail(errc::unavailable, "{}", outcome.error().cause));
  };
  (attempt == 0 ? first_attempts_ : later_attempts_)
      .post([this, held = pair, other, finish]() mutable {
        auto outcome = is_closed_ ? expected<void>{} : held->connect(other);
        loop_.post([held = std::move(held), outcome, finish]() mutable { finish(held, outcome); });
      });
}

void pair_connector::close() {
  is_closed_ = true;
  first_attempts_.join();
  later_attempts_.join();
}

} // namespace shardwire
