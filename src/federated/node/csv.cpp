#include "federated/node/csv.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <map>
#include <utility>

#include <fmt/format.h>

#include "base/text.h"
#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

constexpr std::size_t kSniffedRows = 200;
constexpr std::string_view kDigits = "0123456789";

/// Replaces what only looks like a space, a minus or nothing.
std::string plain_cell(std::string cell) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 8> kLookalikes{
      {{"\u00a0", " "},
       {"\u202f", " "},
       {"\u2009", " "},
       {"\u2212", "-"},
       {"\u2019", "'"},
       {"\ufeff", ""},
       {"\u200b", ""},
       {"\x1a", ""}}};
  if (std::ranges::any_of(cell, [](unsigned char c) { return c > 127 || c == 0x1a; })) {
    for (const auto& [odd, plain] : kLookalikes) {
      std::string replaced;
      std::size_t from = 0;
      for (std::size_t at = 0; (at = cell.find(odd, from)) != std::string::npos;) {
        replaced.append(cell, from, at - from) += plain;
        from = at + odd.size();
      }
      if (from > 0) cell = replaced.append(cell, from);
    }
  }
  return std::string(trimmed(cell));
}

/// "1 234 567" without its marks, or none if they do not part groups of three.
std::optional<std::string> ungrouped(std::string_view digits, char other_mark) {
  const std::size_t first = digits.find_first_not_of(kDigits);
  if (first == std::string_view::npos) return std::string(digits);
  const char mark = digits[first];
  if ((mark != other_mark && mark != ' ' && mark != '\'') || first == 0 || first > 3 ||
      digits[0] == '0' || (digits.size() - first) % 4 != 0) {
    return std::nullopt;
  }
  std::string plain(digits.substr(0, first));
  for (std::size_t at = first; at < digits.size(); at += 4) {
    if (digits[at] != mark) return std::nullopt;
    plain += digits.substr(at + 1, 3);
  }
  return plain;
}

}  // namespace

std::vector<CsvRow> split_csv(std::string_view text, char delimiter, std::size_t most_rows) {
  std::vector<CsvRow> rows;
  CsvRow row{1};
  std::string cell;
  std::size_t line = 1;
  bool quoted = false;
  std::size_t blank = 0;  // So many of the cell's first bytes are known to be space.
  const auto is_blank = [&] {
    blank = std::min(cell.find_first_not_of(" \t\r\n", blank), cell.size());
    return blank == cell.size();
  };
  for (std::size_t at = 0; at <= text.size() && rows.size() < most_rows; ++at) {
    const char c = at < text.size() ? text[at] : '\n';
    const char next = at + 1 < text.size() ? text[at + 1] : '\0';
    if (c == '\r' && next == '\n') continue;
    const bool ends_line = c == '\n' || c == '\r';
    if (ends_line) ++line;
    if (c == '"' && quoted && next == '"') {
      cell += text[++at];
    } else if (c == '"' && (quoted || is_blank())) {
      quoted = !quoted;
    } else if (quoted || (c != delimiter && !ends_line)) {
      cell += c;
    } else {
      row.cells.push_back(plain_cell(std::exchange(cell, {})));
      blank = 0;
      if (!ends_line) continue;
      if (!std::ranges::all_of(row.cells, &std::string::empty)) rows.push_back(std::move(row));
      row = {line};
    }
  }
  if (quoted) {
    throw UsageError(fmt::format("row {}, column {} opens a quote that is never closed", row.line,
                                 row.cells.size() + 1));
  }
  return rows;
}

char guess_delimiter(std::string_view text) {
  char best = ',';
  std::size_t best_rows = 0;
  // A comma comes last, since in a file with another delimiter it may be the decimal mark.
  for (const char delimiter : {'\t', ';', '|', ','}) {
    std::map<std::size_t, std::size_t> by_width;
    try {
      for (const CsvRow& row : split_csv(text, delimiter, kSniffedRows))
        ++by_width[row.cells.size()];
    } catch (const UsageError&) {
      continue;
    }
    for (const auto& [width, rows] : by_width) {
      const bool fits = width > 1 && rows >= by_width.begin()->second;
      if (fits && (delimiter == ',' ? rows > best_rows + (best_rows / 2) : rows > best_rows)) {
        best = delimiter;
        best_rows = rows;
      }
    }
  }
  return best;
}

std::optional<double> number_in(std::string_view cell, char decimal) {
  // A spreadsheet's ways to keep leading zeros.
  if (cell.starts_with("=\"") && cell.size() > 3 && cell.ends_with('"')) {
    cell = cell.substr(2, cell.size() - 3);
  }
  if (cell.starts_with('\'')) cell.remove_prefix(1);
  if (const std::string word = lower_case(cell); word == "true" || word == "false") {
    return word == "true" ? 1 : 0;
  }
  const bool negative = cell.starts_with('-');
  if (negative || cell.starts_with('+')) cell.remove_prefix(1);
  const std::size_t end = std::min({cell.find(decimal), cell.find_first_of("eE"), cell.size()});
  std::optional<std::string> plain = ungrouped(cell.substr(0, end), decimal == '.' ? ',' : '.');
  const std::string_view rest = cell.substr(end);
  if (!plain || (decimal == ',' && rest.find('.') != std::string_view::npos)) return std::nullopt;
  *plain += rest;
  std::ranges::replace(*plain, ',', decimal == ',' ? '.' : ',');
  double value = 0;
  const auto [stop, error] = std::from_chars(plain->data(), plain->data() + plain->size(), value);
  if (error != std::errc{} || stop != plain->data() + plain->size()) return std::nullopt;
  return negative ? -value : value;
}

bool is_missing(std::string_view cell) {
  constexpr std::array<std::string_view, 9> kWords{"",     "na",   "n/a", "#n/a", "nan",
                                                   "null", "none", "-",   "?"};
  return std::ranges::count(kWords, lower_case(cell)) > 0;
}

}  // namespace ripstop::federated
