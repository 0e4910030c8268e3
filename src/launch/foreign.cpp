#include "launch/foreign.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <filesystem>
#include <limits>
#include <string_view>

#include <fmt/format.h>

#include "ripstop/errors.h"

namespace ripstop::launch {
namespace {

class LaunchersVariables {
 public:
  explicit LaunchersVariables(const Surroundings& here) : here_(here) {}

  [[nodiscard]] bool has(const std::string& name) const { return here_.variables.contains(name); }

  [[nodiscard]] std::string text(const std::string& name, const std::string& otherwise = {}) const {
    return has(name) ? here_.variables.at(name) : otherwise;
  }

  [[nodiscard]] std::optional<std::uint32_t> number(const std::string& name) const {
    const std::string digits = text(name);
    const char* end = digits.data() + digits.size();
    std::uint32_t value = 0;
    const auto [stop, error] = std::from_chars(digits.data(), end, value);
    return error == std::errc{} && stop == end ? std::optional(value) : std::nullopt;
  }

  [[nodiscard]] std::string joined(std::initializer_list<const char*> names) const {
    std::string all;
    for (const char* name : names) all += has(name) ? text(name) + " " : "";
    return all;
  }

  /// Without the variable `local_size`, all ranks count as being on one host.
  [[nodiscard]] ForeignRank rank(const std::string& rank_name, const std::string& size_name,
                                 const std::string& local_size = {}) const {
    const std::optional<std::uint32_t> rank = number(rank_name);
    const std::uint32_t size = number(size_name).value_or(0);
    if (!rank || *rank >= size || size > std::numeric_limits<std::int32_t>::max()) {
      throw UsageError(fmt::format("{}={:?} is no rank among {}={:?}.", rank_name, text(rank_name),
                                   size_name, text(size_name)));
    }
    return {*rank, size, here_.host, !has(local_size) || number(local_size) == size};
  }

 private:
  const Surroundings& here_;
};

bool started_by_torch(const LaunchersVariables& variables) {
  // A pod or a batch script may set these for a world of one, and then start mpirun.
  if (variables.text("WORLD_SIZE") == "1" && !variables.has("TORCHELASTIC_RUN_ID")) return false;
  return std::ranges::all_of(std::array{"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"},
                             [&](const char* name) { return variables.has(name); });
}

}  // namespace

Surroundings Surroundings::of_this_process() {
  Surroundings here{.parent_pid = ::getppid()};
  for (char* const* entry = environ; *entry != nullptr; ++entry) {
    const std::string_view pair = *entry;
    const std::size_t equals = pair.find('=');
    if (equals == 0 || equals == std::string_view::npos) continue;
    here.variables.emplace(pair.substr(0, equals), pair.substr(equals + 1));
  }
  std::array<char, 256> name{};
  if (::gethostname(name.data(), name.size() - 1) == 0) here.host = name.data();
  std::error_code ignored;
  here.folder = std::filesystem::current_path(ignored);
  return here;
}

bool started_by_srun(const Surroundings& here) {
  constexpr std::uint32_t kFirstSpecialStep = 0xFFFF'FFF0;  // Such as the batch script itself.
  const LaunchersVariables variables(here);
  return variables.number("SLURM_STEP_ID").value_or(kFirstSpecialStep) < kFirstSpecialStep &&
         variables.has("SLURM_STEP_NUM_TASKS") && !variables.has("SLURM_PTY_PORT");
}

std::optional<ForeignRank> find_foreign_rank(const Surroundings& here) {
  const LaunchersVariables variables(here);
  const std::string parent = std::to_string(here.parent_pid);
  ForeignRank found;
  // Each of these can run under the ones after it.
  if (started_by_torch(variables)) {
    found = variables.rank("RANK", "WORLD_SIZE");
    found.one_host = variables.number("LOCAL_WORLD_SIZE") == found.size;
    found.host = variables.text("GROUP_RANK", here.host);
  } else if (variables.has("OMPI_COMM_WORLD_RANK")) {
    found = variables.rank("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                           "OMPI_COMM_WORLD_LOCAL_SIZE");
    found.job = variables.joined({"PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"});
  } else if (variables.has("MPI_LOCALNRANKS")) {  // MPICH's and Intel's mpirun, which name no job.
    found = variables.rank("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS");
    const std::string batch = variables.joined({"SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"});
    found.job = found.one_host ? parent : batch + here.folder;
  } else if (variables.has("SLURM_PROCID") && started_by_srun(here)) {
    found = variables.rank("SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
    found.one_host = variables.text("SLURM_STEP_NUM_NODES", "1") == "1";
    found.host = variables.text("SLURM_NODEID", here.host);
    found.job = variables.joined({"SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"});
  } else if (variables.has("HOROVOD_RANK")) {  // Tools that start ranks as horovodrun would.
    found = variables.rank("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE");
    const std::string address =
        variables.joined({"HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT"});
    found.job = address.empty() ? parent : address;
  } else {
    return std::nullopt;
  }
  return found;
}

}  // namespace ripstop::launch
