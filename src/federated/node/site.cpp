#include "federated/node/site.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "base/file_system.h"
#include "base/hash.h"
#include "base/text.h"
#include "cluster/event_log.h"
#include "report/events.h"
#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

/// A shorter beginning could be met on purpose by a second plan.
constexpr std::size_t kLeastHashDigits = 16;

json::array values_of(const json::object& entries) {
  json::array values;
  for (const auto& item : entries) values.push_back(item.value());
  return values;
}

json::object& plan_at(json::object& plans, const std::string& typed) {
  const std::string beginning = lower_case(trimmed(typed));
  const auto matches = [&](const auto& item) { return item.key().starts_with(beginning); };
  if (beginning.size() < kLeastHashDigits || std::ranges::count_if(plans, matches) != 1) {
    throw UsageError(fmt::format(
        "\"{}\" is not the hash of one plan. Give at least {} digits from `ripstop node plans`.",
        typed, kLeastHashDigits));
  }
  return section(plans, std::ranges::find_if(plans, matches)->key());
}

}  // namespace

Site::Site(const std::filesystem::path& folder)
    : folder_(folder),
      data_(folder / "data.json", "node-data"),
      plans_(folder / "plans.json", "node-plans"),
      policy_(folder / "policy.json", "node-policy") {}

json::object Site::add_data(json::object entry) const {
  const std::string name = string_of(member(entry, "name"));
  if (array_of(member(entry, "tags")).empty()) {
    throw UsageError("a data set needs a tag, by which researchers find it.");
  }
  const std::string id = fmt::format("dataset_{:014x}", random_id());
  entry["id"] = id;
  data_.change([&](json::object& content) {
    for (const auto& other : content) {
      if (member(other.value(), "name") != entry["name"]) continue;
      throw UsageError(fmt::format(
          "the node already has a data set called {}. Remove that, or choose another name.", name));
    }
    content[id] = entry;
    audit("add", {{"data", name}, {"data_id", id}, {"tags", entry["tags"]}});
  });
  return entry;
}

void Site::remove_data(const std::string& name) const {
  data_.change([&](json::object& content) {
    const auto* found = std::ranges::find_if(content, [&](const auto& item) {
      return item.key() == name || text_at(object_of(item.value()), "name") == name;
    });
    if (found == content.end()) {
      throw UsageError(
          fmt::format("the node has no data set called {}. See `ripstop node list`.", name));
    }
    audit("remove", {{"data", member(found->value(), "name")}, {"data_id", found->key()}});
    content.stable_erase(found);
  });
}

json::array Site::data() const {
  return values_of(data_.read());
}

json::array Site::search(const json::array& tags) const {
  json::array found;
  const bool tells_shapes = policy().statistics;
  for (const json::value& entry : data()) {
    const json::array& own = array_of(member(entry, "tags"));
    const auto has = [&](const json::value& tag) { return std::ranges::count(own, tag) > 0; };
    if (!std::ranges::all_of(tags, has)) continue;
    json::object& shown = found.emplace_back(json::object{}).get_object();
    for (const std::string_view key : {"id", "name", "kind", "tags", "description", "shape"}) {
      shown[key] = member(entry, key);
    }
    if (!tells_shapes) shown["shape"].emplace_array();
  }
  return found;
}

json::object Site::submit_plan(std::string_view source, const std::string& sender,
                               const std::string& description) const {
  if (source.size() > kMostPlanBytes) {
    throw UsageError(
        fmt::format("the plan has {} bytes, and the limit is {}", source.size(), kMostPlanBytes));
  }
  const std::string hash = sha256(bytes_of(source));
  json::object entry;
  plans_.change([&](json::object& plans) {
    if (!plans.contains(hash)) {
      const auto pending = std::ranges::count_if(plans, [&](const auto& item) {
        const json::object& plan = object_of(item.value());
        return text_at(plan, "state") == "pending" && text_at(plan, "sender") == sender;
      });
      if (std::cmp_greater_equal(pending, kMostPendingPlans)) {
        throw UsageError(fmt::format("{} plans of {} await a decision already", pending, sender));
      }
      make_directories(folder_ / "plans");
      FileSystem().write_atomically(plan_path(hash), bytes_of(source));
      plans[hash] = json::object{{"hash", hash},
                                 {"state", "pending"},
                                 {"viewed", false},
                                 {"sender", sender},
                                 {"description", description.substr(0, 1000)},
                                 {"time", time_now()}};
    }
    entry = section(plans, hash);
  });
  return entry;
}

