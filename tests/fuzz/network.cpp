// What the processes and hosts of a job say to each other, and the addresses that users give.
#include <sys/socket.h>

#include <array>
#include <utility>

#include "cluster/control.h"
#include "cluster/peer.h"
#include "cluster/protocol.h"
#include "collective/named/entrance.h"
#include "collective/named/negotiation.h"
#include "launch/host_list.h"
#include "launch/messages.h"
#include "net/channel.h"
#include "net/identity.h"
#include "net/proxy.h"
#include "net/secure_channel.h"
#include "net/wire.h"
#include "targets.h"

namespace ripstop::fuzz {
namespace {

using namespace std::string_literals;

/// Bytes are not compared with the input, in which any byte but 0 is `true` and sets have no order.
template <class Message>
Message decode_stably(std::string_view input) {
  auto message = wire::decode<Message>(input);
  const std::string bytes = wire::encode(message);
  require(surely([&] { return wire::encode(wire::decode<Message>(bytes)); }) == bytes,
          "a message changes on its way");
  return message;
}

template <class Message>
void decode(std::string_view input) {
  decode_stably<Message>(input);
}

template <class... Kinds>
Inputs each_kind(const std::variant<Kinds...>& /*any*/) {
  return {wire::encode(std::variant<Kinds...>(Kinds{}))...};
}

/// A message of each kind with nothing in it, and some that are full.
template <class Message>
std::function<Inputs()> messages(const std::vector<Message>& full = {}) {
  Inputs seeds = each_kind(Message{});
  for (const Message& message : full) seeds.push_back(wire::encode(message));
  return these(seeds);
}

void to_host(std::string_view input) {
  Replica replica;
  follow(replica, decode_stably<ToHost>(input));
}

void negotiation(std::string_view input) {
  constexpr std::size_t kRanks = 3;
  named::Negotiation negotiation({0, 1, 2}, 2);
  std::vector<named::News> round;
  for (const std::string& frame : parts_of(input)) {
    round.push_back(wire::decode<named::News>(frame));
    if (round.size() < kRanks) continue;
    for (const named::Verdict& verdict : negotiation.settle(std::exchange(round, {}), {})) {
      named::Request request = verdict.request();
      require(!request.label().empty(), "an operation has no label");
      for (const named::Layout& tensor : request.tensors) std::ignore = tensor.bytes();
    }
    std::ignore = negotiation.attendance("w");
  }
}

Inputs negotiation_seeds() {
  const auto news = [](named::Kind kind, std::int64_t rows) {
    return wire::encode(named::News{named::Request{kind, "w", {{DType::kFloat32, {rows, 2}}}}});
  };
  const std::string sum = news(named::Kind::kAllReduce, 3);
  const std::string cached = wire::encode(named::News{0U});
  const std::string join = wire::encode(named::News{named::Request{named::Kind::kJoin, "\0"s}});
  return {joined({sum, sum, sum, cached, cached, cached}),
          joined({sum, news(named::Kind::kAllReduce, 4), news(named::Kind::kAllGather, 3)}),
          joined({sum, sum, join, join, join, wire::encode(named::News{})})};
}

/// As many as the socket takes.
void send_bytes(int socket, std::string_view bytes) {
  ::send(socket, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
}

/// The parts arrive one after the other.
void frames(std::string_view input) {
  auto [near, far] = socket_pair();
  Channel channel(std::move(far));
  std::string sent;
  std::string received;
  for (const std::string& part : parts_of(input)) {
    send_bytes(near.get(), part);
    sent += part;
    while (const std::optional<std::string> frame = channel.poll())
      received += wire::encode(*frame);
  }
  require(sent.starts_with(received), "frames are not what was sent");
}

const Credentials& credentials() {
  static const Credentials kCredentials("fuzz", "token");
  return kCredentials;
}

std::pair<Fd, Fd> unblocking_pair() {
  std::array<int, 2> fds{};
  require(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds.data()) == 0, "no sockets");
  return {Fd(fds[0]), Fd(fds[1])};
}

void greeting(std::string_view input) {
  auto [near, far] = unblocking_pair();
  SecureChannel channel(std::move(far), SecureChannel::Side::kListener, credentials());
  for (const std::string& part : parts_of(input)) {
    send_bytes(near.get(), part);
    while (channel.read()) require(!channel.next(), "a frame has come without the token");
    require(!channel.established(), "a caller is in without the token");
    require(std::ranges::all_of(channel.peer_name(), [](char c) { return c >= ' ' && c <= '~'; }),
            "a name is not printable");
  }
}

/// Each part is a frame from a host that has the token.
void attachments(std::string_view input) {
  static EventLoop loop;
  auto [near, far] = unblocking_pair();
  SecureChannel caller(std::move(near), SecureChannel::Side::kCaller, credentials());
  for (const std::string& frame : parts_of(input)) caller.post(frame);
  std::optional<std::string> loss;
  const Peer peer(loop, credentials(), std::move(far),
                  {.receive = [](const std::string&, const Attachments&) {},
                   .lost =
                       [&](const Peer::Loss& why) {
                         loss = why.reason;
                         loop.stop();
                       }});
  EventLoop::Watch watch = loop.when_readable(caller.socket().get(), [&] {
    if (caller.established()) return;
    caller.read();
    caller.flush();
    if (caller.established()) ::shutdown(caller.socket().get(), SHUT_WR);
  });
  caller.flush();
  loop.run();
  if (loss != "it closed the connection") throw FormatError(*loss);
}

Inputs attachment_seeds() {
  struct Announcement {
    BufferId id;
    std::uint64_t size = 0;
  };
  const auto header = [](const std::vector<Announcement>& attached) {
    return wire::encode("message"s) + wire::encode(attached);
  };
  return {joined({header({}), header({{{}, 5}, {{}, 0}, {{}, 1}}), "ab", "cde", "f"})};
}

void address(std::string_view input) {
  const Address address = split_endpoint(std::string(input), "--listen");
  require(address.text().find_first_of("\r\n\0"s) == std::string::npos,
          "an address could end a line of HTTP");
  if (address.ip.starts_with('[')) return;  // No such host can be found.
  require(surely([&] { return split_endpoint(address.text(), ""); }) == address,
          "an address changes when it is written");
}

void host_list(std::string_view input) {
  std::vector<std::pair<std::string, std::string>> entries;
  for (const std::string& part : parts_of(input)) entries.emplace_back("here", part);
  for (const auto& [name, slots] : launch::parse_hosts(entries, 1)) {
    require(slots > 0 && !name.empty() && name[0] != '-' &&
                name.find_first_of(" \n;$`'\"\0"s) == std::string::npos,
            "a host's name could mean something to ssh or a shell");
  }
}

void proxy(std::string_view input) {
  Inputs parts = parts_of(input);
  parts.resize(3);
  const std::optional<Proxy> found = proxy_for(parts[0], parts[1], parts[2]);
  require(!found || found->authorization.find_first_of("\r\n") == std::string::npos,
          "a password could end a line of HTTP");
}

void base64(std::string_view input) {
  require(surely([&] { return from_base64(to_base64(input)); }) == input, "base64 loses bytes");
  require(from_base64(input).size() <= input.size(), "base64 grows when it is decoded");
}

}  // namespace

std::vector<Target> network_targets() {
  const Metrics metrics{{"loss", 0.5, 2}};
  const Piece piece{{0, 2}, BufferId{}, BufferId{}};
  const CallSpec spec{.settings = {{"engines", "8"}}, .fingerprint = {"ab"}};
  const Manifest manifest{.id = "job",
                          .finished = {{.spec = spec, .metrics = metrics, .file = 1}},
                          .open = OpenCall{spec},
                          .checksums = {{1, {10, "ab"}}}};
  const Roll roll{{{1, "a", {"10.0.0.1", 7000}}}};
  const Replica replica{.charter = {.roll = roll, .earlier = roll, .takeovers = {1.5}},
                        .saved = manifest,
                        .exports = {"final"},
                        .joined = {{1, {"a", 7}}}};
  const Computed computed{piece, {{1, metrics, ShardProgress{"at"}}}};
  const Assignment assignment{1, {{{"first", "last"}}, "cuts"}};
  Inputs to_hosts = messages<ToHost>(
      {Admission{replica, {1}}, Line{R"({"time": 2, "event": "step", "step": 3})"},
       Line{
           R"({"time": 1, "event": "join", "worker": 1, "generation": 2, "host": "a", "pid": 7})"}})();
  std::erase(to_hosts, wire::encode(ToHost(Line{})));  // That is no event.
  return {
      {"to_coordinator", decode<ToCoordinator>,
       messages<ToCoordinator>({computed, Enter{.spec = spec}, Audited{{{"w", 1}}},
                                Recalled{.request = Request{}, .assignment = assignment}})},
      {"to_worker", decode<ToWorker>,
       messages<ToWorker>({Commit{.pieces = {piece}, .metrics = metrics, .shards = {{"at"}}},
                           Route{1, {Leg{}}}, Exchange{1, {1}, {Holding{}}, {piece}}})},
      {"opening", decode<Opening>, messages<Opening>({Hello{.seed = 1, .saved = manifest}})},
      {"standing", decode<Standing>, these({wire::encode(Standing{.roll = roll})})},
      {"to_chair", decode<ToChair>, messages<ToChair>({FromWorker{1, computed}})},
      {"to_host", to_host, these(to_hosts)},
      {"control", decode<ControlRequest>, messages<ControlRequest>()},
      {"to_supervisor", decode<launch::ToServer>, messages<launch::ToServer>()},
      {"from_supervisor", decode<launch::ToClient>, messages<launch::ToClient>()},
      {"card", decode<named::Card>, these({wire::encode(named::Card{1, "a"})})},
      {"negotiation", negotiation, negotiation_seeds},
      {"frames", frames, these({joined({"\2\0\0\0hi\0\0\0\0\3\0"s, "\0\0a"s, "bc"})})},
      {"greeting", greeting,
       these({joined({"RIP", "STOP " + std::to_string(kProtocolVersion) + " a\n", "\x16\3\1"})})},
      {"attachments", attachments, attachment_seeds},
      {"address", address, these({"10.0.0.1:7000", "[::1]:80", ":0"})},
      {"host_list", host_list,
       these({joined({"me@a.test : 2", "[fe80::1%eth0]:3", "b slots = 2 max_slots=8", "B 1"})})},
      {"proxy", proxy,
       these({joined({"hub.test", "http://me:p%40ss@proxy.test:3128/", ".a.test, *.b.test"}),
              joined({"a.test", "[::1]", "*"})})},
      {"base64", base64, these({"", "YQ==", "YWI=", "YWJj"})},
  };
}

}  // namespace ripstop::fuzz
