// The agent, the host and real worker processes, with real sockets, memory files and signals.
#include "agent/agent.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <fstream>

#include <gmock/gmock.h>

#include "agent/process.h"
#include "base/file_system.h"
#include "base/json.h"
#include "checkpoint/safetensors.h"
#include "cluster/control.h"
#include "cluster/event_log.h"
#include "ripstop/errors.h"
#include "scratch_directory.h"

namespace ripstop {
namespace {

namespace fs = std::filesystem;
using testing::Contains;
using testing::HasSubstr;
using testing::Not;

using Weights = std::array<float, 2>;

Weights final_weights(const fs::path& directory) {
  const Mapping file(open_file(directory / "final.safetensors", O_RDONLY), Mapping::Access::kRead);
  Weights weights{};
  std::memcpy(weights.data(), read_safetensors(file.bytes()).tensors.at(0).data, sizeof weights);
  return weights;
}

class AgentTest : public testing::TestWithParam<bool> {
 protected:
  Weights without_agent() {
    const fs::path directory = scratch_.path() / "alone";
    const Plumbing plumbing;
    const int pid = spawn_process({RIPSTOP_FIT_LINE, directory, "0"}, {}, plumbing.child);
    int status = -1;
    ::waitpid(pid, &status, 0);
    EXPECT_EQ(status, 0);
    return final_weights(directory);
  }

  AgentResult run(std::uint32_t workers, int signal, bool interrupt = false) {
    AgentOptions options{.settings = {.directory = directory_, .workers = workers},
                         .command = {RIPSTOP_FIT_LINE, "", std::to_string(signal)},
                         .forks = GetParam()};
    if (options.forks) options.command.emplace_back("forks");
    options.on_event = [&](std::string_view line, bool /*recorded*/) {
      const json::value event = parse_object(line);
      const std::string name = string_of(member(event, "event"));
      seen_.push_back(name == "leave" ? string_of(member(event, "cause")) : name);
      if (name == "step" && std::exchange(interrupt, false)) ::kill(::getpid(), SIGTERM);
    };
    options.on_output = [&](std::string_view lines, bool /*is_error_stream*/) { output_ += lines; };
    return run_agent(options);
  }

  ScratchDirectory scratch_;
  fs::path directory_ = scratch_.path() / "job";
  std::vector<std::string> seen_;  // Events' names; for a leave, its cause.
  std::string output_;
};

INSTANTIATE_TEST_SUITE_P(Starting, AgentTest, testing::Bool(),
                         [](const auto& test) { return test.param ? "ByFork" : "ByExec"; });

TEST_P(AgentTest, AKilledWorkerChangesNoBit) {
  ASSERT_EQ(run(3, SIGKILL).outcome.kind, Outcome::Kind::kFinished);
  EXPECT_THAT(seen_, Contains("died"));
  EXPECT_THAT(seen_, Not(Contains("rollback")));
  EXPECT_THAT(seen_, Contains("step").Times(48));
  EXPECT_EQ(output_, "trained\n");  // Which also shows that no sanitizer spoke in a worker.
  const Weights weights = final_weights(directory_);
  EXPECT_EQ(weights, without_agent());
  EXPECT_NEAR(weights[0], 3, 1e-3);
  EXPECT_NEAR(weights[1], 1, 1e-3);
  EXPECT_EQ(::waitpid(-1, nullptr, WNOHANG), -1) << "a process outlived the job";
}

TEST_P(AgentTest, AFrozenOnlyWorkerIsEvictedAndItsStepsReplayed) {
  ASSERT_EQ(run(1, SIGSTOP).outcome.kind, Outcome::Kind::kFinished);
  EXPECT_THAT(seen_, Contains("frozen"));
  EXPECT_THAT(seen_, Contains("rollback"));
  EXPECT_EQ(final_weights(directory_), without_agent());
}

TEST_P(AgentTest, AStoppedJobResumesOnOtherWorkers) {
  const AgentResult stopped = run(2, 0, true);
  ASSERT_EQ(stopped.outcome.kind, Outcome::Kind::kStopped);
  EXPECT_EQ(stopped.signal, SIGTERM);
  EXPECT_THAT(job_status(directory_), HasSubstr(R"("state": "stopped")"));

  ASSERT_EQ(run(5, 0).outcome.kind, Outcome::Kind::kFinished);
  EXPECT_THAT(seen_, Contains("resume"));
  EXPECT_THAT(seen_, Contains("step").Times(48));
  EXPECT_EQ(final_weights(directory_), without_agent());
}

TEST(Worker, ExportsNothingOutsideTheRunFolderOrOverTheJobsOwnFiles) {
  const ScratchDirectory scratch;
  const auto worker = Worker::standalone(scratch.path());
  for (const char* path : {"", "../x", "/x", "lock", "./lock", "events.jsonl", "checkpoints/1"}) {
    EXPECT_THROW(worker->export_file(path, "text"), UsageError) << path;
  }
  worker->export_file("notes", "text");
  EXPECT_EQ(worker->finish().value().kind, Outcome::Kind::kFinished);
  EXPECT_EQ(scratch.read("notes"), "text");
}

TEST(EventLog, DropsALineThatACrashCutOff) {
  const ScratchDirectory scratch;
  EventLog(scratch.path())
      .append(event_line(1, "step", {{"step", 6}, {"epoch", 1}, {"loss", 0.5}}));
  std::ofstream(scratch.path() / "events.jsonl", std::ios::app) << R"({"time": 1, "event": "st)";
  EXPECT_EQ(read_last_events(scratch.path()).value().state, "interrupted");

  EventLog(scratch.path()).append(event_line(2, "stop", {{"message", "why"}}));
  const LastEvents last = read_last_events(scratch.path()).value();
  EXPECT_EQ(last.state, "stopped");
  EXPECT_EQ(last.message, "why");
  EXPECT_EQ(last.next_step, 7U);
}

}  // namespace
}  // namespace ripstop
