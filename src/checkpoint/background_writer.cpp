#include "checkpoint/background_writer.h"

#include <memory>

#include "checkpoint/state_file.h"

namespace ripstop {

BackgroundWriter::BackgroundWriter(FileSystem& disk, CheckpointStore& store)
    : disk_(disk), store_(store), thread_([this] { run(); }) {}

BackgroundWriter::~BackgroundWriter() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void BackgroundWriter::run() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return closing_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    const std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
  }
}

void BackgroundWriter::enqueue(std::function<void()> write, Done done) {
  const std::scoped_lock lock(mutex_);
  tasks_.emplace_back([write = std::move(write), done = std::move(done)] {
    std::optional<std::string> failure;
    try {
      write();
    } catch (const std::exception& error) {
      failure = error.what();
    }
    done(std::move(failure));
  });
  changed_.notify_one();
}

void BackgroundWriter::save(const Manifest& manifest, std::map<CheckpointNumber, Fd> files,
                            Done done) {
  {
    const std::scoped_lock lock(mutex_);
    for (auto& [number, content] : files) unwritten_[number] = std::move(content);
  }
  enqueue([this, manifest] { write_checkpoint(manifest); }, std::move(done));
}

void BackgroundWriter::write_checkpoint(const Manifest& manifest) {
  uncommitted_ = manifest;
  const std::set<CheckpointNumber> needed = manifest.files();
  std::unique_lock lock(mutex_);
  std::erase_if(unwritten_, [&](const auto& file) {
    return file.first < manifest.number && !needed.contains(file.first);
  });
  for (const CheckpointNumber number : needed) {
    const auto file = unwritten_.find(number);
    if (file == unwritten_.end()) continue;
    const Mapping content(file->second, Mapping::Access::kRead);
    lock.unlock();
    store_.write_file(number, content.bytes());
    lock.lock();
    unwritten_.erase(number);
  }
  lock.unlock();
  store_.commit(manifest);
  uncommitted_.reset();
}

void BackgroundWriter::save_as(std::filesystem::path path, Fd content, Done done) {
  const auto mapping = std::make_shared<Mapping>(content, Mapping::Access::kRead);
  enqueue(
      [this, path = std::move(path), mapping] {
        make_directories(path.parent_path());
        disk_.write_atomically(path, mapping->bytes());
      },
      std::move(done));
}

void BackgroundWriter::flush(Done done) {
  enqueue(
      [this] {
        if (const std::optional<Manifest> manifest = uncommitted_) write_checkpoint(*manifest);
      },
      std::move(done));
}

Fd BackgroundWriter::open(CheckpointNumber number) {
  const std::scoped_lock lock(mutex_);
  const auto file = unwritten_.find(number);
  return file != unwritten_.end() ? file->second.duplicate() : open_state(store_.file_path(number));
}

}  // namespace ripstop
