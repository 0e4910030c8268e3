// What a checkpoint says about its job. docs/formats.md describes the file.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "plan/cursor.h"
#include "ripstop/data.h"
#include "ripstop/metric.h"
#include "ripstop/state.h"

namespace ripstop {

/// Checkpoints count from 1. Each adds one safetensors file, which later ones may refer to.
using CheckpointNumber = std::uint32_t;

enum class CallKind : std::uint8_t { kSteps, kEvaluate };

/// What a script asks for in one call to `steps` or `evaluate`.
struct CallSpec {
  CallKind kind = CallKind::kSteps;
  std::uint32_t job = 0;  ///< Which of the script's Job objects, in order of first use.
  std::uint64_t epochs = 0;
  std::vector<Field> settings;           ///< All else that decides the result, such as `engines`.
  std::vector<std::string> fingerprint;  ///< Digests of a few samples; empty where unreadable.
  std::uint64_t max_steps = kNoLimit;
};

struct FinishedCall {
  CallSpec spec;
  Cursor cursor;
  bool exhausted = false;  ///< It ran out of epochs or steps, rather than being stopped.
  std::string result;      ///< The caller's own text.
  Metrics metrics;         ///< An evaluation's means.
  /// The state at its end, or an evaluation's gathered tensors.
  std::optional<CheckpointNumber> file;
};

struct OpenCall {
  CallSpec spec;
  Cursor cursor;                         ///< Of `file`.
  std::optional<CheckpointNumber> file;  ///< None until its first checkpoint.
};

struct FileChecksum {
  std::uint64_t bytes = 0;
  std::string sha256;
};

/// The frozen tensors of a state, which checkpoint `number` has written.
struct FrozenFile {
  CheckpointNumber number = 0;
  FileChecksum checksum;
};

struct Manifest {
  CheckpointNumber number = 0;
  std::string id;                  ///< Random, and the same through all of a job's resumes.
  std::uint64_t seed = 0;          ///< What processes are seeded with before the script begins.
  std::uint32_t threads = 0;       ///< Per worker; 0 until decided.
  std::vector<Field> environment;  ///< Software and hardware that decide the bits.
  std::vector<FinishedCall> finished;
  std::optional<OpenCall> open;
  std::map<CheckpointNumber, FileChecksum> checksums;  ///< Filled in by the store.
  std::map<CheckpointNumber, FrozenFile> frozen;       ///< Likewise, for files that have one.

  /// The files that a resume from here needs.
  [[nodiscard]] std::set<CheckpointNumber> files() const;
  /// The step at which a resume from here goes on.
  [[nodiscard]] std::uint64_t step() const;
  /// Whether both need `file`, for the same point of the same job.
  [[nodiscard]] bool shares_file(const Manifest& other, CheckpointNumber file) const;
  /// Whether its own file is a training state, not an evaluation's result.
  [[nodiscard]] bool holds_state() const;
};

std::string write_manifest(const Manifest& manifest);

/// Throws FormatError if it is damaged, and StorageError if a newer release wrote it.
Manifest read_manifest(std::string_view text);

}  // namespace ripstop
