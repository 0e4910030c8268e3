#include "checkpoint/state_file.h"

#include <fcntl.h>

#include <algorithm>
#include <deque>
#include <map>
#include <set>

#include "base/file_system.h"
#include "base/json.h"
#include "checkpoint/safetensors.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

constexpr std::string_view kReferenceField = "frozen_file";

}  // namespace

Snapshot split_off_frozen(Snapshot& state) {
  std::set<std::string> names;
  for (const Field& field : state.fields) {
    if (field.name.substr(0, field.name.find('@')) != kFrozenField) continue;
    const json::value list = parse_object("{\"names\":" + field.value + "}");
    for (const json::value& name : array_of(member(list, "names"))) names.insert(string_of(name));
  }
  const auto frozen = std::ranges::stable_partition(
      state.tensors, [&](const Tensor& tensor) { return !names.contains(tensor.name); });
  Snapshot part{{frozen.begin(), frozen.end()}, {}};
  state.tensors.erase(frozen.begin(), frozen.end());
  return part;
}

void refer_to_frozen(Snapshot& state, const std::string& name) {
  state.fields.push_back({std::string(kReferenceField), name});
}

bool holds_tensors(const std::filesystem::path& path, std::span<const Tensor> tensors) try {
  const Mapping file(open_file(path, O_RDONLY), Mapping::Access::kRead);
  std::map<std::string, Tensor> stored;
  for (const Tensor& tensor : read_safetensors(file.bytes()).tensors) stored[tensor.name] = tensor;
  return stored.size() == tensors.size() && std::ranges::all_of(tensors, [&](const Tensor& ours) {
           const auto theirs = stored.find(ours.name);
           return theirs != stored.end() && theirs->second.dtype == ours.dtype &&
                  theirs->second.shape == ours.shape &&
                  text_of(theirs->second.bytes()) == text_of(ours.bytes());
         });
} catch (const Error&) {
  return false;
}

Snapshot join_parts(std::span<const Snapshot> parts) {
  Snapshot whole;
  std::set<std::string_view> tensors;
  std::set<std::string_view> fields;
  for (const Snapshot& part : parts) {
    for (const Tensor& tensor : part.tensors) {
      if (tensors.insert(tensor.name).second) whole.tensors.push_back(tensor);
    }
    for (const Field& field : part.fields) {
      if (fields.insert(field.name).second) whole.fields.push_back(field);
    }
  }
  return whole;
}

Fd join_files(std::span<const Fd> parts) {
  std::deque<Mapping> mappings;
  std::vector<Snapshot> snapshots;
  snapshots.reserve(parts.size());
  for (const Fd& part : parts) {
    snapshots.push_back(
        read_safetensors(mappings.emplace_back(part, Mapping::Access::kRead).bytes()));
  }
  return to_memory_file(join_parts(snapshots));
}

Fd to_memory_file(const Snapshot& snapshot) {
  const SafetensorsWriter writer(snapshot);
  Fd file = create_memory_file(writer.size_bytes());
  writer.write(Mapping(file, Mapping::Access::kWrite).bytes());
  return file;
}

Fd open_state(const std::filesystem::path& path) {
  Fd file = open_file(path, O_RDONLY);
  const Mapping own(file, Mapping::Access::kRead);
  Snapshot state = read_safetensors(own.bytes());
  const auto reference = std::ranges::find(state.fields, kReferenceField, &Field::name);
  if (reference == state.fields.end()) return file;

  const auto name = std::filesystem::path(reference->value).filename();
  const Mapping frozen(open_file(path.parent_path() / name, O_RDONLY), Mapping::Access::kRead);
  state.fields.erase(reference);
  std::ranges::copy(read_safetensors(frozen.bytes()).tensors, std::back_inserter(state.tensors));
  return to_memory_file(state);
}

}  // namespace ripstop
