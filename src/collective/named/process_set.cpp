#include "collective/named/process_set.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <tuple>
#include <unordered_set>
#include <utility>

#include <fmt/format.h>

#include "collective/named/executor.h"
#include "collective/named/forum.h"
#include "collective/named/stall_watch.h"
#include "collective/named/timeline.h"
#include "ripstop/errors.h"

namespace ripstop::named {
namespace {

constexpr std::chrono::microseconds kSpinTime{200};

/// Nothing can become ready without a rank that has submitted nothing. It answers the others only
/// so that their stall reports are complete, and this often is enough for that.
constexpr std::chrono::milliseconds kIdleTime{100};

template <class Fault>
std::exception_ptr error_for(const Request& request, const std::string& reason) {
  return std::make_exception_ptr(Fault(fmt::format("{} failed: {}", request.label(), reason)));
}

}  // namespace

/// At most one thread at a time is the driver. It works in short turns, without the lock.
class ProcessSet::Impl {
 public:
  Impl(const Entrance& entrance, const Members& members, std::unique_ptr<Wire> wire,
       Options options)
      : options_(std::move(options)),
        ranks_(members.names),
        own_name_(ranks_[members.own]),
        forum_(entrance, members, options_.forming_timeout, [this] { interrupt(); }),
        team_(
            entrance, members, std::move(wire),
            {options_.forming_timeout, options_.stall_timeout, options_.draining_timeout},
            [this] { check_transfer(); },
            [this](std::size_t rank) { return forum_.has_left(rank); }),
        negotiation_(ranks_, members.cards.front().tuning.cache_slots),
        executor_(team_, members.cards.front().tuning.fusion_bytes),
        stalls_(own_name_, options_.stall_report, options_.stall_timeout, options_.report),
        thread_([this] { serve(); }) {}

  // NOLINTNEXTLINE(bugprone-exception-escape): fmt checks its strings when it is compiled.
  ~Impl() {
    end(std::nullopt);
    thread_.join();
  }

  std::shared_ptr<Operation> submit(Request request, std::vector<Operand> operands, bool awaited) {
    complete(request, ranks_);
    if (operands.size() != request.tensors.size()) {
      throw UsageError(request.label() + " needs one operand for each tensor.");
    }
    auto operation = std::make_shared<Operation>();
    operation->request = std::move(request);
    operation->operands = std::move(operands);
    operation->submitted = Clock::now();
    const std::string& name = operation->request.name;

    const std::scoped_lock lock(mutex_);
    if (failure_) {
      operation->error = error_for<JobFailed>(operation->request, *failure_);
      operation->done = true;
      return operation;
    }
    if (!name.empty() && !names_.insert(name).second) {
      throw UsageError(fmt::format(
          "{}: rank {} already has an operation of this name in flight. Synchronize that first, or "
          "give another name.",
          operation->request.label(), own_name_));
    }
    unannounced_.push_back(operation);
    ++in_flight_;
    if (driver_ && !spoken_) forum_.wake();
    if (!driver_ && !awaited) work_.notify_one();
    return operation;
  }

  bool poll(const Operation& operation) {
    const std::scoped_lock lock(mutex_);
    if (operation.done) free_names();
    return operation.done;
  }

  void wait(const Operation& operation) {
    std::unique_lock lock(mutex_);
    for (auto checked = Clock::now(); !operation.done;) {
      if (driver_) {
        ++waiters_;
        progress_.wait_for(lock, kNapTime);
        --waiters_;
      } else {
        drive(lock, Driver::kCaller);
      }
      if (operation.done || Clock::now() - checked < kNapTime) continue;
      lock.unlock();
      interrupt();
      checked = Clock::now();
      lock.lock();
    }
    free_names();
    if (in_flight_ > 0) work_.notify_one();
    if (operation.error) std::rethrow_exception(operation.error);
  }

