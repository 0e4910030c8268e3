#include <fcntl.h>

#include <limits>
#include <set>
#include <string>

#include <gmock/gmock.h>

#include "base/fd.h"
#include "base/file_system.h"
#include "base/hash.h"
#include "base/joined_view.h"
#include "base/json.h"
#include "base/memory_valet.h"
#include "base/resources.h"
#include "ripstop/errors.h"
#include "ripstop/tensor.h"
#include "scratch_directory.h"

namespace ripstop {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(JoinedView, FollowsSharedPagesAndCopiesAnythingElse) {
  constexpr std::size_t kPage = 1 << 16;
  const SharedMemory memory(3 * kPage);
  const std::span<std::byte> bytes = memory.mapping.bytes();
  const std::vector<std::byte> own(kPage, std::byte{7});
  using Parts = std::vector<std::span<const std::byte>>;
  const JoinedView mapped(Parts{bytes.last(kPage), bytes.first(kPage)});
  const JoinedView copied(Parts{bytes.first(kPage), own});
  bytes[0] = std::byte{1};
  EXPECT_EQ(mapped.data()[kPage], std::byte{1});
  EXPECT_EQ(copied.data()[0], std::byte{0});
  EXPECT_EQ(copied.data()[kPage], std::byte{7});
  EXPECT_TRUE(mapped.holds(mapped.data() + kPage));
  EXPECT_FALSE(mapped.holds(mapped.data() + (2 * kPage)));
}

TEST(MemoryValet, GivesAFileOfTheSizeAskedForWhateverItHasPrepared) {
  constexpr std::size_t kExpected = 20 << 20;
  std::string text(2 * kExpected, ' ');
  for (std::size_t i = 0; i < text.size(); i += 4099) text[i] = static_cast<char>(i);
  MemoryValet valet;
  for (const std::size_t size : {std::size_t{9}, kExpected - 1, kExpected + 1, 2 * kExpected}) {
    valet.prepare(kExpected);
    std::shared_ptr memory = valet.take(size);
    copy_all(std::array{Copy{bytes_of(text).first(size), memory->mapping.bytes().data()}});
    const Mapping file(memory->file, Mapping::Access::kRead);
    EXPECT_TRUE(text_of(file.bytes()) == std::string_view(text).substr(0, size));
    valet.discard(std::move(memory));
  }
}

TEST(Hash, MatchesPublishedValues) {
  EXPECT_EQ(mix(0), 0xe220a8397b1dcdaf);
  EXPECT_EQ(sha256(bytes_of("abc")),
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}

TEST(Hash, SeesEveryBitAndTheLength) {
  constexpr std::size_t kSize = 150;
  std::set<std::uint64_t> hashes;
  for (std::size_t size = 0; size <= kSize; ++size) {
    EXPECT_TRUE(hashes.insert(fast_hash(bytes_of(std::string(size, 0)))).second) << size;
  }
  for (std::size_t bit = 0; bit < kSize * 8; ++bit) {
    std::string text(kSize, 0);
    text[bit / 8] = static_cast<char>(1 << (bit % 8));
    EXPECT_TRUE(hashes.insert(fast_hash(bytes_of(text))).second) << bit;
  }
}

TEST(Json, PrintsNumbersAsPeopleWriteThem) {
  EXPECT_EQ(to_text(json::array{0.1, 2.0, 3, std::numeric_limits<double>::infinity()}),
            "[0.1, 2.0, 3, null]");
}

TEST(Json, RejectsWhatIsMissingOrOfAnotherType) {
  const json::value object = parse_object(R"({"count": -1})");
  EXPECT_THAT([&] { member(object, "step"); }, ThrowsMessage<FormatError>(HasSubstr("step")));
  EXPECT_THROW(count_of(member(object, "count")), FormatError);
  EXPECT_THROW(string_of(member(object, "count")), FormatError);
  EXPECT_THROW(parse_object("[]"), FormatError);
  EXPECT_THROW(parse_object("{"), FormatError);
}

TEST(Tensor, EveryTypeIsFoundByItsName) {
  for (int i = 0; i <= static_cast<int>(DType::kComplex64); ++i) {
    EXPECT_EQ(dtype_named(name_of(static_cast<DType>(i))), static_cast<DType>(i));
  }
  EXPECT_THROW(dtype_named("F31"), FormatError);
}

TEST(Tensor, RejectsImpossibleShapes) {
  EXPECT_THROW(std::ignore = Tensor{.shape = {-1}}.bytes(), FormatError);
  EXPECT_THROW((std::ignore = Tensor{.shape = {1L << 40, 1L << 40}}.bytes()), FormatError);
}

TEST(MemoryFile, StaysSharedAfterItsDescriptorCloses) {
  Fd file = create_memory_file(3);
  const Mapping writer(file, Mapping::Access::kWrite);
  const Mapping reader(file.duplicate(), Mapping::Access::kRead);
  file = {};
  writer.bytes()[1] = std::byte{7};
  EXPECT_THAT(reader.bytes(), ElementsAre(std::byte{0}, std::byte{7}, std::byte{0}));
}

TEST(FileSystem, ReplacesAFileAndLeavesNothingElse) {
  const ScratchDirectory directory;
  directory.write("file", "the old content");
  FileSystem().write_atomically(directory.path() / "file", bytes_of("new"));
  EXPECT_EQ(directory.read("file"), "new");
  EXPECT_THAT(directory.names(), ElementsAre("file"));
}

TEST(FileSystem, ErrorsNameTheFileAndTheCause) {
  const ScratchDirectory directory;
  EXPECT_THAT([&] { open_file(directory.path() / "absent", O_RDONLY); },
              ThrowsMessage<StorageError>(HasSubstr("absent: No such file")));
}

}  // namespace
}  // namespace ripstop
