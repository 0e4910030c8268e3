#include "coordinator/ledger.h"

#include <algorithm>

#include <fmt/format.h>

namespace ripstop {
namespace {

/// A joiner gets the end state of each Job's first few training calls and of its latest. Keeping
/// all would fill the disk for a script that makes one call per epoch.
constexpr std::size_t kEarlyStatesKept = 4;

struct Difference {
  std::string name;
  std::string recorded;
  std::string asked;
};

std::optional<Difference> compare(const std::vector<Field>& recorded,
                                  const std::vector<Field>& asked) {
  for (const Field& field : recorded) {
    const auto other = std::ranges::find(asked, field.name, &Field::name);
    if (other != asked.end() && other->value != field.value) {
      return Difference{field.name, field.value, other->value};
    }
  }
  return std::nullopt;
}

std::string explain(const Difference& difference) {
  if (difference.name == "samples") {
    if (difference.recorded == "0" || difference.asked == "0") {
      return "only one of its data and this script's is a stream.\nUse the same data";
    }
    return fmt::format(
        "it was trained on a data set of {} samples and this script's has {}.\nUse the same data",
        difference.recorded, difference.asked);
  }
  return fmt::format("it was trained with {0}={1} and this script asks for {2}.\nUse {0}={1}",
                     difference.name, difference.recorded, difference.asked);
}

std::vector<Field> limits_of(const CallSpec& spec) {
  const auto text = [](std::uint64_t n) { return n == kNoLimit ? "None" : fmt::to_string(n); };
  return {{"epochs", text(spec.epochs)}, {"max_steps", text(spec.max_steps)}};
}

/// Lower limits stay a mismatch: the state may be past them already.
bool goes_further(const CallSpec& asked, const CallSpec& recorded) {
  return asked.epochs >= recorded.epochs && asked.max_steps >= recorded.max_steps &&
         (asked.epochs > recorded.epochs || asked.max_steps > recorded.max_steps);
}

bool is_exact(const CallSpec& spec) {
  return std::ranges::find(spec.settings, Field{"exact", "False"}) == spec.settings.end();
}

bool same_data(const CallSpec& recorded, const CallSpec& asked) {
  return std::ranges::equal(
      recorded.fingerprint, asked.fingerprint,
      [](const auto& a, const auto& b) { return a.empty() || b.empty() || a == b; });
}

std::optional<std::string> mismatch(std::uint32_t call, const CallSpec& recorded,
                                    const CallSpec& asked) {
  if (recorded.kind != asked.kind || recorded.job != asked.job) {
    const auto describe = [](const CallSpec& spec) {
      return fmt::format("{} on Job or Trainer number {}",
                         spec.kind == CallKind::kSteps ? "training" : "an evaluation",
                         spec.job + 1);
    };
    return fmt::format(
        "its call number {} is {} and this script's is {}.\nMake the same calls in the same order "
        "on every worker",
        call + 1, describe(recorded), describe(asked));
  }
  if (const auto difference = compare(recorded.settings, asked.settings)) {
    return explain(*difference);
  }
  if (const auto difference = compare(limits_of(recorded), limits_of(asked))) {
    return explain(*difference);
  }
  if (!same_data(recorded, asked)) {
    return "it was trained on other data: this script's samples differ in content or order.\nUse "
           "the same data, with randomness only from torch, numpy.random or random";
  }
  return std::nullopt;
}

}  // namespace

std::uint32_t Ledger::current() const {
  return static_cast<std::uint32_t>(manifest_.finished.size());
}

const CallSpec& Ledger::spec_of(std::uint32_t call) const {
  return call == current() ? manifest_.open.value().spec : manifest_.finished.at(call).spec;
}

bool Ledger::training() const {
  return manifest_.open && manifest_.open->spec.kind == CallKind::kSteps;
}

bool Ledger::exact() const {
  return is_exact(manifest_.open.value().spec);
}

bool Ledger::starts_job() const {
  return manifest_.open && std::ranges::none_of(manifest_.finished, [&](const FinishedCall& call) {
           return call.spec.job == manifest_.open->spec.job && call.spec.kind == CallKind::kSteps;
         });
}

Cursor Ledger::start() const {
  Cursor cursor;
  for (const FinishedCall& call : manifest_.finished) {
    if (call.spec.job == manifest_.open.value().spec.job) cursor = call.cursor;
  }
  return cursor;
}

bool Ledger::saved_at(const Cursor& cursor) const {
  return manifest_.open && manifest_.open->file && manifest_.open->cursor == cursor;
}

bool Ledger::check_environment(const Enter& entry, bool resuming, Verdict& verdict) {
  if (manifest_.threads == 0) manifest_.threads = entry.threads;
  std::vector<Field> environment = entry.environment;
  environment.push_back({"threads", fmt::to_string(manifest_.threads)});
  if (const auto difference = compare(manifest_.environment, environment)) {
    if (!resuming && !is_exact(entry.spec)) return true;
    if (!resuming) {
      verdict.mismatch = fmt::format(
          "the job has {0} {1} and this worker has {0} {2}, which would change the bits.\nUse the "
          "same on every host, or train with exact=False",
          difference->name, difference->recorded, difference->asked);
      return false;
    }
    moved_ = true;
    verdict.warnings.push_back(fmt::format(
        "this run began with {} {} and goes on with {}, so its bits will differ from those of an "
        "unbroken run.",
        difference->name, difference->recorded, difference->asked));
  }
  manifest_.environment = std::move(environment);
  return false;
}

void Ledger::extend(std::uint32_t call, const CallSpec& asked) {
  auto& finished = manifest_.finished;
  if (call < current()) {
    const FinishedCall& last = finished[call];
    const auto trains = [](const auto& later) { return later.spec.kind == CallKind::kSteps; };
    const bool trained_later =
        training() || std::any_of(finished.begin() + call + 1, finished.end(), trains);
    if (trained_later || !last.exhausted || !goes_further(asked, last.spec)) return;
    manifest_.open = OpenCall{last.spec, last.cursor, last.file};
    finished.resize(call);
  }
  if (!training() || !goes_further(asked, manifest_.open.value().spec)) return;
  manifest_.open.value().spec.epochs = asked.epochs;
  manifest_.open.value().spec.max_steps = asked.max_steps;
}

Ledger::Verdict Ledger::enter(const Enter& entry, bool resuming) {
  Verdict verdict;
  const bool foreign = check_environment(entry, resuming, verdict);
  if (verdict.mismatch) return verdict;
  if (resuming) extend(entry.call, entry.spec);
  if (entry.call == current() && !manifest_.open) manifest_.open = OpenCall{entry.spec, {}, {}};

  CallSpec& recorded = entry.call == current() ? manifest_.open.value().spec
                                               : manifest_.finished.at(entry.call).spec;
  if (resuming && moved_ && !same_data(recorded, entry.spec)) {
    recorded.fingerprint = entry.spec.fingerprint;
    verdict.warnings.emplace_back(
        "the samples differ from those that this run began with. Rounding in the new environment "
        "can cause that; make sure that the data is the same.");
  }
  CallSpec asked = entry.spec;
  if (foreign) asked.fingerprint = recorded.fingerprint;  // It may round its samples differently.
  verdict.mismatch = mismatch(entry.call, recorded, asked);
  return verdict;
}

const Manifest& Ledger::checkpoint(const Cursor& cursor) {
  OpenCall& call = manifest_.open.value();
  call.cursor = cursor;
  call.file = ++manifest_.number;
  return manifest_;
}

const Manifest& Ledger::finish(const Request& end, bool halted, Metrics metrics) {
  FinishedCall call{.spec = std::move(manifest_.open.value().spec),
                    .cursor = end.cursor,
                    .result = end.result,
                    .metrics = std::move(metrics)};
  manifest_.open.reset();
  if (call.spec.kind == CallKind::kSteps) {
    call.exhausted = !halted && end.exhausted;
    forget_old_states(call.spec.job);
  }
  if (end.checkpoint_due) call.file = ++manifest_.number;
  manifest_.finished.push_back(std::move(call));
  return manifest_;
}

void Ledger::forget_old_states(std::uint32_t job) {
  std::size_t seen = 0;
  for (FinishedCall& call : manifest_.finished) {
    if (call.spec.job != job || call.spec.kind != CallKind::kSteps) continue;
    if (++seen > kEarlyStatesKept) call.file.reset();
  }
}

}  // namespace ripstop
