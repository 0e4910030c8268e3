// What hubs, nodes and researchers say to each other, and what their folders hold.
#include <cmath>
#include <deque>
#include <utility>

#include <fmt/format.h>

#include "../cpp/federated_files.h"
#include "../cpp/scratch_directory.h"
#include "base/hash.h"
#include "federated/aggregation.h"
#include "federated/hub/dispatcher.h"
#include "federated/invitation.h"
#include "federated/journal.h"
#include "federated/link.h"
#include "federated/node/clearance.h"
#include "federated/node/mnist.h"
#include "federated/node/table.h"
#include "federated/registry.h"
#include "federated/secure/participant.h"
#include "federated/update_check.h"
#include "targets.h"

namespace ripstop::fuzz {
namespace {

namespace fed = federated;

constexpr std::size_t kNodes = 4;

/// What no input changes.
struct Federation {
  Federation() {
    while (identities.size() < kNodes) identities.emplace_back(Identity::create());
  }

  ScratchDirectory home;
  fed::Spool spool{home.path() / "spool"};
  fed::Blob model = fed::weights_file(spool, {0.25F, -0.5F});
  fed::Blob update = fed::weights_file(spool, {1.0F, 0.5F});
  std::vector<Identity> identities;
};

const Federation& federation() {
  static const Federation kFederation;
  return kFederation;
}

fed::Blob blob_of(std::string_view content) {
  const std::filesystem::path path = federation().spool.new_path();
  put_file(path, content);
  return fed::Spool::adopt(path);
}

void invitation(std::string_view input) {
  const std::string text(input);
  const std::string word =
      fed::Invitation::parse(input.starts_with('{') ? "ripstop1:" + to_base64(input) : text).text();
  if (word.size() > 4096) return;  // Printing has added spaces and escapes.
  require(surely([&] { return fed::Invitation::parse(word).text(); }) == word,
          "an invitation changes when it is written");
}

Inputs invitation_seeds() {
  const std::string word = fed::Invitation{"hub.test:443", "ab", "cd", "clinic"}.text();
  return {"> \"" + word + "\"\n", from_base64(word.substr(word.find(':') + 1))};
}

/// Each part is a frame: `t` and text, or any other byte and a chunk.
void link(std::string_view input) {
  static EventLoop loop;
  constexpr std::uint64_t kAllowedBytes = 100;
  WebSocket::Events socket;
  std::optional<std::string> closure;
  const fed::Link link(loop, &federation().spool,
                       [&](WebSocket::Events events) {
                         socket = std::move(events);
                         return nullptr;
                       },
                       {.allowance = [](const fed::Message&) { return kAllowedBytes; },
                        .received =
                            [](const fed::Message& message) {
                              std::uint64_t total = 0;
                              for (const auto& [name, blob] : message.files)
                                total += file_size(blob->path);
                              require(total <= kAllowedBytes, "more was stored than was allowed");
                            },
                        .closed = [&](const WebSocket::Closure& why) { closure = why.reason; }});
  for (const std::string& frame : parts_of(input)) {
    if (!frame.empty()) socket.received(frame.substr(1), frame[0] == 't');
    loop.post([] { loop.stop(); });
    loop.run();
    if (closure) throw FormatError(*closure);
  }
}

/// A model, an update, and perhaps a part, each of which comes from another site.
void update(std::string_view input) {
  const Inputs parts = parts_of(input);
  if (parts.size() < 3) throw UsageError("it needs a method and two files");
  fed::Aggregation aggregation{fed::Method::from(parse_object(parts[0])),
                               {{fed::kModelPart, blob_of(safetensors_of(parts[1]))}}};
  const fed::Blob& model = aggregation.parts[fed::kModelPart];
  const fed::Blob sent = blob_of(safetensors_of(parts[2]));
  if (const auto fault = fed::fault_in(sent, model)) throw FormatError(*fault);
  if (parts.size() > 3) {
    aggregation.parts[fed::kFirstMomentPart] = aggregation.parts[fed::kControlPart] =
        blob_of(safetensors_of(parts[3]));
  }
  aggregation.updates = {{"a", sent, 3}};
  if (!fed::fault_in(model, model)) aggregation.updates.push_back({"b", model, 1});
  fed::aggregate(aggregation, federation().spool);
  const fed::Summand summand{sent, model, 3, 1};
  if (fed::range_fault_in(summand)) return;
  fed::unmask({fed::mask(summand, {}, federation().spool)}, {}, model, federation().spool);
}

constexpr std::string_view kMean =
    R"({"centre": "weighted mean", "step": null, "controlled_nodes": 0, "parameters": []})";
constexpr std::string_view kSteppedMedian =
    R"({"centre": "median", "controlled_nodes": 2, "parameters": ["w", "n"], "step": {)"
    R"("rule": "yogi", "rate": 0.1, "decay": 0, "beta1": 0.9, "beta2": 0.9, "epsilon": 0.1, )"
    R"("number": 1}})";

Inputs update_seeds() {
  const auto file = [](const std::string& data) {
    return R"({"__metadata__": {"reach": "{\"w\": 0.1}"}, )"
           R"("w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}, )"
           R"("n": {"dtype": "I16", "shape": [1], "data_offsets": [4, 6]}})"
           "\n" +
           data;
  };
  return {joined({std::string(kMean), file("aaa?bb"), file("ccc?bb")}),
          joined({std::string(kSteppedMedian), file("aaa?bb"), file("ccc?dd"), file("eee>ff")})};
}

