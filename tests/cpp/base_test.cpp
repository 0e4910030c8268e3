#include <fcntl.h>

#include <limits>
#include <set>
#include <string>

#include <gmock/gmock.h>

#include "base/fd.h"
#include "base/file_system.h"
#include "base/hash.h"
#include "base/json.h"
#include "ripstop/errors.h"
#include "ripstop/tensor.h"
#include "scratch_directory.h"

namespace ripstop {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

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
