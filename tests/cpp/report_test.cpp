#include "report/report.h"

#include <sys/resource.h>

#include <csignal>

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "report/curves.h"
#include "report/events.h"
#include "report/tensorboard_log.h"
#include "report/timeline.h"
#include "ripstop/errors.h"
#include "scratch_directory.h"

namespace ripstop {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

/// A log in the making, whose events are a second apart.
class ReportTest : public ::testing::Test {
 protected:
  void add(std::string_view name, json::object fields = {}) {
    fields["event"] = name;
    fields["time"] = ++time;
    log += to_text(fields) + "\n";
  }

  void train(int call, int first, int end, const json::value& loss, int job = 0) {
    for (int step = first; step < end; ++step) {
      add("step", {{"step", step},
                   {"call", call},
                   {"job", job},
                   {"loss", loss},
                   {"samples", 8},
                   {"workers", 2}});
    }
  }

  void evaluate(int call, int step, const json::object& metrics, int job = 0) {
    add("eval", {{"step", step}, {"call", call}, {"job", job}, {"metrics", metrics}});
  }

  /// As Python gets it.
  json::value report() {
    folder.write("events.jsonl", log);
    return parse_object(to_text(read_report(folder.path())));
  }

  /// "step:mean" for each bucket.
  std::string curve(std::string_view path) {
    const json::value buckets = report().at_pointer(fmt::format("/jobs/{}/buckets", path));
    std::string text;
    for (const json::value& bucket : buckets.as_array()) {
      text += (text.empty() ? "" : " ") + to_text(bucket.at(1)) + ":" + to_text(bucket.at(2));
    }
    return text;
  }

  ScratchDirectory folder;
  std::string log;
  int time = 0;
};

std::vector<double> column(const json::value& rows, const auto& key) {
  std::vector<double> numbers;
  for (const json::value& row : rows.as_array()) {
    numbers.push_back(row.at(key).template to_number<double>());
  }
  return numbers;
}

TEST_F(ReportTest, AReplaySupersedesStepsAndEvaluations) {
  train(0, 0, 2, 1);
  evaluate(0, 2, {{"loss", 5}});
  train(0, 2, 5, 1);
  evaluate(0, 5, {{"loss", 6}, {"gone", 1}});
  add("rollback", {{"step", 2}, {"from_step", 5}});
  train(0, 2, 4, 2);
  EXPECT_EQ(curve("0/training/loss"), "1:1.0 2:1.0 3:2.0 4:2.0");
  EXPECT_EQ(curve("0/validation/loss"), "2:5.0");
  EXPECT_EQ(report().at_pointer("/jobs/0/validation").as_object().size(), 1);
  EXPECT_EQ(report().at("steps"), 4);
}

TEST_F(ReportTest, EvaluationsShareAStepAndNullsLeaveGaps) {
  train(0, 0, 1, 1);
  train(0, 1, 2, nullptr);
  evaluate(0, 2, {{"loss", 3}});
  evaluate(0, 2, {{"f1", 0.5}});
  evaluate(0, 2, {{"loss", 4}});
  EXPECT_EQ(curve("0/training/loss"), "1:1.0 2:null");
  EXPECT_EQ(report().at_pointer("/jobs/0/training/loss/not_finite"), 1);
  EXPECT_EQ(curve("0/validation/loss"), "2:4.0");
  EXPECT_EQ(curve("0/validation/f1"), "2:0.5");
}

TEST_F(ReportTest, JobsThatTakeTurnsKeepTheirOwnCurves) {
  evaluate(0, 0, {{"loss", 9}});
  train(1, 0, 2, 1);
  train(2, 0, 2, 2, 1);
  evaluate(3, 2, {{"loss", 8}}, 1);
  train(4, 2, 3, 1);
  train(5, 2, 3, 2, 1);
  EXPECT_EQ(curve("0/training/loss"), "1:1.0 2:1.0 3:1.0");
  EXPECT_EQ(curve("1/training/loss"), "1:2.0 2:2.0 3:2.0");
  EXPECT_EQ(curve("0/validation/loss"), "0:9.0");
  EXPECT_EQ(curve("1/validation/loss"), "2:8.0");
  EXPECT_EQ(report().at("steps"), 6);
}

TEST_F(ReportTest, AResumeInAnEarlierCallVoidsTheLaterJobs) {
  train(0, 0, 2, 1);
  train(1, 0, 2, 2, 1);
  add("start");
  train(0, 1, 2, 3);
  EXPECT_EQ(report().at("jobs").as_array().size(), 1);
  train(1, 0, 1, 4, 1);
  EXPECT_EQ(curve("0/training/loss"), "1:1.0 2:3.0");
  EXPECT_EQ(curve("1/training/loss"), "1:4.0");
}

TEST_F(ReportTest, WorkersBelongToTheirLaunchAndPausesDoNotCount) {
  add("start");
  add("join", {{"worker", 1}});
  add("join", {{"worker", 2}});
  add("leave", {{"worker", 1}, {"cause", "died"}, {"message", "was killed"}});
  add("join", {{"worker", 3}});
  train(0, 0, 2, 1);
  time += 1000;
  add("start");
  add("join", {{"worker", 1}});
  train(0, 2, 4, 1);
  add("leave", {{"worker", 1}, {"cause", "scale"}});
  add("stop", {{"message", "stopped by SIGTERM"}});
  const json::value result = report();
  const json::value& stays = result.at("stays");
  EXPECT_THAT(column(stays, "worker"), ElementsAre(1, 2, 3, 1));
  EXPECT_THAT(column(stays, "lane"), ElementsAre(0, 1, 0, 0));
  EXPECT_THAT(column(stays, "from_s"), ElementsAre(1, 2, 4, 7));
  EXPECT_THAT(column(stays, "to_s"), ElementsAre(3, 6, 6, 10));
  EXPECT_EQ(stays.at(0).at("message"), "was killed");
  EXPECT_EQ(result.at_pointer("/counts/loss"), 1);
  EXPECT_THAT(column(result.at("periods"), 0), ElementsAre(5, 8));
  EXPECT_THAT(column(result.at("periods"), 1), ElementsAre(6, 9));
  EXPECT_EQ(result.at("samples_per_s"), 8.0);
  EXPECT_EQ(result.at("state"), "stopped");
  add("start");
  EXPECT_EQ(report().at("state"), "interrupted");
}

TEST_F(ReportTest, ALongRunIsBoundedAndKeepsItsSpikeAndItsStall) {
  for (int step = 0; step < 5000; ++step) {
    time += step == 3001 ? 99 : 0;
    train(0, step, step + 1, step == 1234 ? 50 : 1);
    add("checkpoint", {{"step", step + 1}});
    add("leave", {{"worker", step}, {"cause", step == 77 ? "died" : "scale"}});
    evaluate(0, step + 1, {{fmt::format("name {}", step), 1}});
  }
  evaluate(0, 5000, {{"accuracy", 1}});
  const json::value result = report();
  const auto highest = column(result.at_pointer("/jobs/0/training/loss/buckets"), 4);
  EXPECT_LE(highest.size(), Curves::kMostBuckets);
  EXPECT_EQ(std::ranges::count(highest, 50), 1);
  const auto speeds = column(result.at("periods"), 2);
  EXPECT_LE(speeds.size(), Timeline::kMostPeriods);
  EXPECT_NEAR(std::ranges::min(speeds), 8.0 / 103, 1e-9);
  EXPECT_EQ(result.at("marks").as_array().size(), (2 * Timeline::kMostMarks) + 1);
  EXPECT_EQ(result.at_pointer("/counts/checkpoint"), 5000);
  EXPECT_EQ(result.at("stays").as_array().size(), Timeline::kMostStays + 1);
  EXPECT_EQ(result.at_pointer("/jobs/0/validation").as_object().size(), Curves::kMostNames + 1);
  EXPECT_EQ(result.at("curves_left_out"), true);
}

TEST_F(ReportTest, DamageIsCountedAndHidesNothingElse) {
  train(0, 0, 1, 1);
  log += "[1]\n{\"time\": 3, \"eve\n" + std::string(3, '\0') + "\n" + std::string(9999, '[') + "\n";
  log += "{\"time\": 1e300, \"event\": \"start\"}\n";
  add("step", {{"step", -1}});
  add("step", {{"step", 0}, {"metrics", "none"}});
  add("sunrise", {{"colour", "red"}});
  train(0, 1, 2, 2);
  log += R"({"time": 9, "event": "step", "step": 2, "lo)";
  EXPECT_EQ(curve("0/training/loss"), "1:1.0 2:2.0");
  EXPECT_EQ(report().at("damaged_lines"), 7);
  EXPECT_EQ(report().at("cut_off"), true);
}

