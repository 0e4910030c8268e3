#include "collective/rounds.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <ctime>
#include <vector>

#include <fmt/format.h>

#include "ripstop/errors.h"

namespace ripstop {

// The memory file holds a page with the Failure, a page with each rank's Progress, and the banks.
// All zeros is the state at the start.

struct Rounds::Failure {
  std::atomic<bool> claimed;
  std::atomic<std::size_t> length;  ///< Not zero once `reason` is whole.
  std::array<char, 1024> reason;
};

struct Rounds::Progress {
  std::atomic<std::uint32_t> round;  ///< The last meeting that this rank came to. A futex.
  std::atomic<std::uint32_t> sleepers;
};

namespace {

using Clock = std::chrono::steady_clock;

constexpr int kBusySpins = 64;
constexpr std::chrono::microseconds kSpinTime{200};

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

Fd memory_for(const Mesh& mesh, std::size_t bank_bytes) {
  if (mesh.rank() != 0) return {};
  return create_memory_file(kPageBytes + (mesh.size() * (kPageBytes + (2 * bank_bytes))));
}

}  // namespace

Rounds::Rounds(Mesh& mesh, std::size_t bank_bytes, Seconds timeout, std::function<void()> check)
    : mesh_(mesh),
      bank_bytes_(bank_bytes),
      check_(std::move(check)),
      memory_(mesh.share(memory_for(mesh, bank_bytes), timeout), Mapping::Access::kWrite) {}

Rounds::Failure& Rounds::failure() const {
  return *reinterpret_cast<Failure*>(memory_.bytes().data());
}

Rounds::Progress& Rounds::progress(std::size_t rank) const {
  return *reinterpret_cast<Progress*>(&memory_.bytes()[(1 + rank) * kPageBytes]);
}

std::byte* Rounds::bank(std::size_t rank, std::uint32_t round) const {
  const std::size_t index = (2 * rank) + (round % 2);
  return &memory_.bytes()[((1 + mesh_.size()) * kPageBytes) + (index * bank_bytes_)];
}

bool Rounds::arrived(std::size_t rank) const {
  return progress(rank).round.load() != round_ - 1;  // No rank can be further behind than that.
}

bool Rounds::spin_for(std::size_t rank) const {
  for (int spin = 0; spin < kBusySpins; ++spin) {
    if (arrived(rank)) return true;
    relax();
  }
  // The rank that is late may be waiting for this very core.
  for (const auto end = Clock::now() + kSpinTime; Clock::now() < end; ::sched_yield()) {
    if (arrived(rank)) return true;
  }
  return false;
}

void Rounds::meet(std::string_view call, Seconds timeout) {
  // Either a sleeper's futex sees the new round, or this rank sees the sleeper.
  Progress& own = progress(mesh_.rank());
  own.round.store(++round_);
  if (own.sleepers.load() > 0) ::syscall(SYS_futex, &own.round, FUTEX_WAKE, INT_MAX);

  std::size_t rank = 0;
  while (rank < mesh_.size() && spin_for(rank)) ++rank;
  if (rank == mesh_.size()) return;
  try {
    sleep_for_all(call, timeout);
  } catch (const JobFailed& error) {
    fail(error.what());
    throw;
  } catch (...) {
    fail(fmt::format("rank {} was interrupted in {}.", mesh_.name(mesh_.rank()), call));
    throw;
  }
}

void Rounds::sleep_for_all(std::string_view call, Seconds timeout) {
  const auto start = Clock::now();
  auto checked = start;
  for (std::size_t awaited = 0; awaited < mesh_.size();) {
    if (arrived(awaited)) {
      ++awaited;
      continue;
    }
    Progress& peer = progress(awaited);
    const timespec nap{.tv_nsec = std::chrono::nanoseconds(kNapTime).count()};
    ++peer.sleepers;
    ::syscall(SYS_futex, &peer.round, FUTEX_WAIT, round_ - 1, &nap);
    --peer.sleepers;
    if (Clock::now() - checked < kNapTime) continue;
    checked = Clock::now();

    std::vector<int> late;
    std::vector<int> lost;
    for (std::size_t rank = awaited; rank < mesh_.size(); ++rank) {
      const bool gone = mesh_.gone(rank);  // First, since a rank may arrive and then leave.
      if (!arrived(rank)) (gone ? lost : late).push_back(mesh_.name(rank));
    }
    if (late.empty() && lost.empty()) return;
    throw_if_failed();  // The cause comes before the departures that follow from it.
    check_();
    if (!lost.empty()) {
      throw JobFailed(fmt::format("{} cannot finish: {} died or left.", call, list_ranks(lost)));
    }
    if (checked - start > timeout) {
      throw JobFailed(fmt::format(
          "{} timed out after {:g} s of waiting for {}. Make the same calls on every rank, or "
          "raise the group's timeout.",
          call, timeout.count(), list_ranks(late)));
    }
  }
}

void Rounds::fail(std::string_view reason) {
  if (reason.empty()) reason = "the group has failed.";  // No length would mean no failure.
  Failure& shared = failure();
  if (!shared.claimed.exchange(true)) {
    shared.length = reason.copy(shared.reason.data(), shared.reason.size());
  }
  failed_here_ = true;
}

void Rounds::throw_if_failed() const {
  const Failure& shared = failure();
  if (const std::size_t length = shared.length) {
    throw JobFailed(std::string(shared.reason.data(), length));
  }
  if (failed_here_) throw JobFailed("the group has failed.");
}

}  // namespace ripstop
