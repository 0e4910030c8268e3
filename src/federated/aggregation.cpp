#include "federated/aggregation.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include <fmt/format.h>

#include "federated/tensor_file.h"
#include "federated/update_check.h"
#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

using Run = TensorFile::Run;
using Numbers = std::vector<double>;

constexpr std::uint64_t kRunNumbers = TensorFile::kRunNumbers;
/// A median needs all nodes' numbers at once, so its runs are shorter.
constexpr std::uint64_t kMedianNumbers = std::uint64_t{1} << 19;

/// A part with a number for each of the parameters', before the round and after it.
class Companion {
 public:
  Companion(const std::string& part, const Files& parts, const TensorFile::Entries& entries,
            const Spool& spool, Files& changed)
      : after_(spool, entries) {
    if (const auto found = parts.find(part); found != parts.end()) before_.emplace(found->second);
    changed[part] = after_.blob();
  }

  /// Zeros for a parameter that was frozen so far, or has been replaced.
  void read(const Run& run, Numbers& numbers, std::vector<std::byte>& bytes) const {
    if (before_ && before_->entries().contains(run.name) &&
        before_->entries().at(run.name).shape == after_.entries().at(run.name).shape) {
      return before_->read(run, numbers, bytes);
    }
    numbers.assign(run.count, 0);
  }

  [[nodiscard]] const TensorFile& after() const { return after_; }

 private:
  std::optional<TensorFile> before_;
  TensorFile after_;
};

struct Contributor {
  TensorFile file;
  double weight;
  std::map<std::string, double> reach;
  std::optional<Companion> control;
};

class Reduction {
 public:
  Reduction(const Aggregation& aggregation, const Spool& spool)
      : method_(aggregation.method),
        model_(aggregation.parts.at(kModelPart)),
        result_(spool, model_.entries()),
        changed_{{kModelPart, result_.blob()}} {
    TensorFile::Entries companions;
    for (auto [name, entry] : model_.entries()) {
      if (!method_.parameters.contains(name)) continue;
      if (size_of(entry.dtype) < sizeof(float)) entry.dtype = DType::kFloat32;
      companions[name] = entry;
    }
    const auto open = [&](std::optional<Companion>& companion, const std::string& part) {
      companion.emplace(part, aggregation.parts, companions, spool, changed_);
    };
    const auto rule = method_.step ? method_.step->rule : ServerStep::Rule::kPlain;
    if (rule != ServerStep::Rule::kPlain) open(first_moment_, kFirstMomentPart);
    if (rule >= ServerStep::Rule::kAdam) open(second_moment_, kSecondMomentPart);
    if (method_.controlled_nodes > 0) open(control_, kControlPart);

    std::vector<Update> updates = aggregation.updates;
    std::ranges::sort(updates, {}, &Update::node);
    for (const Update& update : updates) {
      const double weight = method_.centre == Method::Centre::kWeightedMean ? update.weight : 1;
      Contributor& node = nodes_.emplace_back(Contributor{TensorFile(update.file), weight});
      node.reach = reach_of(node.file);
      if (control_) open(node.control, control_part_of(update.node));
      total_weight_ += weight;
    }
    if (!(total_weight_ > 0)) throw UsageError("the weights of the updates add up to nothing");
  }

  Files run(const std::stop_token& stop) {
    const std::uint64_t length =
        is_median() ? std::clamp(kMedianNumbers / nodes_.size(), std::uint64_t{1}, kRunNumbers)
                    : kRunNumbers;
    model_.for_each_run(stop, [this](const Run& run, DType dtype) { reduce(run, dtype); }, length);
    return changed_;
  }

 private:
  [[nodiscard]] bool is_median() const { return method_.centre == Method::Centre::kMedian; }

  void reduce(const Run& run, DType dtype) {
    const bool is_parameter = method_.parameters.contains(run.name);
    const bool unanimous = find_centre(run, dtype);
    if (is_parameter && control_) move_controls(run);
    if (is_parameter && method_.step) {
      step(run, *method_.step);
    } else if (unanimous) {
      return result_.write(run, first_bytes_);
    }
    if (!is_numeric(dtype)) {
      throw UsageError(fmt::format("{} has the type {}, which cannot be averaged. Convert it.",
                                   run.name, name_of(dtype)));
    }
    result_.write(run, centre_, bytes_);
  }

