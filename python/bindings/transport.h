#pragma once

#include <optional>

#include "bindings.h"
#include "ripstop/transport.h"

namespace ripstop::python {

// In both, the Python method that is given a party returns None, or the reason why it has failed.

/// Calls a Python object's `all_to_all`.
class PythonTransport : public Transport {
 public:
  explicit PythonTransport(nb::object object) : object_(std::move(object)) {}
  ~PythonTransport() override;

  void all_to_all(Party& party, std::span<const Parcel> outgoing, std::span<const Parcel> incoming,
                  std::shared_ptr<const void> memory) override;

 private:
  nb::object object_;
};

/// Calls a Python object's `clear` and `exchange`. Whoever sets it keeps it alive.
class PythonSums : public DeviceSums {
 public:
  void clear() override;
  void exchange(Party& party) override;

  nb::handle object;
};

}  // namespace ripstop::python
