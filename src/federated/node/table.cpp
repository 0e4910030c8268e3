#include "federated/node/table.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include <fmt/format.h>

#include "base/text.h"
#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

constexpr std::size_t kJudgedRows = 1000;
/// Short rows are filled up with this many cells at most, and a few for each that the file has.
constexpr std::size_t kMostAddedCells = std::size_t{1} << 22;
constexpr std::size_t kMostAddedPerCell = 8;

bool is_number(const std::string& cell) {
  return number_in(cell, '.') || number_in(cell, ',');
}

bool is_word(const std::string& cell) {
  return !is_missing(cell) && !is_number(cell);
}

std::size_t filled(const CsvRow& row) {
  return row.cells.size() - std::ranges::count_if(row.cells, is_missing);
}

/// "0,1,2", as pandas names the columns of an array.
bool counts_columns(const CsvRow& row) {
  std::size_t next = 0;
  return std::ranges::all_of(row.cells,
                             [&](const std::string& cell) {
                               return (cell.empty() && next == 0) || cell == std::to_string(next++);
                             }) &&
         next > 2;
}

bool is_total(const CsvRow& row) {
  std::string word = lower_case(*std::ranges::find_if_not(row.cells, &std::string::empty));
  if (word.ends_with(':')) word.pop_back();
  const auto words = {"total", "totals", "grand total", "sum", "summe", "gesamt", "totale"};
  return std::ranges::count(words, word) > 0;
}

/// Excel's first line "sep=;".
std::optional<char> declared_delimiter(std::string_view text) {
  const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
  return line.size() == 5 && line.starts_with("sep=") ? std::optional(line[4]) : std::nullopt;
}

/// The decimal mark that more of the cells need, or 0.
struct DecimalVotes {
  std::size_t points = 0;
  std::size_t commas = 0;

  void add(const std::string& cell) {
    if (cell.find_first_of(".,") == std::string::npos) return;
    const bool point = number_in(cell, '.').has_value();
    if (point != number_in(cell, ',').has_value()) ++(point ? points : commas);
  }
  [[nodiscard]] char winner() const {
    return points == commas ? '\0' : (points > commas ? '.' : ',');
  }
};

}  // namespace

Table::Table(std::string_view text, const TableOptions& options) {
  if (text.starts_with("PK\x03\x04") || text.find('\0') != std::string_view::npos) {
    throw UsageError("it is not text. Save a spreadsheet as CSV first");
  }
  const std::optional<char> declared = declared_delimiter(text);
  if (declared) text.remove_prefix(5);
  delimiter_ = options.delimiter.value_or(declared.value_or(guess_delimiter(text)));
  rows_ = split_csv(text, delimiter_);
  if (rows_.empty()) throw UsageError("it has no rows");
  const std::size_t width = usual_width();

  std::optional<std::size_t> at = options.header_row ? std::nullopt : find_header(width);
  if (options.header_row > 0) {
    at = std::ranges::find(rows_, *options.header_row, &CsvRow::line) - rows_.begin();
    if (at == rows_.size()) throw UsageError(fmt::format("row {} is blank", *options.header_row));
  }
  std::optional<CsvRow> header;
  if (at) {
    header = rows_[*at];
    header_row_ = header->line;
    for (std::size_t i = 0; i < *at; ++i) skipped_.push_back(rows_[i].line);
    rows_.erase(rows_.begin(), rows_.begin() + static_cast<std::ptrdiff_t>(*at + 1));
  } else if (!options.delimiter && delimiter_ == ',' && width == 2 && rows_[0].cells.size() == 1) {
    throw UsageError(
        fmt::format("row {} has one cell and the others two. If the comma is a decimal mark, give "
                    "--delimiter ';', and if not, --delimiter ','",
                    rows_[0].line));
  }
  drop_surroundings(header, width);
  if (rows_.empty()) throw UsageError("it has a header, but no rows");
  square_up(std::move(header), width);
  choose_decimals(options.decimal);
}