  /// Without a `failure`, this rank merely leaves.
  void end(const std::optional<std::string>& failure) {
    std::unique_lock lock(mutex_);
    if (!failure_) {
      failure_ = failure.value_or("rank " + std::to_string(own_name_) + " has shut down.");
      leaves_quietly_ = !failure;
    }
    forum_.wake();
    if (driver_ && driver_id_ == std::this_thread::get_id()) return;  // Called by `interrupt`.
    progress_.wait(lock, [&] { return !driver_; });
    wind_up();
  }

 private:
  enum class Driver : bool { kCaller, kBackground };

  void serve() {
    std::unique_lock lock(mutex_);
    const auto needed = [&] { return !driver_ && waiters_ == 0 && in_flight_ > 0; };
    while (!failure_) {
      if (!needed()) work_.wait_for(lock, kIdleTime);
      if (!failure_ && !driver_ && waiters_ == 0) drive(lock, Driver::kBackground);
    }
  }

  void drive(std::unique_lock<std::mutex>& lock, Driver driver) {
    driver_ = driver;
    driver_id_ = std::this_thread::get_id();
    lock.unlock();
    std::optional<std::string> failure;
    std::exception_ptr unexpected;
    try {
      take_turn(driver);
    } catch (const Error& error) {
      failure = error.what();
    } catch (...) {
      failure = fmt::format("rank {} was interrupted or ran out of memory.", own_name_);
      unexpected = std::current_exception();
    }
    lock.lock();
    driver_.reset();
    if (!failure_) failure_ = std::move(failure);
    if (failure_) wind_up();
    progress_.notify_all();
    if (unexpected && driver == Driver::kCaller) std::rethrow_exception(unexpected);
  }

  /// Runs one round if it can, and else waits a little for what is missing.
  void take_turn(Driver driver) {
    speak_if_due();
    forum_.listen();
    const bool idle = !speak_if_due();
    if (std::optional<std::vector<News>> round = forum_.conclude()) {
      run(std::move(*round));
      return;
    }
    if (idle) return;
    forum_.throw_if_deserted();
    stalls_.check(announced_, negotiation_, forum_);
    if (driver == Driver::kCaller) {
      // The rank that is late may be waiting for this very core.
      for (const auto end = Clock::now() + kSpinTime; Clock::now() < end; ::sched_yield()) {
        if (forum_.listen()) return;
      }
    }
    forum_.await();
  }

  /// Returns whether this rank has anything in flight.
  bool speak_if_due() {
    std::unique_lock lock(mutex_);
    if (failure_) throw JobFailed(*failure_);
    const bool busy = in_flight_ > 0;
    if (spoken_ || (unannounced_.empty() && !forum_.begun())) return busy;
    spoken_ = true;
    const auto fresh = std::exchange(unannounced_, {});
    lock.unlock();
    for (const auto& operation : fresh) announced_[operation->request.name].push_back(operation);
    News news;
    for (const auto& operation : fresh) news.push_back(negotiation_.announce(operation->request));
    forum_.speak(std::move(news));
    stalls_.note_spoken();
    return busy;
  }

  void run(std::vector<News> round) {
    if (options_.timeline) options_.timeline->record_round(ranks_);
    std::vector<Task> tasks;
    std::map<std::string_view, std::size_t> taken;
    for (Verdict& verdict : negotiation_.settle(std::move(round), Clock::now())) {
      const Request* own = verdict.requests[team_.rank()].get();
      tasks.push_back({std::move(verdict),
                       own != nullptr ? announced_[own->name][taken[own->name]++].get() : nullptr});
    }
    stalls_.note_transfer();
    executor_.run(tasks, [this](Task& task) { finish(task); });
    stalls_.note_round(!tasks.empty());
    const std::scoped_lock lock(mutex_);
    spoken_ = false;
  }

