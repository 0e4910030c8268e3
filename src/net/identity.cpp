#include "net/identity.h"

#include <algorithm>
#include <array>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/rand.h>
#include <openssl/ssl.h>

#include "net/openssl.h"

namespace ripstop {
namespace {

using OwnedBio = std::unique_ptr<BIO, decltype(&BIO_free)>;
using OwnedKey = std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)>;
using OwnedCertificate = std::unique_ptr<X509, decltype(&X509_free)>;
using OwnedSigner = std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)>;

OwnedBio reader_of(std::string_view text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), &BIO_free};
}

std::string fingerprint_of(const X509* certificate) {
  std::array<unsigned char, 32> digest{};
  check_openssl(
      certificate != nullptr && X509_digest(certificate, EVP_sha256(), digest.data(), nullptr) == 1,
      "hash a certificate");
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

}  // namespace

std::string Identity::create() {
  const OwnedKey key(EVP_PKEY_Q_keygen(nullptr, nullptr, "ED25519"), &EVP_PKEY_free);
  const OwnedCertificate owner(X509_new(), &X509_free);
  const OwnedBio pem(BIO_new(BIO_s_mem()), &BIO_free);
  check_openssl(key && owner && pem, "make an Ed25519 key");
  X509* certificate = owner.get();
  X509_NAME* name = X509_get_subject_name(certificate);
  check_openssl(
      X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, octets("ripstop"), -1, -1, 0) == 1 &&
          X509_set_issuer_name(certificate, name) == 1 &&
          ASN1_INTEGER_set(X509_get_serialNumber(certificate), 1) == 1 &&
          X509_gmtime_adj(X509_getm_notBefore(certificate), 0) != nullptr &&
          ASN1_TIME_set_string(X509_getm_notAfter(certificate), "99991231235959Z") == 1 &&
          X509_set_pubkey(certificate, key.get()) == 1 &&
          X509_sign(certificate, key.get(), nullptr) > 0 &&
          PEM_write_bio_PrivateKey(pem.get(), key.get(), nullptr, nullptr, 0, nullptr, nullptr) ==
              1 &&
          PEM_write_bio_X509(pem.get(), certificate) == 1,
      "make a certificate");
  std::string text(BIO_ctrl_pending(pem.get()), '\0');
  BIO_read(pem.get(), text.data(), static_cast<int>(text.size()));
  return text;
}

Identity::Identity(std::string_view pem) : context_(SSL_CTX_new(TLS_method()), &SSL_CTX_free) {
  const OwnedKey key(PEM_read_bio_PrivateKey(reader_of(pem).get(), nullptr, nullptr, nullptr),
                     &EVP_PKEY_free);
  const OwnedCertificate certificate(
      PEM_read_bio_X509(reader_of(pem).get(), nullptr, nullptr, nullptr), &X509_free);
  SSL_CTX* tls = context();
  check_openssl(tls != nullptr, "set up TLS");
  if (!key || !certificate || SSL_CTX_use_certificate(tls, certificate.get()) != 1 ||
      SSL_CTX_use_PrivateKey(tls, key.get()) != 1) {
    ERR_clear_error();
    throw FormatError("it does not hold a key and its certificate");
  }
  check_openssl(
      SSL_CTX_set_min_proto_version(tls, TLS1_3_VERSION) == 1 &&
          SSL_CTX_set_ciphersuites(tls, "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384") == 1 &&
          SSL_CTX_set_num_tickets(tls, 0) == 1,
      "set up TLS 1.3");
  SSL_CTX_set_verify(tls, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  // This waives only the chain. The handshake still checks the peer's signature.
  SSL_CTX_set_cert_verify_callback(tls, [](X509_STORE_CTX*, void*) { return 1; }, nullptr);
  fingerprint_ = fingerprint_of(certificate.get());
  certificate_.resize(std::max(i2d_X509(certificate.get(), nullptr), 0));
  unsigned char* end = writable_octets(certificate_);
  check_openssl(i2d_X509(certificate.get(), &end) > 0, "encode a certificate");
}

std::string Identity::sign(std::string_view text) const {
  const OwnedSigner signer(EVP_MD_CTX_new(), &EVP_MD_CTX_free);
  std::string signature(64, '\0');
  std::size_t size = signature.size();
  check_openssl(signer &&
                    EVP_DigestSignInit(signer.get(), nullptr, nullptr, nullptr,
                                       SSL_CTX_get0_privatekey(context())) == 1 &&
                    EVP_DigestSign(signer.get(), writable_octets(signature), &size, octets(text),
                                   text.size()) == 1,
                "sign");
  return signature;
}

bool is_signed(std::string_view certificate, std::string_view text, std::string_view signature) {
  const unsigned char* start = octets(certificate);
  const OwnedCertificate parsed(d2i_X509(nullptr, &start, std::ssize(certificate)), &X509_free);
  EVP_PKEY* key = parsed ? X509_get0_pubkey(parsed.get()) : nullptr;
  const OwnedSigner checker(EVP_MD_CTX_new(), &EVP_MD_CTX_free);
  const bool is_good = key != nullptr && EVP_PKEY_get_id(key) == EVP_PKEY_ED25519 && checker &&
                       EVP_DigestVerifyInit(checker.get(), nullptr, nullptr, nullptr, key) == 1 &&
                       EVP_DigestVerify(checker.get(), octets(signature), signature.size(),
                                        octets(text), text.size()) == 1;
  ERR_clear_error();
  return is_good;
}

std::string peer_fingerprint(const ssl_st* tls) {
  return fingerprint_of(SSL_get0_peer_certificate(tls));
}

void draw_secretly(std::span<std::byte> bytes) {
  check_openssl(RAND_priv_bytes_ex(nullptr, reinterpret_cast<unsigned char*>(bytes.data()),
                                   bytes.size(), 0) == 1,
                "draw a secret");
}

std::string random_secret() {
  std::array<unsigned char, 16> bytes{};
  draw_secretly(std::as_writable_bytes(std::span(bytes)));
  return fmt::format("{:02x}", fmt::join(bytes, ""));
}

std::string to_base64(std::string_view bytes) {
  std::string text((4 * ((bytes.size() + 2) / 3)) + 1, '\0');
  text.resize(
      EVP_EncodeBlock(writable_octets(text), octets(bytes), static_cast<int>(bytes.size())));
  return text;
}

std::string from_base64(std::string_view text) {
  std::string bytes(text.size(), '\0');
  const int size =
      EVP_DecodeBlock(writable_octets(bytes), octets(text), static_cast<int>(text.size()));
  const auto padding = std::ranges::count(text, '=');
  if (size < padding) throw FormatError("it is not base64");
  bytes.resize(size - padding);
  return bytes;
}

}  // namespace ripstop
