// The coordinator's decisions, with the test speaking for the workers.
#include "coordinator/coordinator.h"

#include <algorithm>
#include <csignal>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace ripstop {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

using Workers = std::vector<WorkerId>;

constexpr std::uint32_t kEngines = 2;
constexpr HostId kHost = 1;
constexpr Exit kKilled{.signal = SIGKILL};

Enter entry(std::uint32_t call = 0) {
  return {.call = call,
          .spec = {.epochs = 1, .settings = {{"engines", "2"}}, .fingerprint = {"a"}},
          .threads = 1,
          .environment = {{"torch", "2.11"}}};
}

Request boundary(std::uint64_t step) {
  return {.cursor = {step, 0, step}};
}

Request gradient(std::uint64_t step) {
  return {.purpose = Purpose::kGradient, .cursor = {step, 0, step}, .engines = kEngines};
}

Request end(std::uint64_t step) {
  return {
      .purpose = Purpose::kEnd, .cursor = {step, 1, 0}, .exhausted = true, .checkpoint_due = true};
}

Failed exception_in(WorkerId worker, std::uint32_t engine) {
  return {{.summary = "ValueError", .details = "Traceback"},
          engine,
          "in step 0 on samples [5, 9]",
          BufferId{worker, 1}};
}

/// Starts every process at once, completes every save, and answers Capture and Audit.
class CoordinatorTest : public testing::Test {
 protected:
  void start(std::uint32_t workers, const Manifest& manifest = {}) {
    effects.clear();
    coordinator.emplace(settings, Manifest(manifest),
                        std::vector<HostEntry>{{kHost, "a", workers}});
    settle();
  }

  /// Starts workers, and takes them past the first boundary.
  void start_training(const Workers& workers) {
    start(static_cast<std::uint32_t>(workers.size()));
    tell(workers, entry());
    tell(workers, Arrive{boundary(0)});
    // All but the first have been given its state, and arrive again.
    tell({workers.begin() + 1, workers.end()}, Arrive{boundary(0)});
  }

  /// The checkpoint of a run whose one call has ended after step 2.
  Manifest finished_run() {
    start_training({1});
    tell({1}, Arrive{end(3)});
    return all<Save>().back().manifest;
  }

  void tell(const Workers& workers, const ToCoordinator& message) {
    for (const WorkerId worker : workers) {
      coordinator->receive(worker, message);
      settle();
    }
  }

  void compute(WorkerId worker, EngineRange engines) {
    tell({worker}, Computed{{engines, BufferId{worker, 1}},
                            std::vector<EngineReport>(engines.size(), {1, {{"loss", 1}}})});
  }

  void exit(WorkerId worker, Exit how) {
    coordinator->exited(worker, how);
    settle();
  }

  /// Lets time pass, in which only `beating` send heartbeats.
  void wait(Millis duration, const Workers& beating) {
    for (Millis passed{0}; passed < duration; passed += 100ms) {
      tell(beating, Heartbeat{});
      coordinator->tick(100ms);
      settle();
    }
  }

  template <class Kind>
  [[nodiscard]] std::vector<Kind> all() const {
    std::vector<Kind> found;
    for (const Effect& effect : effects) {
      if (const auto* one = std::get_if<Kind>(&effect)) found.push_back(*one);
    }
    return found;
  }

  template <class Message>
  [[nodiscard]] std::vector<Message> sent_to(WorkerId worker) const {
    std::vector<Message> found;
    for (const Send& send : all<Send>()) {
      const auto* message = std::get_if<Message>(&send.message);
      if (message != nullptr && std::ranges::count(send.workers, worker) != 0)
        found.push_back(*message);
    }
    return found;
  }

  /// One field of each event of that name, as text.
  [[nodiscard]] std::vector<std::string> logged(std::string_view name, const char* field) const {
    std::vector<std::string> values;
    for (const Event& event : all<Event>()) {
      if (event.name != name) continue;
      const json::value& value = event.fields.at(field);
      values.push_back(value.is_string() ? string_of(value) : to_text(value));
    }
    return values;
  }