  void finish(const Task& task) {
    if (options_.timeline) options_.timeline->record(ranks_, task);
    if (task.own == nullptr) return;
    const auto queue = announced_.find(task.own->request.name);
    const std::shared_ptr<Operation> operation = std::move(queue->second.front());
    queue->second.pop_front();
    if (queue->second.empty()) announced_.erase(queue);

    const Request& request = operation->request;
    const std::string& objection = task.verdict.objection;
    if (!objection.empty()) operation->error = error_for<MismatchError>(request, objection);
    operation->last_rank = ranks_[task.verdict.last];
    const std::scoped_lock lock(mutex_);
    if (!request.name.empty()) finished_names_.push_back(request.name);
    operation->done = true;
    --in_flight_;
    progress_.notify_all();
  }

  void free_names() {
    for (const std::string& name : finished_names_) names_.erase(name);
    finished_names_.clear();
  }

  void interrupt() const {
    if (options_.interrupt) options_.interrupt();
  }

  /// Runs in the long waits of the team, which it may end. There is no driver as that forms.
  void check_transfer() {
    std::unique_lock lock(mutex_);
    if (failure_) throw JobFailed(*failure_);
    const std::optional<Driver> driver = driver_;
    lock.unlock();
    forum_.throw_if_failed();
    if (driver) stalls_.check_transfer(announced_);
    if (driver != Driver::kBackground) interrupt();
  }

  /// With the lock, and no driver.
  void wind_up() {
    if (std::exchange(wound_up_, true)) return;
    forum_.leave(leaves_quietly_ ? std::nullopt : failure_);
    team_.leave();
    for (const auto& [name, queue] : std::exchange(announced_, {})) {
      unannounced_.insert(unannounced_.end(), queue.begin(), queue.end());
    }
    for (const auto& operation : std::exchange(unannounced_, {})) {
      operation->error = error_for<JobFailed>(operation->request, *failure_);
      operation->done = true;
    }
    in_flight_ = 0;
    progress_.notify_all();
    work_.notify_one();
  }

  const Options options_;
  const std::vector<int> ranks_;
  const int own_name_;

  std::mutex mutex_;                  ///< For this block.
  std::condition_variable work_;      ///< Wakes the set's thread.
  std::condition_variable progress_;  ///< An operation is done, or the driver's turn is over.
  std::vector<std::shared_ptr<Operation>> unannounced_;
  std::unordered_set<std::string> names_;
  std::vector<std::string> finished_names_;
  std::size_t in_flight_ = 0;
  std::size_t waiters_ = 0;  ///< Callers who would drive if they could.
  std::optional<Driver> driver_;
  std::thread::id driver_id_;
  bool spoken_ = false;  ///< So a new submission has to wait for the next round.
  std::optional<std::string> failure_;
  bool leaves_quietly_ = false;
  bool wound_up_ = false;

  // The driver's.
  Forum forum_;
  Team team_;
  Negotiation negotiation_;
  Executor executor_;
  StallWatch stalls_;
  Announced announced_;

  std::thread thread_;
};

ProcessSet::ProcessSet(const Entrance& entrance, std::vector<Card> cards,
                       std::unique_ptr<Wire> wire, Options options)
    : impl_(std::make_unique<Impl>(entrance, Members(entrance, std::move(cards)), std::move(wire),
                                   std::move(options))),
      owner_pid_(::getpid()) {}

ProcessSet::~ProcessSet() {
  if (::getpid() != owner_pid_)
    std::ignore = impl_.release();  // Its thread is not in this process.
}

std::shared_ptr<Operation> ProcessSet::submit(Request request, std::vector<Operand> operands,
                                              bool awaited) {
  if (::getpid() != owner_pid_) {
    throw UsageError(request.label() + ": a forked process, such as a loader's, is not a rank.");
  }
  return impl_->submit(std::move(request), std::move(operands), awaited);
}

bool ProcessSet::poll(const Operation& operation) {
  return impl_->poll(operation);
}

void ProcessSet::wait(const Operation& operation) {
  impl_->wait(operation);
}

void ProcessSet::abort(const std::string& reason) {
  impl_->end(reason);
}

void ProcessSet::close() {
  if (::getpid() == owner_pid_) impl_->end(std::nullopt);
}

}  // namespace ripstop::named
