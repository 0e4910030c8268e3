#include "transport.h"

#include "net/address.h"
#include "ripstop/errors.h"

namespace ripstop::python {
namespace {

auto parcels_to_raw(std::span<const Parcel> parcels) {
  std::vector<std::tuple<std::uint32_t, std::uintptr_t, std::size_t>> raw;
  raw.reserve(parcels.size());
  for (const auto& [rank, bytes] : parcels) {
    raw.emplace_back(rank, reinterpret_cast<std::uintptr_t>(bytes.data()), bytes.size());
  }
  return raw;
}

void throw_unless_none(nb::handle failure) {
  if (!failure.is_none()) throw Error(nb::cast<std::string>(failure));
}

auto holdings(const Party& party) {
  std::vector<std::tuple<std::uint32_t, std::uint32_t, std::uint32_t>> raw;
  for (const auto& [begin, end, rank] : party.holdings()) raw.emplace_back(begin, end, rank);
  return raw;
}

auto collect(Party& party) {
  std::vector<std::pair<std::string, nb::bytes>> notes;
  for (const Field& note : party.collect()) {
    notes.emplace_back(note.name, to_bytes(note.value));
  }
  return notes;
}

}  // namespace

PythonTransport::~PythonTransport() {
  if (!nb::is_alive()) {
    object_.release();
    return;
  }
  const nb::gil_scoped_acquire lock;
  object_.reset();
}

void PythonTransport::all_to_all(Party& party, std::span<const Parcel> outgoing,
                                 std::span<const Parcel> incoming,
                                 std::shared_ptr<const void> memory) {
  const nb::gil_scoped_acquire lock;
  throw_unless_none(object_.attr("all_to_all")(&party, parcels_to_raw(outgoing),
                                               parcels_to_raw(incoming), Lease{std::move(memory)}));
}

void PythonTransport::connect(Party& party) {
  const nb::gil_scoped_acquire lock;
  throw_unless_none(object_.attr("connect")(&party));
}

void PythonTransport::send(Party& party, const Parcel& parcel, std::shared_ptr<const void> memory) {
  move("send", party, parcel, std::move(memory));
}

void PythonTransport::receive(Party& party, const Parcel& parcel,
                              std::shared_ptr<const void> memory) {
  move("receive", party, parcel, std::move(memory));
}

void PythonTransport::move(const char* method, Party& party, const Parcel& parcel,
                           std::shared_ptr<const void> memory) {
  const nb::gil_scoped_acquire lock;
  throw_unless_none(
      object_.attr(method)(&party, parcels_to_raw({&parcel, 1}).front(), Lease{std::move(memory)}));
}

void PythonSums::clear() {
  const nb::gil_scoped_acquire lock;
  object.attr("clear")();
}

void PythonSums::exchange(Party& party) {
  const nb::gil_scoped_acquire lock;
  throw_unless_none(object.attr("exchange")(&party));
}

void bind_transport(nb::module_& module) {
  const nb::class_<Lease> lease(module, "Lease");
  nb::class_<Party>(module, "Party")
      .def_prop_ro("number", &Party::number)
      .def_prop_ro("rank", &Party::rank)
      .def_prop_ro("size", &Party::size)
      .def_prop_ro("address", &Party::address)
      .def_prop_ro("holdings", &holdings)
      .def("post",
           [](Party& party, const std::string& name, const nb::bytes& value) {
             party.post({name, std::string(from_bytes(value))});
           })
      .def("collect", &collect)
      .def("disbanded", &Party::disbanded)
      .def("blame", &Party::blame);
  module.def("interface_of", &interface_of);
}

}  // namespace ripstop::python