/// The hub's state machine between a researcher and honest nodes, all of which a script steers.
/// Each of its parts is a letter, a member's digit, and perhaps JSON. 0 is the researcher.
///
///   m  that member sends this message            c, d  it connects, or disconnects
///   s  the next messages arrive, up to 9         e     it is revoked
///   i  change the next message to it             t     time passes until the next alarm
///   o  change the next message from it
///
/// A change sets those keys, in nested objects too. Signatures and keys are real, so it reaches the
/// last phase of secure aggregation on either side, which no recorded message could.
class HubScript {
 public:
  HubScript() {
    for (std::size_t member = 0; member < seats_.size(); ++member) connect(member);
  }

  void obey(std::string_view part) {
    if (part.size() < 2) return;
    const auto digit = static_cast<unsigned char>(part[1] - '0');
    const std::size_t member = digit % seats_.size();
    const char letter = part[0];
    if (letter == 'm') send(member, {parse_object(part.substr(2))});
    if (letter == 'i') seats_[member].change_in = parse_object(part.substr(2));
    if (letter == 'o') seats_[member].change_out = parse_object(part.substr(2));
    if (letter == 'c') connect(member);
    if (letter == 'd') disconnect(member);
    if (letter == 'e') hub_.expel(name_of(member));
    if (letter == 't') hub_.advance(now_ = std::max(now_, hub_.alarm().value_or(now_)));
    collect();
    for (int left = letter == 's' ? digit % 10 : 0; left > 0 && step();) --left;
  }

