#include "collective/named/request.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "collective/mesh.h"
#include "kernels/numbers.h"
#include "ripstop/errors.h"

namespace ripstop::named {
namespace {

using enum Kind;

void check_reduction(const Request& request, const Layout& tensor) {
  const auto refuse = [&](std::string_view what) {
    throw UsageError(
        fmt::format("{}: {} is not defined for tensors of type {}. Convert the tensor.",
                    request.label(), what, name_of(tensor.dtype)));
  };
  const bool truth = tensor.dtype == DType::kBool;
  const bool whole = visit_integer(tensor.dtype, [](auto) {});
  const bool defined =
      is_float(tensor.dtype) || (request.reduction != Reduction::kAdasum &&
                                 (whole || (truth && request.reduction != Reduction::kAverage)));
  if (!defined) refuse(name_of(request.reduction));
  if (truth && (request.prescale != 1 || request.postscale != 1)) refuse("scaling");
}

void complete_splits(Request& request, std::size_t size) {
  const auto rows = static_cast<std::int64_t>(request.tensors.front().rows());
  std::vector<std::int64_t>& splits = request.splits;
  if (splits.empty()) {
    if (rows % static_cast<std::int64_t>(size) != 0) {
      throw UsageError(fmt::format("{}: {} rows do not divide among {} ranks. Give splits.",
                                   request.label(), rows, size));
    }
    splits.assign(size, rows / static_cast<std::int64_t>(size));
  }
  const auto fits = [&](std::int64_t count) { return count >= 0 && count <= rows; };
  if (splits.size() != size || !std::ranges::all_of(splits, fits) ||
      std::reduce(splits.begin(), splits.end()) > rows) {
    throw UsageError(fmt::format(
        "{}: splits must be {} counts, one for each rank, that add up to at most the tensor's {} "
        "rows, but is {}.",
        request.label(), size, rows, splits));
  }
}

/// The shape as far as ranks must agree on it.
std::string shape_text(Kind kind, const Layout& tensor) {
  if (kind != kAllGather && kind != kAllToAll) return fmt::format("{}", tensor.shape);
  std::string text = "[any";
  for (std::size_t i = 1; i < tensor.shape.size(); ++i)
    text += fmt::format(", {}", tensor.shape[i]);
  return text + "]";
}

using Aspect = std::function<std::string(const Request&)>;

/// Such as "[2] on rank 0; [3] on ranks 1, 2", or empty if all have the same.
std::string differences(const Requests& requests, std::span<const int> ranks,
                        const Aspect& aspect) {
  std::vector<std::pair<std::string, std::vector<int>>> camps;
  for (std::size_t rank = 0; rank < requests.size(); ++rank) {
    if (!requests[rank]) continue;
    const std::string value = aspect(*requests[rank]);
    auto camp = std::ranges::find(camps, value, [](const auto& each) { return each.first; });
    if (camp == camps.end()) camp = camps.insert(camp, {value, {}});
    camp->second.push_back(ranks[rank]);
  }
  if (camps.size() < 2) return {};
  std::vector<std::string> parts;
  for (const auto& [value, members] : camps) parts.push_back(value + " on " + list_ranks(members));
  return fmt::to_string(fmt::join(parts, "; "));
}

std::string disagreement(const Request& first, const Requests& requests,
                         std::span<const int> ranks) {
  std::vector<std::pair<std::string, Aspect>> aspects = {
      {"the operation", [](const Request& each) { return std::string(name_of(each.kind)); }},
      {"the reduction", [](const Request& each) { return std::string(name_of(each.reduction)); }},
      {"the root rank", [](const Request& each) { return fmt::to_string(each.root); }},
      {"prescale_factor", [](const Request& each) { return fmt::to_string(each.prescale); }},
      {"postscale_factor", [](const Request& each) { return fmt::to_string(each.postscale); }},
      {"the number of tensors",
       [](const Request& each) { return fmt::to_string(each.tensors.size()); }},
  };
  for (std::size_t i = 0; i < first.tensors.size(); ++i) {
    const std::string which = first.tensors.size() > 1 ? fmt::format(" of tensor {}", i) : "";
    aspects.emplace_back("the type" + which, [i](const Request& each) {
      return std::string(name_of(each.tensors[i].dtype));
    });
    aspects.emplace_back("the shape" + which, [i](const Request& each) {
      return shape_text(each.kind, each.tensors[i]);
    });
  }
  for (const auto& [what, aspect] : aspects) {
    if (const std::string text = differences(requests, ranks, aspect); !text.empty()) {
      return fmt::format("the ranks disagree on {}: {}.", what, text);
    }
  }
  return {};
}

}  // namespace

std::string_view name_of(Kind kind) {
  static constexpr auto kNames = std::to_array<std::string_view>(
      {"allreduce", "allgather", "broadcast", "alltoall", "reducescatter", "barrier", "join"});
  return kNames.at(static_cast<std::size_t>(kind));
}

std::string_view name_of(Reduction reduction) {
  static constexpr auto kNames =
      std::to_array<std::string_view>({"Average", "Sum", "Adasum", "Min", "Max", "Product"});
  return kNames.at(static_cast<std::size_t>(reduction));
}

std::size_t Layout::rows() const {
  return shape.empty() ? 1 : static_cast<std::size_t>(shape.front());
}

std::size_t Layout::row_bytes() const {
  std::size_t bytes = size_of(dtype);
  for (std::size_t i = 1; i < shape.size(); ++i) bytes *= static_cast<std::size_t>(shape[i]);
  return bytes;
}

Layout Layout::with_rows(std::size_t rows) const {
  Layout result = *this;
  result.shape.resize(std::max<std::size_t>(shape.size(), 1));
  result.shape.front() = static_cast<std::int64_t>(rows);
  return result;
}

std::string Request::label() const {
  if (tensors.empty()) return std::string(name_of(kind));
  if (name.empty()) return fmt::format("an unnamed {}", name_of(kind));
  return fmt::format("{} '{}'", name_of(kind), name);
}

ReduceOp fold_for(Reduction reduction, DType dtype) {
  switch (reduction) {
    case Reduction::kAverage:
      return is_float(dtype) ? ReduceOp::kAverage : ReduceOp::kSum;
    case Reduction::kMin:
      return ReduceOp::kMin;
    case Reduction::kMax:
      return ReduceOp::kMax;
    case Reduction::kProduct:
      return ReduceOp::kProduct;
    default:
      return ReduceOp::kSum;
  }
}

void complete(Request& request, std::span<const int> ranks) {
  const Kind kind = request.kind;
  const auto refuse = [&](const std::string& why) {
    throw UsageError(fmt::format("{}: {}.", request.label(), why));
  };
  if (kind == kJoin) request.name.assign(1, '\0');  // A name that nobody else would give.
  if (request.tensors.empty() != (kind == kBarrier || kind == kJoin) ||
      (kind == kAllToAll && request.tensors.size() > 1)) {
    refuse(fmt::format("it cannot take {} tensors", request.tensors.size()));
  }
  if (!std::isfinite(request.prescale) || !std::isfinite(request.postscale)) {
    refuse(fmt::format("the scale factors must be finite, but are {} and {}", request.prescale,
                       request.postscale));
  }
  if (kind == kBroadcast && std::ranges::find(ranks, request.root) == ranks.end()) {
    refuse(fmt::format("root_rank must be one of {}, but is {}", ranks, request.root));
  }
  if (kind == kReduceScatter && request.reduction == Reduction::kAdasum) {
    refuse("Adasum is only for allreduce");
  }
  for (const Layout& tensor : request.tensors) {
    if (kind == kAllReduce || kind == kReduceScatter) check_reduction(request, tensor);
    if ((kind == kAllToAll || kind == kReduceScatter) && tensor.shape.empty()) {
      refuse("a scalar has no rows to share out");
    }
  }
  if (kind == kAllToAll) complete_splits(request, ranks.size());
}

std::string objection_to(const Requests& requests, std::span<const int> ranks) {
  const Request* first = nullptr;
  bool equal = true;
  std::vector<int> joined;
  for (std::size_t rank = 0; rank < requests.size(); ++rank) {
    const Request* request = requests[rank].get();
    if (request == nullptr) {
      joined.push_back(ranks[rank]);
    } else if (first == nullptr) {
      first = request;
    } else {
      equal = equal && (request == first || *request == *first);
    }
  }
  if (!equal) {
    if (std::string text = disagreement(*first, requests, ranks); !text.empty()) return text;
  }
  if (first->kind == kBroadcast && std::ranges::count(joined, first->root) > 0) {
    return fmt::format("its root, rank {}, has called join.", first->root);
  }
  if (!joined.empty() && (first->kind == kAllToAll || first->kind == kReduceScatter)) {
    return fmt::format("{} called join, and cannot take a share.", list_ranks(joined));
  }
  return {};
}

}  // namespace ripstop::named