json::array Site::plans() const {
  return values_of(plans_.read());
}

std::string Site::state_of(std::string_view source) const {
  const json::object plans = plans_.read();
  const json::value* entry = plans.if_contains(sha256(bytes_of(source)));
  return entry == nullptr ? "unknown" : string_of(member(*entry, "state"));
}

std::string Site::view_plan(const std::string& hash) const {
  std::string source;
  plans_.change([&](json::object& plans) {
    json::object& plan = plan_at(plans, hash);
    const std::filesystem::path path = plan_path(text_at(plan, "hash"));
    source = read_file(path);
    if (sha256(bytes_of(source)) != text_at(plan, "hash")) {
      throw StorageError(fmt::format("{} has been changed, and is not that plan.", path.string()));
    }
    plan["viewed"] = true;
  });
  return source;
}

void Site::decide(const std::string& hash, bool approved) const {
  plans_.change([&](json::object& plans) {
    json::object& plan = plan_at(plans, hash);
    if (approved && plan["viewed"] != true) {
      throw UsageError(fmt::format(
          "that plan has not been viewed. It can do all that this user can, so read it first: "
          "ripstop node view {}",
          hash));
    }
    plan["state"] = approved ? "approved" : "rejected";
    audit(approved ? "approve" : "reject", {{"plan", plan["hash"]}});
  });
}

Policy Site::policy() const {
  try {
    return Policy::from(policy_.read());
  } catch (const StorageError&) {
    throw;
  } catch (const Error& error) {
    throw StorageError(
        fmt::format("{} is damaged: {}", (folder_ / "policy.json").string(), error.what()));
  }
}

void Site::change_policy(const json::object& changes) const {
  policy_.change([&](json::object& rules) {
    for (const auto& item : changes) rules[item.key()] = item.value();
    rules = Policy::from(rules).described();
    audit("policy", {{"message", to_text(changes)}});
  });
}

std::string Site::account_of(const json::value& entry) {
  const std::filesystem::path path = string_of(member(entry, "path"));
  std::error_code error;
  const std::filesystem::path real = std::filesystem::weakly_canonical(path, error);
  return error ? path : real;
}

json::array Site::spending() const {
  json::array all;
  const double delta = policy().delta;
  for (const json::value& entry : data()) {
    const PrivacyLedger::Account account = ledger().account(account_of(entry));
    all.emplace_back(json::object{{"name", member(entry, "name")},
                                  {"epsilon", account.spent.epsilon(delta)},
                                  {"exposed", account.exposed}});
  }
  return all;
}

void Site::audit(std::string_view event, const json::object& fields) const {
  const std::filesystem::path path = folder_ / "audit.jsonl";
  const Fd file = open_file(path, O_RDWR | O_CREAT | O_APPEND);
  json::object versioned{{"version", 1}};
  versioned.insert(fields.begin(), fields.end());
  std::string line = event_line(time_now(), event, versioned) + "\n";
  char last = '\n';  // A full disk may have cut the last line off.
  if (const off_t end = ::lseek(file.get(), 0, SEEK_END);
      end > 0 && ::pread(file.get(), &last, 1, end - 1) == 1 && last != '\n') {
    line.insert(0, "\n");
  }
  if (write_fully(file, bytes_of(line)) < line.size() || ::fdatasync(file.get()) < 0) {
    throw StorageError(fmt::format("cannot write {}: {}", path.string(), errno_text()));
  }
}

std::filesystem::path Site::plan_path(std::string_view hash) const {
  return folder_ / "plans" / fmt::format("{}.py", hash);
}

}  // namespace ripstop::federated
