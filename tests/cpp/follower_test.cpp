#include "report/follower.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "base/json.h"
#include "ripstop/errors.h"
#include "scratch_directory.h"

namespace ripstop {
namespace {

/// Writes a log, and notes what a Follower makes of it.
class FollowerTest : public testing::Test, public Monitors {
 protected:
  void log(std::string_view event, int step, int call = 0) {
    time_us += 1;
    text += to_text(json::object{{"time", static_cast<double>(time_us) / 1e6},
                                 {"event", event},
                                 {"step", step},
                                 {"call", call}}) +
            "\n";
    folder.write("events.jsonl", text);
  }

  void on_train_begin() override { seen += "begin "; }
  void on_step(std::string_view line) override { note("step", line); }
  void on_eval(std::string_view line) override { note("eval", line); }
  void on_train_end() override { seen += "end "; }
  std::string state() override { return seen; }
  void on_save(const std::filesystem::path& /*record*/) override {}

  void note(std::string_view kind, std::string_view line) {
    seen += fmt::format("{}{} ", kind, count_of(parse_object(line).at("step")));
  }

  ScratchDirectory folder;
  Follower follower{folder.path(), 0};
  std::int64_t time_us = 1'798'616'638'101'121;
  std::string text;
  std::string seen;
};

TEST_F(FollowerTest, GivesEachEventOfItsCallOnceDespiteAReplay) {
  log("step", 0);
  log("step", 1);
  log("eval", 2);
  log("step", 7, 1);
  text += "damaged\n";
  log("step", 1);
  log("eval", 2);
  log("eval", 2);
  log("step", 2);
  follower.finish(*this, 3);
  follower.finish(*this, 3);
  EXPECT_EQ(seen, "begin step0 step1 eval2 eval2 step2 end ");
  EXPECT_EQ(follower.recorded_end(), 3U);
}

TEST_F(FollowerTest, WaitsForTheEndOfALine) {
  log("step", 0);
  folder.write("events.jsonl", text.substr(0, text.size() - 1));
  follower.poll(*this);
  EXPECT_EQ(seen, "");
  log("done", 1);
  follower.poll(*this);
  EXPECT_EQ(seen, "begin step0 ");
  EXPECT_TRUE(follower.job_ended());
}

TEST_F(FollowerTest, ASuccessorGoesOnFromTheLastCheckpointToTheMicrosecond) {
  for (int step = 0; step < 50; ++step) {
    log("step", step);
    log("eval", step + 1);
    log("checkpoint", step + 1);
    log("eval", step + 1);
    follower.poll(*this);
    const std::string all = seen;
    Follower successor(folder.path(), 0);
    seen = successor.load().value_or("");
    ASSERT_LT(seen.size(), all.size());
    successor.poll(*this);
    ASSERT_EQ(seen, all);
  }
}

TEST_F(FollowerTest, NamesADamagedRecord) {
  follower.save(*this);
  folder.write("monitors/0.state", "{\"version\": 1}\n");
  EXPECT_THAT([&] { follower.load(); },
              testing::ThrowsMessage<StorageError>(testing::HasSubstr("0.state is damaged")));
}

}  // namespace
}  // namespace ripstop
