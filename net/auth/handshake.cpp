#include "shardwire/net/auth/handshake.hpp"

#include <sys/socket.h>

#include <array>

#include <openssl/crypto.h>
#include <openssl/hmac.h>

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/net/sockets/sockets.hpp"

namespace shardwire {
namespace {

enum class verdict : uint8_t {
  welcome,
  wrong_token,
  other_incarnation,
  not_served,
  ended,
  welcome_to_control_tls,
  welcome_to_bulk_tls,
};

constexpr std::string_view magic = "SHRDWIRE";
constexpr size_t nonce_size = 32;
constexpr size_t proof_size = 32;
constexpr size_t version_size = magic.size() + sizeof wire_version;
constexpr size_t greeting_size = version_size + nonce_size;
constexpr size_t request_size = handshake::max_purpose_length + 8 + 8 + nonce_size + proof_size;
constexpr size_t verdict_size = 1 + 8 + proof_size;

unexpected hung_up() {
  return fail(errc::peer_lost, "it hung up while connecting; check that it is running");
}

unexpected wrong_token() {
  return fail(errc::auth,
              "the peer has another token than this process, as happens when hosts share no home "
              "folder; give both processes the same SHARDWIRE_TOKEN");
}

} // namespace

error runtime_gone() {
  return proof_of_end(errc::peer_lost, "its runtime has ended; check that it is running");
}

handshake::handshake(event_loop& loop, unique_fd socket, credentials own, duration timeout,
                     callback<connection> done)
    : socket_(loop, std::move(socket)),
      own_(std::move(own)),
      timeout_(timeout),
      deadline_(loop, timeout,
                [this] {
                  finish(fail(errc::deadline,
                              "it did not answer within {:g} s; check that it is running, or raise "
                              "SHARDWIRE_CONNECT_TIMEOUT",
                              std::chrono::duration<double>{timeout_}.count()));
                }),
      done_(std::move(done)) {}

void handshake::dial(std::string purpose, uint64_t wanted) {
  result_.purpose = std::move(purpose);
  receive(version_size, [this, wanted] {
    uint32_t version = 0;
    if (!transcript_.starts_with(magic) || !decode(transcript_.substr(magic.size()), version))
      return finish(unexpected{
          proof_of_end(errc::peer_lost, "another program answers there; check the address")});
    if (version != wire_version)
      return finish(fail(errc::protocol,
                         "it speaks wire version {} and this process {}; install the same release "
                         "of Shardwire on both",
                         version, wire_version));
    receive(nonce_size, [this, wanted] { answer_greeting(wanted); });
  });
}

void handshake::answer_greeting(uint64_t wanted) {
  auto request = result_.purpose;
  request.resize(max_purpose_length);
  result_.id = random_id();
  request += encode(own_.incarnation, wanted, result_.id,
                    path_within_host(socket_.get(), own_.network), own_.encrypts);
  request += random_bytes(request_size - proof_size - request.size());
  if (send(request + proof("dial", transcript_ + request)))
    receive(verdict_size, [this] { read_verdict(); });
}

void handshake::read_verdict() {
  auto answer = verdict::wrong_token;
  wire_reader{std::string_view{transcript_}.substr(greeting_size + request_size)}(answer,
                                                                                  result_.peer);
  if (answer == verdict::wrong_token || !ends_with_proof("accept"))
    return finish(wrong_token());
  if (answer == verdict::other_incarnation)
    return finish(unexpected{
        proof_of_end(errc::stale_handle,
                     "the process there has restarted; get a new handle or address from it")});
  if (answer == verdict::ended)
    return finish(unexpected{runtime_gone()});
  if (answer == verdict::welcome_to_control_tls)
    return start_tls(tls_session::role::client, traffic::control);
  if (answer == verdict::welcome_to_bulk_tls)
    return start_tls(tls_session::role::client, traffic::bulk);
  if (answer != verdict::welcome)
    return finish(fail(errc::unavailable, "it does not offer {}", result_.purpose));
  finish({});
}

void handshake::accept(std::function<service_terms(const std::string&)> terms_of) {
  if (send(std::string{magic} + encode(wire_version) + random_bytes(nonce_size)))
    receive(request_size, [this, terms_of = std::move(terms_of)] { judge_request(terms_of); });
}

void handshake::judge_request(const std::function<service_terms(const std::string&)>& terms_of) {
  if (!ends_with_proof("dial")) {
    send(encode(verdict::wrong_token) + std::string(verdict_size - 1, '\0'));
    return finish(wrong_token());
  }
  auto request = std::string_view{transcript_}.substr(greeting_size);
  auto purpose = request.substr(0, max_purpose_length);
  result_.purpose = purpose.substr(0, purpose.find('\0'));
  uint64_t wanted = 0;
  uint64_t path = 0;
  traffic encrypts{};
  wire_reader{request.substr(max_purpose_length)}(result_.peer, wanted, result_.id, path, encrypts);
  auto [state, carries] = terms_of(result_.purpose);
  auto welcome = !needs_tls(carries, std::max(encrypts, own_.encrypts), path) ? verdict::welcome
                 : carries == traffic::bulk ? verdict::welcome_to_bulk_tls
                                            : verdict::welcome_to_control_tls;
  auto answer = state == service_state::offered ? welcome
                : state == service_state::ended ? verdict::ended
                                                : verdict::not_served;
  if (wanted != 0 && wanted != own_.incarnation)
    answer = verdict::other_incarnation;
  auto reply = encode(answer, own_.incarnation);
  if (!send(reply + proof("accept", transcript_ + reply)))
    return;
  if (answer != welcome)
    return finish(fail(errc::unavailable, "the dialler wanted something else"));
  answer == verdict::welcome ? finish({}) : start_tls(tls_session::role::server, carries);
}

bool handshake::needs_tls(traffic carries, traffic encrypts, uint64_t path) const {
  if (carries == traffic::plain || carries > encrypts || is_unix_socket(socket_.get()))
    return false;
  return encrypts == traffic::bulk || path == 0 ||
         path != path_within_host(socket_.get(), own_.network);
}

void handshake::start_tls(tls_session::role side, traffic carries) {
  auto made =
      tls_session::create(socket_.get(), side, proof("tls", transcript_), carries == traffic::bulk);
  if (!made)
    return finish(unexpected{made.error()});
  result_.tls = std::move(*made);
  advance_tls();
}

void handshake::advance_tls() {
  auto is_done = result_.tls->advance_handshake();
  if (!is_done)
    return finish(unexpected{is_done.error()});
  if (*is_done)
    return finish({});
  socket_.when_readable([self = shared_from_this()] { self->advance_tls(); });
}

void handshake::abandon(const error& reason) {
  finish(unexpected{reason});
}

void handshake::receive(size_t count, task next) {
  socket_.when_readable([this, self = shared_from_this(), count, next = std::move(next)] {
    std::array<char, request_size> bytes{};
    auto got = ::recv(socket_.get(), bytes.data(), count, 0);
    if (got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR))
      return lose_peer();
    size_t taken = std::max<ssize_t>(got, 0);
    transcript_.append(bytes.data(), taken);
    if (taken < count)
      receive(count - taken, next);
    else
      next();
  });
}

