#include "net/proxy.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <sstream>

#include <fmt/format.h>

#include "base/text.h"
#include "net/identity.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

bool is_excepted(const std::string& host, std::string exceptions) {
  std::ranges::replace(exceptions, ',', ' ');
  std::istringstream words(exceptions);
  for (std::string word; words >> word;) {
    if (word == "*") return true;
    word.erase(0, word.find_first_not_of("*."));
    if (host == word || host.ends_with("." + word)) return true;
  }
  return false;
}

std::string unescaped(std::string_view text) {
  std::string plain;
  for (std::size_t at = 0; at < text.size(); ++at) {
    unsigned char code = 0;
    const char* digits = text.data() + at + 1;
    const bool escaped = text[at] == '%' && at + 2 < text.size() &&
                         std::from_chars(digits, digits + 2, code, 16).ptr == digits + 2;
    plain += escaped ? static_cast<char>(code) : text[at];
    if (escaped) at += 2;
  }
  return plain;
}

std::string_view variable(const std::string& name) {
  for (const std::string& spelling : {name, lower_case(name)}) {
    const char* value = std::getenv(spelling.c_str());
    if (value != nullptr && *value != '\0') return value;
  }
  return "";
}

}  // namespace

std::optional<Proxy> proxy_for(std::string_view host, std::string_view url,
                               std::string_view exceptions) {
  url = trimmed(url);
  if (url.empty() || is_excepted(lower_case(host), lower_case(exceptions))) return std::nullopt;
  if (const std::size_t end = url.find("://"); end != std::string_view::npos) {
    if (lower_case(url.substr(0, end)) != "http") {
      throw UsageError(
          fmt::format("HTTPS_PROXY must begin with http://, but has {}://.", url.substr(0, end)));
    }
    url.remove_prefix(end + 3);
  }
  Proxy proxy;
  if (const std::size_t end = url.rfind('@'); end != std::string_view::npos) {
    proxy.authorization = "Basic " + to_base64(unescaped(url.substr(0, end)));
    url.remove_prefix(end + 1);
  }
  std::string endpoint(url.substr(0, url.find('/')));
  if (endpoint.ends_with(']') || endpoint.find(':') == std::string::npos) endpoint += ":80";
  proxy.address = split_endpoint(endpoint, "HTTPS_PROXY");
  return proxy;
}

std::optional<Proxy> proxy_for(std::string_view host) {
  return proxy_for(host, variable("HTTPS_PROXY"), variable("NO_PROXY"));
}

}  // namespace ripstop
