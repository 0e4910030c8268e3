#include "base/json.h"

#include <cmath>

#include <boost/json/parse.hpp>
#include <boost/json/serialize.hpp>
#include <boost/version.hpp>
#include <fmt/format.h>

#include "ripstop/errors.h"

namespace ripstop {
namespace {

class Printer {
 public:
  explicit Printer(bool indented) : indented_(indented) {}

  std::string print(const json::value& value, std::size_t depth = 0) const {
    if (const auto* object = value.if_object()) return print_object(*object, depth);
    if (const auto* array = value.if_array()) return print_array(*array, depth);
    if (const auto* number = value.if_double()) return print_number(*number);
    return json::serialize(value);
  }

 private:
  static std::string print_number(double number) {
    if (!std::isfinite(number)) return "null";
    const std::string text = fmt::format("{}", number);
    return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
  }

  std::string print_array(const json::array& array, std::size_t depth) const {
    std::string text;
    for (const json::value& item : array) text += (text.empty() ? "" : ", ") + print(item, depth);
    return "[" + text + "]";
  }

  std::string print_object(const json::object& object, std::size_t depth) const {
    if (object.empty()) return "{}";
    std::string text;
    for (const auto& item : object) {
      if (!text.empty()) text += indented_ ? "," : ", ";
      text += line_break(depth + 1) + json::serialize(item.key()) + ": " +
              print(item.value(), depth + 1);
    }
    return "{" + text + line_break(depth) + "}";
  }

  std::string line_break(std::size_t depth) const {
    return indented_ ? "\n" + std::string(2 * depth, ' ') : "";
  }

  bool indented_;
};

template <class T>
const T& require(const T* found, std::string_view expected) {
  if (found == nullptr) throw FormatError(fmt::format("expected {} in JSON", expected));
  return *found;
}

json::object parse_with(std::string_view text, json::parse_options options) {
  check_json_size(text);
#if BOOST_VERSION >= 108300
  options.numbers = json::number_precision::precise;
#endif
  boost::system::error_code error;
  json::value value = json::parse(text, error, {}, options);
  if (error) throw FormatError(fmt::format("invalid JSON ({})", error.message()));
  object_of(value);
  return std::move(value.get_object());
}

}  // namespace

std::string to_text(const json::value& value) {
  return Printer(false).print(value);
}

std::string to_indented_text(const json::value& value) {
  return Printer(true).print(value) + "\n";
}

void check_json_size(std::string_view text) {
  if (text.size() > kMostJsonBytes) {
    throw FormatError(
        fmt::format("JSON of {} bytes is over the limit of {}", text.size(), kMostJsonBytes));
  }
  if (text.size() <= kMostJsonValues) return;
  std::size_t values = 0;
  bool quoted = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '\\') ++at;
    if (c == '"') quoted = !quoted;
    if (!quoted && (c == ',' || c == '[' || c == '{') && ++values > kMostJsonValues) {
      throw FormatError(fmt::format("JSON has over {} values", kMostJsonValues));
    }
  }
}

json::object parse_object(std::string_view text) {
  return parse_with(text, {});
}

json::object parse_loose_object(std::string_view text) {
  json::parse_options options;
  options.allow_invalid_utf8 = true;
  return parse_with(text, options);
}

const json::value& member(const json::value& object, std::string_view key) {
  return require(object_of(object).if_contains(key), fmt::format("the key \"{}\"", key));
}

const json::object& object_of(const json::value& value) {
  return require(value.if_object(), "an object");
}

const json::array& array_of(const json::value& value) {
  return require(value.if_array(), "an array");
}

std::string string_of(const json::value& value) {
  return std::string(require(value.if_string(), "a string").subview());
}

std::uint64_t count_of(const json::value& value) {
  if (value.is_int64() && value.get_int64() >= 0) {
    return static_cast<std::uint64_t>(value.get_int64());
  }
  return require(value.if_uint64(), "a whole number");
}

double number_of(const json::value& value) {
  return require(value.is_number() ? &value : nullptr, "a number").to_number<double>();
}

bool bool_of(const json::value& value) {
  return require(value.if_bool(), "true or false");
}

}  // namespace ripstop
