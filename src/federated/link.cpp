#include "federated/link.h"

#include <fcntl.h>

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

constexpr std::uint64_t kMostFileBytes = std::uint64_t{1} << 44;
/// What a place in the queue takes besides its head.
constexpr std::size_t kQueuedBytes = 1024;

}  // namespace

Link::Link(EventLoop& loop, const Spool* spool, const Open& open, Events events)
    : loop_(loop),
      spool_(spool),
      events_(std::make_shared<Events>(std::move(events))),
      socket_(open({.opened = [events = events_] { events->opened(); },
                    .received = [this](std::string_view bytes, bool text) { take(bytes, text); },
                    .written = [this](std::string spent) { write_next(std::move(spent)); },
                    .closed = [events = events_](const auto& why) { events->closed(why); }})) {}

void Link::send(Message message) {
  Outgoing outgoing;
  json::object files;
  for (const auto& [name, blob] : message.files) {
    files[name] = json::object{{"id", blob->id}, {"bytes", blob->size}};
    if (blob->size > 0) outgoing.transfers.push_back({blob, blob->size});
  }
  if (!files.empty()) message.head["files"] = std::move(files);
  outgoing.head = to_text(message.head);
  if (outgoing.head.size() > WebSocket::kMostMessageBytes) {
    throw UsageError(fmt::format("a message has {} bytes of text, and the limit is {}.",
                                 outgoing.head.size(), WebSocket::kMostMessageBytes));
  }
  if (failure_) return;
  unsent_bytes_ += outgoing.head.size();
  if (unsent_bytes_ + (queue_.size() * kQueuedBytes) > kMostUnsentBytes) {
    return fail({"it does not read what it is sent"});
  }
  queue_.push_back(std::move(outgoing));
  if (queue_.size() == 1 && socket_) write_next({});
}

void Link::write_next(std::string buffer) {
  if (queue_.front().head.empty() && queue_.front().transfers.empty()) queue_.pop_front();
  if (queue_.empty()) return;
  Outgoing& next = queue_.front();
  unsent_bytes_ -= next.head.size();
  if (!next.head.empty()) return socket_->write(std::exchange(next.head, {}), true);
  Transfer& transfer = next.transfers.front();
  buffer.resize(std::min<std::uint64_t>(kChunkBytes, transfer.size - transfer.done));
  try {
    if (!transfer.file) transfer.file = open_blob(*transfer.blob, O_RDONLY);
    read_at(transfer.file, transfer.done, std::as_writable_bytes(std::span(buffer)));
  } catch (const StorageError& error) {
    return fail({error.what(), true});
  }
  transfer.done += buffer.size();
  if (transfer.done == transfer.size) next.transfers.pop_front();
  socket_->write(std::move(buffer), false);
}

void Link::take(std::string_view bytes, bool is_text) {
  const std::shared_ptr<const Events> events = events_;
  try {
    if (is_text == arriving_.has_value()) throw FormatError("a chunk is missing or out of place");
    is_text ? take_head(bytes) : take_chunk(bytes);
    if (awaited_.empty()) events->received(*std::exchange(arriving_, std::nullopt));
  } catch (const FormatError& error) {
    fail({fmt::format("it broke the protocol: {}", error.what()), true});
  }
}

void Link::take_head(std::string_view text) {
  Message& message = arriving_.emplace(Message{parse_object(text)});
  if (!message.head.contains("files")) return;
  const json::object files = object_of(message.at("files"));
  message.head.erase("files");
  if (files.size() > kMostFiles) throw FormatError("a message has too many files");
  std::uint64_t total = 0;
  for (const auto& file : files) {
    const std::uint64_t size = count_of(member(file.value(), "bytes"));
    if (size == 0 || size > kMostFileBytes) throw FormatError("a file's size is out of range");
    awaited_.push_back({nullptr, size});
    total += size;
  }
  if (const std::uint64_t allowed = events_->allowance(message); total > allowed) {
    return skip_files(fmt::format("has {} bytes, where at most {} can be right", total, allowed));
  }
  try {
    auto transfer = awaited_.begin();
    for (const auto& file : files) {
      message.files[file.key()] = transfer->blob =
          spool_->create(transfer->size, count_of(member(file.value(), "id")));
      ++transfer;
    }
  } catch (const StorageError& error) {
    skip_files(fmt::format("could not be stored ({})", error.what()));
  }
}

void Link::take_chunk(std::string_view bytes) {
  Transfer& transfer = awaited_.front();
  if (bytes.size() > transfer.size - transfer.done) throw FormatError("a file is too long");
  try {
    if (transfer.blob && !transfer.file) transfer.file = open_blob(*transfer.blob, O_WRONLY);
    if (transfer.blob) write_at(transfer.file, transfer.done, bytes_of(bytes));
  } catch (const StorageError& error) {
    skip_files(fmt::format("could not be stored ({})", error.what()));
  }
  transfer.done += bytes.size();
  if (transfer.done == transfer.size) awaited_.pop_front();
}

void Link::skip_files(const std::string& trouble) {
  arriving_->trouble = trouble;
  arriving_->files.clear();
  for (Transfer& transfer : awaited_) transfer = {nullptr, transfer.size, transfer.done};
}

void Link::fail(const WebSocket::Closure& closure) {
  socket_.reset();
  failure_ = loop_.soon([events = events_, closure] { events->closed(closure); });
}

}  // namespace ripstop::federated
