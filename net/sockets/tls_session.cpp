#include "shardwire/net/sockets/tls_session.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>

#include <openssl/err.h>
#include <openssl/ssl.h>

#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

constexpr size_t record_size = SSL3_RT_MAX_PLAIN_LENGTH;
/// Enough to make system calls cheap, and little enough to stay in a core's cache.
constexpr size_t batch_size = 16 * record_size;
/// RFC 8446 allows AES-GCM about 380 GB under one key, and OpenSSL does not count.
constexpr size_t bytes_per_key = 1 << 30;

unsigned give_key(SSL* ssl, const char*, unsigned char* key, unsigned room) {
  const auto& own = *static_cast<const std::string*>(SSL_get_app_data(ssl));
  auto size = std::min<size_t>(own.size(), room);
  std::copy_n(own.begin(), size, key);
  return size;
}

unsigned name_and_give_key(SSL* ssl, const char*, char* identity, unsigned identity_room,
                           unsigned char* key, unsigned room) {
  std::strncpy(identity, "shardwire", identity_room);
  return give_key(ssl, identity, key, room);
}

SSL_CTX* make_tls_context() {
  auto* context = SSL_CTX_new(TLS_method());
  // A key from these callbacks goes with SHA-256, and so with this suite.
  if (context == nullptr || SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") != 1) {
    SSL_CTX_free(context);
    return nullptr;
  }
  SSL_CTX_set_psk_client_callback(context, name_and_give_key);
  SSL_CTX_set_psk_server_callback(context, give_key);
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_read_ahead(context, 1);
  return context;
}

/// Also empties this thread's queue of errors, which the application's own TLS reads too.
std::string take_tls_error() {
  const char* reason = ERR_reason_error_string(ERR_get_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "the connection was lost";
}

} // namespace

expected<std::shared_ptr<tls_session>> tls_session::create(int socket, role side, std::string key,
                                                           bool is_bulk) {
  static auto* const context = make_tls_context();
  auto result = std::make_shared<tls_session>();
  auto* ssl = context != nullptr ? SSL_new(context) : nullptr;
  result->ssl_ = {ssl, SSL_free};
  // Output goes through memory, since OpenSSL's own writes could raise SIGPIPE.
  if (ssl != nullptr)
    SSL_set_bio(ssl, BIO_new_socket(socket, BIO_NOCLOSE), BIO_new(BIO_s_mem()));
  if (ssl == nullptr || SSL_get_rbio(ssl) == nullptr || SSL_get_wbio(ssl) == nullptr)
    return fail(errc::io, "OpenSSL cannot start TLS 1.3: {}; check its configuration",
                take_tls_error());
  result->socket_ = socket;
  result->key_ = std::move(key);
  SSL_set_app_data(ssl, &result->key_);
  if (is_bulk)
    SSL_set_default_read_buffer_len(ssl, batch_size);
  // No authority is trusted, so a server that shows a certificate in place of the key is refused.
  SSL_set_verify(ssl, side == role::client ? SSL_VERIFY_PEER : SSL_VERIFY_NONE, nullptr);
  side == role::client ? SSL_set_connect_state(ssl) : SSL_set_accept_state(ssl);
  return result;
}

expected<bool> tls_session::advance_handshake() {
  std::lock_guard lock{mutex_};
  ERR_clear_error();
  int status = SSL_get_error(ssl_.get(), SSL_do_handshake(ssl_.get()));
  // A new socket always has room for these few bytes.
  if (flush() && (status == SSL_ERROR_NONE || status == SSL_ERROR_WANT_READ))
    return status == SSL_ERROR_NONE;
  return fail(errc::peer_lost,
              "TLS could not be set up: {}; check that the process is running, and that nothing on "
              "the way changes its traffic",
              take_tls_error());
}

ssize_t tls_session::send(std::span<const iovec> parts) {
  std::lock_guard lock{mutex_};
  if (encrypted_ == 0)
    encrypt(parts);
  if (encrypted_ == 0)
    errno = EPIPE;
  return encrypted_ > 0 && flush() ? static_cast<ssize_t>(std::exchange(encrypted_, 0)) : -1;
}

void tls_session::encrypt(std::span<const iovec> parts) {
  if (under_this_key_ >= bytes_per_key &&
      SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) == 1)
    under_this_key_ = 0;
  // Short parts share a record, since each record has a cost of its own.
  std::array<char, record_size> gathered; // NOLINT(*-member-init): only what is filled is read.
  size_t filled = 0;
  bool is_working = true;
  auto write = [&](const char* bytes, size_t size) {
    is_working = is_working && (size == 0 || SSL_write(ssl_.get(), bytes, int(size)) > 0);
  };
  for (const auto& part : parts) {
    std::string_view rest{static_cast<const char*>(part.iov_base),
                          std::min(part.iov_len, batch_size - encrypted_)};
    encrypted_ += rest.size();
    while (!rest.empty()) {
      auto taken = filled == 0 ? rest.size() / record_size * record_size : 0;
      write(rest.data(), taken);
      if (taken == 0)
        filled += taken = rest.copy(gathered.data() + filled, record_size - filled);
      if (filled == record_size)
        write(gathered.data(), std::exchange(filled, 0));
      rest.remove_prefix(taken);
    }
  }
  write(gathered.data(), filled);
  under_this_key_ += encrypted_;
  if (!is_working) {
    ERR_clear_error();
    encrypted_ = 0;
  }
}

bool tls_session::flush() {
  auto* output = SSL_get_wbio(ssl_.get());
  char* bytes = nullptr;
  for (size_t size = BIO_get_mem_data(output, &bytes); flushed_ < size;) {
    auto count = ::send(socket_, bytes + flushed_, size - flushed_, MSG_NOSIGNAL);
    if (count < 0)
      return false;
    flushed_ += count;
  }
  flushed_ = 0;
  static_cast<void>(BIO_reset(output));
  return true;
}

ssize_t tls_session::receive(std::span<const iovec> parts) {
  std::lock_guard lock{mutex_};
  ERR_clear_error();
  size_t total = 0;
  is_drained_ = false;
  for (const auto& part : parts)
    for (size_t done = 0; done < part.iov_len && !is_drained_ && receive_error_ == 0;) {
      size_t count = 0;
      if (SSL_read_ex(ssl_.get(), static_cast<char*>(part.iov_base) + done, part.iov_len - done,
                      &count) == 1) {
        done += count;
        total += count;
        continue;
      }
      int status = SSL_get_error(ssl_.get(), 0);
      is_drained_ = status == SSL_ERROR_WANT_READ;
      if (!is_drained_)
        receive_error_ = status == SSL_ERROR_SSL && BIO_eof(SSL_get_rbio(ssl_.get())) == 0
                             ? EBADMSG
                             : ECONNRESET;
      ERR_clear_error();
    }
  errno = receive_error_ != 0 ? receive_error_ : EAGAIN;
  return total > 0 ? static_cast<ssize_t>(total) : -1;
}

bool tls_session::has_read_ahead() const {
  std::lock_guard lock{mutex_};
  return receive_error_ != 0 || (!is_drained_ && SSL_has_pending(ssl_.get()) == 1);
}

} // namespace shardwire
