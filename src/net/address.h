// IP addresses and TCP sockets. No socket here blocks, or passes to another program.
#pragma once

#include <chrono>
#include <compare>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/fd.h"

namespace ripstop {

struct Address {
  std::string ip;
  std::uint16_t port = 0;

  /// "10.0.0.1:7000", or "[::1]:7000".
  [[nodiscard]] std::string text() const;
  [[nodiscard]] bool is_loopback() const;
  [[nodiscard]] bool is_wildcard() const { return ip == "0.0.0.0" || ip == "::"; }

  auto operator<=>(const Address&) const = default;
};

/// HOST:PORT, with a name, or nothing, in place of the IP address. Throws UsageError.
Address split_endpoint(const std::string& endpoint, const std::string& option);

/// The addresses of HOST:PORT, IPv4 first. Throws UsageError, which names `option`.
std::vector<Address> resolve(const std::string& endpoint, const std::string& option);

/// The address to listen on for HOST:PORT. Many systems give their own name a loopback address,
/// which no other host means by it. Such a name stands for all interfaces.
Address listening_address(const std::string& endpoint);

/// The IP address of a network interface, given by name or by that address. Throws UsageError.
std::string interface_ip(const std::string& interface);
/// The name of the interface that has `ip`, or empty.
std::string interface_of(const std::string& ip);

std::string machine_name();

/// Throws UsageError, with the advice `if_taken` for a port that is in use.
Fd listen_on(
    const Address& address,
    std::string_view if_taken = "Give --listen another port, or --join the job that uses this one");
/// None if nobody is waiting.
Fd accept_from(const Fd& listener);

/// A connection in the making. `error` is an errno if that has failed at once.
struct Dial {
  Fd socket;
  int error = 0;
};
Dial dial(const Address& address);

/// Whether `error` on this socket proves that the host is there and that nothing listens on the
/// port. A firewall's ICMP message gives the same errno, but proves nothing.
bool nobody_listens(const Fd& socket, int error);

/// Fails the connection once the other host's kernel has acknowledged nothing for this long.
void give_up_after(const Fd& socket, std::chrono::milliseconds time);

/// These two are empty if the socket has no such address.
Address local_address(const Fd& socket);
Address remote_address(const Fd& socket);

}  // namespace ripstop
