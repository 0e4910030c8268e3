#include "kernels/lamb.h"

#include "bindings.h"

namespace ripstop::python {
namespace {

using namespace nb::literals;

void lamb_in_place(const LambRule& rule, std::uint64_t step, double scale, std::uintptr_t gradient,
                   std::uintptr_t weights, std::uintptr_t first, std::uintptr_t second,
                   std::size_t count) {
  lamb_update(rule, step, scale, floats(gradient), {floats(first), floats(second)},
              {floats(weights), count});
}

}  // namespace

void bind_lamb(nb::module_& module) {
  nb::class_<LambRule>(module, "LambRule")
      .def(nb::init<double, double, double, double, double, bool, bool, bool, bool>(),
           nb::kw_only(), "lr"_a, "beta1"_a, "beta2"_a, "eps"_a, "weight_decay"_a, "decoupled"_a,
           "averaged"_a, "bias_correction"_a, "layerwise"_a);
  module.def("lamb_in_place", &lamb_in_place, "rule"_a, nb::kw_only(), "step"_a, "scale"_a,
             "gradient"_a, "weights"_a, "first"_a, "second"_a, "count"_a, WithoutGil());
}

}  // namespace ripstop::python
