// The CPU time of the coordinator's host for one step of a large job.
//
//   coordinator_cpu HOSTS WORKERS_PER_HOST
//
// The real Chair runs on one thread, whose CPU time is measured. Another thread plays the hosts
// over real TLS connections on loopback, and answers at once for their workers, one engine each.
#include <algorithm>
#include <chrono>
#include <ctime>
#include <deque>
#include <filesystem>
#include <thread>

#include <fmt/format.h>

#include "base/hash.h"
#include "base/overloaded.h"
#include "cluster/chair.h"
#include "cluster/port.h"
#include "net/wire.h"

namespace ripstop {
namespace {

constexpr std::uint64_t kWarmUpSteps = 20;
constexpr std::uint64_t kSteps = 120;
constexpr Millis kTick{50};

/// A host whose workers take no time.
class PlayedHost {
 public:
  PlayedHost(EventLoop& loop, const Credentials& credentials, const Address& chair, HostId id,
             std::uint32_t workers, std::uint32_t engines)
      : id_(id),
        engines_(engines),
        peer_(loop, credentials, chair,
              {.receive = [this](const std::string& message,
                                 const Attachments&) { obey(wire::decode<ToHost>(message)); },
               .lost = [&loop](const Peer::Loss&) { loop.stop(); }}),
        ticker_(loop.every(kTick, [this] { tick(); })) {
    peer_.send(wire::encode(Opening(Hello{.card = {id}, .entry = {id, "played", workers}})));
  }

 private:
  void say(const ToChair& message, const Attachments& attachments = {}) {
    peer_.send(wire::encode(message), attachments);
  }

  void tick() {
    say(Pulse{kTick, UINT64_MAX});
    if (++ticks_ % 5 != 0) return;
    for (const auto& [worker, step] : steps_) say(FromWorker{worker, Heartbeat{}});
  }

  void obey(const ToHost& message) {
    if (const auto* spawn = std::get_if<Spawn>(&message); spawn != nullptr && spawn->host == id_) {
      steps_[spawn->worker] = 0;
      say(Started{spawn->worker, 1});
    } else if (const auto* send = std::get_if<Send>(&message)) {
      for (const WorkerId worker : send->workers) answer(worker, send->message);
    }
  }

  void answer(WorkerId worker, const ToWorker& message) {
    std::uint64_t& step = steps_.at(worker);
    const auto reply = [&](const ToCoordinator& word) {
      Attachments uploads;
      for (const BufferId id : buffers_to_upload(word)) uploads.push_back({id, memory_file_of("")});
      say(FromWorker{worker, word}, uploads);
    };
    const auto arrive = [&](Purpose purpose) {
      reply(Arrive{{purpose, {step, 0, step}, engines_}, TimeUse{0.1, 0.1, 0.1}});
    };
    const BufferId own{worker, 1};
    std::visit(
        Overloaded{
            [&](const Welcome&) { reply(Enter{.threads = 1, .device = "cpu"}); },
            [&](const Admit&) { arrive(Purpose::kBoundary); },
            [&](const Capture& capture) { reply(Captured{own, capture.for_own_host}); },
            [&](const Audit&) { reply(Audited{}); },
            [&](const Proceed&) { arrive(Purpose::kGradient); },
            [&](const Plan& plan) {
              for (const EngineRange& engines : plan.subtrees) {
                const EngineReport report{1, {{"loss", 1, 1}}, {}, 0.1};
                reply(Computed{{engines, own}, std::vector(engines.size(), report)});
              }
            },
            [&](const Reduce& order) { reply(Reduced{order.slice, own}); },
            [&](const Exchange& order) { reply(Exchanged{order.party, {{{0, engines_}, own}}}); },
            [&](const Commit&) {
              ++step;
              arrive(Purpose::kBoundary);
            },
            [](const auto& /*other*/) {},
        },
        message);
  }

  HostId id_;
  std::uint32_t engines_;
  std::map<WorkerId, std::uint64_t> steps_;
  std::uint64_t ticks_ = 0;
  Peer peer_;
  EventLoop::Watch ticker_;
};

double thread_time_ms() {
  timespec time{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return (static_cast<double>(time.tv_sec) * 1e3) + (static_cast<double>(time.tv_nsec) / 1e6);
}

/// The CPU time of each step after the warm-up.
std::vector<double> measure(const RunSettings& settings, std::uint32_t hosts,
                            std::uint32_t workers) {
  constexpr HostId kSelf = 1'000'000;
  const Credentials credentials("benchmark", std::to_string(random_id()));
  EventLoop loop;
  Archive archive(loop, settings, [](const Event&) {});
  archive.claim();
  std::vector<double> times_ms;
  double last_ms = 0;
  std::uint64_t steps = 0;
  const auto obey = [&](const ToHost& message, const Attachments&) {
    const auto* line = std::get_if<Line>(&message);
    if (line != nullptr) archive.append(line->text);
    if (line == nullptr || line->text.find(R"("event": "step")") == std::string::npos) return;
    const double before_ms = std::exchange(last_ms, thread_time_ms());
    if (++steps > kWarmUpSteps) times_ms.push_back(last_ms - before_ms);
    if (steps == kSteps) loop.stop();
  };
  std::optional<Chair> chair;
  chair.emplace(loop, settings, archive, kSelf,
                Chair::Hooks{obey, [](const std::string& reason) { throw Error(reason); }});
  chair->welcome({.card = {kSelf}, .entry = {kSelf, "chair", 0}}, std::nullopt);
  const Port port(loop, credentials, {"127.0.0.1"}, {.hello = [&](const Hello& hello, Peer peer) {
                    chair->welcome(hello, std::move(peer));
                    if (chair->gathered().size() == hosts + 1) chair->found({{.launch = 1}}, {});
                  }});
  const EventLoop::Watch ticker = loop.every(kTick, [&] { chair->tick(kTick); });

  const std::jthread players([&, address = port.address()] {
    EventLoop theirs;
    std::deque<PlayedHost> played;
    for (HostId id = 1; id <= hosts; ++id) {
      played.emplace_back(theirs, credentials, address, id, workers, hosts * workers);
    }
    theirs.run();
  });
  loop.run();
  chair.reset();
  return times_ms;
}

}  // namespace
}  // namespace ripstop

int main(int count, char** arguments) try {
  namespace fs = std::filesystem;
  const std::vector<std::string> words(arguments, arguments + count);
  const auto hosts = static_cast<std::uint32_t>(std::stoul(words.at(1)));
  const auto workers = static_cast<std::uint32_t>(std::stoul(words.at(2)));
  const fs::path directory =
      fs::temp_directory_path() / fmt::format("ripstop-{}", ripstop::random_id());
  std::vector<double> times_ms = ripstop::measure({.directory = directory}, hosts, workers);
  fs::remove_all(directory);
  std::ranges::sort(times_ms);
  fmt::print("{} hosts of {} workers: {:.2f} ms of CPU per step (median; 90% are under {:.2f})\n",
             hosts, workers, times_ms.at(times_ms.size() / 2),
             times_ms.at(times_ms.size() * 9 / 10));
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
