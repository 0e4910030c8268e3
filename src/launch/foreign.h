// Ranks that torchrun, mpirun or srun has started: who they are, by that launcher's variables.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace ripstop::launch {

/// What a process can see of how it was started.
struct Surroundings {
  std::map<std::string, std::string> variables;
  std::string host;
  std::string folder;
  int parent_pid = 0;

  static Surroundings of_this_process();
};

struct ForeignRank {
  std::uint32_t rank = 0;
  std::uint32_t size = 1;
  std::string host;  ///< Equal for the ranks of one host.
  bool one_host = true;
  /// Tells this job from any other that runs now. None if the ranks have torch's store.
  std::optional<std::string> job;
};

/// Not for a batch script or an interactive shell.
bool started_by_srun(const Surroundings& here);

/// Where launchers are nested, the innermost decides. Throws UsageError.
std::optional<ForeignRank> find_foreign_rank(const Surroundings& here);

}  // namespace ripstop::launch
