#include "simulation_run.h"

#include <algorithm>
#include <iostream>

#include "base/fd.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/state_file.h"
#include "simulation_host.h"
#include "simulation_process.h"

namespace ripstop::simulation {
namespace {

using namespace std::chrono_literals;

constexpr Millis kTick = 100ms;
/// How long after the last fault a run must have ended.
constexpr Millis kPatience = 5min;

RunSettings random_settings(Dice& dice, bool networked) {
  return {.directory = "run",
          .rules = {.evict_after = 600ms,
                    .step_timeout = dice.one_in(3) ? std::optional(1500ms) : std::nullopt,
                    .checkpoint_interval = dice.among<Millis>({200ms, 1h, 1h}),
                    .gather_for = dice.among<Millis>({0ms, 100ms, 10s})},
          .network = {.listen = networked ? "somewhere" : ""}};
}

std::shared_ptr<Bytes> joined(const std::vector<BufferId>& parts, const Copies& uploads) {
  if (parts.size() == 1) return uploads.at(parts.front());
  std::vector<Snapshot> snapshots;
  snapshots.reserve(parts.size());
  for (const BufferId part : parts) snapshots.push_back(read_safetensors(*uploads.at(part)));
  const Snapshot whole = join_parts(snapshots);
  const SafetensorsWriter writer(whole);
  const auto file = std::make_shared<Bytes>(writer.size_bytes());
  writer.write(*file);
  return file;
}

}  // namespace

World::World(std::uint64_t seed, Tally& tally, bool traces)
    : dice(seed),
      script(Script::random(dice)),
      networked(dice.one_in(2)),
      tally(tally),
      checker(reference(script), tally, networked, script.splits()),
      faults_left(dice.between(0, 12)),
      points_per_fault(dice.among({20U, 60U, 200U})),
      traces(traces) {}

void World::note(const std::string& line) {
  transcript = mix(transcript ^ fast_hash(bytes_of(line)));
  if (traces) std::cout << line << '\n';
}

Run::Run(World& world)
    : world_(world),
      dice_(world.dice),
      settings_(random_settings(dice_, world.networked)),
      congested_(dice_.one_in(3)) {}

Run::~Run() = default;

std::optional<Outcome> Run::run() {
  const Manifest manifest =
      world_.disk.manifest.empty() ? Manifest{} : read_manifest(world_.disk.manifest);
  known_ = {.ledger = manifest, .saved = world_.disk};
  world_.checker.begin_run(manifest);
  std::vector<HostEntry> entries(world_.networked ? dice_.between(2, 4) : 1);
  for (HostEntry& entry : entries) entry = entry_of(add_host());
  world_.note("a run begins with " + std::to_string(entries.size()) + " hosts");
  coordinator_.emplace(settings_, manifest, entries);
  tick();
  while (true) {
    for (Effects effects; powered_ && !(effects = coordinator_->take_effects()).empty();) {
      const std::uint32_t term = term_;
      for (const Effect& effect : effects) {
        if (term != term_ || !powered_) break;
        world_.checker.observe(effect);
        std::visit([this](const auto& one) { carry_out(one); }, effect);
      }
    }
    if (outcome_ || !powered_) return outcome_;
    if (scheduler_.now() > last_fault_at_ + kPatience) {
      throw Violation("no progress after the last fault: " + to_text(coordinator_->status()));
    }
    scheduler_.run_next();
  }
}

std::uint32_t Run::fewest_workers() const {
  return world_.script.splits() && !world_.networked ? kMostStages : 1;
}

Host& Run::add_host() {
  const HostId id = hosts_.size() + 1;
  const std::uint32_t workers = dice_.between(fewest_workers(), world_.networked ? 3 : 6);
  return *(hosts_[id] = std::make_unique<Host>(*this, id, workers));
}

HostEntry Run::entry_of(Host& host) {
  HostEntry entry = host.connect(known_);
  // Numbers are not used twice here, even by a chair whose last words were lost.
  entry.last_worker = homes_.empty() ? 0 : homes_.rbegin()->first;
  return entry;
}

Process& Run::process(WorkerId worker) const {
  return *homes_.at(worker)->processes.at(worker);
}

void Run::tick() {
  scheduler_.after(kTick, [this] {
    for (const auto& [id, host] : hosts_) host->tick(kTick);
    coordinator_->tick(kTick);
    if (world_.script.splits() && coordinator_->status().at("state") == "paused") {
      ++world_.tally["paused tick"];
      for (Host* host : linked_hosts()) coordinator_->scale(host->id, host->workers = kMostStages);
    }
    tick();
  });
}

Millis Run::latency() {
  return dice_.up_to(congested_ && dice_.one_in(20) ? 200ms : 2ms);
}

Millis Run::network_latency(HostId host) {
  return host == chair_ ? 0ms : latency();
}

void Run::publish() {
  ++known_.changes;
  const auto known = std::make_shared<const Knowledge>(known_);
  for (const auto& [id, host] : hosts_) host->learn(known);
}

void Run::carry_out(const Send& send) {
  std::map<HostId, std::vector<WorkerId>> by_host;
  for (const WorkerId worker : send.workers) by_host[homes_.at(worker)->id].push_back(worker);
  for (const auto& [home, workers] : by_host) {
    Host& host = *hosts_.at(home);
    Copies foreign;
    for (const BufferId id : buffers_named_in(send.message)) {
      if (id.owner == kStore || homes_.at(id.owner) == &host) continue;
      if (!uploads_.contains(id)) throw Violation("the coordinator named another host's buffer");
      foreign[id] = uploads_.at(id);
    }
    host.deliver({workers, send.message}, foreign);
  }
}

void Run::carry_out(const Spawn& spawn) {
  homes_[spawn.worker] = hosts_.at(spawn.host).get();
  homes_[spawn.worker]->spawn(spawn.worker);
}

void Run::carry_out(const Kill& kill) {
  homes_.at(kill.worker)->kill(kill);
}

void Run::carry_out(const Save& save) {
  const auto content = known_.saved.files[save.manifest.number] = joined(save.content, uploads_);
  for (const BufferId copy : save.copies) {
    const Host& host = *homes_.at(copy.owner);
    if (host.linked && *host.find(copy) != *content) {
      throw Violation("two hosts have saved different checkpoints");
    }
  }
  Manifest manifest = known_.ledger = save.manifest;
  manifest.checksums.clear();
  Disk next;
  for (const CheckpointNumber number : manifest.files()) {
    next.files[number] = known_.saved.files.at(number);
    manifest.checksums[number] = {};
  }
  next.manifest = write_manifest(manifest);
  known_.saved = next;
  publish();
  disk_idle_at_ =
      std::max(disk_idle_at_, scheduler_.now()) + dice_.up_to(dice_.among({5ms, 50ms, 2000ms}));
  scheduler_.at(disk_idle_at_, [this, next = std::move(next), term = term_] {
    if (term != term_) return;
    if (!dice_.one_in(10)) world_.disk = next;  // Otherwise the disk was full.
    coordinator_->saved();
  });
}

void Run::carry_out(const Note& note) {
  known_.ledger = note.manifest;
  publish();
}

void Run::carry_out(const Release& release) {
  ++world_.tally["released host"];
  hosts_.at(release.host)->die();
  if (release.host == chair_) elect();
}

void Run::carry_out(const Sweep& /*sweep*/) {
  uploads_.clear();
  for (const auto& [id, host] : hosts_) host->sweep();
}

void Run::carry_out(const Event& event) {
  world_.note(std::to_string(scheduler_.now().count()) + " ms: " + event.name + " " +
              to_text(event.fields));
  if (event.name == "step" || event.name == "rollback") {
    known_.next_step = count_of(event.fields.at("step")) + (event.name == "step" ? 1 : 0);
    known_.last_step = {count_of(event.fields.at("call")), count_of(event.fields.at("step"))};
    publish();
  }
  if (event.name != "leave") return;
  const std::string cause = string_of(event.fields.at("cause"));
  const auto worker = static_cast<WorkerId>(count_of(event.fields.at("worker")));
  if ((cause == "frozen" || cause == "stuck") && homes_.at(worker)->linked &&
      !process(worker).stalled()) {
    throw Violation("a healthy worker was evicted");
  }
  if (cause == "exception" && !string_of(event.fields.at("message")).ends_with("a passing fault")) {
    throw Violation("a worker failed: " + to_text(event.fields));
  }
}

void Run::carry_out(const Conclude& conclusion) {
  world_.note("the run ends: " + conclusion.outcome.message);
  world_.disk = known_.saved;
  outcome_ = conclusion.outcome;
}

}  // namespace ripstop::simulation
