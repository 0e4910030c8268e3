#include "simulation_host.h"

#include <algorithm>

#include "simulation_process.h"

namespace ripstop::simulation {

using namespace std::chrono_literals;

Host::Host(Run& run, HostId id, std::uint32_t workers) : id(id), workers(workers), run_(run) {}

Host::~Host() = default;

HostEntry Host::connect(const Knowledge& now_known) {
  const WorkerId last_worker = known ? known->last_worker : 0;
  known = std::make_shared<Knowledge>(now_known);
  linked = true;
  ++links_;
  if (leaving) tell([this](Coordinator& to) { to.retire_host(id, "asked to"); });
  return {id, "host " + std::to_string(id), workers, crew_.survivors(), last_worker, true};
}

void Host::disconnect() {
  linked = false;
  for (const WorkerId worker : crew_.abandon_newcomers()) {
    if (processes.contains(worker)) processes.at(worker)->kill();
  }
  for (const auto& [worker, process] : processes) process->deliver({Lead{false}});
}

void Host::die() {
  alive = linked = false;
  for (const auto& [worker, process] : processes) process->kill();
}

void Host::tick(Millis elapsed) {
  for (const auto& [worker, process] : processes) process->beat();
  tell([this, elapsed](Coordinator& to) { to.tick(id, elapsed); });
}

void Host::carry(Millis& last_arrival, std::function<void()> arrival) {
  if (!linked) return;
  last_arrival = std::max(last_arrival, run_.scheduler_.now() + run_.network_latency(id));
  run_.scheduler_.at(last_arrival, [this, link = links_, arrival = std::move(arrival)] {
    if (linked && link == links_) arrival();
  });
}

void Host::tell(std::function<void(Coordinator&)> input) {
  carry(last_up_, [this, input = std::move(input)] { input(run_.coordinator_.value()); });
}

void Host::deliver(const Send& send, const Copies& foreign) {
  carry(last_down_, [this, send, foreign] {
    Process::Delivery delivery{send.message, foreign};
    for (const BufferId named : buffers_named_in(send.message)) {
      if (!foreign.contains(named)) delivery.buffers[named] = find(named);
    }
    for (const WorkerId worker : send.workers) {
      crew_.note(worker, send.message);
      processes.at(worker)->deliver(delivery);
    }
  });
}

void Host::spawn(WorkerId worker) {
  carry(last_down_, [this, worker] {
    crew_.expect(worker);
    run_.scheduler_.after(run_.dice_.up_to(10ms), [this, worker] {
      const int pid = static_cast<int>(1000 + worker);
      if (!alive || !crew_.started(worker, pid)) return;
      processes[worker] = std::make_unique<Process>(run_, *this, worker);
      tell([worker, pid](Coordinator& to) { to.started(worker, pid); });
    });
  });
}

void Host::kill(const Kill& kill) {
  carry(last_down_, [this, kill] {
    crew_.forget(kill.worker);
    doomed_.insert(kill.worker);
    // Even a kill at once takes a while, in which an evicted worker may wake and write.
    run_.scheduler_.after(kill.at_once ? run_.dice_.up_to(100ms) : 1s,
                          [&process = *processes.at(kill.worker)] { process.kill(); });
  });
}

void Host::sweep() {
  carry(last_down_, [this] {
    std::erase_if(buffers_, [this](const auto& item) {
      const auto& [named, buffer] = item;
      const bool swept = buffer.dropped || doomed_.contains(named.owner);
      // Whoever still reads it gets wrong bits, and fails the comparison with the reference. Only
      // a worker that has been cut off may, since it is no member when its host comes back. An
      // offer is read for as long as the others keep it open.
      if (swept && links_ == 1 && !offers_.contains(named))
        std::ranges::fill(*buffer.bytes, std::byte{0});
      return swept;
    });
  });
}

void Host::learn(std::shared_ptr<const Knowledge> now_known) {
  carry(last_down_, [this, now_known = std::move(now_known)] { known = now_known; });
}

void Host::receive(WorkerId worker, const ToCoordinator& message, std::shared_ptr<Bytes> attached) {
  if (const auto* share = std::get_if<Share>(&message)) {
    buffers_[share->buffer] = {std::move(attached)};
  } else if (const auto* unshare = std::get_if<Unshare>(&message)) {
    if (buffers_.contains(unshare->buffer)) buffers_[unshare->buffer].dropped = true;
  } else if (const auto* baton = std::get_if<Baton>(&message)) {
    if (!buffers_.contains(baton->buffer) && doomed_.contains(worker)) return;
    processes.at(baton->to)->deliver({*baton, {{baton->buffer, find(baton->buffer)}}});
  } else if (!doomed_.contains(worker)) {
    crew_.note(worker, message);
    const auto* arrival = std::get_if<Arrive>(&message);
    if (arrival != nullptr && arrival->offer) offers_.insert(*arrival->offer);
    Copies uploads;
    for (const BufferId named : buffers_to_upload(message)) {
      uploads[named] = std::make_shared<Bytes>(*find(named));
    }
    tell([this, worker, message, uploads](Coordinator& to) {
      for (const auto& [named, copy] : uploads) run_.uploads_[named] = copy;
      to.receive(worker, message);
    });
  }
}

void Host::exited(WorkerId worker, Exit exit) {
  crew_.forget(worker);
  doomed_.insert(worker);
  tell([worker, exit](Coordinator& to) { to.exited(worker, exit); });
}

std::shared_ptr<Bytes> Host::find(BufferId buffer) const {
  if (buffer.owner == kStore && known->saved.files.contains(buffer.serial)) {
    return std::make_shared<Bytes>(*known->saved.files.at(buffer.serial));
  }
  if (!buffers_.contains(buffer)) throw Violation("the coordinator named a buffer that is gone");
  return buffers_.at(buffer).bytes;
}

}  // namespace ripstop::simulation
