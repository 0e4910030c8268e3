#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/manifest.h"
#include "coordinator/messages.h"

namespace ripstop {

/// The script's calls so far, and the checkpoint files that stand for them. It is the manifest of
/// the next checkpoint in the making.
class Ledger {
 public:
  struct Verdict {
    std::optional<std::string> mismatch;
    std::vector<std::string> warnings;
  };

  /// New checkpoints are numbered after `manifest.number`.
  explicit Ledger(Manifest manifest) : manifest_(std::move(manifest)) {}

  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  [[nodiscard]] const std::optional<OpenCall>& open() const { return manifest_.open; }
  /// The number of the open call, or of the next.
  [[nodiscard]] std::uint32_t current() const;
  [[nodiscard]] const CallSpec& spec_of(std::uint32_t call) const;
  [[nodiscard]] bool empty() const { return current() == 0 && !open(); }
  [[nodiscard]] bool training() const;
  /// Whether the open call promises equal bits.
  [[nodiscard]] bool exact() const;
  /// Whether the open call's Job has yet to finish a training call. Until then no end state is on
  /// record, and workers that skip its calls still have the state that each began with.
  [[nodiscard]] bool starts_job() const;
  /// Where the open call's Job stood when the call began.
  [[nodiscard]] Cursor start() const;
  [[nodiscard]] bool saved_at(const Cursor& cursor) const;

  /// Compares a worker's call with the record, and opens the call if it is new. While `resuming`,
  /// the record gives way to another environment, and to higher limits in the last training call.
  Verdict enter(const Enter& entry, bool resuming);

  /// Records a checkpoint within the open call.
  const Manifest& checkpoint(const Cursor& cursor);

  /// Closes the open call. If `end.checkpoint_due`, that makes a checkpoint.
  const Manifest& finish(const Request& end, bool halted, Metrics metrics);

 private:
  /// Returns whether a worker of another environment is let in.
  bool check_environment(const Enter& entry, bool resuming, Verdict& verdict);
  void extend(std::uint32_t call, const CallSpec& asked);
  void forget_old_states(std::uint32_t job);

  Manifest manifest_;
  bool moved_ = false;  // Resumed in another environment.
};

}  // namespace ripstop
