#include "simulation_process.h"

#include <algorithm>
#include <csignal>
#include <stdexcept>

#include "ripstop/errors.h"
#include "worker/link.h"

namespace ripstop::simulation {

using namespace std::chrono_literals;

class Process::SimulatedLink : public Link {
 public:
  explicit SimulatedLink(Process& process) : process_(process) {}

  [[nodiscard]] const Welcome& welcome() const override { return process_.welcome_; }
  bool is_leader() override { return process_.leader_; }
  void leave() noexcept override { process_.ask_to_leave(); }

  void send(const ToCoordinator& message) override {
    process_.tempt_fate();
    process_.send(message);
    process_.tempt_fate();
  }

  ToWorker receive() override {
    ToWorker message = process_.receive();
    process_.tempt_fate();
    return message;
  }

  std::optional<ToWorker> poll() override {
    return process_.inbox_.empty() ? std::nullopt : std::optional(receive());
  }

  [[nodiscard]] std::chrono::duration<double> now() const override {
    return process_.scheduler_.now();
  }

  void pause(std::chrono::microseconds /*duration*/) override {
    process_.tempt_fate();
    process_.sleep(1ms + process_.dice_.up_to(40ms));
  }

  std::shared_ptr<const Buffer> allocate(std::size_t size) override {
    const BufferId id{process_.id_, ++last_serial_};
    const auto bytes = std::make_shared<Bytes>(size);
    process_.send(Share{id}, bytes);
    auto buffer = view(id, bytes, [&process = process_, id] { process.send(Unshare{id}); });
    owned_[id] = buffer;
    return buffer;
  }

  std::shared_ptr<const Buffer> open(BufferId id) override {
    if (id.owner == process_.id_) return std::shared_ptr(owned_.at(id));
    return view(id, process_.received_.buffers.at(id), [] {});
  }

 private:
  struct View : Buffer {
    View(BufferId id, std::shared_ptr<Bytes> bytes, std::function<void()> on_drop)
        : Buffer{id, *bytes}, memory(std::move(bytes)), on_drop(std::move(on_drop)) {}
    ~View() { on_drop(); }

    std::shared_ptr<Bytes> memory;
    std::function<void()> on_drop;
  };

  static std::shared_ptr<const Buffer> view(BufferId id, std::shared_ptr<Bytes> bytes,
                                            std::function<void()> on_drop) {
    return std::make_shared<View>(id, std::move(bytes), std::move(on_drop));
  }

  Process& process_;
  std::map<BufferId, std::weak_ptr<const Buffer>> owned_;
  std::uint32_t last_serial_ = 0;
};

/// Like Gloo, it meets the others once for each party, and waits for ever for a peer that is gone.
class Process::SimulatedTransport : public Transport {
 public:
  explicit SimulatedTransport(Process& process) : process_(process) {}

  void all_to_all(Party& party, std::span<const Parcel> outgoing, std::span<const Parcel> incoming,
                  std::shared_ptr<const void> memory) override {
    meet(party, std::exchange(party_, 0));
    for (const Parcel& parcel : outgoing) send(party, parcel, memory);
    for (const Parcel& parcel : incoming) receive(party, parcel, memory);
    party_ = party.number();
  }

  void connect(Party& party) override { meet(party, std::exchange(stages_, party.number())); }

  void send(Party& party, const Parcel& parcel, std::shared_ptr<const void> /*memory*/) override {
    process_.run_.parcels_[{party.number(), party.rank(), parcel.rank}].emplace_back(
        parcel.bytes.begin(), parcel.bytes.end());
  }

  void receive(Party& party, const Parcel& parcel,
               std::shared_ptr<const void> /*memory*/) override {
    std::deque<Bytes>& queue = process_.run_.parcels_[{party.number(), parcel.rank, party.rank()}];
    wait(party, [&] { return !queue.empty(); });
    if (queue.front().size() != parcel.bytes.size()) throw Violation("two parcels do not match");
    std::ranges::copy(queue.front(), parcel.bytes.begin());
    queue.pop_front();
  }

 private:
  void meet(Party& party, std::uint64_t last_party) {
    if (last_party != party.number()) {
      party.post({});
      std::size_t met = 0;
      wait(party, [&] { return (met += party.collect().size()) == party.size(); });
    }
    process_.tempt_fate();
    if (process_.run_.fault_due(1)) {
      process_.run_.count("broken connection");
      throw Error("the connection broke");
    }
  }

  void wait(Party& party, const std::function<bool()>& done) {
    for (Millis pause = 1ms; !done(); pause = std::min(2 * pause, 50ms)) {
      if (party.disbanded()) throw Error("the party is disbanded");
      process_.sleep(pause);
    }
  }

