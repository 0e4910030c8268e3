// The binary encoding of messages. A struct is its members in order, a string or container a
// count and its items, an optional or variant a tag and its value. Numbers are little-endian.
// An enum needs a function `last_of(Enum)` in its namespace, which gives its highest value.
#pragma once

#include <bit>
#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include <boost/pfr/core.hpp>

#include "ripstop/errors.h"

namespace ripstop::wire {

static_assert(std::endian::native == std::endian::little);

/// What the containers of one message may take in memory, where a byte can become dozens.
inline constexpr std::size_t kMostDecodedBytes = std::size_t{512} << 20;

class Writer {
 public:
  template <class T>
  void put(const T& value) {
    if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
      bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else if constexpr (!std::is_empty_v<T>) {
      boost::pfr::for_each_field(value, [this](const auto& field) { this->put(field); });
    }
  }

  void put(const std::string& text) {
    put(static_cast<std::uint32_t>(text.size()));
    bytes_ += text;
  }

  template <class T>
  void put(const std::vector<T>& items) {
    put(static_cast<std::uint32_t>(items.size()));
    for (const T& item : items) put(item);
  }

  template <class T>
  void put(const std::set<T>& items) {
    put(std::vector<T>(items.begin(), items.end()));
  }

  template <class Key, class T>
  void put(const std::map<Key, T>& items) {
    put(static_cast<std::uint32_t>(items.size()));
    for (const auto& [key, item] : items) {
      put(key);
      put(item);
    }
  }

  void put(std::chrono::milliseconds duration) { put(duration.count()); }

  template <class T>
  void put(const std::optional<T>& value) {
    put(value.has_value());
    if (value) put(*value);
  }

  template <class... Ts>
  void put(const std::variant<Ts...>& value) {
    put(static_cast<std::uint8_t>(value.index()));
    std::visit([this](const auto& alternative) { this->put(alternative); }, value);
  }

  std::string take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  template <class T>
  void get(T& value) {
    if constexpr (std::is_enum_v<T>) {
      value = static_cast<T>(read<std::underlying_type_t<T>>());
      if (value > last_of(T{})) throw FormatError("a message has a value of an unknown kind");
    } else if constexpr (std::is_arithmetic_v<T>) {
      consume(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    } else if constexpr (!std::is_empty_v<T>) {
      boost::pfr::for_each_field(value, [this](auto& field) { this->get(field); });
    }
  }

  void get(bool& value) { value = read<std::uint8_t>() != 0; }

  void get(std::string& text) { text = consume(read<std::uint32_t>()); }

  template <class T>
  void get(std::vector<T>& items) {
    // Grown item by item, so that a false count cannot reserve memory.
    for (auto count = read_count(sizeof(T)); count > 0; --count) get(items.emplace_back());
  }

  template <class T>
  void get(std::set<T>& items) {
    for (auto count = read_count(kNodeBytes + sizeof(T)); count > 0; --count)
      items.insert(read<T>());
  }

  template <class Key, class T>
  void get(std::map<Key, T>& items) {
    for (auto count = read_count(kNodeBytes + sizeof(Key) + sizeof(T)); count > 0; --count)
      get(items[read<Key>()]);
  }

  void get(std::chrono::milliseconds& duration) {
    duration = std::chrono::milliseconds(read<std::chrono::milliseconds::rep>());
  }

  template <class T>
  void get(std::optional<T>& value) {
    if (read<bool>()) value = read<T>();
  }

  template <class... Ts>
  void get(std::variant<Ts...>& value) {
    const std::size_t tag = read<std::uint8_t>();
    if (tag >= sizeof...(Ts)) throw FormatError("a message is of an unknown kind");
    std::size_t index = 0;
    ((index++ == tag ? get(value.template emplace<Ts>()) : void()), ...);
  }

  template <class T>
  T read() {
    T value{};
    get(value);
    return value;
  }

  [[nodiscard]] bool done() const { return rest_.empty(); }

 private:
  static constexpr std::size_t kNodeBytes = 4 * sizeof(void*);

  std::size_t read_count(std::size_t item_bytes) {
    const std::size_t count = read<std::uint32_t>();
    decoded_bytes_ += count * item_bytes;
    if (decoded_bytes_ > kMostDecodedBytes) {
      throw FormatError("a message has so many items that they would take over 512 MiB");
    }
    return count;
  }

  std::string_view consume(std::size_t size) {
    if (size > rest_.size()) throw FormatError("a message ends too early");
    const std::string_view bytes = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return bytes;
  }

  std::string_view rest_;
  std::size_t decoded_bytes_ = 0;
};

template <class T>
std::string encode(const T& value) {
  Writer writer;
  writer.put(value);
  return writer.take();
}

/// Throws FormatError unless `bytes` is exactly one T.
template <class T>
T decode(std::string_view bytes) {
  Reader reader(bytes);
  T value = reader.read<T>();
  if (!reader.done()) throw FormatError("a message has bytes left over");
  return value;
}

}  // namespace ripstop::wire
