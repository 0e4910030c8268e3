// Boost.JSON, with the project's errors and its way of printing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include <boost/json/value.hpp>

namespace ripstop {

namespace json = boost::json;

inline constexpr std::size_t kMostJsonBytes = std::size_t{1} << 30;
inline constexpr std::size_t kMostJsonValues = std::size_t{1} << 23;

/// One line of strict JSON. Numbers print as people write them, and as null unless finite.
std::string to_text(const json::value& value);

/// The same, with a line for each member of an object.
std::string to_indented_text(const json::value& value);

// All of these throw FormatError.
/// Applies those limits without parsing, in which two bytes can become dozens.
void check_json_size(std::string_view text);
json::object parse_object(std::string_view text);
/// The same for text that quotes paths, which need not be UTF-8.
json::object parse_loose_object(std::string_view text);
const json::value& member(const json::value& object, std::string_view key);
const json::object& object_of(const json::value& value);
const json::array& array_of(const json::value& value);
std::string string_of(const json::value& value);
std::uint64_t count_of(const json::value& value);
double number_of(const json::value& value);
bool bool_of(const json::value& value);

}  // namespace ripstop
