// Keys with which the members of a federation know each other. No authority vouches for them.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

struct ssl_ctx_st;
struct ssl_st;

namespace ripstop {

/// An Ed25519 key and its self-signed certificate.
class Identity {
 public:
  /// A new one, in PEM.
  static std::string create();

  /// Throws FormatError.
  explicit Identity(std::string_view pem);

  /// SHA-256 of the certificate, in hexadecimal.
  [[nodiscard]] const std::string& fingerprint() const { return fingerprint_; }

  /// In DER.
  [[nodiscard]] const std::string& certificate() const { return certificate_; }
  /// `text` must begin with words of its own, so that it cannot pass for part of a handshake.
  [[nodiscard]] std::string sign(std::string_view text) const;

  /// For TLS 1.3 in which both ends prove that they have the key of some certificate. Whether it
  /// is the right one, each must decide from `peer_fingerprint`.
  [[nodiscard]] ssl_ctx_st* context() const { return context_.get(); }

 private:
  std::shared_ptr<ssl_ctx_st> context_;
  std::string fingerprint_;
  std::string certificate_;
};

/// Of a finished handshake.
std::string peer_fingerprint(const ssl_st* tls);

/// Whether the Ed25519 key of that certificate has signed `text`.
bool is_signed(std::string_view certificate, std::string_view text, std::string_view signature);

/// From OpenSSL's generator for private values, which is safe across a fork.
void draw_secretly(std::span<std::byte> bytes);
/// 128 such bits, in hexadecimal.
std::string random_secret();

std::string to_base64(std::string_view bytes);
/// Throws FormatError.
std::string from_base64(std::string_view text);

}  // namespace ripstop
