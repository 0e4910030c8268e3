// How sums travel between hosts and between devices. The core plans each exchange, and the program
// supplies what moves the bytes. In Python that is torch.distributed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ripstop/state.h"

namespace ripstop {

/// The sum over the engines [begin, end), a whole subtree, and the rank that has it.
struct Holding {
  std::uint32_t begin = 0;
  std::uint32_t end = 0;
  std::uint32_t rank = 0;
};

/// The workers of one exchange, as one of them sees it. It is valid only during the call that is
/// given it, and only on that thread.
class Party {
 public:
  virtual ~Party() = default;

  /// The same for as long as the connections of earlier exchanges can be used again.
  [[nodiscard]] virtual std::uint64_t number() const = 0;
  [[nodiscard]] virtual std::uint32_t rank() const = 0;
  [[nodiscard]] virtual std::uint32_t size() const = 0;
  /// The IP address at which the others reach this host.
  [[nodiscard]] virtual const std::string& address() const = 0;
  /// In order, covering every engine once.
  [[nodiscard]] virtual std::span<const Holding> holdings() const = 0;

  /// Sends a note to all ranks through the coordinator, by which they can find each other.
  virtual void post(const Field& note) = 0;
  /// The notes that have come since the last call.
  virtual std::vector<Field> collect() = 0;

  /// A frozen peer never answers. So whoever waits must ask this every few milliseconds, and throw
  /// Error once it is true.
  virtual bool disbanded() = 0;
  /// Names the rank that an Error about to be thrown concerns.
  virtual void blame(std::uint32_t rank) = 0;
};

struct Parcel {
  std::uint32_t rank = 0;
  std::span<std::byte> bytes;
};

/// Moves bytes between hosts.
class Transport {
 public:
  virtual ~Transport() = default;

  /// Parcels between two ranks match in order and in size. Throws Error if it fails or the party is
  /// disbanded. It must then keep `memory` for as long as it may still touch a parcel.
  virtual void all_to_all(Party& party, std::span<const Parcel> outgoing,
                          std::span<const Parcel> incoming, std::shared_ptr<const void> memory) = 0;

  // Between the stages of a split model. These have a party of their own, which lasts beside that
  // of `all_to_all`. Parcels match and failures are reported as there.

  /// All ranks call it before the next two, at the start of each pass.
  virtual void connect(Party& party) = 0;
  /// Does not wait for the receiver, and keeps `memory` until the parcel is out.
  virtual void send(Party& party, const Parcel& parcel, std::shared_ptr<const void> memory) = 0;
  virtual void receive(Party& party, const Parcel& parcel, std::shared_ptr<const void> memory) = 0;
};

/// Sums of gradients that the program keeps itself, as on a GPU. It adds each engine that it
/// computes, and its contributions to the Job have no gradients.
class DeviceSums {
 public:
  virtual ~DeviceSums() = default;

  /// Forgets every engine: the pass begins, or begins again.
  virtual void clear() = 0;
  /// Obtains the total over all ranks. Throws Error like `Transport`, and must keep its own sums,
  /// since more engines and another exchange may follow. A worker that is alone gets no exchange.
  virtual void exchange(Party& party) = 0;
};

}  // namespace ripstop
