#include "launch/host_list.h"

#include <arpa/inet.h>

#include <algorithm>
#include <map>
#include <optional>
#include <sstream>

#include <fmt/format.h>

#include "base/text.h"
#include "ripstop/errors.h"

namespace ripstop::launch {
namespace {

constexpr std::string_view kHostForms = "Write HOST slots=N, or HOST:N";

bool all_among(std::string_view text, std::string_view letters) {
  return !text.empty() && text.find_first_not_of(letters) == std::string_view::npos;
}

bool is_decimal(std::string_view text) {
  return all_among(text, "0123456789");
}

/// It cannot pass for an option of ssh's.
bool is_host_word(std::string_view text) {
  return all_among(lower_case(text), "abcdefghijklmnopqrstuvwxyz0123456789_.-") && text[0] != '.' &&
         text[0] != '-';
}

bool is_ipv6(const std::string& text) {
  const std::size_t zone = text.find('%');
  in6_addr address{};
  return text.find('\0') == std::string::npos &&
         ::inet_pton(AF_INET6, text.substr(0, zone).c_str(), &address) == 1 &&
         (zone == std::string::npos || is_host_word(text.substr(zone + 1)));
}

std::uint32_t slots_in(const std::string& text) {
  const int slots = is_decimal(text) && text.size() < 10 ? std::stoi(text) : 0;
  if (slots >= 1 && std::cmp_less_equal(slots, kMostSlots)) return slots;
  throw FormatError(
      fmt::format("slots must be a whole number from 1 to {}, but are '{}'", kMostSlots, text));
}

/// Spaces around "=", and around the ":" before a number, part no words.
std::vector<std::string> words_in(const std::string& entry) {
  std::vector<std::string> words;
  std::istringstream stream(entry);
  for (std::string word; stream >> word;) {
    const bool is_count = word == ":" || (word[0] == ':' && is_decimal(word.substr(1, 1)));
    if (!words.empty() && (word[0] == '=' || is_count || words.back().ends_with('=') ||
                           words.back().ends_with(':'))) {
      words.back() += word;
    } else {
      words.push_back(word);
    }
  }
  return words;
}

/// The name, and what follows its colon.
std::pair<std::string, std::optional<std::string>> split_host(const std::string& word) {
  if (is_ipv6(word)) return {word, std::nullopt};
  const std::size_t bracket = word.starts_with('[') ? word.find(']') : std::string::npos;
  const bool is_bracketed = bracket != std::string::npos && is_ipv6(word.substr(1, bracket - 1));
  const std::size_t colon = word.find(':', is_bracketed ? bracket : 0);
  std::string name = word.substr(0, colon);
  const std::size_t at = name.find('@');
  if (is_bracketed && name.size() == bracket + 1) {
    name = name.substr(1, bracket - 1);
  } else if (!is_host_word(name.substr(0, at)) ||
             (at != std::string::npos && !is_host_word(name.substr(at + 1)))) {
    throw FormatError(fmt::format("'{}' is no host name. {}", name, kHostForms));
  }
  if (colon == std::string::npos) return {name, std::nullopt};
  return {name, word.substr(colon + 1)};
}

std::pair<std::string, std::uint32_t> host_in(const std::vector<std::string>& words,
                                              std::uint32_t default_slots) {
  const auto [name, number] = split_host(words.front());
  std::vector<std::uint32_t> counts;
  std::optional<std::uint32_t> limit;
  if (number) counts.push_back(slots_in(*number));
  for (auto word = words.begin() + 1; word != words.end(); ++word) {
    const std::size_t equals = word->find('=');
    const std::string key = equals == std::string::npos ? "" : lower_case(word->substr(0, equals));
    if (key == "slots" || key == "slot" || key == "cpu" || key == "count") {
      counts.push_back(slots_in(word->substr(equals + 1)));
    } else if (key == "max_slots" || key == "max-slots") {
      limit = slots_in(word->substr(equals + 1));
    } else if (is_decimal(*word)) {
      counts.push_back(slots_in(*word));
    } else {
      throw FormatError(fmt::format("cannot make sense of '{}'. {}", *word, kHostForms));
    }
  }
  if (counts.size() > 1) throw FormatError(fmt::format("the slots of {} are given twice", name));
  const std::uint32_t slots = counts.empty() ? limit.value_or(default_slots) : counts[0];
  if (limit && slots > *limit) {
    throw FormatError(fmt::format("{} has {} slots, which is more than its max_slots of {}", name,
                                  slots, *limit));
  }
  return {name, slots};
}

}  // namespace

HostList parse_hosts(const std::vector<std::pair<std::string, std::string>>& entries,
                     std::uint32_t default_slots) {
  HostList hosts;
  std::map<std::string, std::size_t> places;
  for (const auto& [place, entry] : entries) {
    const std::vector<std::string> words = words_in(entry);
    if (words.empty()) continue;
    try {
      const auto [name, slots] = host_in(words, default_slots);
      const auto [known, is_new] = places.emplace(lower_case(name), hosts.size());
      if (is_new) hosts.emplace_back(name, 0);
      hosts[known->second].second += slots;
    } catch (const FormatError& error) {
      throw UsageError(fmt::format("{}: {}.", place, error.what()));
    }
  }
  return hosts;
}

}  // namespace ripstop::launch
