#pragma once

#include <optional>

#include "bindings.h"
#include "ripstop/transport.h"

namespace ripstop::python {

// In both, the Python method that is given a party returns None, or the reason why it has failed.

/// Calls a Python object's methods of the same names.
class PythonTransport : public Transport {
 public:
  explicit PythonTransport(nb::object object) : object_(std::move(object)) {}
  ~PythonTransport() override;

  void all_to_all(Party& party, std::span<const Parcel> outgoing, std::span<const Parcel> incoming,
                  std::shared_ptr<const void> memory) override;
  void connect(Party& party) override;
  void send(Party& party, const Parcel& parcel, std::shared_ptr<const void> memory) override;
  void receive(Party& party, const Parcel& parcel, std::shared_ptr<const void> memory) override;

 private:
  void move(const char* method, Party& party, const Parcel& parcel,
            std::shared_ptr<const void> memory);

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
