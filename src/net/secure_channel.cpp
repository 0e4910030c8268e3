#include "net/secure_channel.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstring>

#include <fmt/format.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/ssl.h>

#include "net/address.h"
#include "net/channel.h"
#include "net/openssl.h"

namespace ripstop {
namespace {

using Length = std::uint32_t;

constexpr std::string_view kMagic = "RIPSTOP ";
constexpr std::size_t kMostNameBytes = 64;
constexpr std::size_t kMostGreetingBytes = 128;
constexpr std::string_view kIdentity = "ripstop";
/// They slow down whoever has recorded a handshake and guesses tokens.
constexpr int kKeyIterations = 100'000;
constexpr std::size_t kReadBytes = std::size_t{128} << 10;

void check_tls(bool succeeded) {
  check_openssl(succeeded, "set up TLS 1.3 with a pre-shared key");
}

/// A name from anywhere is safe to print after this.
std::string printable(std::string_view name) {
  std::string text(name.substr(0, kMostNameBytes));
  std::ranges::replace_if(text, [](char c) { return c < ' ' || c > '~'; }, '?');
  return text;
}

/// The context's own data is the key.
SSL_SESSION* new_session(SSL* tls) {
  const auto& key =
      *static_cast<std::array<unsigned char, 32>*>(SSL_CTX_get_app_data(SSL_get_SSL_CTX(tls)));
  constexpr std::array<unsigned char, 2> kAes128GcmSha256{0x13, 0x01};
  SSL_SESSION* session = SSL_SESSION_new();
  if (session != nullptr && SSL_SESSION_set1_master_key(session, key.data(), key.size()) == 1 &&
      SSL_SESSION_set_cipher(session, SSL_CIPHER_find(tls, kAes128GcmSha256.data())) == 1 &&
      SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION) == 1) {
    return session;
  }
  SSL_SESSION_free(session);
  return nullptr;
}

int offer_key(SSL* tls, const EVP_MD* /*digest*/, const unsigned char** identity,
              std::size_t* length, SSL_SESSION** session) {
  *identity = octets(kIdentity);
  *length = kIdentity.size();
  *session = new_session(tls);
  return *session != nullptr ? 1 : 0;
}

int find_key(SSL* tls, const unsigned char* /*identity*/, std::size_t /*length*/,
             SSL_SESSION** session) {
  *session = new_session(tls);
  return *session != nullptr ? 1 : 0;
}

}  // namespace

Credentials::Credentials(std::string_view name, std::string_view token)
    : name_(printable(name)), context_(SSL_CTX_new(TLS_method()), &SSL_CTX_free) {
  SSL_CTX* context = context_.get();
  check_tls(context != nullptr &&
            PKCS5_PBKDF2_HMAC(token.data(), static_cast<int>(token.size()), octets(kIdentity),
                              static_cast<int>(kIdentity.size()), kKeyIterations, EVP_sha256(),
                              static_cast<int>(key_.size()), key_.data()) == 1 &&
            SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
            SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") == 1 &&
            SSL_CTX_set_num_tickets(context, 0) == 1 && SSL_CTX_set_app_data(context, &key_) == 1);
  SSL_CTX_set_psk_use_session_callback(context, offer_key);
  SSL_CTX_set_psk_find_session_callback(context, find_key);
}

Credentials::~Credentials() {
  OPENSSL_cleanse(key_.data(), key_.size());
}

