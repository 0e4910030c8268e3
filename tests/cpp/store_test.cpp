#include "checkpoint/store.h"

#include <atomic>
#include <cstring>
#include <future>
#include <map>
#include <string>

#include <gmock/gmock.h>

#include "checkpoint/background_writer.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/state_file.h"
#include "ripstop/errors.h"
#include "scratch_directory.h"

namespace ripstop {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Optional;
using testing::Pair;
using testing::ThrowsMessage;

/// Can run out of space, fail at a chosen operation, or lose power there.
class FaultyDisk : public FileSystem {
 public:
  std::atomic<bool> full = false;
  int operations_left = -1;  ///< Until the fault.
  bool stays_down = false;   ///< As in a crash, after which nothing is cleaned up.
  bool failed = false;

  void write(const fs::path& path, std::span<const std::byte> bytes) override {
    if (!(failed && stays_down)) FileSystem::write(path, bytes.first(bytes.size() / 2));
    if (full) throw StorageError("No space left on device");
    operate();
    FileSystem::write(path, bytes);
  }

  void rename(const fs::path& from, const fs::path& to) override {
    operate();
    FileSystem::rename(from, to);
    unsynced_.push_back(to);
  }

  void remove(const fs::path& path) override {
    operate();
    FileSystem::remove(path);
  }

  void sync_directory(const fs::path& /*path*/) override {
    operate();
    unsynced_.clear();
  }

  /// Forgets the oldest name that was not synced, which is the worst order to lose them in.
  void lose_power() {
    if (!unsynced_.empty()) fs::remove(unsynced_.front());
  }

 private:
  void operate() {
    if (operations_left-- != 0 && !(failed && stays_down)) return;
    failed = true;
    throw StorageError("Input/output error");
  }

  std::vector<fs::path> unsynced_;
};

std::string content_of(CheckpointNumber number) {
  const Fd file = to_memory_file({{}, {{"state", std::to_string(number)}}});
  return std::string(text_of(Mapping(file, Mapping::Access::kRead).bytes()));
}

/// A checkpoint in mid-call, perhaps after a finished call whose state is the file `earlier`.
Manifest manifest_of(CheckpointNumber number, std::optional<CheckpointNumber> earlier = {}) {
  Manifest manifest{.number = number, .open = OpenCall{.file = number}};
  if (earlier) manifest.finished.push_back({.file = earlier});
  return manifest;
}

struct Store : testing::Test {
  ScratchDirectory directory;
  FaultyDisk disk;
  CheckpointStore store{disk, directory.path(), 2};

  void save(const Manifest& manifest) {
    store.write_file(manifest.number, bytes_of(content_of(manifest.number)));
    store.commit(manifest);
  }

  void save_up_to(CheckpointNumber last) {
    for (CheckpointNumber number = 1; number <= last; ++number) save(manifest_of(number));
  }

  [[nodiscard]] CheckpointStore::Recovery restart() const {
    FileSystem healthy;
    return CheckpointStore(healthy, directory.path(), 2).recover();
  }

  void expect_fallback_to_first(const std::string& reason) const {
    const auto recovery = restart();
    EXPECT_EQ(recovery.manifest.value().number, 1U);
    EXPECT_EQ(recovery.last_number, 2U);
    EXPECT_THAT(recovery.damage, ElementsAre(AllOf(HasSubstr("000002"), HasSubstr(reason))));
    EXPECT_THAT(directory.names(), Contains("000002.json.damaged"));
    EXPECT_THAT(restart().damage, IsEmpty());
  }
};

TEST_F(Store, AnEmptyFolderHasNothingToResume) {
  EXPECT_FALSE(restart().manifest);
}

TEST_F(Store, KeepsTheLastFewAndWhatTheyReferTo) {
  directory.write("notes.json", "the user's own");
  save_up_to(2);
  for (const CheckpointNumber number : {3, 4, 5}) save(manifest_of(number, 2));
  EXPECT_THAT(directory.names(),
              ElementsAre("000002.safetensors", "000004.json", "000004.safetensors", "000005.json",
                          "000005.safetensors", "notes.json"));
  EXPECT_EQ(restart().manifest.value().number, 5U);
}

TEST_F(Store, EvaluationsDoNotPushOutTrainingStates) {
  save_up_to(2);
  Manifest manifest{.finished = {{.file = 2}}};
  for (manifest.number = 3; manifest.number < 7; ++manifest.number) {
    manifest.finished.push_back({.spec = {.kind = CallKind::kEvaluate}, .file = manifest.number});
    save(manifest);
  }
  EXPECT_THAT(directory.names(), Contains("000001.json"));
}

TEST_F(Store, FallsBackFromATruncatedFile) {
  save_up_to(2);
  fs::resize_file(store.file_path(2), 3);
  expect_fallback_to_first("3 bytes instead of");
}

TEST_F(Store, FallsBackFromAChangedFileAndKeepsIt) {
  save_up_to(2);
  directory.write(store.file_path(2), content_of(9));
  expect_fallback_to_first("checksum");
  EXPECT_EQ(directory.read("000002.safetensors.damaged"), content_of(9));
}

struct FrozenStore : Store {
  /// The state's own tensor is its number.
  void save_with(CheckpointNumber number, std::uint32_t frozen) {
    const Fd file = to_memory_file(
        {{{"own", DType::kUInt32, {}, &number}, {"base", DType::kUInt32, {}, &frozen}},
         {{std::string(kFrozenField), R"(["base"])"}}});
    store.write_file(number, Mapping(file, Mapping::Access::kRead).bytes());
    store.commit(manifest_of(number));
  }

