#include "worker/fused_update.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include <fmt/format.h>

#include "ripstop/errors.h"

namespace ripstop {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kBlockBytes = kBlockElements * sizeof(float);

/// How long a slice may stand still before the others finish it. That only costs their time.
constexpr auto kPatience = 200ms;
/// For this long a waiting worker only lets others run, and then it sleeps in naps.
constexpr auto kEagerness = 300us;
constexpr auto kNap = 100us;

/// How far a worker has come in its slice: the first block that it has not yet published.
using Reach = std::atomic_ref<std::size_t>;

struct Slice {
  std::size_t begin;
  std::size_t end;
};

Slice slice_of(const BlockGrid& grid, std::size_t rank, std::size_t workers) {
  return {grid.size() * rank / workers, grid.size() * (rank + 1) / workers};
}

/// Calls `take` for each block of another worker's slice as it is published. Returns the block at
/// which that has ended: the slice's end, unless it has run out of patience.
template <class Take>
std::size_t follow(Session& session, Reach reach, Slice slice, Take take) {
  Link& link = session.link();
  std::size_t block = slice.begin;
  for (auto since = link.now(); block < slice.end;) {
    if (const std::size_t ready = reach.load(std::memory_order_acquire); ready > block) {
      while (block < ready) take(block++);
      since = link.now();
      continue;
    }
    const auto waited = link.now() - since;
    if (waited > kPatience) break;
    const auto began = TimeMeter::Clock::now();
    link.pause(waited < kEagerness ? 0us : kNap);
    session.time.add_waiting(began);
  }
  return block;
}

}  // namespace

/// Two counters; a square for each block; then the first moments, the second, and the deltas, each
/// in the place of its block. Only the pages of the worker's slice are ever touched.
class FusedUpdate::Slate {
 public:
  Slate(const Buffer& buffer, const BlockGrid& grid)
      : bytes_(buffer.bytes.data()), blocks_(grid.size()) {}

  static std::size_t size_bytes(const BlockGrid& grid) {
    return (head_blocks(grid.size()) + (3 * grid.size())) * kBlockBytes;
  }

  [[nodiscard]] Reach measured() const { return Reach(*reinterpret_cast<std::size_t*>(bytes_)); }
  [[nodiscard]] Reach advanced() const { return Reach(reinterpret_cast<std::size_t*>(bytes_)[1]); }
  [[nodiscard]] double& square(std::size_t block) const {
    return reinterpret_cast<double*>(bytes_ + kBlockBytes)[block];
  }
  [[nodiscard]] Moments moments(std::size_t block) const { return {at(0, block), at(1, block)}; }
  [[nodiscard]] float* delta(std::size_t block) const { return at(2, block); }

 private:
  static std::size_t head_blocks(std::size_t blocks) { return 1 + blocks_in(2 * blocks); }

  [[nodiscard]] float* at(std::size_t array, std::size_t block) const {
    const std::size_t index = head_blocks(blocks_) + (array * blocks_) + block;
    return reinterpret_cast<float*>(bytes_ + (index * kBlockBytes));
  }

  std::byte* bytes_;
  std::size_t blocks_;
};

std::optional<BufferId> FusedUpdate::offer(std::span<const Parameter> parameters, bool wanted) {
  offered_.reset();
  if (!wanted) return std::nullopt;
  if (std::exchange(recalls_, session_.recalls()) != session_.recalls()) pool_.retire();
  grid_ = BlockGrid(parameters);
  // `held_` keeps the last update's buffer out of reach. This one is from the update before, and
  // every mate had finished that one before the last pass could begin.
  offered_ = pool_.take(Slate::size_bytes(grid_));
  const Slate slate(*offered_, grid_);
  slate.measured() = 0;
  slate.advanced() = 0;
  return offered_->id;
}

bool FusedUpdate::shared_among(const Offers& offers) const {
  return offers.size() > 1 && std::ranges::count(offers, offered_) == 1;
}

void FusedUpdate::check(std::span<const ParameterUpdate> updates, bool shared) const {
  const bool holds = shared && !held_.empty() && held_grid_ == grid_;
  for (std::size_t i = 0; i < updates.size(); ++i) {
    const ParameterUpdate& update = updates[i];
    const auto needed = std::span(update.moments).first(update.rule.moments());
    if (update.weights == nullptr || std::ranges::count(needed, nullptr) == 0) continue;
    if (holds || (shared && update.steps == 0) || grid_.elements_of(i) == 0) continue;
    throw UsageError(fmt::format("the update of parameter {} needs its moments", i));
  }
}

