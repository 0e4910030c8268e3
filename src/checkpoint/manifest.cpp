#include "checkpoint/manifest.h"

#include <charconv>

#include <fmt/format.h>

#include "base/fd.h"
#include "base/hash.h"
#include "base/json.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

constexpr std::string_view kFormat = "ripstop-checkpoint";
constexpr std::uint64_t kVersion = 1;

json::object to_json(const std::vector<Field>& fields) {
  json::object object;
  for (const Field& field : fields) object[field.name] = field.value;
  return object;
}

std::vector<Field> fields_from(const json::value& value) {
  std::vector<Field> fields;
  for (const auto& item : object_of(value)) {
    fields.push_back({std::string(item.key()), string_of(item.value())});
  }
  return fields;
}

// Floats are stored as text, which keeps every bit as well as NaN and the infinities.
double float_from(const json::value& value) {
  const std::string text = string_of(value);
  double number = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc{}) {
    throw FormatError(fmt::format("{} is not a number", text));
  }
  return number;
}

std::uint32_t small_count_of(const json::value& value) {
  const std::uint64_t count = count_of(value);
  if (count > UINT32_MAX) throw FormatError(fmt::format("{} is out of range", count));
  return static_cast<std::uint32_t>(count);
}

json::value limit_to_json(std::uint64_t limit) {
  return limit == kNoLimit ? nullptr : json::value(limit);
}

std::uint64_t limit_from(const json::value& value) {
  return value.is_null() ? kNoLimit : count_of(value);
}

json::object file_to_json(CheckpointNumber number, const FileChecksum& checksum) {
  return {{"number", number}, {"bytes", checksum.bytes}, {"sha256", checksum.sha256}};
}

FileChecksum checksum_from(const json::value& file) {
  return {count_of(member(file, "bytes")), string_of(member(file, "sha256"))};
}

template <class Call>
json::object call_to_json(const Call& call) {
  const CallSpec& spec = call.spec;
  json::array fingerprint;
  for (const std::string& digest : spec.fingerprint) fingerprint.emplace_back(digest);
  return {{"kind", spec.kind == CallKind::kSteps ? "steps" : "evaluate"},
          {"job", spec.job},
          {"epochs", limit_to_json(spec.epochs)},
          {"max_steps", limit_to_json(spec.max_steps)},
          {"settings", to_json(spec.settings)},
          {"fingerprint", std::move(fingerprint)},
          {"step", call.cursor.step},
          {"epoch", call.cursor.epoch},
          {"step_in_epoch", call.cursor.step_in_epoch},
          {"file", call.file ? json::value(*call.file) : json::value()}};
}

template <class Call>
Call call_from(const json::value& value) {
  Call call;
  const std::string kind = string_of(member(value, "kind"));
  if (kind != "steps" && kind != "evaluate") throw FormatError("a call is of an unknown kind");
  call.spec.kind = kind == "steps" ? CallKind::kSteps : CallKind::kEvaluate;
  call.spec.job = small_count_of(member(value, "job"));
  call.spec.epochs = limit_from(member(value, "epochs"));
  call.spec.max_steps = limit_from(member(value, "max_steps"));
  call.spec.settings = fields_from(member(value, "settings"));
  for (const json::value& digest : array_of(member(value, "fingerprint"))) {
    call.spec.fingerprint.push_back(string_of(digest));
  }
  call.cursor = {count_of(member(value, "step")), count_of(member(value, "epoch")),
                 count_of(member(value, "step_in_epoch"))};
  if (const json::value& file = member(value, "file"); !file.is_null()) {
    call.file = small_count_of(file);
  }
  return call;
}

json::object finished_to_json(const FinishedCall& call) {
  json::object object = call_to_json(call);
  object["exhausted"] = call.exhausted;
  object["result"] = call.result;
  json::object& metrics = object["metrics"].emplace_object();
  for (const Metric& metric : call.metrics) {
    metrics[metric.name] = json::object{{"value", fmt::to_string(metric.value)},
                                        {"weight", fmt::to_string(metric.weight)}};
  }
  return object;
}

FinishedCall finished_from(const json::value& value) {
  auto call = call_from<FinishedCall>(value);
  call.exhausted = bool_of(member(value, "exhausted"));
  call.result = string_of(member(value, "result"));
  for (const auto& metric : object_of(member(value, "metrics"))) {
    call.metrics.push_back({std::string(metric.key()), float_from(member(metric.value(), "value")),
                            float_from(member(metric.value(), "weight"))});
  }
  return call;
}

}  // namespace

