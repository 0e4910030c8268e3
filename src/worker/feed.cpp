#include "worker/feed.h"

#include <algorithm>

#include <fmt/format.h>

#include "base/hash.h"
#include "base/json.h"
#include "plan/seeds.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

constexpr std::uint32_t kMaxEngines = 1 << 16;
constexpr std::uint64_t kMaxBatchSize = std::uint64_t{1} << 40;
/// How far a changing engine count is followed for a call's length, and for its record.
constexpr std::uint64_t kEpochsForeseen = 10'000;
constexpr std::size_t kEpochsRecorded = 64;

constexpr std::string_view kShardsField = "data.shards";
constexpr std::string_view kSamplesTensor = "data.samples";
constexpr std::string_view kEndsTensor = "data.ends";

std::uint64_t capped_sum(std::uint64_t a, std::uint64_t b) {
  return a + std::min(b, kNoLimit - a);
}

Tensor as_tensor(std::string_view name, const std::vector<std::uint64_t>& numbers) {
  return {std::string(name), DType::kUInt64, {std::ssize(numbers)}, numbers.data()};
}

void take_tensor(Snapshot& snapshot, std::string_view name, std::vector<std::uint64_t>& out) {
  const auto tensor = std::ranges::find(snapshot.tensors, name, &Tensor::name);
  if (tensor == snapshot.tensors.end()) return;
  if (tensor->dtype != DType::kUInt64) {
    throw FormatError(fmt::format("the state has {} as {}", name, name_of(tensor->dtype)));
  }
  out.resize(tensor->bytes().size() / sizeof(std::uint64_t));
  std::ranges::copy(tensor->bytes(), std::as_writable_bytes(std::span(out)).begin());
  snapshot.tensors.erase(tensor);
}

bool ends_fit(const Draw& draw) {
  return draw.ends.empty() ||
         (draw.ends.front() != 0 && draw.ends.back() == draw.samples.size() &&
          std::ranges::adjacent_find(draw.ends, std::greater_equal{}) == draw.ends.end());
}

void check_draw(const Draw& draw, std::uint64_t samples) {
  if (draw.samples.empty()) throw UsageError("the sampler gives no samples. Check its length.");
  if (const std::uint64_t most = std::ranges::max(draw.samples); most >= samples) {
    throw UsageError(fmt::format(
        "the sampler gives the index {}, but the data set has {} samples. Build the sampler for "
        "this data set.",
        most, samples));
  }
  if (!ends_fit(draw)) throw UsageError("the batch sampler gives an empty batch. Leave it out.");
}

}  // namespace

void check_engines(std::uint32_t engines) {
  if (engines == 0 || engines > kMaxEngines) {
    throw UsageError(fmt::format("engines must be from 1 to {}, but is {}.", kMaxEngines, engines));
  }
}

void check_data(const DataOptions& data) {
  if (data.samples == 0 && !data.streamed) {
    throw UsageError("the data set is empty. Check its path and its filters.");
  }
  if (data.batch_size == 0 || data.batch_size > kMaxBatchSize) {
    throw UsageError(
        fmt::format("batch_size must be from 1 to 2**40, but is {}.", data.batch_size));
  }
}

std::uint64_t steps_per_epoch(std::uint64_t samples, std::uint64_t batch_size,
                              std::uint32_t engines, bool drop_last) {
  check_engines(engines);
  check_data({samples, batch_size});
  const std::uint64_t steps =
      SampleOrder{samples, batch_size, engines, false, drop_last}.steps_per_epoch();
  if (steps == 0) {
    throw UsageError(
        fmt::format("drop_last=True leaves no step: an epoch has {} samples and a step takes {} "
                    "(batch_size={} times engines={}). Lower either, or use drop_last=False.",
                    samples, batch_size * engines, batch_size, engines));
  }
  return steps;
}

Feed::Feed(const JobOptions& job) : engines_(job.engines), seed_(job.seed) {
  read_shards(job.place.shards);
  if (job.pipeline.stages > 1) past_draws_.emplace();
}

void Feed::open(StepsOptions options, const Cursor& first) {
  check_data(options.data);
  if (options.data.streamed && options.draw) throw UsageError("a stream cannot have a sampler.");
  options_ = std::move(options);
  step_limit_ = capped_sum(first.step, options_.max_steps);
  epoch_limit_ = capped_sum(first.epoch, options_.epochs);
  next_draw_ = first.epoch;
  draw_ = options_.draw ? draw_next() : Draw{};
  if (options_.draw) {
    const auto digest = sha256(std::as_bytes(std::span(draw_.samples))) +
                        sha256(std::as_bytes(std::span(draw_.ends)));
    options_.data.fingerprint.push_back(sha256(std::as_bytes(std::span(digest))).substr(0, 16));
  }
  if (first.step_in_epoch == 0) unended_.clear();
  look_ahead(first);
}

