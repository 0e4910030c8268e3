#include "collective/named/executor.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "collective/named/adasum.h"
#include "kernels/numbers.h"
#include "kernels/scale.h"

namespace ripstop::named {
namespace {

// Fusion copies a tensor twice to save it a meeting. These are the sizes up to which that pays.
constexpr std::size_t kSmallOnOneHostBytes = 16 << 10;
constexpr std::size_t kSmallAcrossHostsBytes = 2 << 20;

/// Consecutive pieces of `all`, with so many rows each.
template <class Byte, class Count>
std::vector<std::span<Byte>> split(std::span<Byte> all, const std::vector<Count>& rows,
                                   std::size_t row_bytes) {
  std::vector<std::span<Byte>> pieces;
  for (const Count count : rows) {
    pieces.push_back(all.first(static_cast<std::size_t>(count) * row_bytes));
    all = all.subspan(pieces.back().size());
  }
  return pieces;
}

}  // namespace

Executor::Executor(Team& team, std::size_t fusion_bytes)
    : team_(team), fusion_bytes_(fusion_bytes) {}

void Executor::run(std::span<Task> tasks, const std::function<void(Task&)>& finish) {
  const auto terms_of = [](Task& task) {
    std::vector<Term> terms;
    if (!task.verdict.objection.empty()) return terms;
    for (std::size_t i = 0; i < task.verdict.request().tensors.size(); ++i) {
      terms.push_back({&task, i});
    }
    return terms;
  };
  std::map<std::pair<DType, Reduction>, std::vector<Term>> small;
  for (Task& task : tasks) {
    for (const Term& term : terms_of(task)) {
      if (is_small(term)) small[{term.layout().dtype, term.request().reduction}].push_back(term);
    }
  }
  for (const auto& [kind, terms] : small) fuse(terms);
  for (Task& task : tasks) {
    if (task.started == Clock::time_point()) task.started = Clock::now();
    for (const Term& term : terms_of(task)) {
      if (!is_small(term)) move(term);
    }
    finish(task);
  }
}

bool Executor::is_small(const Term& term) const {
  const std::size_t limit = team_.spans_hosts() ? kSmallAcrossHostsBytes : kSmallOnOneHostBytes;
  return term.request().kind == Kind::kAllReduce &&
         term.request().reduction != Reduction::kAdasum &&
         term.layout().bytes() <= std::min(limit, fusion_bytes_);
}

void Executor::fuse(std::span<const Term> terms) {
  while (!terms.empty()) {
    std::size_t count = 0;
    for (std::size_t bytes = 0; count < terms.size(); ++count) {
      bytes += terms[count].layout().bytes();
      if (bytes > fusion_bytes_) break;
    }
    const auto now = Clock::now();
    for (const Term& term : terms.first(count)) {
      if (term.task->started == Clock::time_point()) term.task->started = now;
      if (count > 1) term.task->fused = count;
    }
    all_reduce(terms.first(count));
    terms = terms.subspan(count);
  }
}

void Executor::move(const Term& term) {
  switch (term.request().kind) {
    case Kind::kAllGather:
      return all_gather(term);
    case Kind::kBroadcast:
      return broadcast(term);
    case Kind::kAllToAll:
      return all_to_all(term);
    case Kind::kReduceScatter:
      return reduce_scatter(term);
    default:
      return all_reduce({&term, 1});
  }
}

Output Executor::scratch(std::size_t bytes) {
  if (scratch_.size() < bytes) scratch_ = std::vector<std::byte>(bytes);
  return {scratch_.data(), bytes};
}

Input Executor::input_of(const Term& term) {
  const Operation* own = term.task->own;
  if (own == nullptr) return {};
  return {own->operands[term.index].input, own->request.tensors[term.index].bytes()};
}

Output Executor::result_for(const Term& term, std::size_t rows) {
  Layout layout = term.layout().with_rows(rows);
  const std::size_t bytes = layout.bytes();
  if (term.task->own == nullptr) return scratch(bytes);
  std::vector<Result>& results = term.task->own->results;
  results.push_back({std::move(layout), std::make_unique_for_overwrite<std::byte[]>(bytes)});
  return {results.back().memory.get(), bytes};
}

void Executor::finish_reduction(const Request& request, DType dtype, Input from,
                                std::byte* to) const {
  const bool divide = request.reduction == Reduction::kAverage && !is_float(dtype);
  scale(dtype, from, to, request.postscale, divide ? team_.size() : 1);
}

/// One transfer for terms of the same type and reduction.
void Executor::all_reduce(std::span<const Term> terms) {
  const Term& first = terms.front();
  const DType dtype = first.layout().dtype;
  const ReduceOp op = fold_for(first.request().reduction, dtype);
  const bool adaptive = first.request().reduction == Reduction::kAdasum;
  const auto output_of = [](const Term& term) {
    return term.task->own->operands[term.index].output;
  };

  std::vector<std::size_t> sizes;
  for (const Term& term : terms) sizes.push_back(term.layout().bytes());
  const bool alone = terms.size() == 1 && first.task->own != nullptr;
  const Output all = alone ? Output(output_of(first), sizes.front())
                           : scratch(std::reduce(sizes.begin(), sizes.end()));
  const std::vector<Output> places = split(all, sizes, 1);

  const bool as_it_is = alone && !adaptive && first.request().prescale == 1;
  for (std::size_t i = 0; i < terms.size() && !as_it_is; ++i) {
    if (terms[i].task->own == nullptr) {
      fill_neutral(dtype, op, places[i]);
    } else {
      scale(dtype, input_of(terms[i]), places[i].data(), terms[i].request().prescale);
    }
  }
  if (adaptive) {
    adasum(team_, dtype, all);
  } else {
    team_.all_reduce(as_it_is ? input_of(first) : all, all, dtype, op);
  }
  for (std::size_t i = 0; i < terms.size(); ++i) {
    if (terms[i].task->own == nullptr) continue;
    finish_reduction(terms[i].request(), dtype, places[i], output_of(terms[i]));
  }
}

void Executor::all_gather(const Term& term) {
  std::vector<std::size_t> rows;
  for (const auto& request : term.task->verdict.requests) {
    rows.push_back(request ? request->tensors[term.index].rows() : 0);
  }
  const Output all = result_for(term, std::reduce(rows.begin(), rows.end()));
  team_.all_to_all(std::vector(team_.size(), input_of(term)),
                   split(all, rows, term.layout().row_bytes()));
}

void Executor::broadcast(const Term& term) {
  const std::vector<int>& names = team_.members().names;
  const auto root =
      static_cast<std::size_t>(std::ranges::find(names, term.request().root) - names.begin());
  const std::size_t bytes = term.layout().bytes();
  const Operation* own = term.task->own;
  std::vector<Output> outputs(team_.size());
  outputs[root] = own != nullptr ? Output(own->operands[term.index].output, bytes) : scratch(bytes);
  team_.all_to_all(std::vector(team_.size(), team_.rank() == root ? input_of(term) : Input()),
                   outputs);
}

void Executor::all_to_all(const Term& term) {
  Operation& own = *term.task->own;
  for (const auto& request : term.task->verdict.requests) {
    own.received.push_back(request->splits.at(team_.rank()));
  }
  const auto rows = static_cast<std::size_t>(std::reduce(own.received.begin(), own.received.end()));
  const std::size_t row_bytes = term.layout().row_bytes();
  team_.all_to_all(split(input_of(term), own.request.splits, row_bytes),
                   split(result_for(term, rows), own.received, row_bytes));
}

void Executor::reduce_scatter(const Term& term) {
  const Request& request = term.request();
  const Layout& layout = term.layout();
  Input input = input_of(term);
  if (request.prescale != 1) {
    const Output scaled = scratch(input.size());
    scale(layout.dtype, input, scaled.data(), request.prescale);
    input = scaled;
  }
  const std::size_t rows = layout.rows();
  const Output output =
      result_for(term, (rows / team_.size()) + (team_.rank() < rows % team_.size() ? 1 : 0));
  team_.reduce_scatter(shares_of(input, layout.row_bytes(), team_.size()), output, layout.dtype,
                       fold_for(request.reduction, layout.dtype));
  finish_reduction(request, layout.dtype, output, output.data());
}

}  // namespace ripstop::named