std::size_t Table::usual_width() const {
  std::map<std::size_t, std::size_t, std::greater<>> by_width;
  for (const CsvRow& row : rows_) ++by_width[row.cells.size()];
  return std::ranges::max_element(by_width, {}, [](const auto& item) { return item.second; })
      ->first;
}

/// The data begin with the first row that has numbers, and no words, in columns of numbers. The
/// header is the fullest row above.
std::optional<std::size_t> Table::find_header(std::size_t width) const {
  const std::span<const CsvRow> judged(rows_.data(), std::min(rows_.size(), kJudgedRows));
  std::vector<std::ptrdiff_t> balance(width);
  std::size_t fullest = 0;
  for (const CsvRow& row : judged) {
    fullest = std::max(fullest, std::min(width, filled(row)));
    for (std::size_t c = 0; c < width && row.cells.size() >= width; ++c) {
      balance[c] += is_number(row.cells[c]) ? 2 : (is_word(row.cells[c]) ? -1 : 0);
    }
  }
  const auto is_data = [&](const CsvRow& row) {
    bool numbers = false;
    bool words = false;
    for (std::size_t c = 0; c < std::min(width, row.cells.size()); ++c) {
      numbers |= balance[c] > 0 && is_number(row.cells[c]);
      words |= balance[c] > 0 && is_word(row.cells[c]);
    }
    return numbers && !words && !(&row == judged.data() && counts_columns(row));
  };
  const bool has_numbers = std::ranges::max(balance) > 0;
  std::optional<std::size_t> header;
  std::size_t in_header = 0;
  for (std::size_t i = 0; i < judged.size() && !is_data(judged[i]); ++i) {
    const CsvRow& row = judged[i];
    // Below a header, a row with numbers is data with a mistake in it, which must not vanish.
    if (header && in_header == fullest &&
        (!has_numbers || std::ranges::any_of(row.cells, is_number))) {
      break;
    }
    if (2 * filled(row) > fullest && filled(row) >= in_header) {
      header = i;
      in_header = filled(row);
    }
  }
  return header;
}

void Table::drop_surroundings(const std::optional<CsvRow>& header, std::size_t width) {
  const auto is_note = [&](const CsvRow& row) {
    return width > 1 && filled(row) == 1 && is_word(row.cells[0]);
  };
  while (!rows_.empty() && (is_note(rows_.back()) || is_total(rows_.back()))) {
    skipped_.push_back(rows_.back().line);
    rows_.pop_back();
  }
  bool above = !header;
  std::erase_if(rows_, [&](const CsvRow& row) {
    above = above && is_note(row);
    const bool skip = above || (header && row.cells == header->cells);
    if (skip) skipped_.push_back(row.line);
    return skip;
  });
  std::ranges::sort(skipped_);
}

/// Gives all rows the same columns, and drops those that are wholly empty.
void Table::square_up(std::optional<CsvRow> header, std::size_t width) {
  if (header) {
    while (header->cells.size() > width && header->cells.back().empty()) header->cells.pop_back();
    width = std::max(width, header->cells.size());
  }
  std::size_t cells = 0;
  for (const CsvRow& row : rows_) cells += row.cells.size();
  if (rows_.size() * width > cells + kMostAddedCells + (kMostAddedPerCell * cells)) {
    throw UsageError(fmt::format("it has {} columns, but its {} rows have only {} cells in all",
                                 width, rows_.size(), cells));
  }
  std::vector<std::string> names = header ? header->cells : std::vector<std::string>();
  const std::size_t named = names.size();
  names.resize(width);
  std::vector<bool> used(width);
  for (CsvRow& row : rows_) {
    for (std::size_t c = 0; c < row.cells.size(); ++c) {
      if (row.cells[c].empty()) continue;
      if (c >= (header ? named : width)) {
        throw UsageError(fmt::format(
            "row {}, column {} lies beyond the table's {} columns. If a cell has the delimiter in "
            "it, put it in quotes",
            row.line, c + 1, header ? named : width));
      }
      used[c] = true;
    }
    row.cells.resize(width);
  }
  for (std::size_t c = 0; c < width; ++c) used[c] = used[c] || !names[c].empty();
  const auto keep_used = [&](std::vector<std::string>& all) {
    std::size_t kept = 0;
    for (std::size_t c = 0; c < width; ++c) {
      if (used[c]) all[kept++].swap(all[c]);
    }
    all.resize(kept);
  };
  keep_used(names);
  for (CsvRow& row : rows_) keep_used(row.cells);
  names_ = std::move(names);
}

