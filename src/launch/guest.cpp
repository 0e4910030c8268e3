#include "launch/guest.h"

#include <utility>

#include <fmt/format.h>

#include "base/overloaded.h"
#include "net/wire.h"

namespace ripstop::launch {
namespace {

/// Past a request's own time limit, after which the rendezvous would have said who is missing.
constexpr Millis kMargin{10'000};

}  // namespace

Guest::Guest(const std::string& endpoint, const std::string& token, std::function<void()> interrupt)
    : endpoint_(endpoint),
      interrupt_(std::move(interrupt)),
      credentials_(machine_name(), token),
      peer_(loop_, credentials_, resolve(endpoint, "the rendezvous").front(),
            {.receive = [this](const std::string& frame,
                               const Attachments& /*none*/) { receive(frame); },
             .lost = [this](const Peer::Loss& loss) { lose(loss); }}),
      beats_(loop_.every(kBeatPeriod, [this] { peer_.send(wire::encode(ToServer(Beat{}))); })),
      thread_(loop_) {}

Guest::Seat Guest::meet(const Arrive& request) {
  std::unique_lock lock(mutex_);
  answer_.reset();
  send(request);
  // In an elastic job, the supervisor keeps the time.
  const auto timeout = request.size > 0 ? std::optional(request.timeout + kMargin) : std::nullopt;
  if (!wait(lock, timeout, [this] { return answer_ || !lost_.empty(); })) {
    throw JobFailed(fmt::format("the rendezvous at {} does not answer.", endpoint_));
  }
  if (!answer_ && ip_.empty()) throw Error(lost_);
  if (!answer_) throw JobFailed(lost_);
  if (const auto* refused = std::get_if<Refused>(&*answer_)) throw JobFailed(refused->reason);
  if (is_any<Unwanted>(*answer_)) throw Dismissed("the job no longer needs this worker");
  const auto& [place, outward_ip] = std::get<Seated>(*answer_);
  return {place, Address{ip_}.is_loopback() && !outward_ip.empty() ? outward_ip : ip_};
}

void Guest::set(const std::string& key, const std::string& value) {
  send(Post{key, value});
}

std::string Guest::get(const std::string& key, Millis timeout) {
  std::unique_lock lock(mutex_);
  const auto& store = generation_.store;
  const std::string& broken = generation_.broken;
  wait(lock, timeout, [&] { return store.contains(key) || !broken.empty(); });
  if (const auto found = store.find(key); found != store.end()) return found->second;
  if (!broken.empty()) throw JobFailed("the ranks cannot meet: " + broken);
  throw JobFailed(fmt::format("no rank has posted \"{}\" within {:g} s.", key,
                              std::chrono::duration<double>(timeout).count()));
}

bool Guest::roster_changed() {
  const std::scoped_lock lock(mutex_);
  return generation_.changed;
}

std::string Guest::alarm() {
  const std::scoped_lock lock(mutex_);
  return generation_.alarm;
}

void Guest::send(const ToServer& message) {
  loop_.post([this, frame = wire::encode(message)] { peer_.send(frame); });
}

void Guest::receive(const std::string& frame) {
  const auto message = wire::decode<ToClient>(frame);
  const std::scoped_lock lock(mutex_);
  if (ip_.empty()) ip_ = peer_.local_ip();
  if (is_any<Seated, Refused, Unwanted>(message)) answer_ = message;
  std::visit(Overloaded{[&](const Seated&) { generation_ = {}; },
                        [&](const Post& post) { generation_.store[post.key] = post.value; },
                        [&](const Broken& broken) { generation_.broken = broken.reason; },
                        [&](const Alarm& alarm) { generation_.alarm = alarm.reason; },
                        [&](const Changed&) { generation_.changed = true; }, [](const auto&) {}},
             message);
  news_.notify_all();
}

void Guest::lose(const Peer::Loss& loss) {
  const std::scoped_lock lock(mutex_);
  lost_ = ip_.empty()
              ? fmt::format("cannot reach the rendezvous at {}: {}.", endpoint_, loss.reason)
              : "rank 0 or the launcher has exited, and the rendezvous with it.";
  if (generation_.broken.empty()) generation_.broken = lost_;
  news_.notify_all();
}

bool Guest::wait(std::unique_lock<std::mutex>& lock, std::optional<Millis> timeout,
                 const std::function<bool()>& done) {
  for (Millis waited{0}; !news_.wait_for(lock, kTick, done); waited += kTick) {
    if (timeout && waited >= *timeout) return false;
    lock.unlock();
    if (interrupt_) interrupt_();
    lock.lock();
  }
  return true;
}

}  // namespace ripstop::launch
