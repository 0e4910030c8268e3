// A host without a chair: it starts the job, finds it, or takes it over.
#include <unistd.h>

#include <algorithm>
#include <sstream>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/hash.h"
#include "cluster/event_log.h"
#include "cluster/host_impl.h"
#include "net/wire.h"

namespace ripstop {
namespace {

/// A quorum waits this long for hosts that are merely slower to notice.
constexpr Millis kStragglerTime{300};
/// A shorter search is a takeover, and not worth a word.
constexpr Millis kSilentSearch{1'000};
/// A host that is asked to end still seeks for this long, so that the job can save a checkpoint.
constexpr Millis kLastSearch{3'000};

/// What the coordinator starts from: the checkpoint if there is one, under this run's settings.
Manifest starting_point(const RunSettings& settings, const CheckpointStore::Recovery& recovery) {
  Manifest manifest = recovery.manifest.value_or(
      Manifest{.id = fmt::format("{:016x}", random_id()), .seed = settings.seed.value_or(0)});
  if (settings.seed && *settings.seed != manifest.seed) {
    throw MismatchError(fmt::format(
        "cannot resume {0}: it was trained with seed={1} and --seed asks for {2}.\nUse --seed {1}, "
        "or give a new --dir.",
        settings.directory.string(), manifest.seed, *settings.seed));
  }
  manifest.threads = settings.threads.value_or(manifest.threads);
  manifest.number = recovery.last_number;
  return manifest;
}

}  // namespace

void Host::Impl::prepare_network() {
  const NetworkSettings& network = settings_.network;
  credentials_.emplace(card_.name, network.token);
  if (!network.interface.empty()) data_ip_ = interface_ip(network.interface);
  std::istringstream endpoints(network.join);
  for (std::string endpoint; std::getline(endpoints, endpoint, ',');) {
    std::ranges::copy(resolve(endpoint, "--join"), std::back_inserter(join_addresses_));
  }
  if (!network.listen.empty()) open_port(listening_address(network.listen));

  const HostsFile known = read_hosts_file(archive_.directory());
  if (network.join.empty()) folder_job_ = known.job;
  std::vector<Address> addresses = join_addresses_;
  for (const Card& card : known.hosts) addresses.push_back(card.address);
  if (addresses.empty()) return;
  seek({});
  for (const Address& address : addresses) search_.value().survey.value().include(address);
}

void Host::Impl::open_port(const Address& address) {
  const auto welcome = [this](const Hello& hello, Peer peer) {
    if (!chair_) return;
    chair_->welcome(hello, std::move(peer));
    reconsider();
  };
  card_.address =
      port_
          .emplace(loop_, credentials_.value(), address,
                   Port::Hooks{.standing = [this] { return standing(); },
                               .hello = welcome,
                               .refused = [this](const std::string& text) { warn(text); }})
          .address();
  const bool chosen = !settings_.network.interface.empty();
  if (!chosen && !address.is_wildcard()) data_ip_ = address.ip;
  if (chosen && address.is_wildcard()) card_.address.ip = data_ip_;
  card_.everywhere = !chosen && address.is_wildcard();
}

/// Unless the user has chosen, a host's address is the one by which it reaches the job.
void Host::Impl::adopt_route(const Finding& route) {
  const Address own{settings_.network.interface.empty() ? route.local_ip : data_ip_};
  // Whoever reaches a chair on this machine from outside must reach this host too.
  const bool beside = own.is_loopback() && route.standing.value().everywhere;
  if (!port_) open_port(beside ? Address{"0.0.0.0"} : own);
  if (card_.address.is_wildcard()) card_.address.ip = own.ip;
}

Standing Host::Impl::standing() const {
  using Role = Standing::Role;
  const Role following = admitted_ ? Role::kFollowing : Role::kSeeking;
  const bool leads = opening_ || (chair_ && chair_->leads());
  const Charter& charter = replica_.charter;
  return {.id = card_.id,
          .role = leads ? Role::kLeading : following,
          .job = charter.launch != 0 ? replica_.ledger.id : folder_job_,
          .launch = charter.launch,
          .term = charter.term(),
          .changes = replica_.changes,
          .roll = charter.roll,
          .overruled = search_ && search_->overruled,
          .everywhere = card_.everywhere};
}

Hello Host::Impl::hello() {
  const bool known = replica_.charter.launch != 0;
  announced_ = {.id = card_.id,
                .name = card_.name,
                .workers = settings_.workers,
                .survivors = crew_.survivors(),
                .last_worker = replica_.last_worker};
  return {.card = card_,
          .entry = announced_,
          .job = known ? replica_.ledger.id : stored_job_id(archive_.directory() / "checkpoints"),
          .seed = settings_.seed,
          .threads = settings_.threads,
          .launch = replica_.charter.launch,
          .term = replica_.charter.term(),
          .last_time = known ? replica_.last_time : last_event_time(archive_.directory()),
          .saved = replica_.saved};
}

void Host::Impl::prepare_job() {
  const CheckpointStore::Recovery recovery = archive_.claim();
  replica_ = {.charter = {.launch = random_id(), .rules = settings_.rules},
              .ledger = starting_point(settings_, recovery),
              .saved = recovery.manifest,
              .last_time = last_event_time(archive_.directory())};
  const Manifest& start = replica_.ledger;
  std::vector<Event>& events = opening_.emplace();
  events.push_back({"start",
                    {{"version", kEventsVersion},
                     {"pid", ::getpid()},
                     {"workers", settings_.workers},
                     {"seed", start.seed}}});
  for (const std::string& damage : recovery.damage) {
    const char* remedy = ". Falling back to the checkpoint before; this one is kept as *.damaged.";
    events.push_back({"warning", {{"message", damage + remedy}}});
  }
  if (recovery.manifest) events.push_back({"resume", {{"step", start.step()}}});
  const std::optional<LastEvents> before = read_last_events(archive_.directory());
  if (before && before->next_step > start.step()) {
    events.push_back({"rollback", {{"step", start.step()}, {"from_step", before->next_step}}});
  }
  search_.emplace();
}

void Host::Impl::lose_chair(const std::string& reason, bool benched) {
  uplink_.reset();
  if (!std::exchange(admitted_, false)) return;
  for (const WorkerId worker : crew_.abandon_newcomers()) hooks_.kill(worker, true);
  for (const Survivor& survivor : crew_.survivors()) {
    switchboard_.send(survivor.worker, Lead{false});
  }
  seek(reason);
  search_.value().benched = benched;
  reply_while_seeking();
  next_ = loop_.soon([this] {
    chair_.reset();
    reconsider();
  });
}

void Host::Impl::seek(std::string reason) {
  Search& search = search_.emplace();
  search.reason = std::move(reason);
  Survey& survey = search.survey.emplace(loop_, credentials_.value(), [this] { reconsider(); });
  for (const Card& card : replica_.charter.all_hosts()) {
    if (card.id != card_.id) survey.include(card.address);
  }
  for (const Address& address : join_addresses_) survey.include(address);
}

void Host::Impl::reconsider() {
  if (!search_ || concluding_ || (chair_ && chair_->begun())) return;
  Search& search = *search_;
  const auto now = Clock::now();
  const std::optional<std::string>& ending = stopping_ ? stopping_ : leaving_;
  if (opening_) {
    const NetworkSettings& network = settings_.network;
    if (!chair_ || (chair_->gathered().size() < network.hosts && !ending &&
                    now - search.since < network.join_timeout)) {
      return;
    }
    chair_->found(replica_, std::exchange(opening_, std::nullopt).value());
    return;
  }
  const bool in_vain = now - std::max(asked_to_end_, search.since) > kLastSearch;
  if (ending && (replica_.charter.launch == 0 || in_vain)) {
    chair_.reset();
    conclude({Outcome::Kind::kStopped, *ending + ", while this host was not with its job"}, false);
    return;
  }

  Survey& survey = search.survey.value();
  const Choice choice = choose(standing(), replica_.charter, survey.findings(), search.benched);
  for (const Address& address : choice.leads) survey.include(address);
  search.dead.insert(choice.dead.begin(), choice.dead.end());
  const bool entering = choice.led && choice.follow;
  if (now - search.since > kSilentSearch && !entering && !std::exchange(search.explained, true)) {
    note({"pause", {{"step", replica_.next_step}, {"message", why_paused()}}});
  }
  try {
    if (choice.follow) {
      call(*choice.follow);
    } else if (choice.stand) {
      take_over_if_possible(choice);
    } else if (replica_.charter.launch == 0) {
      reconsider_as_newcomer(choice);
    }
  } catch (const Error& error) {
    abort({Outcome::Kind::kFailed, error.what()});
    search_.reset();
  }
}

void Host::Impl::reconsider_as_newcomer(const Choice& choice) {
  Search& search = search_.value();
  const Findings& findings = search.survey.value().findings();
  if (choice.job_is_alive) {
    search.alive_at = Clock::now();
    return;
  }
  const auto is_in = [](const auto& item) { return item.second.has_value(); };
  if (uplink_ || !std::ranges::all_of(findings, is_in)) return;
  if (join_addresses_.empty()) {
    prepare_job();
    stand();
    return;
  }
  const Finding& finding = findings.at(join_addresses_.front()).value();
  if (finding.loss.kind == Peer::Loss::Kind::kStranger) {
    throw UsageError(fmt::format("{} cannot join {}, which {}.", card_.name, finding.label,
                                 finding.loss.reason));
  }
  if (Clock::now() - search.alive_at > settings_.network.join_timeout) {
    throw UsageError(fmt::format(
        "{}.\nStart the first host with --listen, let this one reach its port, or raise "
        "--join-timeout.",
        why_paused()));
  }
}

void Host::Impl::call(const Card& chair) {
  if (uplink_ && uplink_->chair.id == chair.id) return;
  chair_.reset();
  const Findings& findings = search_.value().survey.value().findings();
  adopt_route(findings.at(chair.address).value());
  Peer::Hooks hooks{
      .receive =
          [this](const std::string& message, Attachments attachments) {
            obey(wire::decode<ToHost>(message), std::move(attachments));
          },
      .lost =
          [this](const Peer::Loss& loss) {
            lose_chair(fmt::format("{} is gone ({})", uplink_.value().peer.label(), loss.reason));
          }};
  uplink_.emplace(Uplink{chair, Peer(loop_, credentials_.value(), chair.address, std::move(hooks))})
      .peer.send(wire::encode(Opening(hello())));
}

void Host::Impl::stand() {
  uplink_.reset();
  if (chair_) return;
  chair_
      .emplace(loop_, settings_, archive_, card_.id,
               Chair::Hooks{.obey = [this](const ToHost& message,
                                           Attachments files) { obey(message, std::move(files)); },
                            .resigned = [this](const std::string& why) { lose_chair(why); }})
      .welcome(hello(), std::nullopt);
}

void Host::Impl::take_over_if_possible(const Choice& choice) {
  stand();
  Search& search = search_.value();
  const Charter& charter = replica_.charter;
  const std::set<HostId> present = chair_.value().gathered();
  std::set<HostId> dead = search.dead;
  bool complete = true;
  for (const Card& card : charter.all_hosts()) {
    if (present.contains(card.id) || dead.contains(card.id)) continue;
    complete &= card.id == charter.roll.chair;
    if (choice.overruled) dead.insert(card.id);
  }
  if (!charter.has_quorum(present, dead)) {
    search.quorum_since.reset();
    return;
  }
  if (!search.quorum_since) search.quorum_since = Clock::now();
  if (complete || Clock::now() - *search.quorum_since > kStragglerTime) {
    chair_.value().take_over(replica_, dead);
  }
}

std::string Host::Impl::why_paused() const {
  const Search& search = search_.value();
  if (!search.survey) return "the job is waiting for its hosts";
  std::vector<std::string> troubles;
  for (const auto& [address, finding] : search.survey->findings()) {
    if (finding && finding->standing) continue;
    const std::vector<Card> cards = replica_.charter.all_hosts();
    const auto card = std::ranges::find(cards, address, &Card::address);
    troubles.push_back(fmt::format("{}: {}", card != cards.end() ? card->label() : address.text(),
                                   finding ? finding->loss.reason : "it does not answer"));
  }
  std::string unreachable =
      troubles.empty() ? fmt::format("{} finds no host that leads the job", card_.name)
                       : fmt::format("{} cannot reach {}", card_.name, fmt::join(troubles, "; "));
  if (replica_.charter.launch == 0) return unreachable;
  if (search.benched) return unreachable + ".\nIt rejoins when it can reach every host";
  return fmt::format(
      "{}, and the hosts on this side are no majority. {}.\nIt rejoins when it can. If the others "
      "are gone for good, use `ripstop overrule {}`",
      search.reason, unreachable, settings_.directory.string());
}

}  // namespace ripstop