  [[nodiscard]] std::optional<Outcome::Kind> outcome() const {
    const auto conclusions = all<Conclude>();
    return conclusions.empty() ? std::nullopt : std::optional(conclusions.front().outcome.kind);
  }

  /// The message with which the job has failed, if it has.
  [[nodiscard]] std::string failure() const {
    return outcome() == Outcome::Kind::kFailed ? all<Conclude>().front().outcome.message : "";
  }

  RunSettings settings{.directory = "runs/a"};
  std::optional<Coordinator> coordinator;
  Effects effects;
  std::map<WorkerId, std::vector<Digest>> digests;

 private:
  void settle() {
    for (Effects next; !(next = coordinator->take_effects()).empty();) {
      for (const Effect& effect : next) react(effects.emplace_back(effect));
    }
  }

  void react(const Effect& effect) {
    if (const auto* spawn = std::get_if<Spawn>(&effect)) coordinator->started(spawn->worker, 100);
    if (std::holds_alternative<Save>(effect)) coordinator->saved();
    const auto* send = std::get_if<Send>(&effect);
    if (send == nullptr) return;
    for (const WorkerId worker : send->workers) {
      if (const auto* capture = std::get_if<Capture>(&send->message)) {
        coordinator->receive(worker, Captured{{worker, 2}, capture->for_own_host});
      } else if (std::holds_alternative<Audit>(send->message)) {
        coordinator->receive(worker, Audited{digests[worker]});
      }
    }
  }
};

TEST_F(CoordinatorTest, EvictsAFrozenWorkerButNotASlowOne) {
  start_training({1, 2});
  tell({1, 2}, Arrive{gradient(0)});
  wait(60s, {1, 2});
  wait(4900ms, {1});
  EXPECT_THAT(all<Kill>(), IsEmpty());

  wait(200ms, {1});
  EXPECT_THAT(logged("leave", "cause"), ElementsAre("frozen"));
  EXPECT_EQ(all<Kill>().at(0).worker, 2);
  EXPECT_EQ(all<Spawn>().size(), 3);

  compute(2, {1, 2});  // It wakes, too late to count.
  compute(1, {0, 1});
  EXPECT_THAT(logged("step", "step"), IsEmpty());
  compute(1, {1, 2});
  EXPECT_THAT(logged("step", "step"), ElementsAre("0"));
}

TEST_F(CoordinatorTest, TheStepTimeLimitEvictsTheStuckWorkerButNotThoseThatWaitForIt) {
  settings.rules.step_timeout = 2s;
  start_training({1, 2, 3});
  tell({1, 2, 3}, Arrive{gradient(0)});
  compute(1, {0, 1});
  wait(2100ms, {1, 2, 3});
  EXPECT_THAT(logged("leave", "worker"), ElementsAre("2"));
  EXPECT_THAT(logged("leave", "cause"), ElementsAre("stuck"));
}

TEST_F(CoordinatorTest, RetriesAnExceptionElsewhereAndStopsWithTheLastGoodStateIfItRepeats) {
  start_training({1, 2});
  tell({1, 2}, Arrive{gradient(0)});
  tell({2}, exception_in(2, 1));
  EXPECT_EQ(outcome(), std::nullopt);
  EXPECT_THAT(sent_to<Plan>(1).back().subtrees, ElementsAre(EngineRange{1, 2}));

  tell({1}, exception_in(1, 1));
  EXPECT_EQ(failure(), "training failed twice in step 0 on samples [5, 9]:\nTraceback");
  EXPECT_EQ(all<Save>().size(), 1);
}

TEST_F(CoordinatorTest, NeitherRetriesNorSavesAfterAnExceptionInTheUpdate) {
  start_training({1, 2});
  tell({2}, Failed{{.summary = "ValueError"}, {}, "in step 0, outside the inner loop"});
  EXPECT_EQ(failure(), "worker 2 failed in step 0, outside the inner loop: ValueError");
  EXPECT_THAT(all<Save>(), IsEmpty());
}

