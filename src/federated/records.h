// The small JSON files in which hubs, nodes and experiments keep their state.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "base/json.h"
#include "net/identity.h"

namespace ripstop::federated {

/// A JSON object with a `format` and a `version`. Readers always find it whole. All methods throw
/// StorageError.
class Record {
 public:
  Record(std::filesystem::path path, std::string_view format);

  [[nodiscard]] bool exists() const;
  /// Empty if there is no file.
  [[nodiscard]] json::object read() const;
  void write(const json::object& content) const;
  /// Reads, edits and writes, while other processes that would do so wait.
  void change(const std::function<void(json::object&)>& edit) const;

 private:
  std::filesystem::path path_;
  std::string format_;
};

/// The object at `key`, which is added if need be.
json::object& section(json::object& content, std::string_view key);

/// Creates the folder if need be, and closes it to other users. Returns its absolute path.
std::filesystem::path private_folder(const std::filesystem::path& path);

/// The key in `folder`, which is made on first use. Throws StorageError.
Identity identity_in(const std::filesystem::path& folder);

/// Unix time in seconds.
double time_now();

}  // namespace ripstop::federated
