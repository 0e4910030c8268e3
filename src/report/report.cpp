#include "report/report.h"

#include "cluster/control.h"
#include "report/curves.h"
#include "report/events.h"
#include "report/timeline.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

/// Of a job whose log had no end when it was read.
bool was_running(const std::filesystem::path& directory) {
  try {
    return text_at(parse_object(job_status(directory)), "state") != "interrupted";
  } catch (const Error&) {
    return true;  // It is suspended, or another user's.
  }
}

}  // namespace

json::object read_report(const std::filesystem::path& directory) {
  Curves curves;
  Timeline timeline;
  const LogDamage damage = read_events(directory, [&](const json::object& event) {
    const std::optional<Measurement> measurement = measurement_of(event);
    timeline.take(event);
    if (measurement) curves.take(*measurement);
  });
  json::object report{{"damaged_lines", damage.lines}, {"cut_off", damage.cut_off}};
  const std::optional<std::string>& ending = timeline.ending();
  report["state"] = ending ? *ending : (was_running(directory) ? "running" : "interrupted");
  curves.describe(report);
  timeline.describe(report);
  return report;
}

}  // namespace ripstop
