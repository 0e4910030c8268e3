// Running and keeping a hub or a node.
#include <nanobind/stl/array.h>
#include <nanobind/stl/chrono.h>

#include "federated/hub/server.h"
#include "federated/node/gpu_policy.h"
#include "federated/node/mnist.h"
#include "federated/node/service.h"
#include "federated/node/site.h"
#include "federated/node/table.h"
#include "federated/privacy/noise.h"
#include "federated/profile.h"
#include "federated/registry.h"
#include "federated/secure/group.h"
#include "json_caster.h"
#include "net/channel.h"
#include "worker/socket_link.h"

namespace ripstop::python {
namespace {

using Path = std::filesystem::path;

/// For a loop that runs without the interpreter's lock.
std::function<void(std::string_view)> telling(const nb::callable& listener) {
  return [&listener](std::string_view text) {
    const nb::gil_scoped_acquire lock;
    listener(to_str(text));
  };
}

void bind_hub(nb::module_& module) {
  using federated::Registry;
  module.def(
      "run_hub",
      [](const Path& home, const std::optional<std::string>& listen, const nb::callable& say,
         const nb::callable& ready) {
        const nb::gil_scoped_release unlocked;
        federated::run_hub({home, listen, telling(say)},
                           [&](const Address& address) { telling(ready)(address.text()); });
      },
      nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
  module.def("check_name", &federated::check_name);
  module.def("stop_hub", &federated::stop_hub, WithoutGil());
  nb::class_<Registry>(module, "Registry")
      .def(nb::init<const Path&>())
      .def_prop_ro("folder", &Registry::folder)
      .def("hub_pid", &Registry::hub_pid)
      .def(
          "invite",
          [](const Registry& registry, const std::string& role, const std::string& name,
             const std::optional<std::string>& address, std::chrono::duration<double> validity) {
            const auto invitation =
                registry.invite(federated::role_named(role), name, address, validity);
            return std::pair(invitation.text(), invitation.address);
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("revoke", &Registry::revoke)
      .def("list", &Registry::list);
  module.def(
      "join",
      [](const Path& home, const std::string& role, const std::string& name,
         const std::string& text) {
        const auto invitation = federated::Invitation::parse(text);
        federated::Profile(home, federated::role_named(role), name).join(invitation);
        return std::pair(invitation.name, invitation.address);
      },
      WithoutGil());
}

void bind_node(nb::module_& module) {
  using federated::Site;
  module.def("run_node",
             [](const Path& home, const std::string& name, const std::vector<Path>& command,
                bool always_ask, const nb::callable& say, const nb::callable& output,
                const nb::callable& online) {
               const nb::gil_scoped_release unlocked;
               federated::run_node({home,
                                    name,
                                    {command.begin(), command.end()},
                                    always_ask,
                                    telling(say),
                                    telling(output),
                                    [&] {
                                      const nb::gil_scoped_acquire lock;
                                      online();
                                    }});
             });
  module.def("node_folder", [](const Path& home, const std::string& name) {
    return federated::Profile(home, federated::Role::kNode, name).folder();
  });
  nb::class_<Site>(module, "Site")
      .def(nb::init<const Path&>())
      .def("add_data", &Site::add_data)
      .def("remove_data", &Site::remove_data)
      .def("data", &Site::data)
      .def("submit_plan", &Site::submit_plan)
      .def("plans", &Site::plans)
      .def("view_plan", &Site::view_plan)
      .def("decide", &Site::decide)
      .def("policy", [](const Site& site) { return site.policy().described(); })
      .def("change_policy", &Site::change_policy)
      .def("spending", &Site::spending);
  module.def("node_key", [](const Path& home, const std::string& name) {
    return federated::Profile(home, federated::Role::kNode, name).identity().fingerprint();
  });
  module.def(
      "choose_device",
      [](bool offered, bool forced, std::optional<std::uint32_t> number, bool wanted,
         std::uint32_t present) {
        const auto choice = federated::choose_device({offered, forced, number}, wanted, present);
        return std::pair(choice.device, choice.warnings);
      },
      nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
  nb::class_<Channel>(module, "NodeChannel")
      .def("__init__", [](Channel* channel) { new (channel) Channel(Fd(kLinkFd)); })
      .def("send",
           [](Channel& channel, const json::object& frame) { channel.send(to_text(frame)); })
      .def("receive", [](Channel& channel) -> std::optional<json::object> {
        const std::optional<std::string> frame = channel.receive();
        if (!frame) return std::nullopt;
        return parse_loose_object(*frame);
      });
}

void bind_privacy(nb::module_& module) {
  module.attr("MAX_SECURE_NODES") = federated::kMostSecureNodes;
  module.def("draw_batch", &federated::draw_batch);
  module.def(
      "add_noise",
      [](std::uintptr_t address, std::size_t count, double deviation) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        federated::add_noise({reinterpret_cast<double*>(address), count}, deviation);
      },
      WithoutGil());
}

void bind_data_files(nb::module_& module) {
  using federated::Table;
  module.def("mnist_shape", [](const nb::bytes& images, const nb::bytes& labels) {
    return federated::mnist_shape(from_bytes(images), from_bytes(labels));
  });
  nb::class_<Table>(module, "Table")
      .def(
          "__init__",
          [](Table* table, std::string_view text, std::optional<char> delimiter,
             std::optional<char> decimal, std::optional<std::size_t> header_row) {
            new (table) Table(text, {delimiter, decimal, header_row});
          },
          nb::arg("text"), nb::arg("delimiter") = nb::none(), nb::arg("decimal") = nb::none(),
          nb::arg("header_row") = nb::none())
      .def_prop_ro("rows", &Table::rows)
      .def_prop_ro("names", &Table::names)
      .def("describe", &Table::describe)
      .def("numbers", &Table::numbers)
      .def("is_whole", &Table::is_whole)
      .def("texts", &Table::texts);
}

}  // namespace

void bind_sites(nb::module_& module) {
  bind_hub(module);
  bind_node(module);
  bind_privacy(module);
  bind_data_files(module);
}

}  // namespace ripstop::python