void Feed::look_ahead(const Cursor& first) {
  engine_settings_ = {
      {"engines", options_.engines ? "a function of the epoch" : fmt::to_string(engines_)}};
  std::uint64_t step = first.step;
  std::uint64_t epoch = first.epoch;
  for (; epoch < epoch_limit_ && step < step_limit_; ++epoch) {
    const SampleOrder order = order_in(epoch);
    if (options_.engines && engine_settings_.size() <= kEpochsRecorded) {
      engine_settings_.push_back(
          {fmt::format("engines({})", epoch), fmt::to_string(order.engines)});
    }
    if (streamed() || epoch - first.epoch == kEpochsForeseen) {
      end_step_ = step_limit_ != kNoLimit ? std::optional(step_limit_) : std::nullopt;
      return;
    }
    step += order.steps_per_epoch();
  }
  end_step_ = std::min(step, step_limit_);
}

void Feed::close(const Cursor& end) {
  while (options_.draw && next_draw_ < end.epoch + (end.step_in_epoch != 0 ? 1 : 0)) {
    std::ignore = draw_next();
  }
  forget_draws_before(kNoLimit);
  options_.draw = nullptr;
  options_.engines = nullptr;
}

std::vector<Field> Feed::settings() const {
  std::vector<Field> settings = engine_settings_;
  settings.push_back({"shuffle", options_.shuffle ? "True" : "False"});
  settings.push_back({"drop_last", options_.drop_last ? "True" : "False"});
  return settings;
}

bool Feed::exhausted_at(const Cursor& cursor) const {
  return cursor.step >= step_limit_ || cursor.epoch >= epoch_limit_;
}

std::uint32_t Feed::engines_in(std::uint64_t epoch) const {
  const std::uint32_t engines = options_.engines ? options_.engines(epoch) : engines_;
  check_engines(engines);
  return engines;
}

SampleOrder Feed::order_in(std::uint64_t epoch) const {
  SampleOrder order{options_.data.samples, options_.data.batch_size, engines_in(epoch),
                    options_.shuffle,      options_.drop_last,       seed_};
  if (options_.draw) {
    order.shuffle = false;
    order.samples = draw_.ends.empty() ? draw_.samples.size() : draw_.ends.size();
    if (!draw_.ends.empty()) order.batch_size = 1;
  }
  if (!streamed()) steps_per_epoch(order.samples, order.batch_size, order.engines, order.drop_last);
  return order;
}

Draw Feed::draw_next() {
  const std::uint64_t epoch = next_draw_++;
  Draw draw = options_.draw(epoch, derive_seed(seed_, SeedUse::kOrder, epoch));
  check_draw(draw, options_.data.samples);
  if (past_draws_) (*past_draws_)[epoch] = draw;
  return draw;
}

void Feed::forget_draws_before(std::uint64_t epoch) {
  if (past_draws_) past_draws_->erase(past_draws_->begin(), past_draws_->lower_bound(epoch));
}

void Feed::prepare(const Cursor& step) {
  while (options_.draw && next_draw_ <= step.epoch) {
    Draw draw = draw_next();
    // Within an epoch, the draw has come with the state.
    if (step.step_in_epoch == 0) draw_ = std::move(draw);
  }
  if (options_.draw && past_draws_ && step.step_in_epoch == 0) {
    const auto past = past_draws_->find(step.epoch);
    // It is gone only if a takeover has lost a checkpoint. The workers then compare their draws.
    draw_ = past != past_draws_->end()
                ? past->second
                : options_.draw(step.epoch, derive_seed(seed_, SeedUse::kOrder, step.epoch));
  }
  order_ = order_in(step.epoch);
  if (streamed() && step.step_in_epoch == 0) {
    unended_.clear();
    for (std::uint32_t shard = 0; shard < order_.engines; ++shard) {
      unended_.push_back({shard, order_.engines, {}});
    }
  }
  reading_ = unended_;
}

std::uint32_t Feed::engines_at(const Cursor& step) const {
  return streamed() ? static_cast<std::uint32_t>(reading_.size()) : order_.engines_at(step);
}

std::size_t Feed::drawn_before(std::uint64_t position) const {
  return draw_.ends.empty() || position == 0 ? position : draw_.ends.at(position - 1);
}