TEST_F(CoordinatorTest, StopsAJobThatMakesNoProgress) {
  start(1);
  for (WorkerId worker = 1; worker < 20 && !outcome(); ++worker) {
    tell({worker}, entry());
    tell({worker}, Arrive{boundary(0)});
    exit(worker, {.signal = SIGSEGV});
  }
  EXPECT_THAT(failure(), AllOf(HasSubstr("no progress"), HasSubstr("SIGSEGV")));
  EXPECT_EQ(all<Spawn>().size(), 6);
}

TEST_F(CoordinatorTest, LosingWorkersThatWereToLeaveIsNoSetback) {
  start_training({1, 2, 3, 4, 5, 6, 7, 8});
  coordinator->scale(kHost, 1);
  for (WorkerId worker = 2; worker <= 8; ++worker) exit(worker, kKilled);
  EXPECT_EQ(outcome(), std::nullopt);
}

TEST_F(CoordinatorTest, DriftNamesTheTensorAndIsNotSaved) {
  digests = {{1, {{"weight", 1}, {"bias", 2}}}, {2, {{"weight", 1}, {"bias", 3}}}};
  start_training({1, 2});
  Request due = boundary(3);
  due.checkpoint_due = true;
  tell({1, 2}, Arrive{due});
  EXPECT_THAT(failure(), HasSubstr("1 and 2 has drifted apart before step 3: bias differs"));
  EXPECT_THAT(all<Save>(), IsEmpty());
}

TEST_F(CoordinatorTest, SaysHowWorkersHavePartedWays) {
  start_training({1, 2});
  tell({1}, Arrive{boundary(1)});
  tell({2}, Arrive{end(1)});
  EXPECT_THAT(failure(), HasSubstr("1 goes on to step 1 while worker 2 leaves the loop"));

  start_training({1, 2});
  Request other = end(1);
  other.result = "other";
  tell({1}, Arrive{end(1)});
  tell({2}, Arrive{other});
  EXPECT_THAT(failure(), HasSubstr("worker 2 does so with other options or results"));
}

TEST_F(CoordinatorTest, RefusesAJoinerThatDiffersAndGoesOn) {
  start_training({1});
  coordinator->scale(kHost, 4);
  std::vector<Enter> entries(3, entry());
  entries[0].spec.settings = {{"engines", "4"}};
  entries[1].spec.fingerprint = {"b"};
  entries[2].environment = {{"torch", "2.12"}};
  for (WorkerId worker = 2; worker <= 4; ++worker) tell({worker}, entries[worker - 2]);

  EXPECT_THAT(
      logged("leave", "message"),
      ElementsAre(HasSubstr("engines=2 and this script asks for 4"), HasSubstr("other data"),
                  HasSubstr("the job has torch 2.11 and this worker has torch")));
  EXPECT_EQ(all<Spawn>().size(), 4);
  EXPECT_EQ(outcome(), std::nullopt);
}

TEST_F(CoordinatorTest, RefusesToResumeWithOtherSettings) {
  start(1, finished_run());
  Enter other = entry();
  other.spec.settings = {{"engines", "4"}};
  tell({1}, other);
  EXPECT_EQ(failure(),
            "cannot resume runs/a: it was trained with engines=2 and this script asks for 4.\n"
            "Use engines=2, or give a new --dir.");
  EXPECT_THAT(all<Save>(), IsEmpty());
}

TEST_F(CoordinatorTest, RefusesToResumeWithAScriptThatEndsEarly) {
  start(1, finished_run());
  tell({1}, Finished{});
  exit(1, {});
  EXPECT_THAT(failure(), HasSubstr("ended before it had made all the calls"));
}

TEST_F(CoordinatorTest, GivesUpOnAScriptThatFailsBeforeTraining) {
  start(2);
  for (WorkerId worker = 1; worker < 20 && !outcome(); ++worker) {
    tell({worker}, Failed{{.summary = "ImportError"}});
  }
  EXPECT_EQ(failure(), "the script failed before training: ImportError");
  EXPECT_EQ(all<Spawn>().size(), 4);
}

TEST_F(CoordinatorTest, GoesOnWithoutJoinersThatKeepFailing) {
  start_training({1});
  coordinator->scale(kHost, 2);
  for (WorkerId worker = 2; worker < 20; ++worker) exit(worker, {.code = 1});
  EXPECT_THAT(logged("warning", "message"), ElementsAre(HasSubstr("is not replaced")));
  EXPECT_EQ(all<Spawn>().size(), 4);
  EXPECT_EQ(outcome(), std::nullopt);
}

