// A host between its workers and a chair.
#include <algorithm>

#include "base/overloaded.h"
#include "cluster/event_log.h"
#include "cluster/host_impl.h"
#include "net/wire.h"

namespace ripstop {

void Host::Impl::hear(WorkerId worker, const ToCoordinator& message) {
  if (concluding_) return;
  if (const auto* baton = std::get_if<Baton>(&message)) {
    switchboard_.send(baton->to, *baton);
    return;
  }
  crew_.note(worker, message);
  if (std::holds_alternative<Exchanged>(message)) last_exchange_ = Clock::now();
  // By the time that the chair has passed it on, the buffer may be swept.
  if (const auto* file = std::get_if<Export>(&message)) {
    archive_.export_file(file->path, switchboard_.buffer(file->buffer));
  }
  if (const auto* wish = std::get_if<StopJob>(&message); wish != nullptr && !stopping_) {
    stopping_ = wish->cause;
    asked_to_end_ = Clock::now();
  }
  Attachments uploads;
  for (const BufferId id : buffers_to_upload(message)) {
    uploads.push_back({id, switchboard_.buffer(id)});
  }
  tell_chair(FromWorker{worker, message}, std::move(uploads));
}

void Host::Impl::tell_chair(const ToChair& message, Attachments attachments) {
  if (!admitted_) return;
  if (uplink_) {
    uplink_->peer.send(wire::encode(message), attachments);
  } else {
    chair_.value().receive(card_.id, message, std::move(attachments));
  }
}

void Host::Impl::obey(const ToHost& message, Attachments attachments) {
  if (concluding_) return;
  if (const auto* admission = std::get_if<Admission>(&message)) {
    enter(*admission, std::move(attachments));
    return;
  }
  follow(replica_, message);
  const bool attached = !attachments.empty();
  for (Attachment& copy : attachments) switchboard_.import(copy.id, std::move(copy.file));
  std::visit(Overloaded{
                 [&](const Charter&) { adopt_charter(); },
                 [&](const Line& line) {
                   hooks_.event(line.text, archive_.writes());
                   archive_.append(line.text);
                 },
                 [&](const Keep& order) { keep(order); },
                 [&](const Export& file) {
                   if (attached) archive_.export_file(file.path, switchboard_.buffer(file.buffer));
                 },
                 [&](const Send& order) { deliver(order); },
                 [&](const Spawn& spawn) {
                   if (spawn.host != card_.id) return;
                   crew_.expect(spawn.worker);
                   hooks_.spawn(spawn.worker);
                 },
                 [&](const Kill& kill) {
                   crew_.forget(kill.worker);
                   hooks_.kill(kill.worker, kill.at_once);
                 },
                 [&](const Sweep&) { switchboard_.sweep(); },
                 [&](const Status& status) { reply_with(parse_loose_object(status.text)); },
                 [&](const Bench& bench) { lose_chair("this host " + bench.reason, true); },
                 [&](const Release& release) { conclude(release.outcome, JobFate::kGoesOn); },
                 [&](const Conclude& end) { conclude(end.outcome, JobFate::kOver); },
                 [](const auto& /*for the replica alone*/) {},
             },
             message);
}

void Host::Impl::enter(const Admission& admission, Attachments attachments) {
  const bool first = replica_.charter.launch == 0;
  const bool explained = search_ && search_->explained;
  replica_ = admission.replica;
  admitted_ = true;
  ++admissions_;
  switchboard_.forget_files();
  search_.reset();
  last_exchange_ = Clock::now();

  if (uplink_) {
    if (attachments.size() != admission.files.size() + replica_.exports.size() + 1) {
      throw FormatError("an admission lacks some of its files");
    }
    auto next = attachments.begin();
    std::map<CheckpointNumber, Fd> files;
    for (const CheckpointNumber file : admission.files) files[file] = std::move(next++->file);
    if (!files.empty()) archive_.save(replica_.saved.value(), std::move(files), [] {});
    for (const std::string& path : replica_.exports) {
      archive_.export_file(path, std::move(next++->file));
    }
    const Mapping events(next->file, Mapping::Access::kRead);
    for (const std::string_view line : lines_of(text_of(events.bytes()))) {
      archive_.append(std::string(line));
    }
  }
  if (explained && !first) {
    note({"continue", {{"step", replica_.next_step}, {"message", "this host is back in the job"}}});
  }
  if (first && settings_.rules != replica_.charter.rules && settings_.rules != Rules{}) {
    warn(
        "the job keeps the --min-workers, --evict-after, --step-timeout and --checkpoint-interval "
        "that it was started with, which are not this host's.");
  }
  adopt_charter();
  // The chair seats a host right after this message, and knows nothing of its workers until then.
  next_ = loop_.soon([this] { catch_up(); });
}

void Host::Impl::catch_up() {
  const std::vector<Survivor> now = crew_.survivors();
  for (const Survivor& then : std::exchange(announced_.survivors, {})) {
    const auto found = std::ranges::find(now, then.worker, &Survivor::worker);
    if (found == now.end()) {
      tell_chair(Exited{then.worker, {.code = 1}});
    } else if (found->leaving) {
      tell_chair(FromWorker{then.worker, Leave{}});
    }
  }
  if (settings_.workers != announced_.workers) tell_chair(Scale{settings_.workers});
  if (leaving_) tell_chair(Retire{*leaving_});
  if (stopping_) tell_chair(StopJob{*stopping_});
}

void Host::Impl::adopt_charter() {
  if (!credentials_) return;
  const Roll& roll = replica_.charter.roll;
  std::vector<Card> hosts = roll.hosts;
  if (const Card* own = roll.find(card_.id)) {
    card_.address = own->address;
  } else {
    hosts.push_back(card_);
  }
  if (card_.everywhere && !card_.address.is_wildcard()) data_ip_ = card_.address.ip;
  archive_.follow({replica_.ledger.id, card_.id, std::move(hosts)});
  if (uplink_ && roll.find(roll.chair) == nullptr) lose_chair("the coordinator's host has left");
}

void Host::Impl::deliver(const Send& order) {
  for (const WorkerId worker : order.workers) {
    crew_.note(worker, order.message);
    std::visit(Overloaded{[&](Welcome welcome) {
                            welcome.slot = crew_.assign_slot(worker);
                            welcome.networked = credentials_.has_value();
                            welcome.scratch = scratch();
                            switchboard_.send(worker, welcome);
                          },
                          [&](Exchange exchange) {
                            exchange.address = data_ip_;
                            switchboard_.send(worker, exchange);
                          },
                          [&](Route route) {
                            route.address = data_ip_;
                            switchboard_.send(worker, route);
                          },
                          [&](const auto& /*other*/) { switchboard_.send(worker, order.message); }},
               order.message);
  }
}

void Host::Impl::keep(const Keep& order) {
  std::vector<Fd> parts;
  for (const BufferId part : order.content) parts.push_back(switchboard_.buffer(part));
  archive_.save_parts(order.manifest, std::move(parts), [this, admission = admissions_] {
    if (admission == admissions_) tell_chair(Kept{});
  });
}

/// Two hosts that reach the chair but not each other would wait for ever.
void Host::Impl::watch_exchange() {
  if (!admitted_ || !crew_.exchanging()) last_exchange_ = Clock::now();
  const auto stuck_for = Clock::now() - last_exchange_;
  const Millis patience = replica_.charter.patience();
  if (stuck_for < patience / 2) {
    exchange_survey_.reset();
    return;
  }
  Survey& survey = exchange_survey_ ? *exchange_survey_
                                    : exchange_survey_.emplace(loop_, credentials_.value(), [] {});
  survey.tick();
  for (const Card& card : std::vector(replica_.charter.roll.hosts)) {
    if (card.id == card_.id) continue;
    survey.include(card.address);
    const std::optional<Finding>& finding = survey.findings().at(card.address);
    if (stuck_for > patience && finding && !finding->standing) tell_chair(Unreachable{card.id});
  }
}

}  // namespace ripstop
