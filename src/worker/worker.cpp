#include "ripstop/worker.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>

#include "base/resources.h"
#include "worker/session.h"

namespace ripstop {
namespace {

// A signal handler has no other way to its worker.
std::atomic<Worker*> signalled_worker = nullptr;
std::atomic<int> signalled_pid = 0;

}  // namespace

Worker::Worker(std::unique_ptr<Link> link) : session_(std::make_unique<Session>(std::move(link))) {}

Worker::~Worker() {
  Worker* self = this;
  signalled_worker.compare_exchange_strong(self, nullptr);
}

std::uint64_t Worker::seed() const {
  return session_->link().welcome().seed;
}

std::uint32_t Worker::slot() const {
  return session_->link().welcome().slot;
}

bool Worker::networked() const {
  return session_->link().welcome().networked;
}

const std::string& Worker::scratch() const {
  return session_->link().welcome().scratch;
}

std::optional<std::uint32_t> Worker::threads() const {
  return session_->threads;
}

std::uint32_t Worker::threads_for(std::uint32_t engines) {
  std::optional<std::uint32_t>& threads = session_->threads;
  if (!threads) threads = std::max(1U, usable_cores() / std::max(1U, engines));
  return *threads;
}

void Worker::set_environment(std::vector<Field> environment) {
  environment.push_back({"CPU vendor", cpu_vendor()});
  session_->environment = std::move(environment);
}

void Worker::set_transport(std::unique_ptr<Transport> transport) {
  session_->transport = std::move(transport);
}

std::uint32_t Worker::calls() const {
  return session_->calls();
}

bool Worker::is_leader() {
  return session_->link().is_leader();
}

void Worker::want_monitor() {
  session_->link().send(WantMonitor{});
}

bool Worker::is_monitor() const {
  return session_->link().welcome().monitor;
}

void Worker::leave() noexcept {
  session_->link().leave();
}

void Worker::leave_on(int signal) {
  signalled_worker = this;
  signalled_pid = ::getpid();
  std::ignore = std::signal(signal, [](int number) {
    Worker* target = signalled_worker;
    if (target != nullptr && ::getpid() == signalled_pid) {
      target->leave();
    } else {
      // A child that the program has forked ends as it would without Ripstop.
      std::ignore = std::signal(number, SIG_DFL);
      std::ignore = std::raise(number);
    }
  });
}

void Worker::request_stop(const std::string& cause) {
  session_->link().send(StopJob{cause});
}

void Worker::export_tensors(const std::string& name, const Snapshot& snapshot) {
  const auto buffer = publish(session_->link(), snapshot);
  session_->link().send(Export{name + ".safetensors", buffer->id});
}

void Worker::export_file(const std::string& path, std::string_view content) {
  const auto buffer = session_->link().allocate(content.size());
  std::ranges::copy(std::as_bytes(std::span(content)), buffer->bytes.begin());
  session_->link().send(Export{path, buffer->id});
}

bool Worker::can_save_on_fault() const {
  return session_->activity.first_gradient;
}

void Worker::settle() {
  session_->settle();
}

std::optional<Outcome> Worker::finish() {
  session_->finish();
  return session_->link().close();
}

std::optional<Outcome> Worker::fail(const Fault& fault, const Snapshot* last_good) {
  session_->fail(fault, last_good);
  return session_->link().close();
}

}  // namespace ripstop
