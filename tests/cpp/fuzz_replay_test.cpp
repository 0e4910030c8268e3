// The fuzz targets, on their seeds and on inputs that once did harm.
#include <gmock/gmock.h>

#include "fuzz/targets.h"

namespace ripstop::fuzz {
namespace {

using namespace std::string_literals;

TEST(FuzzTargets, AcceptTheirSeeds) {
  for (const Target& target : all_targets()) {
    const Inputs seeds = target.seeds();
    EXPECT_FALSE(seeds.empty()) << target.name;
    for (const std::string& seed : seeds) {
      EXPECT_NO_THROW(target.run(seed)) << target.name << ": " << testing::PrintToString(seed);
    }
  }
}

TEST(FuzzTargets, ThrowOnlyErrorsForSeedsThatAreDamaged) {
  constexpr std::size_t kPlaces = 8;
  for (const Target& target : all_targets()) {
    const std::string seed = target.seeds().back();
    for (std::size_t place = 0; place < kPlaces; ++place) {
      const std::size_t at = place * seed.size() / kPlaces;
      std::string changed = seed;
      changed[at] = '\xff';
      EXPECT_NO_THROW(accepts(target, seed.substr(0, at))) << target.name << " cut at " << at;
      EXPECT_NO_THROW(accepts(target, changed)) << target.name << " changed at " << at;
    }
  }
}

struct Finding {
  std::string target;
  std::string input;
  std::string refusal;
};

std::string tensor_entry(const std::string& name, const std::string& dtype, int count, int end) {
  return '"' + name + R"(": {"dtype": ")" + dtype + R"(", "shape": [)" + std::to_string(count) +
         R"(], "data_offsets": [0, )" + std::to_string(end) + "]}";
}

std::vector<Finding> findings() {
  const auto stream = [](const std::string& shards, const std::string& shard) {
    return R"({"__metadata__": {"data.shards": "{\"shards\": )" + shards +
           R"(, \"unended\": [{\"shard\": )" + shard + R"(, \"position\": \"\"}]}"}})";
  };
  return {
      {"data_position", "{" + tensor_entry("data.samples", "U8", 9, 9) + "}\n123456789",
       "data.samples as U8"},
      {"data_position", "{" + tensor_entry("data.ends", "U64", 1, 8) + "}\n12345678", "do not fit"},
      {"data_position", stream("2", "2"), "out of range"},
      {"data_position", stream("4294967297", "0"), "out of range"},
      {"events", R"({"time": 1.0, "event": "start", "version": 2})", "has version 2"},
      {"safetensors",
       safetensors_of("{" + tensor_entry("a", "U8", 2, 2) + ", " + tensor_entry("b", "U8", 1, 1) +
                      "}\n12"),
       "overlap"},
      {"negotiation", joined({"\1\0\0\0\1\7"s}), "unknown kind"},
      {"address", "hub\r\nX-Header:80", "needs HOST:PORT"},
  };
}

TEST(FuzzTargets, RefuseWhatOnceDidHarm) {
  const std::vector<Target> targets = all_targets();
  for (const Finding& finding : findings()) {
    const auto target = std::ranges::find(targets, finding.target, &Target::name);
    ASSERT_NE(target, targets.end()) << finding.target;
    EXPECT_THAT([&] { target->run(finding.input); },
                testing::ThrowsMessage<Error>(testing::HasSubstr(finding.refusal)));
  }
}

}  // namespace
}  // namespace ripstop::fuzz