SecureChannel::SecureChannel(Fd socket, Side side, const Credentials& credentials)
    : socket_(std::move(socket)),
      tls_(SSL_new(credentials.context_.get()), &SSL_free),
      unsent_(fmt::format("{}{} {}\n", kMagic, kProtocolVersion, credentials.name())) {
  check_tls(tls_ != nullptr);
  // OpenSSL would write to the socket without MSG_NOSIGNAL.
  SSL_set_bio(tls_.get(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  check_tls(SSL_get_rbio(tls_.get()) != nullptr && SSL_get_wbio(tls_.get()) != nullptr);
  if (side == Side::kListener) {
    SSL_set_accept_state(tls_.get());
    return;
  }
  SSL_set_connect_state(tls_.get());
  // No authority is trusted, so a listener cannot get by with a certificate in place of the key.
  SSL_set_verify(tls_.get(), SSL_VERIFY_PEER, nullptr);
}

void SecureChannel::post(std::string_view frame) {
  Channel::check_length(frame.size());
  const auto length = static_cast<Length>(frame.size());
  unencrypted_.append(reinterpret_cast<const char*>(&length), sizeof length) += frame;
}

bool SecureChannel::flush() {
  if (established_ && !unencrypted_.empty()) {
    std::size_t written = 0;
    if (SSL_write_ex(tls_.get(), unencrypted_.data(), unencrypted_.size(), &written) != 1) {
      error_ = EPROTO;
    }
    unencrypted_.clear();
  }
  BIO* encrypted = SSL_get_wbio(tls_.get());
  if (const std::size_t size = BIO_ctrl_pending(encrypted); size > 0) {
    unsent_.resize(unsent_.size() + size);
    BIO_read(encrypted, &unsent_[unsent_.size() - size], static_cast<int>(size));
  }
  while (!unsent_.empty() && error_ == 0) {
    const ssize_t sent = ::send(socket_.get(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
    if (sent >= 0) {
      unsent_.erase(0, static_cast<std::size_t>(sent));
    } else if (errno == EAGAIN) {
      return false;
    } else if (errno != EINTR) {
      error_ = errno;  // `read` reports it, after what has arrived.
    }
  }
  unsent_.clear();
  return true;
}

bool SecureChannel::read() {
  std::array<char, kReadBytes> chunk;
  const ssize_t count = ::recv(socket_.get(), chunk.data(), chunk.size(), 0);
  if (count > 0) {
    undecrypted_.append(chunk.data(), static_cast<std::size_t>(count));
    if (!greeted_) take_greeting();
    if (greeted_) decrypt();
    return true;
  }
  const bool waiting = count < 0 && (errno == EAGAIN || errno == EINTR);
  if (error_ == 0 && waiting) return false;
  if (error_ == 0 && count == 0) throw Disconnected("it closed the connection", false);
  if (error_ != 0) errno = error_;
  const int error = errno;
  const std::string reason = errno_text();
  throw Disconnected(reason, nobody_listens(socket_, error));
}

void SecureChannel::take_greeting() {
  const std::string_view text = undecrypted_;
  const std::size_t end = text.find('\n');
  const std::string_view line = text.substr(0, end);
  if (!kMagic.starts_with(text.substr(0, kMagic.size())) || line.size() > kMostGreetingBytes) {
    throw Stranger("does not speak Ripstop's protocol");
  }
  if (end == std::string_view::npos) return;
  std::uint32_t version = 0;
  const char* stop = line.data() + line.size();
  const char* rest = std::from_chars(line.data() + kMagic.size(), stop, version).ptr;
  peer_name_ = printable({std::min(rest + 1, stop), stop});
  if (version != kProtocolVersion) {
    throw Stranger(fmt::format(
        "speaks version {} of Ripstop's protocol, and this host version {}. Install the same "
        "release on both",
        version, kProtocolVersion));
  }
  undecrypted_.erase(0, end + 1);
  greeted_ = true;
}

void SecureChannel::decrypt() {
  SSL* tls = tls_.get();
  BIO_write(SSL_get_rbio(tls), undecrypted_.data(), static_cast<int>(undecrypted_.size()));
  undecrypted_.clear();
  frames_.erase(0, std::exchange(consumed_, 0));
  ERR_clear_error();
  int result = established_ ? 1 : SSL_do_handshake(tls);
  if (result == 1) established_ = SSL_session_reused(tls) == 1;
  std::array<char, SSL3_RT_MAX_PLAIN_LENGTH> record;
  while (established_ &&
         (result = SSL_read(tls, record.data(), static_cast<int>(record.size()))) > 0) {
    frames_.append(record.data(), static_cast<std::size_t>(result));
  }
  if (SSL_get_error(tls, result) == SSL_ERROR_WANT_READ) return;
  ERR_clear_error();
  if (established_) throw Disconnected("its data was damaged on the way", false);
  flush();  // The alert, from which the other end learns the same.
  throw Stranger("has another RIPSTOP_TOKEN. Give every host of a job the same");
}

std::optional<std::string> SecureChannel::next() {
  const std::string_view rest = std::string_view(frames_).substr(consumed_);
  Length length = 0;
  if (rest.size() < sizeof length) return std::nullopt;
  std::memcpy(&length, rest.data(), sizeof length);
  Channel::check_length(length);
  if (rest.size() < sizeof length + length) return std::nullopt;
  consumed_ += sizeof length + length;
  return std::string(rest.substr(sizeof length, length));
}

}  // namespace ripstop
