#include <nanobind/stl/chrono.h>
#include <nanobind/stl/map.h>

#include "bindings.h"
#include "launch/foreign.h"
#include "launch/guest.h"
#include "launch/host_list.h"
#include "launch/launcher.h"
#include "launch/venue.h"

namespace ripstop::python {
namespace {

using namespace launch;

void bind_rendezvous(nb::module_& module) {
  nb::class_<Venue>(module, "Venue")
      .def(nb::init<const std::string&, const std::string&>())
      .def_prop_ro("port", &Venue::port);
  nb::class_<Guest>(module, "Guest")
      .def("__init__",
           [](Guest* self, const std::string& endpoint, const std::string& token) {
             new (self) Guest(endpoint, token, raise_signals);
           })
      .def(
          "meet",
          [](Guest& self, WorkerId id, std::uint32_t size, const std::string& host,
             Millis timeout) {
            const auto [place, ip] = self.meet({id, size, host, timeout});
            return std::tuple(place.rank, place.size, place.local_rank, place.local_size,
                              place.cross_rank, place.cross_size, ip);
          },
          WithoutGil())
      .def("set", [](Guest& self, const std::string& key,
                     const nb::bytes& value) { self.set(key, std::string(from_bytes(value))); })
      .def("get",
           [](Guest& self, const std::string& key, Millis timeout) {
             const std::string value = [&] {
               const nb::gil_scoped_release unlocked;
               return self.get(key, timeout);
             }();
             return to_bytes(value);
           })
      .def("report_synced", &Guest::report_synced)
      .def("roster_changed", &Guest::roster_changed)
      .def("alarm", &Guest::alarm);
}

void bind_foreign(nb::module_& module) {
  nb::class_<ForeignRank>(module, "ForeignRank")
      .def_ro("rank", &ForeignRank::rank)
      .def_ro("size", &ForeignRank::size)
      .def_ro("host", &ForeignRank::host)
      .def_ro("one_host", &ForeignRank::one_host)
      .def_prop_ro("job", [](const ForeignRank& self) {
        return self.job ? std::optional(to_bytes(*self.job)) : std::nullopt;
      });
  module.def("started_by_srun", [] { return started_by_srun(Surroundings::of_this_process()); });
  module.def("find_foreign_rank",
             [] { return find_foreign_rank(Surroundings::of_this_process()); });
}

void bind_settings(nb::module_& module) {
  nb::class_<Policy>(module, "Policy")
      .def_rw("start_timeout", &Policy::start_timeout)
      .def_rw("shutdown_grace", &Policy::shutdown_grace)
      .def_rw("evict_after", &Policy::evict_after)
      .def_rw("verbose", &Policy::verbose)
      .def_rw("min_hosts", &Policy::min_hosts)
      .def_rw("max_hosts", &Policy::max_hosts)
      .def_rw("max_restarts", &Policy::max_restarts)
      .def_rw("elastic", &Policy::elastic)
      .def_rw("discovers", &Policy::discovers)
      .def_rw("first_workers", &Policy::first_workers)
      .def_rw("min_workers", &Policy::min_workers)
      .def_rw("max_workers", &Policy::max_workers)
      .def_rw("elastic_timeout", &Policy::elastic_timeout)
      .def_rw("reset_limit", &Policy::reset_limit, nb::arg().none());
  nb::class_<CrewSettings>(module, "CrewSettings")
      .def("set_command",  // As paths, which need not be UTF-8.
           [](CrewSettings& self, const std::vector<std::filesystem::path>& command) {
             self.command = {command.begin(), command.end()};
           })
      .def_rw("tags", &CrewSettings::tags)
      .def_rw("timestamps", &CrewSettings::timestamps)
      .def_rw("logs", &CrewSettings::logs);
  nb::class_<NodeSettings>(module, "NodeSettings")
      .def(nb::init<>())
      .def_rw("crew", &NodeSettings::crew)
      .def_rw("name", &NodeSettings::name)
      .def_rw("slots", &NodeSettings::slots)
      .def_rw("index", &NodeSettings::index, nb::arg().none())
      .def_rw("master_port", &NodeSettings::master_port)
      .def_rw("master_address", &NodeSettings::master_address)
      .def_rw("relays", &NodeSettings::relays);
  nb::class_<LaunchSettings>(module, "LaunchSettings")
      .def(nb::init<>())
      .def_rw("policy", &LaunchSettings::policy)
      .def_rw("listen", &LaunchSettings::listen)
      .def_rw("join", &LaunchSettings::join)
      .def_rw("token", &LaunchSettings::token)
      .def_rw("node", &LaunchSettings::node, nb::arg().none());
}

/// `fleet` returns the slots, or why the job must fail.
int run_launcher(const LaunchSettings& settings, const std::optional<nb::callable>& fleet) {
  const Fleet muster = [&](std::uint16_t port) {
    const nb::gil_scoped_acquire lock;
    const nb::object answer = (*fleet)(port);
    if (nb::isinstance<nb::str>(answer)) throw Error(nb::cast<std::string>(answer));
    return nb::cast<Slots>(answer);
  };
  const nb::gil_scoped_release unlocked;
  return run_launcher(settings, fleet ? muster : Fleet());
}

}  // namespace

void bind_launch(nb::module_& module) {
  bind_rendezvous(module);
  bind_foreign(module);
  bind_settings(module);
  module.attr("MAX_SLOTS") = kMostSlots;
  module.def("parse_hosts", &parse_hosts);
  module.def("run_launcher", &run_launcher, nb::arg(), nb::arg().none());
  module.def("keep_for_ever", [](nb::handle value) { value.inc_ref(); });
  module.def("interface_ip", &interface_ip);
}

}  // namespace ripstop::python
