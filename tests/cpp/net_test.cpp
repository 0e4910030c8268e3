#include <unistd.h>

#include <chrono>
#include <csignal>
#include <string>
#include <thread>

#include <gmock/gmock.h>

#include "net/channel.h"
#include "net/event_loop.h"
#include "net/wire.h"

namespace ripstop {
namespace {

using namespace std::chrono_literals;
using namespace std::string_literals;

struct Empty {
  bool operator==(const Empty&) const = default;
};

struct Record {
  std::uint16_t number = 0;
  std::vector<std::string> names;
  std::optional<double> value;

  bool operator==(const Record&) const = default;
};

using Message = std::variant<Empty, Record>;

TEST(Wire, LaysOutMembersInOrder) {
  EXPECT_EQ(wire::encode(Message(Record{0x0102, {"hi"}, {}})), "\1\2\1\1\0\0\0\2\0\0\0hi\0"s);
}

TEST(Wire, DecodesWhatItEncodes) {
  const std::vector<Message> messages{Empty{}, Record{}, Record{7, {"", "a\0b"s}, 0.1}};
  EXPECT_TRUE(wire::decode<std::vector<Message>>(wire::encode(messages)) == messages);
}

TEST(Wire, RejectsMessagesThatAreCutPaddedOrUnknown) {
  const std::string bytes = wire::encode(Message(Record{7, {"one", "two"}, 0.1}));
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THROW(wire::decode<Message>(bytes.substr(0, size)), FormatError) << size;
  }
  EXPECT_THROW(wire::decode<Message>(bytes + "x"), FormatError);
  EXPECT_THROW(wire::decode<Message>("\2"), FormatError);
  EXPECT_THROW(wire::decode<std::vector<Record>>("\xff\xff\xff\xff"), FormatError);
}

struct ChannelPair : testing::Test {
  std::pair<Fd, Fd> sockets = socket_pair();
  Channel near{std::move(sockets.first)};
  Channel far{std::move(sockets.second)};

  void write_raw(std::string_view bytes) const {
    ASSERT_EQ(::write(near.fd(), bytes.data(), bytes.size()), std::ssize(bytes));
  }
};

TEST_F(ChannelPair, KeepsFramesApartAndInOrder) {
  for (const char* frame : {"one", "", "three"}) near.post(frame);
  ASSERT_TRUE(near.flush());
  for (const char* frame : {"one", "", "three"}) EXPECT_EQ(far.poll(), frame);
  EXPECT_EQ(far.receive(1ms), std::nullopt);
  EXPECT_FALSE(far.closed());
}

TEST_F(ChannelPair, WaitsForTheRestOfAFrame) {
  for (const char byte : "\2\0\0\0hi"s) {
    EXPECT_EQ(far.poll(), std::nullopt);
    write_raw({&byte, 1});
  }
  EXPECT_EQ(far.poll(), "hi");
}

TEST_F(ChannelPair, CarriesAFrameLargerThanTheSocketsBuffer) {
  const std::string large(4 << 20, 'x');
  near.post(large, create_memory_file(1));
  ASSERT_FALSE(near.flush());
  const std::jthread sender([this] { near.send("after"); });
  EXPECT_TRUE(far.receive() == large);
  EXPECT_EQ(far.receive(), "after");
  EXPECT_TRUE(far.take_attachment());
  EXPECT_THROW(far.take_attachment(), Error);
}

TEST_F(ChannelPair, DeliversDescriptorsInTheOrderOfTheirFrames) {
  for (std::size_t size = 1; size <= 5; ++size) {
    near.post("plain");
    near.post("attached", create_memory_file(size));
  }
  ASSERT_TRUE(near.flush());
  for (std::size_t size = 1; size <= 5; ++size) {
    EXPECT_EQ(far.poll(), "plain");
    EXPECT_EQ(far.poll(), "attached");
    EXPECT_EQ(Mapping(far.take_attachment(), Mapping::Access::kRead).bytes().size(), size);
  }
}

TEST_F(ChannelPair, DeliversThePeersLastWordsBeforeItsEnd) {
  far.send("never read");
  near.send("last");
  near = Channel(Fd());
  far.send("dropped");
  EXPECT_EQ(far.receive(), "last");
  EXPECT_EQ(far.receive(), std::nullopt);
  EXPECT_TRUE(far.closed());
}

TEST_F(ChannelPair, RejectsALengthOverTheLimit) {
  write_raw("\xff\xff\xff\xff");
  EXPECT_THROW(far.poll(), FormatError);
}

TEST_F(ChannelPair, WakesAnEventLoopForEachArrival) {
  EventLoop loop;
  std::string received;
  const auto watch = loop.when_readable(far.fd(), [&] {
    while (const auto frame = far.poll()) received += *frame;
    if (received.size() == 3) loop.stop();
    near.send("b");
  });
  near.send("a");
  loop.run();
  EXPECT_THAT(received, testing::StartsWith("abb"));
}

TEST(EventLoop, ACallbackMayCancelItself) {
  EventLoop loop;
  int calls = 0;
  int later_ticks = 0;
  EventLoop::Watch watch = loop.every(1ms, [&] {
    if (++calls == 2) watch.reset();
  });
  const auto end = loop.every(1ms, [&] {
    if (!watch && ++later_ticks == 5) loop.stop();
  });
  loop.run();
  EXPECT_EQ(calls, 2);
}

TEST(EventLoop, RunsWhatAnotherThreadPostsAndPassesOnItsException) {
  EventLoop loop;
  const std::jthread poster([&] { loop.post([] { throw UsageError("posted"); }); });
  EXPECT_THROW(loop.run(), UsageError);
}

TEST(EventLoop, TurnsASignalIntoACallback) {
  EventLoop loop;
  int received = 0;
  const auto watch = loop.on_signals({SIGUSR1}, [&](int signal) {
    received = signal;
    loop.stop();
  });
  ASSERT_EQ(std::raise(SIGUSR1), 0);
  loop.run();
  EXPECT_EQ(received, SIGUSR1);
}

}  // namespace
}  // namespace ripstop
