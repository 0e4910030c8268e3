// What a run folder holds.
#include <algorithm>

#include "../cpp/scratch_directory.h"
#include "base/hash.h"
#include "base/json.h"
#include "checkpoint/manifest.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/state_file.h"
#include "cluster/control.h"
#include "cluster/event_log.h"
#include "cluster/hosts_file.h"
#include "report/follower.h"
#include "report/report.h"
#include "report/tensorboard_log.h"
#include "targets.h"
#include "worker/feed.h"

namespace ripstop::fuzz {
namespace {

std::string written(const Snapshot& snapshot) {
  const SafetensorsWriter writer(snapshot);
  std::string bytes(writer.size_bytes(), '\0');
  writer.write(std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

void json_text(std::string_view input) {
  // Boost before 1.83 may read a number off by its last digit, so only the form is compared.
  const json::object object = parse_loose_object(input);
  for (const std::string& text : {to_text(object), to_indented_text(object)}) {
    require(surely([&] { return parse_loose_object(text); }).size() == object.size(),
            "JSON changes when it is printed");
  }
}

void safetensors(std::string_view input) {
  const Snapshot read = read_safetensors(bytes_of(input));
  std::size_t total = 0;
  for (const Tensor& tensor : read.tensors) total += tensor.bytes().size();
  require(total <= input.size(), "tensors are larger than their file");
  const std::string copy = surely([&] { return written(read); });
  require(surely([&] { return written(read_safetensors(bytes_of(copy))); }) == copy,
          "a snapshot changes when it is written");
}

Snapshot small_state() {
  return {{{"model.w", DType::kFloat32, {2, 1}, "abcdefgh"},
           {"model.b", DType::kBFloat16, {}, "ij"},
           {"empty", DType::kBool, {0, 3}, nullptr}},
          {{"frozen@0", R"(["model.w"])"}}};
}

/// A state and its frozen tensors, which are also taken for two stages' parts.
void state_files(std::string_view input) {
  static const ScratchDirectory kFolder;
  const Inputs parts = parts_of(input);
  if (parts.size() != 2) throw UsageError("it needs two files");
  const std::string state = safetensors_of(parts[0]);
  const std::string frozen = safetensors_of(parts[1]);
  put_file(kFolder.path() / "state", state);
  put_file(kFolder.path() / "frozen", frozen);
  const Mapping file(open_state(kFolder.path() / "state"), Mapping::Access::kRead);
  Snapshot whole = surely([&] { return read_safetensors(file.bytes()); });
  holds_tensors(kFolder.path() / "frozen", split_off_frozen(whole).tensors);
  const std::array stages{read_safetensors(bytes_of(state)), read_safetensors(bytes_of(frozen))};
  written(join_parts(stages));
}

Inputs state_seeds() {
  Snapshot state = small_state();
  const Snapshot frozen = split_off_frozen(state);
  refer_to_frozen(state, "frozen");
  return {joined({without_length(written(state)), without_length(written(frozen))})};
}

void data_position(std::string_view input) {
  const std::string file = safetensors_of(input);
  Snapshot state = read_safetensors(bytes_of(file));
  Feed feed({});
  feed.take_from(state);
  const std::string shards = feed.shards();
  require(surely([&] { return Feed({.place = {.shards = shards}}).shards(); }) == shards,
          "a stream's position changes when it is written");
  feed.add_to(state, {.step_in_epoch = 1});
}

Inputs position_seeds() {
  const std::array<std::uint64_t, 3> numbers{1, 2, 0};
  const std::string shards =
      R"({"shards": 3, "unended": [{"shard": 0, "position": "a"}, {"shard": 2, "position": ""}]})";
  return {without_length(written({{}, {{"data.shards", shards}}})),
          without_length(written({{{"data.samples", DType::kUInt64, {2}, &numbers[1]},
                                   {"data.ends", DType::kUInt64, {2}, numbers.data()}}}))};
}

/// The checksum is made right, or no mutation would get past it.
void manifest(std::string_view input) {
  json::object root = parse_object(input);
  root["sha256"] = sha256(bytes_of(to_text(root["checkpoint"])));
  const Manifest read = read_manifest(to_text(root));
  const std::string text = write_manifest(read);
  require(surely([&] { return write_manifest(read_manifest(text)); }) == text,
          "a manifest changes when it is written");
  std::ignore = read.shares_file(read, read.number);
  std::ignore = read.step();
}

Inputs manifest_seeds() {
  const CallSpec spec{.epochs = 2, .settings = {{"engines", "8"}}, .fingerprint = {"ab"}};
  return {write_manifest({.number = 2,
                          .id = "job",
                          .environment = {{"torch", "2"}},
                          .finished = {{.spec = spec, .metrics = {{"loss", 0.5, 2}}, .file = 1}},
                          .open = OpenCall{spec, {}, 2},
                          .checksums = {{1, {10, "ab"}}, {2, {20, "cd"}}},
                          .frozen = {{2, {1, {5, "ef"}}}}})};
}

void events(std::string_view input) {
  const ScratchDirectory folder;
  put_file(folder.path() / "events.jsonl", input);
  check_events_version(folder.path());  // Nothing else may keep a report from being made.
  surely([&] { return parse_loose_object(to_text(read_report(folder.path()))); });
  job_status(folder.path());
  read_events_after(folder.path(), last_event_time(folder.path()) / 2);
  TensorBoardLog tensorboard(folder.path());
  for (const std::string_view line : lines_of(input)) tensorboard.take(line);
  EventLog(folder.path()).append("{}");
}

constexpr std::string_view kEvents =
    R"({"time": 1.0, "event": "start", "version": 1, "pid": 7, "workers": 2}
{"time": 2.0, "event": "join", "worker": 1, "host": "a"}
{"time": 3.0, "event": "step", "step": 0, "epoch": 0, "loss": 0.5, "workers": 1, "samples": 8}
{"time": 4.0, "event": "step", "step": 1, "epoch": 0, "loss": null, "metrics": {"a": 1}, "job": 1}
{"time": 4.5, "event": "checkpoint", "step": 1, "seen_by": "a"}
{"time": 5.0, "event": "leave", "worker": 1, "cause": "died", "traceback": "t"}
{"time": 6.0, "event": "rollback", "step": 0, "from_step": 2}
{"time": 7.0, "event": "eval", "step": 0, "call": 0, "metrics": {"accuracy": 0.9}}
{"time": 8.0, "event": "done", "message": "m"}
{"time": 9)";

class SilentMonitors final : public Monitors {
  void on_train_begin() override {}
  void on_step(std::string_view /*line*/) override {}
  void on_eval(std::string_view /*line*/) override {}
  void on_train_end() override {}
  std::string state() override { return "state"; }
  void on_save(const std::filesystem::path& /*record*/) override {}
};

/// The monitors' record, and the events.
void monitors(std::string_view input) {
  Inputs parts = parts_of(input);
  parts.resize(2);
  const ScratchDirectory folder;
  put_file(folder.path() / "monitors" / "0.state", parts.front());
  put_file(folder.path() / "events.jsonl", parts.back());
  Follower follower(folder.path(), 0);
  follower.load();
  SilentMonitors silent;
  surely([&] { follower.finish(silent, 2); });
  require(surely([&] { return follower.recorded_end(); }) == 2U, "a record is not read back");
}

constexpr std::string_view kMonitorsRecord =
    R"({"version": 1, "time": 4.0, "next_step": 0, "evaluations_read": 0, )"
    R"("evaluations_given": 0, "began": true, "ended_at": null})"
    "\n[]";

void hosts_file(std::string_view input) {
  static const ScratchDirectory kFolder;
  const auto rewritten = [](std::string_view text) {
    put_file(kFolder.path() / kHostsFileName, text);
    return write_hosts_file(read_hosts_file(kFolder.path()));
  };
  const std::string text = surely([&] { return rewritten(input); });
  require(rewritten(text) == text, "hosts.json changes when it is written");
}

}  // namespace

std::vector<Target> file_targets() {
  return {
      {"json", json_text, these({R"({"a": [1, -2.5e3, "é\n", null, {"b": true}], "c": {}})"})},
      {"safetensors", safetensors, these({written(small_state())})},
      {"state_files", state_files, state_seeds},
      {"data_position", data_position, position_seeds},
      {"manifest", manifest, manifest_seeds},
      {"events", events, these({std::string(kEvents)})},
      {"monitors", monitors, these({joined({std::string(kMonitorsRecord), std::string(kEvents)})})},
      {"hosts_file", hosts_file,
       these({write_hosts_file({"job", 1, {{1, "a", {"10.0.0.1", 7000}}}})})},
  };
}

}  // namespace ripstop::fuzz