std::uint64_t Feed::samples_at(const Cursor& step) const {
  if (streamed()) return 0;
  const std::uint64_t first = step.step_in_epoch * order_.engines * order_.batch_size;
  return drawn_before(first + order_.samples_at(step)) - drawn_before(first);
}

std::uint64_t Feed::draw_digest(const Cursor& step) const {
  if (!options_.draw || step.step_in_epoch != 0) return 0;
  return mix(fast_hash(std::as_bytes(std::span(draw_.samples)))) ^
         fast_hash(std::as_bytes(std::span(draw_.ends)));
}

MicroBatch Feed::batch(const Cursor& step, std::uint32_t engine) const {
  MicroBatch batch{.engine = engine,
                   .load_seed = derive_seed(seed_, SeedUse::kLoad, step.step, engine),
                   .compute_seed = derive_seed(seed_, SeedUse::kCompute, step.step, engine),
                   .epoch = step.epoch,
                   .step_in_epoch = step.step_in_epoch};
  if (streamed()) {
    batch.shard = reading_.at(engine);
    batch.load_seed = derive_seed(seed_, SeedUse::kShard, step.epoch, reading_[engine].shard);
    return batch;
  }
  batch.samples = order_.batch(step, engine);
  if (options_.draw) {
    const std::size_t begin = drawn_before(batch.samples.front());
    const auto drawn =
        std::span(draw_.samples).subspan(begin, drawn_before(batch.samples.back() + 1) - begin);
    batch.samples.assign(drawn.begin(), drawn.end());
  }
  return batch;
}

Cursor Feed::commit(const Cursor& step, std::span<const ShardProgress> progress) {
  if (!streamed()) return after(step);
  if (progress.size() != reading_.size()) {
    throw UsageError("each micro-batch of a stream must report its shard's progress");
  }
  if (step.step_in_epoch == 0 && std::ranges::none_of(progress, &ShardProgress::samples)) {
    throw UsageError(options_.drop_last
                         ? "no shard of the stream has a whole micro-batch. Lower batch_size, or "
                           "use drop_last=False."
                         : "the stream is empty. Check its path and its filters.");
  }
  unended_.clear();
  for (std::size_t i = 0; i < reading_.size(); ++i) {
    if (progress[i].ended) continue;
    unended_.push_back({reading_[i].shard, reading_[i].shards, progress[i].position});
  }
  if (unended_.empty()) return {step.step + 1, step.epoch + 1, 0};
  return {step.step + 1, step.epoch, step.step_in_epoch + 1};
}

std::string Feed::shards() const {
  if (unended_.empty()) return {};
  json::array unended;
  for (const ShardPlace& place : unended_) {
    unended.emplace_back(json::object{{"shard", place.shard}, {"position", place.position}});
  }
  return to_text(json::object{{"shards", unended_.front().shards}, {"unended", unended}});
}

void Feed::read_shards(const std::string& text) {
  unended_.clear();
  if (text.empty()) return;
  const json::value root = parse_object(text);
  const auto shards = count_of(member(root, "shards"));
  for (const json::value& place : array_of(member(root, "unended"))) {
    const std::uint64_t shard = count_of(member(place, "shard"));
    if (shards > kMaxEngines || shard >= shards ||
        (!unended_.empty() && shard <= unended_.back().shard)) {
      throw FormatError("the shards of a stream are out of range or out of order");
    }
    unended_.push_back({static_cast<std::uint32_t>(shard), static_cast<std::uint32_t>(shards),
                        string_of(member(place, "position"))});
  }
}

void Feed::add_to(Snapshot& snapshot, const Cursor& next) const {
  if (next.step_in_epoch == 0) return;
  if (!unended_.empty()) snapshot.fields.push_back({std::string(kShardsField), shards()});
  if (draw_.samples.empty()) return;
  snapshot.tensors.push_back(as_tensor(kSamplesTensor, draw_.samples));
  snapshot.tensors.push_back(as_tensor(kEndsTensor, draw_.ends));
}

void Feed::take_from(Snapshot& snapshot) {
  const auto field = std::ranges::find(snapshot.fields, kShardsField, &Field::name);
  read_shards(field != snapshot.fields.end() ? field->value : "");
  if (field != snapshot.fields.end()) snapshot.fields.erase(field);
  take_tensor(snapshot, kSamplesTensor, draw_.samples);
  take_tensor(snapshot, kEndsTensor, draw_.ends);
  if (!ends_fit(draw_)) throw FormatError("the state's batches do not fit its samples");
}

}  // namespace ripstop
