#include "federated/secure/primitives.h"

#include <bit>
#include <memory>

#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/kdf.h>

#include "net/identity.h"
#include "net/openssl.h"

namespace ripstop::federated {
namespace {

static_assert(std::endian::native == std::endian::little, "masks are little-endian words");

using Key = std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)>;
using KeyContext = std::unique_ptr<EVP_PKEY_CTX, decltype(&EVP_PKEY_CTX_free)>;
using Cipher = std::unique_ptr<EVP_CIPHER_CTX, decltype(&EVP_CIPHER_CTX_free)>;

constexpr int kTagBytes = 16;

Key key_from(const Secret& secret) {
  Key key(EVP_PKEY_new_raw_private_key(EVP_PKEY_X25519, nullptr, secret.bytes.data(),
                                       secret.bytes.size()),
          &EVP_PKEY_free);
  check_openssl(key != nullptr, "make an X25519 key");
  return key;
}

Secret derive(const Secret& material, std::string_view purpose) {
  const KeyContext context(EVP_PKEY_CTX_new_id(EVP_PKEY_HKDF, nullptr), &EVP_PKEY_CTX_free);
  Secret key;
  std::size_t size = key.bytes.size();
  check_openssl(context && EVP_PKEY_derive_init(context.get()) == 1 &&
                    EVP_PKEY_CTX_set_hkdf_md(context.get(), EVP_sha256()) == 1 &&
                    EVP_PKEY_CTX_set1_hkdf_key(context.get(), material.bytes.data(),
                                               static_cast<int>(material.bytes.size())) == 1 &&
                    EVP_PKEY_CTX_add1_hkdf_info(context.get(), octets(purpose),
                                                static_cast<int>(purpose.size())) == 1 &&
                    EVP_PKEY_derive(context.get(), key.bytes.data(), &size) == 1,
                "derive a key");
  return key;
}

/// Runs GCM over `text`, and leaves the tag to the caller. A key has one text, so the nonce is 0.
Cipher run_gcm(const Secret& key, bool encrypts, std::string& text) {
  Cipher cipher(EVP_CIPHER_CTX_new(), &EVP_CIPHER_CTX_free);
  constexpr std::array<unsigned char, 12> kNonce{};
  int size = 0;
  check_openssl(cipher &&
                    EVP_CipherInit_ex(cipher.get(), EVP_aes_256_gcm(), nullptr, key.bytes.data(),
                                      kNonce.data(), encrypts ? 1 : 0) == 1 &&
                    EVP_CipherUpdate(cipher.get(), writable_octets(text), &size, octets(text),
                                     static_cast<int>(text.size())) == 1,
                "run AES-GCM");
  return cipher;
}

}  // namespace

Secret::~Secret() {
  OPENSSL_cleanse(bytes.data(), bytes.size());
}

Secret Secret::draw() {
  Secret secret;
  draw_secretly(std::as_writable_bytes(std::span(secret.bytes)));
  return secret;
}

std::string public_key_of(const Secret& private_key) {
  std::string key(32, '\0');
  std::size_t size = key.size();
  check_openssl(
      EVP_PKEY_get_raw_public_key(key_from(private_key).get(), writable_octets(key), &size) == 1,
      "make an X25519 key");
  return key;
}

Secret agree(const Secret& private_key, std::string_view public_key, std::string_view purpose) {
  const Key peer(
      EVP_PKEY_new_raw_public_key(EVP_PKEY_X25519, nullptr, octets(public_key), public_key.size()),
      &EVP_PKEY_free);
  const KeyContext context(EVP_PKEY_CTX_new(key_from(private_key).get(), nullptr),
                           &EVP_PKEY_CTX_free);
  check_openssl(context && EVP_PKEY_derive_init(context.get()) == 1, "agree on a key");
  Secret shared;
  std::size_t size = shared.bytes.size();
  // OpenSSL refuses the points of small order, with which anyone would know the result.
  if (!peer || EVP_PKEY_derive_set_peer(context.get(), peer.get()) != 1 ||
      EVP_PKEY_derive(context.get(), shared.bytes.data(), &size) != 1) {
    ERR_clear_error();
    throw FormatError("a round key is no X25519 key");
  }
  return derive(shared, purpose);
}

std::string seal(const Secret& key, std::string_view text) {
  std::string sealed(text);
  std::string tag(kTagBytes, '\0');
  const Cipher cipher = run_gcm(key, true, sealed);
  int size = 0;
  check_openssl(
      EVP_CipherFinal_ex(cipher.get(), writable_octets(tag), &size) == 1 &&
          EVP_CIPHER_CTX_ctrl(cipher.get(), EVP_CTRL_GCM_GET_TAG, kTagBytes, tag.data()) == 1,
      "run AES-GCM");
  return sealed + tag;
}

std::string unseal(const Secret& key, std::string_view sealed) {
  if (sealed.size() <= kTagBytes) throw FormatError("it is too short");
  std::string text(sealed.substr(0, sealed.size() - kTagBytes));
  std::string tag(sealed.substr(text.size()));
  const Cipher cipher = run_gcm(key, false, text);
  int size = 0;
  if (EVP_CIPHER_CTX_ctrl(cipher.get(), EVP_CTRL_GCM_SET_TAG, kTagBytes, tag.data()) != 1 ||
      EVP_CipherFinal_ex(cipher.get(), writable_octets(tag), &size) != 1) {
    ERR_clear_error();
    throw FormatError("it has been changed, or was made for another round");
  }
  return text;
}

void apply_masks(const Masks& masks, std::uint64_t first, std::span<std::uint64_t> words) {
  // A block of the cipher has two words, and its counter is big-endian.
  const std::size_t skipped = first % 2;
  std::array<unsigned char, 16> counter{};
  for (std::size_t i = 0; i < 8; ++i) counter.at(15 - i) = (first / 2) >> (8 * i);
  const std::vector<std::uint64_t> zeros(skipped + words.size());
  std::vector<std::uint64_t> stream(zeros.size());
  const Cipher cipher(EVP_CIPHER_CTX_new(), &EVP_CIPHER_CTX_free);
  check_openssl(
      cipher && EVP_EncryptInit_ex(cipher.get(), EVP_aes_256_ctr(), nullptr, nullptr, nullptr) == 1,
      "run AES-CTR");
  for (const Mask& mask : masks) {
    int size = 0;
    check_openssl(
        EVP_EncryptInit_ex(cipher.get(), nullptr, nullptr, mask.key.bytes.data(), counter.data()) ==
                1 &&
            EVP_EncryptUpdate(cipher.get(), reinterpret_cast<unsigned char*>(stream.data()), &size,
                              reinterpret_cast<const unsigned char*>(zeros.data()),
                              static_cast<int>(std::span(zeros).size_bytes())) == 1,
        "run AES-CTR");
    const std::uint64_t flip = mask.subtracted ? ~std::uint64_t{0} : 0;  // -x is ~x + 1.
    for (std::size_t i = 0; i < words.size(); ++i) words[i] += (stream[skipped + i] ^ flip) - flip;
  }
}

}  // namespace ripstop::federated