TEST_F(ReportTest, AFolderNeedsALogButMayHaveAnEmptyOne) {
  EXPECT_THAT([&] { read_report(folder.path()); },
              ThrowsMessage<StorageError>(HasSubstr("no events.jsonl")));
  EXPECT_THAT([&] { read_report(folder.path() / "missing"); },
              ThrowsMessage<StorageError>(HasSubstr("does not exist")));
  EXPECT_EQ(report().at("steps"), 0);
  EXPECT_TRUE(report().at("first_time").is_null());
}

/// Cuts this process's writes short, as a full disk would.
class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t bytes) : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    ::getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit{bytes, before_.rlim_max};
    ::setrlimit(RLIMIT_FSIZE, &limit);
  }
  ~FileSizeLimit() {
    ::setrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  void (*handler_)(int);
  rlimit before_{};
};

TEST(TensorBoardLog, WarnsOnceOfAFullDiskAndCatchesUpToTheSameBytes) {
  const auto step = [](int index) {
    return to_text(json::object{{"time", index}, {"event", "step"}, {"step", index}, {"loss", 1}});
  };
  const ScratchDirectory folder;
  TensorBoardLog roomy(folder.path() / "roomy");
  TensorBoardLog full(folder.path() / "full");
  for (int index = 0; index < 6; ++index) EXPECT_FALSE(roomy.take(step(index)));
  std::vector<std::string> warnings;
  {
    const FileSizeLimit limit(101);
    for (int index = 0; index < 5; ++index) {
      if (const auto warning = full.take(step(index))) warnings.push_back(*warning);
    }
  }
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("cannot write")));
  EXPECT_FALSE(full.take(step(5)));
  const std::string name = "/tensorboard/events.out.tfevents.0.000000.ripstop";
  EXPECT_GT(folder.read("full" + name).size(), 101);
  EXPECT_EQ(folder.read("full" + name), folder.read("roomy" + name));
}

}  // namespace
}  // namespace ripstop
