#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "federated/node/csv.h"

namespace ripstop::federated {

/// What is not given is worked out from the file.
struct TableOptions {
  std::optional<char> delimiter;
  std::optional<char> decimal;
  std::optional<std::size_t> header_row;  ///< From 1, or 0 for none.
};

/// A CSV file's table, without the titles, notes and blank rows around it. Its errors are
/// UsageErrors that name a row and a column but quote no cell, so they may leave the node.
class Table {
 public:
  /// `text` is UTF-8.
  Table(std::string_view text, const TableOptions& options);

  [[nodiscard]] std::size_t rows() const { return rows_.size(); }
  /// Empty strings if there is no header.
  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }

  /// For the owner: `delimiter`, `decimal`, `header_row`, `skipped_rows`, `rows`, and `columns`,
  /// each with `name`, `kind`, `first` and perhaps `problem`.
  [[nodiscard]] json::object describe() const;

  [[nodiscard]] std::vector<double> numbers(std::size_t column) const;
  [[nodiscard]] bool is_whole(std::size_t column) const;
  [[nodiscard]] std::vector<std::string> texts(std::size_t column) const;

 private:
  [[nodiscard]] std::size_t usual_width() const;
  [[nodiscard]] std::optional<std::size_t> find_header(std::size_t width) const;
  void drop_surroundings(const std::optional<CsvRow>& header, std::size_t width);
  void square_up(std::optional<CsvRow> header, std::size_t width);
  void choose_decimals(std::optional<char> given);

  char delimiter_;
  std::size_t header_row_ = 0;
  std::vector<std::size_t> skipped_;
  std::vector<std::string> names_;
  std::vector<CsvRow> rows_;
  std::vector<char> decimals_;  // By column. 0 if the file does not tell.
};

}  // namespace ripstop::federated
