#include "launch/foreign.h"

#include <gmock/gmock.h>

#include "ripstop/errors.h"

namespace ripstop::launch {
namespace {

using Exported = decltype(Surroundings::variables);

std::optional<ForeignRank> rank_under(std::initializer_list<Exported> launchers) {
  Surroundings here{{}, "alpha", "/project", 77};
  for (const Exported& variables : launchers) {
    for (const auto& [name, value] : variables) here.variables[name] = value;
  }
  return find_foreign_rank(here);
}

auto is_rank(std::uint32_t rank, std::uint32_t size, const char* host, bool one_host,
             const std::optional<std::string>& job) {
  return testing::Optional(testing::FieldsAre(rank, size, host, one_host, job));
}

class ForeignRanks : public testing::Test {
 protected:
  Exported srun{{"SLURM_JOB_ID", "9"}, {"SLURM_STEP_ID", "0"}, {"SLURM_STEP_NUM_TASKS", "8"},
                {"SLURM_PROCID", "5"}, {"SLURM_NODEID", "1"},  {"SLURM_STEP_NUM_NODES", "2"}};
  Exported mpich{{"PMI_RANK", "1"}, {"PMI_SIZE", "4"}, {"MPI_LOCALNRANKS", "4"}};
  Exported torchrun{{"RANK", "2"},        {"WORLD_SIZE", "3"}, {"MASTER_ADDR", "a"},
                    {"MASTER_PORT", "1"}, {"GROUP_RANK", "0"}, {"LOCAL_WORLD_SIZE", "3"}};
};

TEST_F(ForeignRanks, TheInnermostLauncherDecides) {
  EXPECT_EQ(rank_under({}), std::nullopt);
  EXPECT_THAT(rank_under({srun}), is_rank(5, 8, "1", false, "9 0 "));
  EXPECT_THAT(rank_under({srun, mpich}), is_rank(1, 4, "alpha", true, "77"));
  EXPECT_THAT(rank_under({srun, mpich, {{"MPI_LOCALNRANKS", "2"}}}),
              is_rank(1, 4, "alpha", false, "9 /project"));
  EXPECT_THAT(rank_under({srun, mpich, torchrun}), is_rank(2, 3, "0", true, std::nullopt));
}

TEST_F(ForeignRanks, ABatchScriptAShellOrAPodsWorldOfOneIsNoLauncher) {
  EXPECT_EQ(rank_under({srun, {{"SLURM_STEP_ID", "4294967291"}}}), std::nullopt);
  EXPECT_EQ(rank_under({srun, {{"SLURM_PTY_PORT", "1"}}}), std::nullopt);
  EXPECT_EQ(rank_under({torchrun, {{"RANK", "0"}, {"WORLD_SIZE", "1"}}}), std::nullopt);
}

TEST_F(ForeignRanks, ARankThatIsNoneIsRefusedWithItsVariables) {
  for (const std::string rank : {"4", "-1", "", "1x", "4294967297"}) {
    EXPECT_THAT(([&] { rank_under({mpich, {{"PMI_RANK", rank}}}); }),
                testing::ThrowsMessage<UsageError>(
                    testing::Eq("PMI_RANK=\"" + rank + "\" is no rank among PMI_SIZE=\"4\".")));
  }
}

}  // namespace
}  // namespace ripstop::launch