  /// Returns whether the researcher has been told of a round that has succeeded.
  bool finish() {
    for (int steps = 0; step(); ++steps) require(steps < 100'000, "the hub never comes to rest");
    return succeeded_;
  }

 private:
  struct Seat {
    std::optional<fed::ConnectionId> link;
    std::optional<fed::Participant> participant;
    json::object change_in;
    json::object change_out;
  };

  static std::string name_of(std::size_t member) { return std::to_string(member); }

  static void change(json::object& object, const json::object& changes) {
    for (const auto& item : changes) {
      json::value& old = object[item.key()];
      if (old.is_object() && item.value().is_object() && !item.value().get_object().empty()) {
        change(old.get_object(), item.value().get_object());
      } else {
        old = item.value();
      }
    }
  }

  void connect(std::size_t member) {
    Seat& seat = seats_[member];
    seat.link = ++links_;
    if (member == 0) return hub_.connect(links_, {name_of(0), fed::Role::kResearcher});
    hub_.connect(links_, {name_of(member), fed::Role::kNode, false,
                          federation().identities[member - 1].fingerprint()});
    json::object held;
    if (seat.participant) held["0/e"] = "t";
    send(member, {{{"type", "hello"}, {"tasks", held}}});
  }

  void disconnect(std::size_t member) {
    if (const auto link = std::exchange(seats_[member].link, {})) hub_.disconnect(*link, "lost");
  }

  /// As the server does it. A round's model has the id 1.
  void send(std::size_t member, fed::Message message) {
    Seat& seat = seats_[member];
    if (!seat.link) return;
    change(message.head, std::exchange(seat.change_out, {}));
    try {
      if (member == 0) message.files[fed::kModelPart] = model_;
      if (!message.files.empty() && hub_.allowance(*seat.link, message) == 0) message.files.clear();
      hub_.receive(*seat.link, message);
    } catch (const FormatError&) {
      disconnect(member);
    }
    collect();
  }

  void collect() {
    for (fed::Effect& effect : hub_.take_effects()) {
      const auto* hang_up = std::get_if<fed::HangUp>(&effect);
      for (Seat& seat : seats_) {
        if (hang_up != nullptr && seat.link == hang_up->connection) seat.link.reset();
      }
      if (!std::holds_alternative<fed::Say>(effect)) effects_.push_back(std::move(effect));
    }
  }

  bool step() {
    if (effects_.empty()) return false;
    fed::Effect effect = std::move(effects_.front());
    effects_.pop_front();
    // The server catches nothing here, so any error would end the hub.
    surely([&] {
      if (auto* sent = std::get_if<fed::Send>(&effect)) deliver(*sent);
      if (const auto* check = std::get_if<fed::Check>(&effect)) {
        hub_.checked(check->round, check->node, fed::fault_in(check->update, check->model));
      }
      if (const auto* work = std::get_if<fed::Reduce>(&effect)) reduce(*work);
    });
    collect();
    return true;
  }

  void reduce(const fed::Reduce& work) {
    const fed::Spool& spool = federation().spool;
    fed::Files parts;
    std::string failure;
    try {
      parts = work.opening ? aggregate_masked(work.aggregation, *work.opening, spool)
                           : aggregate(work.aggregation, spool);
    } catch (const Error& error) {
      failure = error.what();
    }
    hub_.reduced(work.round, parts, failure);
  }

  void deliver(fed::Send& sent) {
    const auto member = static_cast<std::size_t>(
        std::ranges::find(seats_, std::optional(sent.to), &Seat::link) - seats_.begin());
    if (member == seats_.size()) return;
    Seat& seat = seats_[member];
    fed::Message& message = sent.message;
    const std::string type = message.type();
    parse_object(to_text(message.head));  // Or its receiver would hang up.
    change(message.head, std::exchange(seat.change_in, {}));
    if (type == "outcome" && !message.head.contains("error")) {
      succeeded_ = true;
      const json::value& replies = message.head["replies"];
      if (replies.is_object()) fed::pool_replies(replies.get_object());
    } else if (type == "question") {
      message.head["type"] = "answer";
      message.head["answer"] = json::object{{"data", json::array{1}}};
      send(member, message);
    } else if (type == "task") {
      if (!seat.participant || !message.files.empty()) {  // Or it holds that task already.
        seat.participant.emplace(federation().identities[member - 1],
                                 fed::Participant::Conditions{"task", 2},
                                 fed::Summand{federation().update, model_, member, kNodes});
      }
      message.head["type"] = "result";
      message.head["reply"] = json::object{{"samples", member}, {"loss", 0.5}};
      send(member, {message.head, {{"update", federation().update}}});
    } else if (type == "secure" && seat.participant) {
      send(member, seat.participant->answer(message, federation().spool));
    }
  }

  fed::Blob model_ = fed::existing_file(federation().model->path, 1);
  fed::Dispatcher hub_;
  std::array<Seat, kNodes + 1> seats_;
  std::deque<fed::Effect> effects_;
  fed::ConnectionId links_ = 0;
  fed::Millis now_{0};
  bool succeeded_ = false;
};

void hub(std::string_view input) {
  HubScript script;
  for (const std::string& part : parts_of(input)) script.obey(part);
  if (!script.finish()) throw Error("no round has succeeded");
}

std::string round_with(std::string_view method, std::string_view more = "") {
  return fmt::format(
      R"(m0{{"type": "round", "experiment": "e", "ticket": "t", "work": {{}}, "trains": true, )"
      R"("nodes": {{"1": {{}}, "2": {{}}, "3": {{}}, "4": {{}}}}, "least": 2, "deadline_s": 5, )"
      R"("patience_s": 1, "parts": {{"model": 1}}, "method": {}{}}})",
      method, more);
}

Inputs hub_seeds() {
  const std::string progress =
      R"(m1{"type": "progress", "experiment": "0/e", "ticket": "t", "reply": {}})";
  const std::string held_out = R"(o2{"reply": {"after": {"samples": 2, "metrics": {"a": 1}}}})";
  return {joined({round_with(kMean), progress, held_out, "s2", "d3", "c3", "d4", "s9", "t0"}),
          joined({round_with(kSteppedMedian), R"(o1{"reply": {"error": "no"}})", "e2"}),
          joined({round_with("null"), "s9", "d0", "c0", round_with("null"), "s9", "s9",
                  R"(m0{"type": "cancel", "experiment": "e", "ticket": "t"})"}),
          joined({R"(m0{"type": "question", "ticket": "q", "nodes": ["1"], "question": {}})"})};
}

/// A node is lost in each phase, or connects again.
Inputs secure_seeds() {
  Inputs seeds;
  for (Inputs script{round_with(kMean, R"(, "least_summed": 3)")}; script.size() <= 6;) {
    script.emplace_back("s4");
    seeds.push_back(joined(script) + joined({"d4", "s9", "t0"}));
    // Each change is taken back by the next, until a mutation removes that.
    seeds.push_back(
        joined(script) +
        joined({R"(i1{"content": {"2": "YQ==", "counted": ["1", "2"]}})", "i1{}",
                R"(o2{"content": {"seeds": {"1": "YQ=="}, "min_group": 4}})", "o2{}", "d3", "c3"}));
  }
  return seeds;
}

/// The owner's policy, the hub's task with its settings, and the reply of the plan's process.
void clearance(std::string_view input) {
  const Inputs parts = parts_of(input);
  if (parts.size() != 4) throw UsageError("it needs four objects");
  const fed::Policy policy = fed::Policy::from(parse_object(parts[0]));
  surely([&] { return fed::Policy::from(policy.described()); });
  json::object task = parse_object(parts[1]);
  fed::section(task, "work")["settings"] = parts[2];
  const json::object reply = parse_object(parts[3]);
  const ScratchDirectory folder;
  const fed::PrivacyLedger ledger(folder.path());
  const fed::Clearance clearance(policy, ledger, "data", task);
  const fed::Blob update = task["trains"] == true ? federation().update : nullptr;
  if (update) clearance.admit(object_of(member(reply, "outline")));
  const auto cleared = clearance.clear(reply, update, federation().model, federation().spool);
  require(!cleared.update || !policy.require_secagg, "an update leaves without masks");
  require(!cleared.reply.contains("loss") || !policy.require_dp, "a loss leaves without privacy");
  surely([&] { return ledger.account("data"); });
}

Inputs clearance_seeds() {
  const auto seed = [](const std::string& policy, const std::string& task, const std::string& dp) {
    return joined(
        {policy, R"({"work": {"parameters": ["w"]}, )" + task + "}",
         R"({"training": {"statistics": true, "evaluate_before": false, "evaluate_after": false, )"
         R"("dp_args": )" +
             dp + "}}",
         R"({"samples": 9, "loss": 1, "warnings": [], "after": {"samples": 9}, )"
         R"("outline": {"samples": 9, "sigma": 2, "batches": 1, "steps": 2}})"});
  };
  return {seed(to_text(fed::Policy{.peers = {std::string(64, 'a')}}.described()),
               R"("trains": false)", "null"),
          seed(R"({"budget": 50, "require_dp": true})", R"("trains": true)",
               R"({"type": "local", "sigma": 2, "clip": 1})"),
          seed(R"({"require_secagg": true})", R"("trains": true, "secure_nodes": 3)",
               R"({"type": "central", "sigma": 2, "clip": 1})")};
}

/// A digit that chooses a record, and its text.
void records(std::string_view input) {
  static const ScratchDirectory kHome;
  if (input.empty()) return;
  const std::filesystem::path& home = kHome.path();
  const auto store = [&](const char* name) { put_file(home / name, input.substr(1)); };
  const fed::Registry registry(home);
  if (input[0] == '0') {
    store("hub/members.json");
    std::ignore = registry.list();
    std::ignore = registry.admit("key", "");
    std::ignore = registry.admit("new", "secret");
    registry.revoke("a");
  } else if (input[0] == '1') {
    store("hub/address.json");
    std::ignore = registry.address();
  } else if (input[0] == '2') {
    store("privacy.json");
    const double epsilon = fed::PrivacyLedger(home).account("data").spent.epsilon(1e-5);
    require(epsilon >= 0, "privacy that was spent is no number");
  } else {
    store("rounds/000001.json");
    put_file(home / "rounds/model", "abc");
    fed::parts_after(home, 1);
  }
}

Inputs record_seeds() {
  const auto record = [](int digit, std::string_view format, const std::string& content) {
    return fmt::format(R"({}{{"format": "ripstop-{}", "version": 1, "content": {}}})", digit,
                       format, content);
  };
  return {record(0, "hub-members",
                 R"({"members": {"key": {"name": "a", "role": "node", "state": "member", )"
                 R"("local": false}}, "invitations": {")" +
                     sha256(bytes_of("secret")) +
                     R"(": {"name": "b", "role": "node", "state": "invited", "expires": 1e11}}})"),
          record(1, "hub-address", R"({"address": "[::1]:7000"})"),
          record(2, "node-privacy",
                 R"({"data": {"exposed": false, "divergences": )" +
                     to_text(json::array(fed::Divergences::kOrders, 1)) + "}}"),
          record(3, "round", R"({"parts": {"model": {"file": "model", "id": 1, "bytes": 3}}})")};
}

