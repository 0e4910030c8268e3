// Cuts the writing of checkpoints at each file operation, and tries each disk that a loss of power
// could then leave.
#include <map>
#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "checkpoint/safetensors.h"
#include "checkpoint/state_file.h"
#include "checkpoint/store.h"
#include "scratch_directory.h"

namespace ripstop {
namespace {

/// Passes all on to the real disk, and notes after each operation what may have survived. A name
/// is safe only once its folder is synced, and until then any of the changes to names may be lost.
class RecordingDisk : public FileSystem {
 public:
  using Image = std::map<std::string, std::string>;

  /// With the checkpoints that had been reported as saved by then.
  std::set<std::pair<CheckpointNumber, Image>> images;
  CheckpointNumber saved = 0;

  void write(const std::filesystem::path& path, std::span<const std::byte> bytes) override {
    FileSystem::write(path, bytes);
    const std::string whole(text_of(bytes));
    unsynced_.push_back({"", path.filename(), ""});
    // Data that is not yet synced may be missing, cut off, or zeros in place of the end.
    const std::string half = whole.substr(0, whole.size() / 2);
    for (const std::string& part :
         {std::string(), half, half + std::string(half.size(), '\0'), whole}) {
      unsynced_.back().content = part;
      cut();
    }
  }

  void rename(const std::filesystem::path& from, const std::filesystem::path& to) override {
    unsynced_.push_back({from.filename(), to.filename(), read_file(from)});
    FileSystem::rename(from, to);
    cut();
  }

  void remove(const std::filesystem::path& path) override {
    FileSystem::remove(path);
    unsynced_.push_back({path.filename(), "", ""});
    cut();
  }

  void sync_directory(const std::filesystem::path& /*path*/) override {
    synced_ = image_with(~0U);
    unsynced_.clear();
    cut();
  }

  void cut() {
    for (unsigned kept = 0; kept < 1U << unsynced_.size(); ++kept) {
      images.emplace(saved, image_with(kept));
    }
  }

 private:
  struct Change {
    std::string removed;
    std::string added;
    std::string content;
  };

  [[nodiscard]] Image image_with(unsigned kept) const {
    Image image = synced_;
    for (const Change& change : unsynced_) {
      if (std::exchange(kept, kept / 2) % 2 == 0) continue;
      image.erase(change.removed);
      if (!change.added.empty()) image[change.added] = change.content;
    }
    return image;
  }

  Image synced_;
  std::vector<Change> unsynced_;
};

/// Checkpoint 3 brings new frozen tensors, and from it on they refer to a call that ended at 2.
void save_numbered(CheckpointStore& store, CheckpointNumber number) {
  const std::uint32_t frozen = number / 3;
  const Fd state =
      to_memory_file({{{"own", DType::kUInt32, {}, &number}, {"base", DType::kUInt32, {}, &frozen}},
                      {{std::string(kFrozenField), R"(["base"])"}}});
  Manifest manifest{.number = number, .open = OpenCall{.file = number}};
  if (number > 2) manifest.finished.push_back({.file = 2});
  store.write_file(number, Mapping(state, Mapping::Access::kRead).bytes());
  store.commit(manifest);
}

std::map<std::string, std::string> tensors_in(const std::filesystem::path& path) {
  const Mapping file(open_state(path), Mapping::Access::kRead);
  std::map<std::string, std::string> tensors;
  for (const Tensor& tensor : read_safetensors(file.bytes()).tensors) {
    tensors[tensor.name] = text_of(tensor.bytes());
  }
  return tensors;
}

TEST(PowerLoss, AtAnyOperationLeavesTheLastSavedCheckpointOrTheNextWhole) {
  const ScratchDirectory original;
  RecordingDisk disk;
  CheckpointStore store(disk, original.path(), 1);
  std::map<CheckpointNumber, std::map<std::string, std::string>> expected;
  for (CheckpointNumber number = 1; number <= 5; ++number) {
    save_numbered(store, number);
    disk.saved = number;
    disk.cut();
    expected[number] = tensors_in(store.file_path(number));
  }

  EXPECT_GT(disk.images.size(), 100U);
  for (const auto& [saved, image] : disk.images) {
    const ScratchDirectory after;
    for (const auto& [name, content] : image) after.write(name, content);
    SCOPED_TRACE(testing::PrintToString(after.names()));
    FileSystem healthy;
    CheckpointStore restarted(healthy, after.path(), 1);
    const auto recovery = restarted.recover();
    EXPECT_THAT(recovery.damage, testing::IsEmpty());
    const CheckpointNumber found = recovery.manifest ? recovery.manifest->number : 0;
    ASSERT_THAT(found, testing::AnyOf(saved, saved + 1));
    if (found == 0) continue;
    for (const CheckpointNumber file : recovery.manifest->files()) {
      EXPECT_EQ(tensors_in(restarted.file_path(file)), expected.at(file));
    }
  }
}

}  // namespace
}  // namespace ripstop
