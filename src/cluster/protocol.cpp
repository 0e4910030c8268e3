#include "cluster/protocol.h"

#include "base/overloaded.h"
#include "cluster/event_log.h"

namespace ripstop {
namespace {

void follow_event(Replica& replica, const std::string& line) {
  const json::value event = parse_loose_object(line);
  const std::string name = string_of(member(event, "event"));
  const auto count = [&event](std::string_view key) { return count_of(member(event, key)); };
  replica.last_time = time_of(line).value_or(replica.last_time);
  if (name == "step") {
    replica.next_step = count("step") + 1;
  } else if (name == "rollback" || name == "resume") {
    replica.next_step = count("step");
  } else if (name == "join" || name == "leave") {
    const auto worker = static_cast<WorkerId>(count("worker"));
    replica.generation = count("generation");
    replica.joined.erase(worker);
    if (name == "join") replica.joined[worker] = {string_of(member(event, "host")), count("pid")};
  }
}

}  // namespace

void follow(Replica& replica, const ToHost& message) {
  bool changed = true;
  std::visit(Overloaded{
                 [&](const Charter& charter) { replica.charter = charter; },
                 [&](const Line& line) { follow_event(replica, line.text); },
                 [&](const Keep& keep) { replica.saved = replica.ledger = keep.manifest; },
                 [&](const Note& note) { replica.ledger = note.manifest; },
                 [&](const Export& file) { replica.exports.insert(file.path); },
                 [&](const Spawn& spawn) { replica.last_worker = spawn.worker; },
                 [&](const auto& /*other*/) { changed = false; },
             },
             message);
  if (changed) ++replica.changes;
}

}  // namespace ripstop
