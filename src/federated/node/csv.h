// The cells of a CSV file, and the numbers in them, as people and spreadsheets write them.
#pragma once

#include <cstddef>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ripstop::federated {

struct CsvRow {
  std::size_t line = 0;            ///< Where it begins, from 1.
  std::vector<std::string> cells;  ///< Without the space around them.
};

/// The rows that are not blank. Throws UsageError for a quote that is never closed.
std::vector<CsvRow> split_csv(std::string_view text, char delimiter,
                              std::size_t most_rows = std::numeric_limits<std::size_t>::max());

/// The one that gives the most rows the same width.
char guess_delimiter(std::string_view text);

/// Takes digits in groups of three too, and true and false. None if it is no finite number.
std::optional<double> number_in(std::string_view cell, char decimal);

/// Empty, NA and the like.
bool is_missing(std::string_view cell);

}  // namespace ripstop::federated
