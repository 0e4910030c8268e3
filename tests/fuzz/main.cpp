// ripstop_fuzz                                  lists the targets
// ripstop_fuzz --seeds=FOLDER                   writes each one's seeds to FOLDER/TARGET/
// ripstop_fuzz --target=NAME [libFuzzer's ...]  fuzzes one, or runs it on the files that are named
//
// libFuzzer passes over options with two hyphens.
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <optional>

#include "targets.h"

namespace ripstop::fuzz {
namespace {

std::optional<Target> chosen;

void write_seeds(const std::filesystem::path& folder) {
  for (const Target& target : all_targets()) {
    int number = 0;
    for (const std::string& seed : target.seeds()) {
      put_file(folder / target.name / ("seed-" + std::to_string(++number)), seed);
    }
  }
}

void choose(std::string_view option) {
  if (constexpr std::string_view kSeeds = "--seeds="; option.starts_with(kSeeds)) {
    write_seeds(option.substr(kSeeds.size()));
    std::exit(0);
  }
  for (const Target& target : all_targets()) {
    if (option == "--target=" + target.name) chosen = target;
  }
  if (chosen) return;
  for (const Target& target : all_targets()) std::cout << target.name << '\n';
  std::exit(option.empty() ? 0 : 2);
}

}  // namespace
}  // namespace ripstop::fuzz

extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  ripstop::fuzz::choose(*count > 1 ? (*arguments)[1] : "");
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  accepts(*ripstop::fuzz::chosen, {reinterpret_cast<const char*>(data), size});
  return 0;
}