  /// Returns whether all nodes have the same bytes.
  bool find_centre(const Run& run, DType dtype) {
    bool unanimous = true;
    centre_.assign(run.count, 0);
    all_.resize(is_median() ? run.count * nodes_.size() : 0);
    for (std::size_t n = 0; n < nodes_.size(); ++n) {
      std::vector<std::byte>& bytes = n == 0 ? first_bytes_ : bytes_;
      nodes_[n].file.read(run, bytes);
      unanimous = unanimous && (n == 0 || text_of(bytes) == text_of(first_bytes_));
      if (is_median()) {
        own_.resize(run.count);
        widen(dtype, bytes, own_);
        for (std::size_t i = 0; i < run.count; ++i) all_[(i * nodes_.size()) + n] = own_[i];
      } else if (nodes_[n].weight != 0) {
        accumulate(dtype, bytes, nodes_[n].weight, centre_);
      }
    }
    if (is_median()) {
      for (std::size_t i = 0; i < run.count; ++i) {
        centre_[i] = median(std::span(all_).subspan(i * nodes_.size(), nodes_.size()));
      }
    } else {
      for (double& sum : centre_) sum /= total_weight_;
    }
    return unanimous;
  }

  static double median(std::span<double> values) {
    const auto upper = values.begin() + (std::ssize(values) / 2);
    std::ranges::nth_element(values, upper);
    if (values.size() % 2 == 1) return *upper;
    return (*std::max_element(values.begin(), upper) / 2) + (*upper / 2);
  }

  /// Option II of Karimireddy et al. (ICML 2020): a node's control becomes its mean gradient.
  void move_controls(const Run& run) {
    model_.read(run, before_, bytes_);
    control_->read(run, first_, bytes_);
    Numbers next = first_;
    for (const Contributor& node : nodes_) {
      node.control->read(run, second_, bytes_);
      if (const auto reach = node.reach.find(run.name);
          reach != node.reach.end() && reach->second > 0) {
        node.file.read(run, own_, bytes_);
        for (std::size_t i = 0; i < run.count; ++i) {
          const double change = ((before_[i] - own_[i]) / reach->second) - first_[i];
          second_[i] += change;
          next[i] += change / static_cast<double>(method_.controlled_nodes);
        }
      }
      node.control->after().write(run, second_, bytes_);
    }
    control_->after().write(run, next, bytes_);
  }

  /// Moves `centre_` to where the optimizer goes.
  void step(const Run& run, const ServerStep& how) {
    model_.read(run, before_, bytes_);
    if (first_moment_) first_moment_->read(run, first_, bytes_);
    if (second_moment_) second_moment_->read(run, second_, bytes_);
    const auto bias = [&](double beta) {
      return how.number == 0 ? 1 : 1 - std::pow(beta, static_cast<double>(how.number));
    };
    const double first_bias = bias(how.beta1);
    const double second_bias = bias(how.beta2);
    for (std::size_t i = 0; i < run.count; ++i) {
      double direction = before_[i] - centre_[i];
      if (how.rule == ServerStep::Rule::kMomentum) {
        direction = first_[i] = (how.beta1 * first_[i]) + direction;
      } else if (second_moment_) {
        const double square = direction * direction;
        const double gap = square - second_[i];
        first_[i] += (1 - how.beta1) * (direction - first_[i]);
        second_[i] += (1 - how.beta2) * (how.rule == ServerStep::Rule::kAdam
                                             ? gap
                                             : (gap == 0 ? 0 : std::copysign(square, gap)));
        direction = first_[i] / first_bias / (std::sqrt(second_[i] / second_bias) + how.epsilon);
      }
      centre_[i] = before_[i] - (how.rate * direction) - (how.decay * before_[i]);
    }
    if (first_moment_) first_moment_->after().write(run, first_, bytes_);
    if (second_moment_) second_moment_->after().write(run, second_, bytes_);
  }

  const Method& method_;
  TensorFile model_;
  TensorFile result_;
  Files changed_;
  std::vector<Contributor> nodes_;
  double total_weight_ = 0;
  std::optional<Companion> first_moment_;
  std::optional<Companion> second_moment_;
  std::optional<Companion> control_;

  // For one run.
  std::vector<std::byte> bytes_;
  std::vector<std::byte> first_bytes_;
  Numbers own_;
  Numbers all_;
  Numbers centre_;
  Numbers before_;
  Numbers first_;
  Numbers second_;
};

}  // namespace

Files aggregate(const Aggregation& aggregation, const Spool& spool, const std::stop_token& stop) {
  Files changed = Reduction(aggregation, spool).run(stop);
  // A mean lies between its terms, but a step can overflow the type.
  if (aggregation.method.step) {
    if (const auto fault = fault_in(changed.at(kModelPart), aggregation.parts.at(kModelPart))) {
      throw Error(fmt::format("the server's step {}. Lower its learning rate.", *fault));
    }
  }
  return changed;
}

}  // namespace ripstop::federated
