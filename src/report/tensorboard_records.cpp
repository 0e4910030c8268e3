#include "report/tensorboard_records.h"

#include <bit>
#include <string_view>

#include <boost/crc.hpp>

namespace ripstop::tensorboard {
namespace {

// Field numbers of the protocol buffers Event, Summary, Summary.Value and SessionLog.
constexpr int kWallTime = 1;
constexpr int kStep = 2;
constexpr int kFileVersion = 3;
constexpr int kSummary = 5;
constexpr int kSessionLog = 7;
constexpr int kValue = 1;
constexpr int kTag = 1;
constexpr int kSimpleValue = 2;
constexpr int kStatus = 1;
constexpr int kStatusStart = 1;

enum class WireType { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

template <class Unsigned>
std::string little_endian(Unsigned number) {
  std::string bytes;
  for (std::size_t i = 0; i < sizeof number; ++i) bytes += static_cast<char>(number >> (8 * i));
  return bytes;
}

std::string varint(std::uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7) bytes += static_cast<char>(number | 0x80);
  return bytes + static_cast<char>(number);
}

std::string field(int number, WireType type, const std::string& content) {
  const std::string length = type == WireType::kBytes ? varint(content.size()) : "";
  return varint((number << 3) | static_cast<int>(type)) + length + content;
}

/// CRC-32C, masked.
std::string checksum(std::string_view bytes) {
  boost::crc_optimal<32, 0x1EDC6F41, 0xFFFFFFFF, 0xFFFFFFFF, true, true> crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return little_endian(std::rotr(static_cast<std::uint32_t>(crc.checksum()), 15) + 0xA282EAD8U);
}

std::string record(double time, std::uint64_t step, int kind, const std::string& content) {
  const std::string event =
      field(kWallTime, WireType::kFixed64, little_endian(std::bit_cast<std::uint64_t>(time))) +
      field(kStep, WireType::kVarint, varint(step)) + field(kind, WireType::kBytes, content);
  const std::string length = little_endian(std::uint64_t{event.size()});
  return length + checksum(length) + event + checksum(event);
}

}  // namespace

std::string version_record(double time) {
  return record(time, 0, kFileVersion, "brain.Event:2");
}

std::string restart_record(double time, std::uint64_t step) {
  return record(time, step, kSessionLog, field(kStatus, WireType::kVarint, varint(kStatusStart)));
}

std::string scalars_record(double time, std::uint64_t step, std::span<const Scalar> scalars) {
  std::string summary;
  for (const auto& [tag, value] : scalars) {
    const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(value));
    summary += field(kValue, WireType::kBytes,
                     field(kTag, WireType::kBytes, tag) +
                         field(kSimpleValue, WireType::kFixed32, little_endian(bits)));
  }
  return record(time, step, kSummary, summary);
}

}  // namespace ripstop::tensorboard