bool handshake::send(const std::string& bytes) {
  transcript_ += bytes;
  // A new socket always has room for these few bytes.
  if (::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes))
    return true;
  lose_peer();
  return false;
}

void handshake::lose_peer() {
  was_turned_away_ = transcript_.size() >= greeting_size;
  finish(hung_up());
}

std::string handshake::proof(std::string_view role, std::string_view bytes) const {
  auto message = std::string{role}.append(bytes);
  std::string digest(proof_size, '\0');
  // Should the library fail, random bytes make sure that nothing is proved.
  if (HMAC(EVP_sha256(), own_.token.data(), static_cast<int>(own_.token.size()),
           reinterpret_cast<const unsigned char*>(message.data()), message.size(),
           reinterpret_cast<unsigned char*>(digest.data()), nullptr) == nullptr)
    return random_bytes(proof_size);
  return digest;
}

bool handshake::ends_with_proof(std::string_view role) const {
  auto proved = std::string_view{transcript_}.substr(0, transcript_.size() - proof_size);
  return CRYPTO_memcmp(proof(role, proved).data(), &transcript_[proved.size()], proof_size) == 0;
}

void handshake::finish(expected<void> outcome) {
  if (!done_)
    return;
  auto self = shared_from_this();
  auto done = std::exchange(done_, {});
  deadline_ = {};
  result_.socket = socket_.release();
  if (outcome)
    return done(std::move(result_));
  result_.socket.reset();
  done(unexpected{outcome.error()});
}

} // namespace shardwire