std::set<CheckpointNumber> Manifest::files() const {
  std::set<CheckpointNumber> numbers;
  for (const FinishedCall& call : finished) {
    if (call.file) numbers.insert(*call.file);
  }
  if (open && open->file) numbers.insert(*open->file);
  return numbers;
}

std::uint64_t Manifest::step() const {
  if (open && open->file) return open->cursor.step;
  return finished.empty() ? 0 : finished.back().cursor.step;
}

bool Manifest::shares_file(const Manifest& other, CheckpointNumber file) const {
  using Point = std::optional<std::pair<std::size_t, Cursor>>;
  const auto point_in = [file](const Manifest& manifest) -> Point {
    const auto& calls = manifest.finished;
    const auto call = std::ranges::find(calls, file, &FinishedCall::file);
    if (call != calls.end()) return std::pair(call - calls.begin(), call->cursor);
    if (!manifest.open || manifest.open->file != file) return std::nullopt;
    return std::pair(calls.size(), manifest.open->cursor);
  };
  return id == other.id && point_in(*this) && point_in(*this) == point_in(other);
}

bool Manifest::holds_state() const {
  return open || (!finished.empty() && finished.back().spec.kind == CallKind::kSteps);
}

std::string write_manifest(const Manifest& manifest) {
  json::array finished;
  for (const FinishedCall& call : manifest.finished) finished.emplace_back(finished_to_json(call));
  json::array files;
  for (const auto& [number, checksum] : manifest.checksums) {
    json::object file = file_to_json(number, checksum);
    if (const auto frozen = manifest.frozen.find(number); frozen != manifest.frozen.end()) {
      file["frozen"] = file_to_json(frozen->second.number, frozen->second.checksum);
    }
    files.emplace_back(std::move(file));
  }
  const json::object body{
      {"number", manifest.number},
      {"id", manifest.id},
      {"seed", manifest.seed},
      {"threads", manifest.threads},
      {"environment", to_json(manifest.environment)},
      {"finished_calls", std::move(finished)},
      {"open_call", manifest.open ? json::value(call_to_json(*manifest.open)) : json::value()},
      {"files", std::move(files)}};
  return to_indented_text(json::object{{"format", kFormat},
                                       {"version", kVersion},
                                       {"sha256", sha256(bytes_of(to_text(body)))},
                                       {"checkpoint", body}});
}

Manifest read_manifest(std::string_view text) {
  const json::value root = parse_loose_object(text);  // A C++ program's texts may be any bytes.
  if (string_of(member(root, "format")) != kFormat) throw FormatError("it is no Ripstop manifest");
  const std::uint64_t version = count_of(member(root, "version"));
  if (version == 0) throw FormatError("no checkpoint format has version 0");
  if (version > kVersion) {
    throw StorageError(fmt::format(
        "it has checkpoint format {}, and this release reads up to {}. Upgrade Ripstop.", version,
        kVersion));
  }
  const json::value& body = member(root, "checkpoint");
  if (string_of(member(root, "sha256")) != sha256(bytes_of(to_text(body)))) {
    throw FormatError("the manifest does not match its checksum");
  }

  Manifest manifest;
  manifest.number = small_count_of(member(body, "number"));
  manifest.id = string_of(member(body, "id"));
  manifest.seed = count_of(member(body, "seed"));
  manifest.threads = small_count_of(member(body, "threads"));
  manifest.environment = fields_from(member(body, "environment"));
  for (const json::value& call : array_of(member(body, "finished_calls"))) {
    manifest.finished.push_back(finished_from(call));
  }
  if (const json::value& call = member(body, "open_call"); !call.is_null()) {
    manifest.open = call_from<OpenCall>(call);
  }
  for (const json::value& file : array_of(member(body, "files"))) {
    const CheckpointNumber number = small_count_of(member(file, "number"));
    manifest.checksums[number] = checksum_from(file);
    if (const json::value* frozen = object_of(file).if_contains("frozen")) {
      manifest.frozen[number] = {small_count_of(member(*frozen, "number")), checksum_from(*frozen)};
    }
  }
  for (const CheckpointNumber number : manifest.files()) {
    if (!manifest.checksums.contains(number)) throw FormatError("a file has no checksum");
  }
  return manifest;
}

}  // namespace ripstop
