#include "bindings.h"
#include "plan/turns.h"
#include "ripstop/job.h"

namespace ripstop::python {

void bind_data(nb::module_& module) {
  using namespace nb::literals;
  using Numbers = std::vector<std::uint64_t>;
  using std::uint64_t;

  module.attr("NO_LIMIT") = kNoLimit;
  module.def("steps_per_epoch", &steps_per_epoch);
  nb::class_<DataOptions>(module, "DataOptions")
      .def(nb::init<uint64_t, uint64_t, std::vector<std::string>, bool>(), "samples"_a,
           "batch_size"_a, "fingerprint"_a, "streamed"_a);
  nb::class_<Turns>(module, "Turns")
      .def(nb::init<uint64_t, uint64_t, uint64_t>())
      .def_ro("ranks", &Turns::ranks)
      .def_ro("batch_size", &Turns::batch_size)
      .def_prop_ro("is_ragged", &Turns::is_ragged)
      .def_prop_ro("short_step", &Turns::short_step)
      .def("taken", &Turns::taken)
      .def("__getstate__",  // Scripts copy and pickle their samplers.
           [](const Turns& self) { return std::tuple(self.samples, self.ranks, self.batch_size); })
      .def("__setstate__", [](Turns& self, const std::tuple<uint64_t, uint64_t, uint64_t>& state) {
        new (&self) Turns{std::get<0>(state), std::get<1>(state), std::get<2>(state)};
      });
  nb::class_<Draw>(module, "Draw")
      .def(nb::init<Numbers, Numbers>())
      .def_ro("samples", &Draw::samples)
      .def_ro("ends", &Draw::ends);
  nb::class_<StepsOptions>(module, "StepsOptions")
      .def(nb::init<DataOptions, uint64_t, bool, bool, uint64_t, bool,
                    decltype(StepsOptions::engines), decltype(StepsOptions::draw)>(),
           "data"_a, "epochs"_a, "shuffle"_a, "drop_last"_a, "max_steps"_a, "continues_stream"_a,
           "engines"_a.none(), "draw"_a.none());
  nb::class_<ShardPlace>(module, "ShardPlace")
      .def_ro("shard", &ShardPlace::shard)
      .def_ro("shards", &ShardPlace::shards)
      .def_ro("position", &ShardPlace::position);
  nb::class_<ShardProgress>(module, "ShardProgress").def(nb::init<std::string, uint64_t, bool>());
  nb::class_<MicroBatch>(module, "MicroBatch")
      .def_ro("engine", &MicroBatch::engine)
      .def_ro("samples", &MicroBatch::samples)
      .def_ro("load_seed", &MicroBatch::load_seed)
      .def_ro("compute_seed", &MicroBatch::compute_seed)
      .def_ro("epoch", &MicroBatch::epoch)
      .def_ro("step_in_epoch", &MicroBatch::step_in_epoch)
      .def_ro("shard", &MicroBatch::shard);
  nb::class_<Place>(module, "Place")
      .def(nb::init<uint64_t, uint64_t, uint64_t, std::string>())
      .def_ro("step", &Place::step)
      .def_ro("epoch", &Place::epoch)
      .def_ro("step_in_epoch", &Place::step_in_epoch)
      .def_ro("shards", &Place::shards);
}

}  // namespace ripstop::python