  Process& process_;
  std::uint64_t party_ = 0;
  std::uint64_t stages_ = 0;
};

Process::Process(Run& run, Host& host, WorkerId id)
    : run_(run),
      host_(host),
      dice_(run.dice_),
      scheduler_(run.scheduler_),
      id_(id),
      pace_(dice_.among({0ms, 5ms, 5ms, 40ms})) {
  fiber_.emplace([this] { main(); });
  wake();
}

void Process::main() {
  welcome_ = std::get<Welcome>(receive());
  sleep(dice_.up_to(dice_.among({0ms, 20ms, 300ms})));
  try {
    Worker worker(std::make_unique<SimulatedLink>(*this));
    worker.set_transport(std::make_unique<SimulatedTransport>(*this));
    simulation::run(run_.world_.script, worker, *this);
    sleep(dice_.up_to(20ms));
    exit({});
  } catch (const Dismissed&) {
    exit({});
  } catch (const JobFailed&) {
    exit({.code = 1});
  }
}

void Process::exit(Exit exit) {
  if (!alive_) return;
  post([this, exit] {
    fiber_.reset();
    host_.exited(id_, exit);
  });
  alive_ = false;
}

void Process::kill() {
  exit({.signal = SIGKILL});
}

void Process::freeze() {
  if (scheduler_.now() < frozen_until_) return;
  // It may thaw well before its eviction, just before or after it, or never.
  const Millis evict_after = run_.settings_.rules.evict_after.value();
  frozen_until_ = scheduler_.now() + dice_.among<Millis>({dice_.up_to(evict_after), 1h,
                                                          evict_after + dice_.up_to(100ms)});
  stalled_ = true;
}

void Process::wake() {
  if (!alive_) return;
  if (scheduler_.now() < frozen_until_) {
    scheduler_.at(frozen_until_, [this] { wake(); });
  } else {
    fiber_->resume();
  }
}

void Process::sleep(Millis duration) {
  scheduler_.after(duration, [this] { wake(); });
  fiber_->yield();
}

void Process::tempt_fate(std::uint32_t likelihood) {
  if (!run_.fault_due(likelihood)) return;
  const std::uint32_t choice = dice_.between(1, 8);
  if (choice <= 3) {
    run_.count("crash");
    kill();
    sleep(0ms);
  } else if (choice == 4) {
    run_.count("freeze");
    freeze();
    sleep(0ms);
  } else {
    scheduler_.after(dice_.up_to(dice_.among({0ms, 10ms})), [&run = run_] { run.disturb(); });
  }
}

void Process::work() {
  tempt_fate();
  if (dice_.one_in(2)) sleep(dice_.up_to(pace_));
}

void Process::compute(std::uint32_t call, std::uint32_t engine) {
  if (run_.fault_due(1)) {
    if (dice_.one_in(2) && run_.world_.thrown.emplace(call, engine).second) {
      run_.count("exception");
      throw std::runtime_error("a passing fault");
    }
    const std::optional<Millis> limit = run_.settings_.rules.step_timeout;
    run_.count(limit ? "hang" : "slow micro-batch");
    stalled_ |= limit.has_value();
    sleep(limit ? *limit * dice_.between(1, 2) : 3 * run_.settings_.rules.evict_after.value());
  }
  work();
}

void Process::end(std::uint64_t digest, bool as_leader) {
  // The end is short but delicate, so it gets more than its share of faults.
  tempt_fate(20);
  sleep(dice_.up_to(50ms));
  scheduler_.after(0ms, [this, digest, as_leader] {
    Checker& checker = run_.world_.checker;
    if (!checker.departed(id_)) checker.script_ended(digest, as_leader);
  });
  sleep(0ms);
}

void Process::post(std::function<void()> arrival) {
  if (!alive_) return;
  last_sent_arrival_ = std::max(last_sent_arrival_, scheduler_.now() + run_.latency());
  scheduler_.at(last_sent_arrival_, std::move(arrival));
}

void Process::send(const ToCoordinator& message, std::shared_ptr<Bytes> attached) {
  if (std::exchange(wants_to_leave_, false)) post([this] { host_.receive(id_, Leave{}, nullptr); });
  post([this, message, attached = std::move(attached)] { host_.receive(id_, message, attached); });
}

void Process::beat() {
  if (scheduler_.now() >= frozen_until_) send(Heartbeat{});
}

void Process::deliver(Delivery delivery) {
  last_arrival_ = std::max(last_arrival_, scheduler_.now() + run_.latency());
  scheduler_.at(last_arrival_, [this, delivery = std::move(delivery)]() mutable {
    if (const auto* lead = std::get_if<Lead>(&delivery.message)) {
      leader_ = lead->leader;
      return;
    }
    if (const auto* welcome = std::get_if<Welcome>(&delivery.message)) leader_ = welcome->leader;
    inbox_.push_back(std::move(delivery));
    if (std::exchange(awaits_message_, false)) wake();
  });
}

ToWorker Process::receive() {
  if (inbox_.empty()) {
    awaits_message_ = true;
    fiber_->yield();
  }
  received_ = std::move(inbox_.front());
  inbox_.pop_front();
  return received_.message;
}

}  // namespace ripstop::simulation
