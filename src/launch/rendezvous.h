#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launch/messages.h"

namespace ripstop::launch {

/// Seats the ranks that have arrived as one generation, and passes on what they post. No I/O.
///
/// Ranks that say how many they are get their seats when all have come. Those of an elastic job
/// wait for `seat`.
class Rendezvous {
 public:
  explicit Rendezvous(Sender send) : send_(std::move(send)) {}

  /// Ignores what is not meant for it.
  void receive(LinkId link, const ToServer& message);
  void hang_up(LinkId link);
  void tick(Millis elapsed);

  /// `ids` and `places` are by rank, and all of them wait.
  void seat(const std::vector<WorkerId>& ids, const std::vector<Place>& places);
  /// Ends the wait of `id` with this answer.
  void answer(WorkerId id, const ToClient& message);
  void tell_seated(const ToClient& message) const;
  /// Forgets one whose process has ended, or is as good as ended.
  void remove(WorkerId id);
  /// Refuses all who wait, and all who come.
  void close(const std::string& reason);

  [[nodiscard]] std::optional<WorkerId> id_at(LinkId link) const;
  [[nodiscard]] bool waits(WorkerId id) const;
  [[nodiscard]] Millis silence_of(WorkerId id) const;

 private:
  struct Guest {
    LinkId link = 0;
    std::optional<Arrive> request;  ///< While it waits.
    Millis waited{0};
    std::optional<std::uint32_t> rank;  ///< While it is seated.
    Millis silence{0};
  };

  void arrive(LinkId link, const Arrive& request);
  void unseat(Guest& guest);
  [[nodiscard]] std::string absentees(const Arrive& request) const;

  Sender send_;
  std::map<WorkerId, Guest> guests_;
  std::map<LinkId, WorkerId> ids_;
  bool broken_ = false;
  std::string closed_;
};

}  // namespace ripstop::launch