UpdateOutcome FusedUpdate::run(const CommittedSums& gradient, const Offers& offers,
                               std::span<const ParameterUpdate> updates,
                               const UpdateOptions& options) {
  if (!offered_) throw UsageError("a fused update needs a gradient that was begun for it");
  if (updates.size() != gradient.layout.parameters()) {
    throw UsageError(fmt::format("there are {} updates for {} parameters", updates.size(),
                                 gradient.layout.parameters()));
  }
  const bool shared = shared_among(offers);
  check(updates, shared);
  UpdateWork work(grid_, gradient, updates, options);
  squares_.resize(grid_.size());
  const UpdateOutcome outcome =
      shared ? run_shared(work, offers, updates) : run_alone(work, updates);
  offered_.reset();
  for (auto& view : views_) view.reset();

  std::vector<WorkerId> mates;
  for (const auto& offer : shared ? offers : Offers{}) mates.push_back(offer->id.owner);
  // A worker that has left may still read the old buffers, and the slices have moved.
  if (mates != mates_ && !mates_.empty()) pool_.retire();
  mates_ = std::move(mates);
  return outcome;
}

UpdateOutcome FusedUpdate::run_alone(UpdateWork& work, std::span<const ParameterUpdate> updates) {
  for (std::size_t block = 0; block < grid_.size() && work.needs_norms(); ++block) {
    squares_[block] = work.measure(block);
  }
  UpdateOutcome outcome = work.settle(squares_);
  alignas(64) std::array<float, kBlockElements> delta;
  for (std::size_t block = 0; block < grid_.size(); ++block) {
    const BlockGrid::Block at = grid_.at(block);
    const Moments moments = moments_from(updates[at.parameter].moments, at.begin);
    work.advance(at, moments, moments, delta.data());
  }
  held_.clear();
  return outcome;
}

void FusedUpdate::measure_together(UpdateWork& work, const Offers& offers) {
  const auto own = static_cast<std::size_t>(std::ranges::find(offers, offered_) - offers.begin());
  for (std::size_t turn = 0; turn < offers.size(); ++turn) {
    const std::size_t rank = (own + turn) % offers.size();
    const Slate slate(*offers[rank], grid_);
    const Slice slice = slice_of(grid_, rank, offers.size());
    const auto take = [&](std::size_t block) { squares_[block] = slate.square(block); };
    std::size_t block = rank == own ? slice.begin : follow(session_, slate.measured(), slice, take);
    for (; block < slice.end; ++block) {
      squares_[block] = work.measure(block);
      if (rank != own) continue;
      slate.square(block) = squares_[block];
      slate.measured().store(block + 1, std::memory_order_release);
    }
  }
}

UpdateOutcome FusedUpdate::run_shared(UpdateWork& work, const Offers& offers,
                                      std::span<const ParameterUpdate> updates) {
  if (work.needs_norms()) measure_together(work, offers);
  UpdateOutcome outcome = work.settle(squares_);

  const auto own = static_cast<std::size_t>(std::ranges::find(offers, offered_) - offers.begin());
  const Slate ours(*offered_, grid_);
  std::vector<Segment> segments;
  for (std::size_t turn = 0; turn < offers.size(); ++turn) {
    const std::size_t rank = (own + turn) % offers.size();
    const Slate theirs(*offers[rank], grid_);
    const Slice slice = slice_of(grid_, rank, offers.size());
    const auto take = [&](std::size_t block) { work.apply(block, theirs.delta(block)); };
    std::size_t block =
        rank == own ? slice.begin : follow(session_, theirs.advanced(), slice, take);
    if (block > slice.begin) segments.push_back({block, offers[rank]});
    if (block == slice.end) continue;
    segments.push_back({slice.end, offered_});
    if (rank != own) pool_.retire();  // Or it would keep the pages of a second slice for good.
    for (; block < slice.end; ++block) {
      const BlockGrid::Block at = grid_.at(block);
      work.advance(at, moments_before(updates[at.parameter], block, at.begin), ours.moments(block),
                   ours.delta(block));
      if (rank == own) ours.advanced().store(block + 1, std::memory_order_release);
    }
  }
  std::ranges::sort(segments, {}, &Segment::end);
  held_ = std::move(segments);
  held_grid_ = grid_;
  return outcome;
}

Moments FusedUpdate::moments_before(const ParameterUpdate& update, std::size_t block,
                                    std::size_t begin) const {
  const bool unread = update.weights == nullptr || update.steps == 0 || update.rule.moments() == 0;
  if (unread || update.moments[0] != nullptr) return moments_from(update.moments, begin);
  const auto segment = std::ranges::upper_bound(held_, block, {}, &Segment::end);
  return Slate(*segment->buffer, grid_).moments(block);
}

bool FusedUpdate::shows(const void* address) const {
  return std::ranges::any_of(views_,
                             [address](const auto& view) { return view && view->holds(address); });
}

const float* FusedUpdate::moment(std::size_t parameter, std::size_t index) {
  if (held_.empty()) throw UsageError("the Job holds no moments");
  std::optional<JoinedView>& view = views_.at(index);
  if (!view) {
    std::vector<std::span<const std::byte>> parts;
    std::size_t begin = 0;
    for (const auto& [end, buffer] : held_) {
      const float* first = Slate(*buffer, held_grid_).moments(begin).at(index);
      parts.push_back(std::as_bytes(std::span(first, (end - begin) * kBlockElements)));
      begin = end;
    }
    view.emplace(parts);
  }
  return reinterpret_cast<const float*>(view->data()) +
         (held_grid_.first_of(parameter) * kBlockElements);
}

}  // namespace ripstop
