#include "checkpoint/manifest.h"

#include <limits>

#include <gmock/gmock.h>

#include "net/wire.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

using testing::ElementsAre;
using Limits = std::numeric_limits<double>;

Manifest full_manifest() {
  const CallSpec steps{CallKind::kSteps, 1, 2, {{"engines", "8"}}, {"ab", ""}};
  return {.number = 5,
          .seed = UINT64_MAX,
          .threads = 2,
          .environment = {{"torch", "2.11"}, {"cpu", "\"é\"\n"}},
          .finished = {{steps, {20, 2, 0}, true, "history", {}, 3},
                       {.spec = {.kind = CallKind::kEvaluate},
                        .cursor = {20, 2, 0},
                        .metrics = {{"loss", 0.1 + 0.2, 7},
                                    {"tiny", Limits::denorm_min()},
                                    {"low", -Limits::infinity()},
                                    {"none", Limits::quiet_NaN(), 0}}}},
          .open = OpenCall{steps, {27, 2, 7}, 5},
          .checksums = {{3, {10, "aa"}}, {5, {11, "bb"}}}};
}

TEST(Manifest, KeepsEveryBitOfEveryField) {
  const Manifest written = full_manifest();
  const Manifest read = read_manifest(write_manifest(written));
  EXPECT_EQ(read.number, written.number);
  EXPECT_EQ(read.seed, written.seed);
  EXPECT_EQ(read.threads, written.threads);
  EXPECT_EQ(read.environment, written.environment);
  EXPECT_EQ(wire::encode(read.finished), wire::encode(written.finished));
  EXPECT_EQ(wire::encode(read.open), wire::encode(written.open));
  EXPECT_EQ(read.checksums.at(5).bytes, 11U);
  EXPECT_EQ(read.checksums.at(5).sha256, "bb");
}

TEST(Manifest, SaysWhereAResumeGoesOnAndWhatItNeeds) {
  Manifest manifest = full_manifest();
  EXPECT_EQ(manifest.step(), 27U);
  EXPECT_THAT(manifest.files(), ElementsAre(3, 5));
  EXPECT_TRUE(manifest.holds_state());
  manifest.open.reset();
  EXPECT_EQ(manifest.step(), 20U);
  EXPECT_THAT(manifest.files(), ElementsAre(3));
  EXPECT_FALSE(manifest.holds_state());
}

TEST(Manifest, ANewerVersionAsksForAnUpgradeAndIsNotCalledDamaged) {
  std::string text = write_manifest(full_manifest());
  const std::string version = "\"version\": 1";
  text.replace(text.find(version), version.size(), "\"version\": 2");
  EXPECT_THAT([&] { read_manifest(text); },
              testing::ThrowsMessage<StorageError>(testing::HasSubstr("Upgrade Ripstop")));
}

TEST(Manifest, NoticesAnyCutOrChangedByte) {
  const std::string text = write_manifest(full_manifest());
  for (std::size_t at = 0; at + 1 < text.size(); ++at) {
    EXPECT_THROW(read_manifest(text.substr(0, at)), FormatError) << at;
    std::string changed = text;
    changed[at] ^= 1;
    EXPECT_THROW(read_manifest(changed), FormatError) << changed;
  }
}

TEST(Manifest, RejectsAFileWithoutAChecksum) {
  Manifest manifest = full_manifest();
  manifest.checksums.erase(3);
  EXPECT_THROW(read_manifest(write_manifest(manifest)), FormatError);
}

}  // namespace
}  // namespace ripstop