  [[nodiscard]] std::map<std::string, std::uint32_t> load(CheckpointNumber number) const {
    const Mapping file(open_state(store.file_path(number)), Mapping::Access::kRead);
    std::map<std::string, std::uint32_t> values;
    for (const Tensor& tensor : read_safetensors(file.bytes()).tensors) {
      std::memcpy(&values[tensor.name], tensor.data, sizeof(std::uint32_t));
    }
    return values;
  }

  [[nodiscard]] std::set<std::string> frozen_files() const {
    auto names = directory.names();
    std::erase_if(names, [](const auto& name) { return !name.ends_with(".frozen.safetensors"); });
    return names;
  }
};

TEST_F(FrozenStore, WritesFrozenTensorsOnlyWhenTheyChange) {
  for (const CheckpointNumber number : {1, 2, 3}) save_with(number, 70);
  store.recover();
  save_with(4, 70);
  EXPECT_THAT(frozen_files(), ElementsAre("000001.frozen.safetensors"));
  save_with(5, 71);
  EXPECT_THAT(load(4), ElementsAre(Pair("base", 70), Pair("own", 4)));
  EXPECT_THAT(load(5), ElementsAre(Pair("base", 71), Pair("own", 5)));
  save_with(6, 71);
  EXPECT_THAT(frozen_files(), ElementsAre("000005.frozen.safetensors"));
}

TEST_F(FrozenStore, FallsBackFromADamagedFrozenFile) {
  save_with(1, 70);
  save_with(2, 71);
  fs::resize_file(directory.path() / "000002.frozen.safetensors", 3);
  expect_fallback_to_first("frozen");
}

TEST_F(FrozenStore, KeepsAFrozenFileThatADamagedCheckpointWroteAndALaterOneNeeds) {
  save_with(1, 70);
  save_with(2, 70);
  fs::resize_file(store.manifest_path(1), 0);
  EXPECT_EQ(restart().manifest.value().number, 2U);
  EXPECT_THAT(load(2), Contains(Pair("base", 70)));
}

TEST_F(Store, FallsBackFromAMissingFile) {
  save_up_to(2);
  fs::remove(store.file_path(2));
  expect_fallback_to_first("missing");
}

TEST_F(Store, FallsBackFromAnEmptyManifest) {
  save_up_to(2);
  fs::resize_file(store.manifest_path(2), 0);
  expect_fallback_to_first("invalid JSON");
}

TEST_F(Store, AReaderPassesOverADamagedCheckpointAndLeavesItInPlace) {
  save_up_to(2);
  fs::resize_file(store.file_path(2), 1);
  const auto before = directory.names();
  EXPECT_EQ(CheckpointStore(disk, directory.path(), 1).inspect().manifest.value().number, 1U);
  EXPECT_EQ(directory.names(), before);
}

TEST_F(Store, ChangesNothingIfNoCheckpointIsWhole) {
  save_up_to(2);
  for (const CheckpointNumber number : {1, 2}) fs::resize_file(store.file_path(number), 1);
  const auto names = directory.names();
  EXPECT_THAT([&] { return restart(); }, ThrowsMessage<StorageError>(HasSubstr("new --dir")));
  EXPECT_EQ(directory.names(), names);
}

TEST_F(Store, NeverFallsBackPastACheckpointOfANewerRelease) {
  save_up_to(1);
  directory.write("000002.json", R"({"format": "ripstop-checkpoint", "version": 2})");
  const auto names = directory.names();
  EXPECT_THAT([&] { return restart(); }, ThrowsMessage<StorageError>(HasSubstr("Upgrade")));
  EXPECT_EQ(directory.names(), names);
}

/// Saves a second checkpoint with a fault at one operation. Returns whether the fault happened.
bool check_fault_at(int operation, bool crash) {
  SCOPED_TRACE(testing::Message() << (crash ? "crash" : "error") << " at operation " << operation);
  const ScratchDirectory directory;
  const auto save = [](CheckpointStore& store, CheckpointNumber number) {
    store.write_file(number, bytes_of(content_of(number)));
    store.commit(manifest_of(number));
  };
  FaultyDisk disk;
  CheckpointStore store(disk, directory.path(), 1);
  save(store, 1);
  disk.operations_left = operation;
  disk.stays_down = crash;
  try {
    save(store, 2);
  } catch (const StorageError&) {
    EXPECT_TRUE(disk.failed);
  }
  if (crash) disk.lose_power();

  FileSystem healthy;
  CheckpointStore restarted(healthy, directory.path(), 1);
  const auto recovery = restarted.recover();
  const CheckpointNumber found = recovery.manifest.value().number;
  EXPECT_THAT(recovery.damage, IsEmpty());
  EXPECT_TRUE(found == 2 || disk.failed);
  EXPECT_EQ(directory.read(restarted.file_path(found)), content_of(found));
  save(restarted, 3);
  EXPECT_THAT(directory.names(), ElementsAre("000003.json", "000003.safetensors"));
  return disk.failed;
}

TEST_F(Store, AFaultAtAnyFileOperationLeavesAWholeCheckpoint) {
  for (const bool crash : {false, true}) {
    int operation = 0;
    while (check_fault_at(operation, crash)) ++operation;
    EXPECT_GE(operation, 8);  // Write, rename and sync for both files, and two removals.
  }
}

TEST_F(Store, AFullDiskLosesNothingAndGetsItsSpaceBack) {
  save_up_to(2);
  const auto names = directory.names();
  disk.full = true;
  EXPECT_THROW(save(manifest_of(3)), StorageError);
  EXPECT_EQ(directory.names(), names);
  EXPECT_EQ(restart().manifest.value().number, 2U);
}

struct BackgroundWrite : Store {
  using Outcome = std::optional<std::string>;

