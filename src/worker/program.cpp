#include "ripstop/program.h"

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <iostream>

#include "base/json.h"
#include "cluster/run_folder.h"
#include "report/events.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

constexpr int kStoppedStatus = 3;

void tell_user(std::string_view text) {
  std::cerr << "ripstop: " + std::string(text) + "\n";
}

std::unique_ptr<Worker> work_alone() {
  const char* given = std::getenv("RIPSTOP_DIR");  // NOLINT(concurrency-mt-unsafe): no thread yet.
  const std::filesystem::path folder =
      given != nullptr && *given != '\0' ? given : new_run_folder(program_invocation_short_name);
  tell_user("1 worker, run folder " + folder.string());
  std::unique_ptr<Worker> worker = Worker::standalone(folder, [](std::string_view line, bool) {
    const json::object event = parse_loose_object(line);
    const std::string_view kind = text_at(event, "event");
    if (kind == "resume") tell_user("resuming at step " + to_text(event.at("step")));
    if (kind == "warning") tell_user("warning: " + std::string(text_at(event, "message")));
  });
  worker->leave_on(SIGINT);
  return worker;
}

Fault fault_of(const std::exception& error) {
  const std::string text = error.what();
  if (dynamic_cast<const MismatchError*>(&error) != nullptr) return {Fault::Kind::kMismatch, text};
  const std::string summary = text.substr(0, text.find('\n'));
  return {Fault::Kind::kException, summary, text == summary ? "" : text};
}

}  // namespace

int run_worker(const std::function<void(Worker&)>& program) try {
  std::unique_ptr<Worker> worker = Worker::from_agent();
  if (!worker) worker = work_alone();
  worker->leave_on(SIGTERM);
  std::optional<Outcome> outcome;
  int status = 0;
  try {
    program(*worker);
    outcome = worker->finish();
  } catch (const std::exception& error) {
    // The job's own end needs no report, but a host in this process must still conclude.
    const bool was_told = dynamic_cast<const Dismissed*>(&error) != nullptr ||
                          dynamic_cast<const JobFailed*>(&error) != nullptr;
    status = was_told ? 0 : 1;
    outcome = worker->fail(fault_of(error));
  }
  if (!outcome) return status;  // The agent says why.
  if (outcome->kind == Outcome::Kind::kFinished) return 0;
  tell_user(outcome->message);
  return outcome->kind == Outcome::Kind::kStopped ? kStoppedStatus : 1;
} catch (const Dismissed&) {
  return 0;
} catch (const Error& error) {
  tell_user(error.what());
  return 1;
}

}  // namespace ripstop