/// "1,234" and "1.234" read as the column's other numbers do, or else as the file's.
void Table::choose_decimals(std::optional<char> given) {
  std::vector<DecimalVotes> columns(names_.size());
  DecimalVotes file;
  for (std::size_t c = 0; c < columns.size() && !given; ++c) {
    for (const CsvRow& row : rows_) columns[c].add(row.cells[c]);
    file.points += columns[c].points;
    file.commas += columns[c].commas;
  }
  const char usual = file.points > 0 && file.commas > 0 ? '\0' : file.winner();
  for (const DecimalVotes& column : columns) {
    decimals_.push_back(given.value_or(column.winner() != 0 ? column.winner() : usual));
  }
}

std::vector<double> Table::numbers(std::size_t column) const {
  std::vector<double> values;
  values.reserve(rows_.size());
  const char decimal = decimals_.at(column);
  for (const CsvRow& row : rows_) {
    const std::string& cell = row.cells[column];
    const std::optional<double> value = number_in(cell, decimal == 0 ? '.' : decimal);
    const bool unclear = value && decimal == 0 &&
                         (delimiter_ == ';' || cell.find(',') != std::string::npos) &&
                         number_in(cell, ',').value_or(*value) != *value;
    if (value && !unclear) {
      values.push_back(*value);
      continue;
    }
    throw UsageError(fmt::format(
        "row {}, column {} {}", row.line, column + 1,
        unclear ? "has a mark that may be decimal or part thousands. Add the file with --decimal"
                : (is_missing(cell) ? "has no value" : "is not a number")));
  }
  return values;
}

bool Table::is_whole(std::size_t column) const {
  const char decimal = decimals_.at(column) == 0 ? '.' : decimals_[column];
  return std::ranges::all_of(rows_, [&](const CsvRow& row) {
    const std::string& cell = row.cells[column];
    const double value = number_in(cell, decimal).value_or(0);
    return cell.find(decimal) == std::string::npos && value == std::floor(value) &&
           std::abs(value) <= 0x1p53;
  });
}

std::vector<std::string> Table::texts(std::size_t column) const {
  std::vector<std::string> cells;
  for (const CsvRow& row : rows_) cells.push_back(row.cells.at(column));
  return cells;
}

json::object Table::describe() const {
  json::array columns;
  for (std::size_t c = 0; c < names_.size(); ++c) {
    const std::vector<std::string> cells = texts(c);
    json::object column{{"name", names_[c]}, {"kind", "text"}, {"first", cells[0]}};
    if (std::ranges::count_if(cells, is_number) >= std::ranges::count_if(cells, is_word)) {
      column["kind"] = is_whole(c) ? "whole numbers" : "numbers";
      try {
        column["first"] = fmt::format("{}", numbers(c)[0]);
      } catch (const UsageError& error) {
        column["problem"] = error.what();
      }
    }
    columns.push_back(std::move(column));
  }
  return {{"delimiter", std::string(1, delimiter_)},
          {"decimal", std::ranges::count(decimals_, ',') > 0 ? "," : "."},
          {"header_row", header_row_},
          {"skipped_rows", json::array(skipped_.begin(), skipped_.end())},
          {"rows", rows_.size()},
          {"columns", std::move(columns)}};
}

}  // namespace ripstop::federated