/// The first byte has the options.
void table(std::string_view input) {
  if (input.empty()) return;
  const auto bits = static_cast<unsigned char>(input[0]);
  fed::TableOptions options;
  if ((bits & 1) != 0) options.delimiter = ';';
  if ((bits & 2) != 0) options.decimal = ',';
  if ((bits & 4) != 0) options.header_row = (bits >> 3) & 3;
  const fed::Table table(input.substr(1), options);
  surely([&] { return table.describe(); });
  for (std::size_t column = 0; column < table.names().size(); ++column) {
    require(table.texts(column).size() == table.rows(), "a column lacks rows");
    for (const double number : table.numbers(column)) {
      require(std::isfinite(number), "a number is not finite");
    }
  }
}

void mnist(std::string_view input) {
  Inputs files = parts_of(input);
  files.resize(2);
  const auto shape = fed::mnist_shape(files.front(), files.back());
  if (!shape) throw FormatError("it is not MNIST");
  const auto [count, height, width] = *shape;
  require(files.front().size() == 16 + (std::size_t{count} * height * width) &&
              files.back().size() == 8 + std::size_t{count},
          "a shape is not that of the data");
}

Inputs mnist_seeds() {
  using namespace std::string_literals;
  return {
      joined({"\0\0\x08\x03\0\0\0\x02\0\0\0\x01\0\0\0\x03pixels"s, "\0\0\x08\x01\0\0\0\x02no"s})};
}

}  // namespace

std::vector<Target> federated_targets() {
  return {
      {"invitation", invitation, invitation_seeds},
      {"link", link,
       these({joined({R"(t{"type": "hello"})",
                      R"(t{"files": {"a": {"id": 1, "bytes": 3}, "b": {"id": 2, "bytes": 1}}})",
                      "bab", "bc", "bd", R"(t{"files": {"a": {"id": 1, "bytes": 101}}})", "b1"})})},
      {"update", update, update_seeds},
      {"hub", hub, hub_seeds},
      {"secure_round", hub, secure_seeds},
      {"clearance", clearance, clearance_seeds},
      {"records", records, record_seeds},
      {"mnist", mnist, mnist_seeds},
      {"table", table,
       these({"0Title\n\na,b,\n\"1,234.5\",true,\n-2e3,=\"07\",\nTotal,9,\n",
              "0sep=;\r\nx;y\r\n1,5;2\u00a0000\r\n\u22123;4\r\n", "/a;b\n1;2\n"})},
  };
}

}  // namespace ripstop::fuzz
