#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "launch/messages.h"

namespace ripstop::launch {

/// Why a rank has ended badly.
struct Failure {
  enum class Kind : std::uint8_t {
    kKilled,  ///< By a signal from outside, or with its host.
    kOwn,     ///< An exception, an exit status or a crash.
    kEcho,    ///< An exception which says that a peer has gone.
  };

  Kind kind = Kind::kOwn;
  std::string summary;  ///< "rank 1 on alder exited with status 3"
  std::string traceback;
  int status = 1;  ///< For the launcher to exit with.

  /// `who` is such as "rank 1 on alder".
  static Failure of(const std::string& who, const Raised& raised);
  static Failure of(const std::string& who, const Exited& exited);

  [[nodiscard]] std::string report() const;
};

/// The one that has most likely caused the others, which are in the order of their arrival.
const Failure& first_cause(std::span<const Failure> failures);

/// "SIGTERM"
std::string signal_name(int number);

}  // namespace ripstop::launch
