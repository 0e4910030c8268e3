// The researcher's side of federated learning.
#include <nanobind/stl/chrono.h>
#include <nanobind/stl/map.h>

#include "federated/aggregation.h"
#include "federated/draws.h"
#include "federated/journal.h"
#include "federated/rehearsal.h"
#include "federated/researcher.h"
#include "federated/tensor_file.h"
#include "federated/update_check.h"
#include "json_caster.h"

namespace ripstop::python {
namespace {

using federated::Blob;
using federated::Files;
using federated::Spool;

void bind_files(nb::module_& module) {
  nb::class_<federated::File>(module, "File").def_ro("path", &federated::File::path);
  nb::class_<Spool>(module, "Spool")
      .def(nb::init<const std::filesystem::path&>())
      .def("new_path", &Spool::new_path)
      .def_static("adopt", &Spool::adopt);
  module.def(
      "write_tensors",
      [](const std::filesystem::path& path, const RawSnapshot& snapshot) {
        federated::write_tensors(path, from_raw(snapshot));
      },
      WithoutGil());
  module.def("fault_in", &federated::fault_in, WithoutGil());
  module.def("aggregate", [](const json::object& method, const Files& parts,
                             const std::vector<std::tuple<std::string, Blob, double>>& updates,
                             const Spool& spool) {
    federated::Aggregation aggregation{federated::Method::from(method), parts};
    for (const auto& [node, file, weight] : updates)
      aggregation.updates.push_back({node, file, weight});
    const nb::gil_scoped_release unlocked;
    return federated::aggregate(aggregation, spool);
  });
}

void bind_journal(nb::module_& module) {
  using federated::Journal;
  module.def("read_record", [](const std::filesystem::path& path, std::string_view format) {
    return federated::Record(path, format).read();
  });
  module.def("write_record",
             [](const std::filesystem::path& path, std::string_view format,
                const json::object& content) { federated::Record(path, format).write(content); });
  module.def("last_round", &federated::last_round);
  module.def("read_round", &federated::read_round);
  module.def("parts_after", &federated::parts_after);
  module.def("copy_rounds", &federated::copy_rounds);
  module.def("pool_replies", &federated::pool_replies);
  nb::class_<Journal>(module, "Journal")
      .def(nb::init<const std::filesystem::path&, std::uint64_t, bool>())
      .def_prop_ro("spool", &Journal::spool)
      .def("begin", &Journal::begin)
      .def("commit", &Journal::commit)
      .def("log_evaluation", &Journal::log_evaluation)
      .def("end", &Journal::end);
}

void bind_draws(nb::module_& module) {
  using Labels = std::vector<std::int64_t>;
  module.def("choose_nodes", &federated::choose_nodes);
  module.def("training_seed", &federated::training_seed);
  module.def("held_out_seed", &federated::held_out_seed);
  module.def("hold_out", &federated::hold_out);
  module.def("deal_evenly", &federated::deal_evenly);
  module.def("deal_shards", [](const Labels& labels, std::uint64_t nodes, std::uint64_t shards,
                               std::uint64_t seed) {
    return federated::deal_shards(labels, nodes, shards, seed);
  });
  module.def("deal_dirichlet", [](const Labels& labels, std::uint64_t nodes, double alpha,
                                  std::uint64_t least, bool capped, std::uint64_t seed) {
    return federated::deal_dirichlet(labels, nodes, alpha, least, capped, seed);
  });
}

}  // namespace

void bind_experiments(nb::module_& module) {
  using federated::Researcher;
  bind_files(module);
  bind_journal(module);
  bind_draws(module);
  module.def("rehearse", [](const json::object& round, const Files& parts, const Spool& spool,
                            const std::filesystem::path& folder, const nb::callable& work) {
    auto outcome = federated::rehearse(
        round, parts, spool, folder,
        [&](const json::object& orders) { return nb::cast<json::object>(work(orders)); });
    return std::pair(std::move(outcome.head), std::move(outcome.files));
  });
  nb::class_<Researcher>(module, "Researcher")
      .def(nb::init<const std::filesystem::path&, const std::string&, const Spool*>(), nb::arg(),
           nb::arg(), nb::arg().none(), nb::keep_alive<1, 4>())
      .def("request", [](Researcher& researcher, const json::object& head, const Files& parts,
                         std::chrono::duration<double> patience, const nb::callable& hear) {
        const auto relay = [&](const json::object& message) {
          const nb::gil_scoped_acquire lock;
          hear(message);
        };
        const nb::gil_scoped_release unlocked;
        auto outcome = researcher.request(head, parts, patience, {relay, raise_signals});
        return std::pair(std::move(outcome.head), std::move(outcome.files));
      });
}

}  // namespace ripstop::python
