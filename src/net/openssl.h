// What the files that call OpenSSL share.
#pragma once

#include <string>
#include <string_view>

#include "ripstop/errors.h"

namespace ripstop {

inline void check_openssl(bool succeeded, std::string_view action) {
  if (!succeeded) throw Error("OpenSSL cannot " + std::string(action));
}

inline const unsigned char* octets(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

inline unsigned char* writable_octets(std::string& text) {
  return reinterpret_cast<unsigned char*>(text.data());
}

}  // namespace ripstop
