// The limits that only large inputs reach. docs/formats.md lists them.
#include <poll.h>
#include <sys/socket.h>

#include <gmock/gmock.h>

#include "base/file_system.h"
#include "base/json.h"
#include "checkpoint/safetensors.h"
#include "collective/named/forum.h"
#include "fuzz/targets.h"
#include "net/wire.h"
#include "report/events.h"
#include "scratch_directory.h"

namespace ripstop::limits {
namespace {

template <class Kind = FormatError>
auto refuses(const std::string& words) {
  return testing::ThrowsMessage<Kind>(testing::HasSubstr(words));
}

TEST(Limits, AMessageOfTinyItemsIsRefusedBeforeItGrows) {
  using Items = std::vector<std::optional<named::Request>>;
  const auto absent = [](std::uint32_t count) {
    return wire::encode(count) + std::string(count, '\0');
  };
  EXPECT_EQ(wire::decode<Items>(absent(1000)).size(), 1000U);
  EXPECT_THAT([&] { wire::decode<Items>(absent(8 << 20)); }, refuses("512 MiB"));
}

TEST(Limits, JsonHasFewValuesButMayHaveLongStrings) {
  const std::string commas(kMostJsonValues, ',');
  EXPECT_NO_THROW(check_json_size(R"({"a": "\")" + commas + "\"}"));
  EXPECT_THAT([&] { parse_object(R"({"a\\": [)" + commas); }, refuses("8388608 values"));
}

TEST(Limits, JsonIsShallow) {
  const auto nested = [](std::size_t depth) {
    return "{\"a\":" + std::string(depth - 1, '[') + std::string(depth - 1, ']') + "}";
  };
  EXPECT_NO_THROW(parse_object(nested(32)));
  EXPECT_THAT([&] { parse_object(nested(33)); }, refuses("too deep"));
}

TEST(Limits, AHugeFileOrHeaderIsRefusedUnread) {
  const ScratchDirectory folder;
  const std::filesystem::path path = folder.path() / "sparse";
  folder.write("sparse", wire::encode(std::uint64_t{kMostJsonBytes + 1}));
  std::filesystem::resize_file(path, kMostJsonBytes + 9);
  EXPECT_THAT([&] { read_file(path); }, refuses<StorageError>("the limit is 1073741824"));
  const Mapping file(open_file(path, 0), Mapping::Access::kRead);
  EXPECT_THAT([&] { read_safetensors(file.bytes()); }, refuses("limit of 1073741824"));
}

TEST(Limits, TooManyDimensionsAreNeitherWrittenNorRead) {
  Snapshot snapshot{{{"w", DType::kUInt8, std::vector<std::int64_t>(64, 0)}}};
  const std::string file(SafetensorsWriter(snapshot).header());
  EXPECT_EQ(read_safetensors(bytes_of(file)).tensors.at(0).shape.size(), 64U);
  snapshot.tensors[0].shape.push_back(0);
  EXPECT_THAT([&] { SafetensorsWriter{snapshot}; }, refuses<UsageError>("65 dimensions"));
  std::string header = fuzz::without_length(file);
  const std::string deeper = fuzz::safetensors_of(header.insert(header.find('[') + 1, "0,"));
  EXPECT_THAT([&] { read_safetensors(bytes_of(deeper)); }, refuses("65 dimensions"));
}

TEST(Limits, AnEventThatIsTooLongCountsAsDamaged) {
  const ScratchDirectory folder;
  std::string log;
  // The first three end around the edge of the reader's buffer.
  for (const std::size_t bytes : {4094, 4095, 4096, (64 << 20) + 1, 2}) {
    log.append("{}").append(bytes - 2, ' ') += '\n';
  }
  folder.write("events.jsonl", log);
  int events = 0;
  const LogDamage damage = read_events(folder.path(), [&](const json::object&) { ++events; });
  EXPECT_EQ(events, 4);
  EXPECT_EQ(damage.lines, 1U);
  EXPECT_FALSE(damage.cut_off);
}

/// Rank 0 waits for rank 1, while strangers call. Returns whether it hangs up on the first.
bool drops_first_stranger(int strangers, std::string_view first_words) {
  const named::Entrance entrance(0, "a", "127.0.0.1");
  const named::Members members(entrance, {entrance.card, {.rank = 1, .host = "b"}});
  std::vector<Fd> sockets;
  while (std::ssize(sockets) < strangers) {
    pollfd connected{sockets.emplace_back(dial(entrance.card.address).socket).get(), POLLOUT};
    EXPECT_EQ(::poll(&connected, 1, 10'000), 1);
  }
  EXPECT_EQ(write_fully(sockets[0], bytes_of(first_words)), first_words.size());
  bool dropped = false;
  const auto check = [&] {
    char byte = 0;
    dropped = ::recv(sockets[0].get(), &byte, 1, MSG_DONTWAIT) == 0;
    if (dropped) throw JobFailed("that is enough");
  };
  EXPECT_THROW(named::Forum(entrance, members, Seconds(0.5), check), JobFailed);
  return dropped;
}

TEST(Limits, ARankKeepsFewStrangersAndLittleOfWhatTheySay) {
  EXPECT_FALSE(drops_first_stranger(66, wire::encode(16U)));
  EXPECT_TRUE(drops_first_stranger(67, ""));
  EXPECT_TRUE(drops_first_stranger(1, wire::encode(17U)));
}

}  // namespace
}  // namespace ripstop::limits
