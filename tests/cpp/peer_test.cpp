// Connections between hosts, over loopback.
#include "cluster/peer.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "cluster/port.h"
#include "net/channel.h"
#include "net/wire.h"

namespace ripstop {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::ThrowsMessage;

class PeerTest : public testing::Test {
 protected:
  Peer::Hooks hooks() {
    return {.receive =
                [this](const std::string& message, Attachments attachments) {
                  messages.push_back(message);
                  std::ranges::move(attachments, std::back_inserter(files));
                },
            .lost = [this](const Peer::Loss& how) { loss = how; }};
  }

  void run_until(const std::function<bool()>& done) {
    const auto check = loop.every(1ms, [&] {
      if (done()) loop.stop();
    });
    loop.run();
  }

  /// A bare connection to the port, which has sent `bytes`.
  Fd say(std::string_view bytes) {
    Fd socket = dial(port.address()).socket;
    pollfd connected{socket.get(), POLLOUT, 0};
    ::poll(&connected, 1, -1);
    EXPECT_EQ(write_fully(socket, bytes_of(bytes)), bytes.size());
    return socket;
  }

  EventLoop loop;
  Credentials first{"first", "a token"};
  Credentials second{"second", "a token"};
  std::vector<std::string> messages;
  Attachments files;
  std::optional<Peer::Loss> loss;
  std::vector<std::string> refusals;
  std::optional<Peer> accepted;
  Port port{loop,
            first,
            {"127.0.0.1"},
            {.standing = [] { return Standing{.id = 5}; },
             .hello = [this](const Hello&,
                             Peer peer) { accepted.emplace(std::move(peer)).set_hooks(hooks()); },
             .refused = [this](const std::string& text) { refusals.push_back(text); }}};
};

TEST_F(PeerTest, CarriesMessagesAndAttachmentsInOrder) {
  std::string large(5'000'003, '\0');
  for (std::size_t i = 0; i < large.size(); ++i) large[i] = static_cast<char>(i % 251);
  Attachments attachments;
  attachments.push_back({{1, 2}, memory_file_of(large)});
  attachments.push_back({{3, 4}, memory_file_of("")});
  std::optional<Peer> caller(std::in_place, loop, second, port.address(), hooks());
  caller->send(wire::encode(Opening(Hello{})));
  caller->send("with files", attachments);
  caller->send("");
  run_until([&] { return messages.size() == 2 || loss; });

  ASSERT_THAT(messages, ElementsAre("with files", ""));
  EXPECT_TRUE(text_of(Mapping(files.at(0).file, Mapping::Access::kRead).bytes()) == large);
  EXPECT_EQ(files.at(1).id, (BufferId{3, 4}));
  EXPECT_EQ(accepted.value().label(), "second (127.0.0.1)");
  caller.reset();
  run_until([&] { return loss.has_value(); });
  EXPECT_EQ(loss.value().kind, Peer::Loss::Kind::kCut) << "hanging up is no proof of death";
}

TEST_F(PeerTest, AWrongTokenIsRefusedAndBothSidesAreNamed) {
  const Credentials stranger("third\x1b[2J", "another token");
  Peer caller(loop, stranger, port.address(), hooks());
  caller.send(wire::encode(Opening(Hello{})));
  run_until([&] { return loss && !refusals.empty(); });
  EXPECT_EQ(loss.value().kind, Peer::Loss::Kind::kStranger);
  EXPECT_THAT(caller.label() + loss.value().reason,
              AllOf(HasSubstr("first"), HasSubstr("another RIPSTOP_TOKEN")));
  EXPECT_THAT(refusals[0], HasSubstr("first has refused third?[2J (127.0.0.1)"));
  EXPECT_FALSE(accepted);
}

TEST_F(PeerTest, GarbageAndOtherVersionsAreRefusedAndThePortGoesOn) {
  const std::array callers{say("GET / HTTP/1.1\r\n\r\n"), say("RIPSTOP 999 future\n"),
                           say("RIPSTOP " + std::string(4096, '1')), say("RIPST")};
  Peer caller(loop, second, port.address(), hooks());
  caller.send(wire::encode(Opening(Probe{})));
  run_until([&] { return refusals.size() == 2 && !messages.empty(); });
  EXPECT_THAT(refusals,
              testing::UnorderedElementsAre(
                  HasSubstr("does not speak Ripstop's protocol"),
                  AllOf(HasSubstr("future"), HasSubstr("version 999"),
                        HasSubstr(fmt::format("this host version {}", kProtocolVersion)))));
  EXPECT_EQ(wire::decode<Standing>(messages[0]).id, 5);
}

TEST_F(PeerTest, AMalformedMessageCostsOnlyItsConnection) {
  Peer caller(loop, second, port.address(), hooks());
  caller.send("\xff");
  run_until([&] { return loss.has_value(); });
  EXPECT_FALSE(accepted);
}

TEST_F(PeerTest, NothingButTheGreetingIsReadableOnTheWire) {
  auto [near, far] = socket_pair();
  auto [tap, other] = socket_pair();
  for (const Fd* end : {&near, &far, &tap, &other}) ::fcntl(end->get(), F_SETFL, O_NONBLOCK);
  SecureChannel caller(std::move(near), SecureChannel::Side::kCaller, second);
  SecureChannel listener(std::move(other), SecureChannel::Side::kListener, first);
  caller.post("a secret message");
  std::string seen;
  std::optional<std::string> received;
  for (int round = 0; round < 10 && !received; ++round) {
    for (const auto& [from, to] : {std::pair(&far, &tap), std::pair(&tap, &far)}) {
      std::string bytes(4096, '\0');
      bytes.resize(std::max<ssize_t>(0, ::read(from->get(), bytes.data(), bytes.size())));
      write_fully(*to, bytes_of(bytes));
      seen += bytes;
    }
    for (SecureChannel* end : {&caller, &listener}) {
      end->read();
      end->flush();
    }
    received = listener.next();
  }
  EXPECT_EQ(received, "a secret message");
  EXPECT_THAT(seen, AllOf(HasSubstr(fmt::format("RIPSTOP {} second\n", kProtocolVersion)),
                          Not(HasSubstr("secret")), Not(HasSubstr("a token"))));
  EXPECT_THROW(caller.post(std::string(Channel::kMaxFrameBytes + 1, ' ')), FormatError);
}

TEST_F(PeerTest, AClosedPortProvesThatItsHostIsDead) {
  const Address closed = local_address(listen_on({"127.0.0.1"}));
  const Peer caller(loop, second, closed, hooks());
  run_until([&] { return loss.has_value(); });
  EXPECT_EQ(loss.value().kind, Peer::Loss::Kind::kDead);
}

TEST_F(PeerTest, APortInUseIsNamed) {
  EXPECT_THAT(
      [&] { listen_on(port.address()); },
      ThrowsMessage<UsageError>(AllOf(HasSubstr(port.address().text()), HasSubstr("in use"))));
}

TEST(Address, IsParsedOrRefusedWithTheOptionsName) {
  EXPECT_EQ(resolve("[::1]:80", "--join").at(0).text(), "[::1]:80");
  EXPECT_EQ(listening_address(":7").text(), "0.0.0.0:7");
  EXPECT_TRUE(listening_address("localhost:7").is_loopback());
  EXPECT_EQ(interface_of(interface_ip("lo")), "lo");
  for (const char* bad : {"", "7000", "a", "a:", "a:70000", "a:1x", "::1:80"}) {
    EXPECT_THAT([&] { resolve(bad, "--join"); },
                ThrowsMessage<UsageError>(HasSubstr("--join needs HOST:PORT")));
  }
  EXPECT_THAT([] { interface_ip("nowhere0"); }, ThrowsMessage<UsageError>(HasSubstr("lo (")));
}

}  // namespace
}  // namespace ripstop