  std::optional<BackgroundWriter> writer{std::in_place, disk, store};

  static std::map<CheckpointNumber, Fd> file_of(CheckpointNumber number) {
    std::map<CheckpointNumber, Fd> files;
    files[number] = memory_file_of(content_of(number));
    return files;
  }

  std::optional<std::string> flush() {
    const auto result = std::make_shared<std::promise<std::optional<std::string>>>();
    writer->flush(
        [result](std::optional<std::string> error) { result->set_value(std::move(error)); });
    return result->get_future().get();
  }

  std::future<Outcome> start(const Manifest& manifest) {
    const auto outcome = std::make_shared<std::promise<Outcome>>();
    auto future = outcome->get_future();
    writer->save(manifest, file_of(manifest.number),
                 [outcome](Outcome error) { outcome->set_value(std::move(error)); });
    return future;
  }

  std::string read(CheckpointNumber number) {
    return std::string(text_of(Mapping(writer->open(number), Mapping::Access::kRead).bytes()));
  }
};

TEST_F(BackgroundWrite, NeitherSavingNorReadingWaitsForTheDisk) {
  std::promise<void> resume;
  writer->save(manifest_of(1), file_of(1),
               [resumed = resume.get_future().share()](const Outcome&) { resumed.wait(); });
  auto second = start(manifest_of(2));
  EXPECT_EQ(read(2), content_of(2));
  EXPECT_FALSE(fs::exists(store.file_path(2)));
  resume.set_value();
  EXPECT_EQ(second.get(), std::nullopt);
  EXPECT_EQ(read(2), content_of(2));
}

TEST_F(BackgroundWrite, FinishesEverythingBeforeItIsDestroyed) {
  for (const CheckpointNumber number : {1, 2, 3}) start(manifest_of(number));
  writer->save_as(directory.path() / "final.safetensors", memory_file_of("model"),
                  [](const Outcome&) {});
  writer.reset();
  EXPECT_EQ(restart().manifest.value().number, 3U);
  EXPECT_EQ(directory.read("final.safetensors"), "model");
}

TEST_F(BackgroundWrite, KeepsACheckpointInMemoryUntilTheDiskHasRoom) {
  disk.full = true;
  EXPECT_THAT(start(manifest_of(1)).get(), Optional(HasSubstr("No space")));
  EXPECT_THAT(flush(), Optional(HasSubstr("No space")));
  EXPECT_EQ(read(1), content_of(1));
  disk.full = false;
  EXPECT_EQ(flush(), std::nullopt);
  EXPECT_EQ(restart().manifest.value().number, 1U);
}

TEST_F(BackgroundWrite, TheNextCheckpointWritesOnlyTheFailedFilesThatItNeeds) {
  disk.full = true;
  EXPECT_TRUE(start(manifest_of(1)).get());
  EXPECT_TRUE(start(manifest_of(2, 1)).get());
  disk.full = false;
  EXPECT_EQ(start(manifest_of(3, 1)).get(), std::nullopt);
  EXPECT_THAT(directory.names(),
              ElementsAre("000001.safetensors", "000003.json", "000003.safetensors"));
  EXPECT_THROW(writer->open(2), StorageError);
}

}  // namespace
}  // namespace ripstop
