#include "simulation_host.h"

#include <algorithm>
#include <iostream>

#include "base/fd.h"
#include "base/overloaded.h"
#include "simulation_process.h"

namespace ripstop::simulation {
namespace {

using namespace std::chrono_literals;

constexpr Millis kTick = 100ms;
/// How long after the last fault a run must have ended.
constexpr Millis kPatience = 5min;

RunSettings random_settings(Dice& dice) {
  return {.directory = "run",
          .workers = dice.between(1, 6),
          .evict_after = 600ms,
          .step_timeout = dice.one_in(3) ? std::optional(1500ms) : std::nullopt,
          .checkpoint_interval = dice.among<Millis>({200ms, 1h, 1h}),
          .gather_for = dice.among<Millis>({0ms, 100ms, 10s})};
}

std::vector<BufferId> buffers_named(const ToWorker& message) {
  std::vector<BufferId> named;
  const auto add = [&](std::optional<BufferId> id) {
    if (id) named.push_back(*id);
  };
  const auto add_pieces = [&](const std::vector<Piece>& pieces) {
    for (const Piece& piece : pieces) {
      add(piece.sum);
      add(piece.tensors);
    }
  };
  std::visit(Overloaded{
                 [&](const Skip& skip) { add(skip.file); },
                 [&](const Admit& admit) { add(admit.state); },
                 [&](const Reduce& reduce) { add_pieces(reduce.pieces); },
                 [&](const Commit& commit) {
                   named = commit.slices;
                   add_pieces(commit.pieces);
                 },
                 [](const auto&) {},
             },
             message);
  return named;
}

}  // namespace

World::World(std::uint64_t seed, Tally& tally, bool traces)
    : dice(seed),
      script(Script::random(dice)),
      tally(tally),
      checker(reference(script), tally),
      faults_left(dice.between(0, 12)),
      points_per_fault(dice.among({20U, 60U, 200U})),
      traces(traces) {}

void World::note(const std::string& line) {
  transcript = mix(transcript ^ fast_hash(bytes_of(line)));
  if (traces) std::cout << line << '\n';
}

Host::Host(World& world)
    : world_(world),
      dice_(world.dice),
      settings_(random_settings(dice_)),
      unwritten_(world.disk),
      congested_(dice_.one_in(3)) {}

Host::~Host() = default;

std::optional<Outcome> Host::run() {
  const Manifest manifest =
      world_.disk.manifest.empty() ? Manifest{} : read_manifest(world_.disk.manifest);
  world_.note("a run begins with " + std::to_string(settings_.workers) + " workers");
  world_.checker.begin_run(manifest);
  coordinator_.emplace(settings_, manifest);
  tick();
  while (true) {
    for (const Effect& effect : coordinator_->take_effects()) {
      std::visit([this](const auto& one) { carry_out(one); }, effect);
      world_.checker.observe(effect);
    }
    if (outcome_ || !powered_) return outcome_;
    if (scheduler_.now() > last_fault_at_ + kPatience) {
      throw Violation("no progress after the last fault: " + to_text(coordinator_->status()));
    }
    scheduler_.run_next();
  }
}

void Host::tick() {
  scheduler_.after(kTick, [this] {
    for (const auto& [id, process] : processes_) process->beat();
    coordinator_->tick(kTick);
    tick();
  });
}

Millis Host::latency() {
  return dice_.up_to(congested_ && dice_.one_in(20) ? 200ms : 2ms);
}

void Host::receive(WorkerId worker, const ToCoordinator& message, std::shared_ptr<Bytes> attached) {
  if (const auto* share = std::get_if<Share>(&message)) {
    buffers_[share->buffer] = {std::move(attached)};
  } else if (const auto* unshare = std::get_if<Unshare>(&message)) {
    if (buffers_.contains(unshare->buffer)) buffers_[unshare->buffer].dropped = true;
  } else {
    coordinator_->receive(worker, message);
  }
}

std::shared_ptr<Bytes> Host::find(BufferId id) const {
  if (id.owner == kStore && unwritten_.files.contains(id.serial)) {
    return std::make_shared<Bytes>(unwritten_.files.at(id.serial));
  }
  if (!buffers_.contains(id)) throw Violation("the coordinator named a buffer that is gone");
  return buffers_.at(id).bytes;
}

void Host::carry_out(const Send& send) {
  Process::Delivery delivery{send.message};
  for (const BufferId id : buffers_named(send.message)) delivery.buffers[id] = find(id);
  processes_.at(send.worker)->deliver(std::move(delivery));
}

void Host::carry_out(const Spawn& spawn) {
  scheduler_.after(dice_.up_to(10ms), [this, worker = spawn.worker] {
    processes_[worker] = std::make_unique<Process>(*this, worker);
    coordinator_->started(worker, static_cast<int>(1000 + worker));
  });
}

void Host::carry_out(const Kill& kill) {
  // Even a kill at once takes a while, in which an evicted worker may wake and write.
  scheduler_.after(kill.at_once ? dice_.up_to(100ms) : 1s,
                   [&process = *processes_.at(kill.worker)] { process.kill(); });
}

void Host::carry_out(const Save& save) {
  unwritten_.files[save.manifest.number] = *find(save.content);
  Manifest manifest = save.manifest;
  manifest.checksums.clear();
  Disk next;
  for (const CheckpointNumber number : manifest.files()) {
    next.files[number] = *find({kStore, number});
    manifest.checksums[number] = {};
  }
  next.manifest = write_manifest(manifest);
  unwritten_ = next;
  disk_idle_at_ =
      std::max(disk_idle_at_, scheduler_.now()) + dice_.up_to(dice_.among({5ms, 50ms, 2000ms}));
  scheduler_.at(disk_idle_at_, [this, next = std::move(next)] {
    if (!dice_.one_in(10)) world_.disk = next;  // Otherwise the disk was full.
    coordinator_->saved();
  });
}

void Host::carry_out(const Sweep& /*sweep*/) {
  std::erase_if(buffers_, [this](const auto& item) {
    const auto& [id, buffer] = item;
    const bool swept = buffer.dropped || world_.checker.departed(id.owner);
    // Whoever still reads it gets wrong bits, and fails the comparison with the reference.
    if (swept) std::ranges::fill(*buffer.bytes, std::byte{0});
    return swept;
  });
}

void Host::carry_out(const Event& event) {
  world_.note(std::to_string(scheduler_.now().count()) + " ms: " + event.name + " " +
              to_text(event.fields));
  if (event.name != "leave") return;
  const std::string cause = string_of(event.fields.at("cause"));
  const auto worker = static_cast<WorkerId>(count_of(event.fields.at("worker")));
  if ((cause == "frozen" || cause == "stuck") && !processes_.at(worker)->stalled()) {
    throw Violation("a healthy worker was evicted");
  }
  if (cause == "exception" && !string_of(event.fields.at("message")).ends_with("a passing fault")) {
    throw Violation("a worker failed: " + to_text(event.fields));
  }
}

void Host::carry_out(const Conclude& conclusion) {
  world_.note("the run ends: " + conclusion.outcome.message);
  world_.disk = unwritten_;
  outcome_ = conclusion.outcome;
}

bool Host::fault_due(std::uint32_t likelihood) {
  // The worst faults come during the recovery from another.
  if (++points_since_fault_ < 30) likelihood *= 3;
  if (world_.faults_left == 0 || dice_.between(1, world_.points_per_fault) > likelihood) {
    return false;
  }
  --world_.faults_left;
  points_since_fault_ = 0;
  last_fault_at_ = scheduler_.now();
  return true;
}

void Host::count(const std::string& fault) {
  world_.note(std::to_string(scheduler_.now().count()) + " ms: fault: " + fault);
  ++world_.tally["fault: " + fault];
}

void Host::disturb() {
  std::vector<Process*> living;
  for (const auto& [id, process] : processes_) {
    if (process->alive()) living.push_back(process.get());
  }
  if (living.empty()) return;
  Process& anyone = *living[dice_.roll() % living.size()];
  const auto leader = world_.checker.leader();
  const auto scale = [&] { coordinator_->scale(dice_.between(1, 7)); };
  const std::vector<std::pair<std::string, std::function<void()>>> faults{
      {"kill", [&] { anyone.kill(); }},
      {"kill the leader", [&] { (leader ? *processes_.at(*leader) : anyone).kill(); }},
      {"kill all", [&] { std::ranges::for_each(living, &Process::kill); }},
      {"freeze", [&] { anyone.freeze(); }},
      {"freeze all", [&] { std::ranges::for_each(living, &Process::freeze); }},
      {"leave", [&] { anyone.ask_to_leave(); }},
      {"all leave", [&] { std::ranges::for_each(living, &Process::ask_to_leave); }},
      {"scale", scale},
      {"scale", scale},
      {"stop", [&] { coordinator_->stop("asked to"); }},
      {"power cut", [&] { powered_ = false; }},
  };
  const auto& [name, inflict] = faults[dice_.roll() % faults.size()];
  count(name);
  inflict();
}

}  // namespace ripstop::simulation
