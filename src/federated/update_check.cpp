#include "federated/update_check.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/json.h"
#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

std::string form_of(const TensorFile::Entry& entry) {
  return fmt::format("{} [{:.200}]", name_of(entry.dtype),
                     fmt::to_string(fmt::join(entry.shape, ", ")));
}

std::optional<std::string> wrong_form(const TensorFile& update, const TensorFile& model) {
  for (const auto& [name, entry] : update.entries()) {
    const auto wanted = model.entries().find(name);
    if (wanted == model.entries().end()) {
      return fmt::format("has a tensor {:.200}, which the model has not", name);
    }
    if (entry.dtype != wanted->second.dtype || entry.shape != wanted->second.shape) {
      return fmt::format("has {} as {}, where the model has {}", name, form_of(entry),
                         form_of(wanted->second));
    }
  }
  for (const auto& [name, entry] : model.entries()) {
    if (!update.entries().contains(name)) return "lacks the tensor " + name;
  }
  return std::nullopt;
}

std::optional<std::string> wrong_number(const TensorFile& update, const TensorFile& model) {
  std::vector<std::byte> bytes;
  std::vector<double> numbers;
  std::vector<double> before;
  std::optional<std::string> fault;
  update.for_each_run({}, [&](const TensorFile::Run& run, DType dtype) {
    if (fault) return;
    update.read(run, bytes);
    if (all_finite(dtype, bytes)) return;
    update.read(run, numbers, bytes);
    model.read(run, before, bytes);
    for (std::size_t i = 0; i < run.count && !fault; ++i) {
      if (std::isnan(numbers[i])) fault = "has NaN in " + run.name;
      if (std::isinf(numbers[i]) && numbers[i] != before[i]) {
        fault = "has an infinity in " + run.name;
      }
    }
  });
  return fault;
}

}  // namespace

std::optional<std::string> fault_in(const Blob& update, const Blob& model) {
  try {
    const TensorFile expected(model);
    const TensorFile given(update);
    reach_of(given);
    if (auto fault = wrong_form(given, expected)) return fault;
    return wrong_number(given, expected);
  } catch (const FormatError& error) {
    return fmt::format("is malformed: {:.300}", error.what());
  }
}

std::optional<std::string> form_fault_in(const Blob& update, const Blob& model) {
  return wrong_form(TensorFile(update), TensorFile(model));
}

std::string rejection(const std::string& fault) {
  return "its update was rejected, because it " + fault;
}

std::string shortfall(std::uint64_t least, std::uint64_t asked, std::uint64_t failed) {
  return fmt::format("it needs {} of its {} nodes, and {} failed", least, asked, failed);
}

std::map<std::string, double> reach_of(const TensorFile& update) {
  std::map<std::string, double> reach;
  const std::string text = update.field("reach");
  for (const auto& item : text.empty() ? json::object() : parse_object(text)) {
    const double value = reach[item.key()] = number_of(item.value());
    if (!std::isfinite(value) || value < 0) throw FormatError("a learning rate is out of range");
  }
  return reach;
}

}  // namespace ripstop::federated
