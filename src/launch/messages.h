// What the processes of `ripstop launch` say to each other.
//
// One launcher supervises, and serves the rendezvous. A node starts one host's ranks. Nodes and
// ranks each have a link to the supervisor. No message holds a command or a variable's name.
// A change to anything here needs a new kProtocolVersion.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <variant>

#include "collective/buffer.h"
#include "coordinator/settings.h"
#include "launch/place.h"

namespace ripstop::launch {

using LinkId = std::uint64_t;

/// How often every launcher looks at its clocks.
inline constexpr Millis kTick{100};
inline constexpr Millis kBeatPeriod{250};

struct Beat {};

// From a rank.

/// Asks for a seat in the next generation.
struct Arrive {
  WorkerId id = 0;         ///< Its rank; in an elastic job, its number on the roster.
  std::uint32_t size = 0;  ///< 0 in an elastic job.
  std::string host;        ///< Equal for the ranks of one host.
  Millis timeout{0};
};
/// An entry of the generation's store. It is passed on to all of its ranks.
struct Post {
  std::string key;
  std::string value;
};
/// An elastic worker has received the state.
struct Synced {};

// To a rank.

struct Seated {
  Place place;
  /// How other machines reach the supervisor's, if any does. The server fills this in.
  std::string outward_ip;
};
/// The answer to an Arrive that cannot be seated.
struct Refused {
  std::string reason;
};
/// The answer to an elastic worker that is no longer wanted.
struct Unwanted {};
/// A rank has left the generation, so what it has not posted will never come.
struct Broken {
  std::string reason;
};
/// A rank is lost in a way that its peers cannot see for themselves.
struct Alarm {
  std::string reason;
};
/// The roster has changed. Arrive again when it suits.
struct Changed {};

// From a node.

struct Enlist {
  std::string name;
  std::uint32_t slots = 0;
  std::optional<std::uint32_t> index;  ///< Among the hosts. By default, the order of arrival.
  std::string ip;
  std::uint16_t master_port = 0;  ///< For torch's store, should rank 0 be here.
  bool wants_notices = false;
};
/// A rank has an exception that nothing has caught, and is about to exit.
struct Raised {
  WorkerId worker = 0;
  std::string traceback;
};
struct Exited {
  WorkerId worker = 0;
  int signal = 0;
  int status = 0;
  std::string problem;  ///< Why it could not be started, if so.
};
struct Output {
  std::string lines;
  bool is_error_stream = false;
};

// To a node.

struct Start {
  WorkerId worker = 0;
  Place place;
  bool elastic = false;
  std::string master_ip;  ///< The server replaces loopback if other machines take part.
  std::uint16_t master_port = 0;
  std::uint32_t restarts = 0;
  std::uint32_t max_restarts = 0;
};
struct Signal {
  WorkerId worker = 0;
  int number = 0;
};
/// The worker's output has another tag from now on.
struct Rerank {
  WorkerId worker = 0;
  std::uint32_t rank = 0;
};
struct Notice {
  std::string text;
};
struct End {
  int status = 0;
};

using ToServer = std::variant<Beat, Arrive, Post, Synced, Enlist, Raised, Exited, Output>;
using ToClient = std::variant<Post, Seated, Refused, Unwanted, Broken, Alarm, Changed, Start,
                              Signal, Rerank, Notice, End>;
using Sender = std::function<void(LinkId, const ToClient&)>;

}  // namespace ripstop::launch
