#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "net/address.h"

namespace ripstop {

/// An HTTP proxy, which opens tunnels on CONNECT.
struct Proxy {
  Address address;            ///< Its `ip` may be a name.
  std::string authorization;  ///< The value of Proxy-Authorization, or empty.
};

/// The way to `host`, given the values of HTTPS_PROXY and NO_PROXY. Throws UsageError.
std::optional<Proxy> proxy_for(std::string_view host, std::string_view url,
                               std::string_view exceptions);

/// The same with this process's variables, in upper or lower case.
std::optional<Proxy> proxy_for(std::string_view host);

}  // namespace ripstop
