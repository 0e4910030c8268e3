#include "net/address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/utsname.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <memory>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "ripstop/errors.h"

namespace ripstop {
namespace {

using AddressList = std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)>;

/// Null, with the reason in `error`, if there is none.
AddressList look_up(const Address& address, int flags, int& error) {
  const addrinfo hints{.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  error = ::getaddrinfo(address.ip.c_str(), std::to_string(address.port).c_str(), &hints, &found);
  return {error == 0 ? found : nullptr, &::freeaddrinfo};
}

AddressList parse(const Address& address) {
  int ignored = 0;
  return look_up(address, AI_NUMERICHOST, ignored);
}

Address address_of(const sockaddr* raw) {
  if (raw == nullptr || (raw->sa_family != AF_INET && raw->sa_family != AF_INET6)) return {};
  std::array<char, NI_MAXHOST> ip{};
  std::array<char, NI_MAXSERV> port{};
  const socklen_t size = raw->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  if (::getnameinfo(raw, size, ip.data(), ip.size(), port.data(), port.size(),
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return {};
  }
  Address address{ip.data(), static_cast<std::uint16_t>(std::stoi(port.data()))};
  // That is how an IPv6 listener sees an IPv4 peer.
  constexpr std::string_view kMapped = "::ffff:";
  if (address.ip.starts_with(kMapped)) address.ip.erase(0, kMapped.size());
  return address;
}

Address address_by(int (*ask)(int, sockaddr*, socklen_t*), const Fd& socket) {
  sockaddr_storage storage{};
  auto* raw = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  return ask(socket.get(), raw, &size) == 0 ? address_of(raw) : Address{};
}

void switch_on(const Fd& socket, int level, int option) {
  const int on = 1;
  ::setsockopt(socket.get(), level, option, &on, sizeof on);
}

Fd socket_for(const AddressList& address) {
  if (!address) {
    errno = EINVAL;
    return {};
  }
  return Fd(::socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

/// Names and IP addresses, IPv4 first.
std::vector<std::pair<std::string, std::string>> interfaces() {
  ifaddrs* first = nullptr;
  check_system(::getifaddrs(&first), "list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> owner(first, &::freeifaddrs);
  std::vector<std::pair<std::string, std::string>> found;
  for (const ifaddrs* item = first; item != nullptr; item = item->ifa_next) {
    const std::string ip = address_of(item->ifa_addr).ip;
    if (!ip.empty() && !ip.starts_with("fe80:")) found.emplace_back(item->ifa_name, ip);
  }
  return found;
}

bool is_ipv4(const Address& address) {
  return address.ip.find(':') == std::string::npos;
}

}  // namespace

std::string Address::text() const {
  return is_ipv4(*this) ? fmt::format("{}:{}", ip, port) : fmt::format("[{}]:{}", ip, port);
}

bool Address::is_loopback() const {
  return ip.starts_with("127.") || ip == "::1";
}

Address split_endpoint(const std::string& endpoint, const std::string& option) {
  const std::size_t colon = endpoint.rfind(':');
  Address address{endpoint.substr(0, colon)};
  const char* end = endpoint.data() + endpoint.size();
  const auto [stop, error] = std::from_chars(endpoint.data() + (colon + 1), end, address.port);
  const bool bracketed = address.ip.starts_with('[') && address.ip.ends_with(']');
  if (colon == std::string::npos || error != std::errc{} || stop != end ||
      std::ranges::any_of(endpoint, [](unsigned char c) { return c < ' '; }) ||
      (!bracketed && address.ip.find(':') != std::string::npos)) {
    throw UsageError(fmt::format(
        "{} needs HOST:PORT with a port up to 65535, such as 10.0.0.1:7000, but is \"{}\".", option,
        endpoint));
  }
  if (bracketed) address.ip = address.ip.substr(1, address.ip.size() - 2);
  return address;
}

std::vector<Address> resolve(const std::string& endpoint, const std::string& option) {
  const Address named = split_endpoint(endpoint, option);
  int error = 0;
  const AddressList found = look_up(named, 0, error);
  if (!found) {
    throw UsageError(fmt::format("{} cannot find the host \"{}\" of {}: {}.", machine_name(),
                                 named.ip, option, ::gai_strerror(error)));
  }
  std::vector<Address> addresses;
  for (const addrinfo* item = found.get(); item != nullptr; item = item->ai_next) {
    addresses.push_back(address_of(item->ai_addr));
  }
  std::ranges::stable_partition(addresses, is_ipv4);
  return addresses;
}

Address listening_address(const std::string& endpoint) {
  const Address named = split_endpoint(endpoint, "--listen");
  Address everywhere{"0.0.0.0", named.port};
  if (named.ip.empty()) return everywhere;
  const std::vector<Address> addresses = resolve(endpoint, "--listen");
  if (parse(named) || named.ip.find("localhost") != std::string::npos) return addresses.front();
  const auto outward = std::ranges::find_if_not(addresses, &Address::is_loopback);
  return outward != addresses.end() ? *outward : everywhere;
}

std::string interface_ip(const std::string& interface) {
  std::vector<std::string> known;
  for (const auto& [name, ip] : interfaces()) {
    if (interface == name || interface == ip) return ip;
    known.push_back(fmt::format("{} ({})", name, ip));
  }
  throw UsageError(fmt::format("--interface is \"{}\", but {} has only {}.", interface,
                               machine_name(), fmt::join(known, ", ")));
}

std::string interface_of(const std::string& ip) {
  for (const auto& [name, address] : interfaces()) {
    if (address == ip) return name;
  }
  return {};
}

std::string machine_name() {
  utsname system{};
  return ::uname(&system) == 0 ? std::data(system.nodename) : "";
}

Fd listen_on(const Address& address, std::string_view if_taken) {
  const AddressList raw = parse(address);
  Fd socket = socket_for(raw);
  if (socket) switch_on(socket, SOL_SOCKET, SO_REUSEADDR);
  if (socket && ::bind(socket.get(), raw->ai_addr, raw->ai_addrlen) == 0 &&
      ::listen(socket.get(), SOMAXCONN) == 0) {
    return socket;
  }
  const std::string_view advice =
      errno == EADDRINUSE ? if_taken
                          : "Give --listen an address of this machine and a port above 1023";
  const std::string reason = errno_text();
  throw UsageError(fmt::format("{} cannot listen on {}: {}.\n{}.", machine_name(), address.text(),
                               reason, advice));
}

Fd accept_from(const Fd& listener) {
  Fd socket(::accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (socket) switch_on(socket, IPPROTO_TCP, TCP_NODELAY);
  return socket;
}

Dial dial(const Address& address) {
  const AddressList raw = parse(address);
  Fd socket = socket_for(raw);
  if (!socket) return {{}, errno};
  switch_on(socket, IPPROTO_TCP, TCP_NODELAY);
  switch_on(socket, IPPROTO_IP, IP_RECVERR);
  if (raw->ai_family == AF_INET6) switch_on(socket, IPPROTO_IPV6, IPV6_RECVERR);
  const bool begun = ::connect(socket.get(), raw->ai_addr, raw->ai_addrlen) == 0;
  const int error = begun || errno == EINPROGRESS ? 0 : errno;
  return {std::move(socket), error};
}

bool nobody_listens(const Fd& socket, int error) {
  msghdr icmp{};
  return error == ECONNREFUSED && ::recvmsg(socket.get(), &icmp, MSG_ERRQUEUE | MSG_DONTWAIT) < 0;
}

void give_up_after(const Fd& socket, std::chrono::milliseconds time) {
  const auto limit = static_cast<int>(std::min<std::int64_t>(time.count(), INT32_MAX));
  ::setsockopt(socket.get(), IPPROTO_TCP, TCP_USER_TIMEOUT, &limit, sizeof limit);
}

Address local_address(const Fd& socket) {
  return address_by(&::getsockname, socket);
}

Address remote_address(const Fd& socket) {
  return address_by(&::getpeername, socket);
}

}  // namespace ripstop