TEST_F(CoordinatorTest, AResumeWithMoreEpochsReopensTheLastTrainingCall) {
  const Manifest manifest = finished_run();
  start(1, manifest);
  tell({1}, entry());
  EXPECT_EQ(sent_to<Skip>(1).size(), 1);

  start(1, manifest);
  Enter longer = entry();
  longer.spec.epochs = 2;
  tell({1}, longer);
  const Admit admit = sent_to<Admit>(1).at(0);
  EXPECT_EQ(admit.cursor, end(3).cursor);
  EXPECT_THAT(admit.state, ElementsAre(BufferId{kStore, manifest.number}));
}

TEST_F(CoordinatorTest, AResumeWithinACallTakesMoreEpochsButNotFewer) {
  Manifest manifest{.number = 1, .open = OpenCall{entry().spec, {6, 2, 0}, 1}};
  manifest.open->spec.epochs = 3;
  start(1, manifest);
  tell({1}, entry());
  EXPECT_THAT(failure(), HasSubstr("epochs=3 and this script asks for 1"));

  start(1, manifest);
  Enter longer = entry();
  longer.spec.epochs = 4;
  tell({1}, longer);
  EXPECT_EQ(sent_to<Admit>(1).size(), 1);
}

TEST_F(CoordinatorTest, AResumeInAnotherEnvironmentWarnsOnceAndGoesOn) {
  start(2, finished_run());
  Enter moved = entry();
  moved.environment = {{"torch", "2.12"}};
  tell({1, 2}, moved);
  EXPECT_THAT(logged("warning", "message"),
              ElementsAre(HasSubstr("began with torch 2.11 and goes on with 2.12")));
  EXPECT_EQ(sent_to<Skip>(2).size(), 1);
}

TEST_F(CoordinatorTest, KeepsTheEndStatesOfTheFirstCallsAndTheLatest) {
  start(1);
  for (std::uint32_t call = 0; call < 9; ++call) {
    tell({1}, entry(call));
    tell({1}, Arrive{boundary(call)});
    tell({1}, Arrive{end(call + 1)});
  }
  EXPECT_THAT(all<Save>().back().manifest.files(), ElementsAre(1, 2, 3, 4, 9));
}

TEST_F(CoordinatorTest, WorkersThatSkipAnEvaluationStillBeginWithOneState) {
  CallSpec evaluation = entry().spec;
  evaluation.kind = CallKind::kEvaluate;
  start(2, {.finished = {{.spec = evaluation}}});
  tell({1, 2}, Enter{0, evaluation, 1});
  tell({1, 2}, entry(1));
  tell({1, 2}, Arrive{boundary(0)});
  EXPECT_THAT(sent_to<Admit>(2).back().state, ElementsAre(BufferId{1, 2}));
}

TEST_F(CoordinatorTest, ALateWishToEndOneCallDoesNotEndTheNext) {
  start_training({1, 2});
  tell({1, 2}, Arrive{end(1)});
  tell({1}, entry(1));
  tell({2}, StopCall{});
  tell({2}, entry(1));
  tell({1, 2}, Arrive{boundary(1)});
  EXPECT_THAT(sent_to<Halt>(1), IsEmpty());
}

TEST_F(CoordinatorTest, ANewWorkerRunsTheScriptsEndIfTheLeaderCameTooLateForIt) {
  start_training({1, 2});
  exit(1, kKilled);  // After both have left the loop by a break.
  tell({2}, Arrive{end(1)});
  tell({2}, Finished{.led = false});
  exit(2, {});
  EXPECT_EQ(outcome(), std::nullopt);

  tell({3}, entry());
  EXPECT_TRUE(sent_to<Lead>(3).at(0).leader);
  tell({3}, Finished{.led = true});
  exit(3, {});
  EXPECT_EQ(outcome(), Outcome::Kind::kFinished);
}

}  // namespace
}  // namespace ripstop
