#include "kernels/optimizers.h"

#include "bindings.h"
#include "plan/loss_scale.h"

namespace ripstop::python {
namespace {

using namespace nb::literals;

void update_in_place(const UpdateRule& rule, std::uint64_t steps, double scale,
                     std::uintptr_t gradient, std::uintptr_t weights, std::uintptr_t first,
                     std::uintptr_t second, std::size_t count) {
  Stepper(rule, steps, scale)
      .advance_in_place(floats(gradient), {floats(first), floats(second)}, floats(weights), count);
}

}  // namespace

void bind_optimizers(nb::module_& module) {
  nb::enum_<UpdateMethod>(module, "UpdateMethod")
      .value("SGD", UpdateMethod::kSgd)
      .value("ADAM", UpdateMethod::kAdam)
      .value("ADAMW", UpdateMethod::kAdamW);
  nb::class_<UpdateRule>(module, "UpdateRule")
      .def(nb::init<UpdateMethod, double, double, double, double, double, double, bool, bool>(),
           "method"_a, nb::kw_only(), "lr"_a, "weight_decay"_a = 0.0, "momentum"_a = 0.0,
           "beta2"_a = 0.0, "eps"_a = 0.0, "dampening"_a = 0.0, "nesterov"_a = false,
           "maximize"_a = false)
      .def_prop_ro("moments", &UpdateRule::moments);
  module.def(
      "next_loss_scale",
      [](double scale, std::int64_t clean_steps, bool overflowed, double factor, double window,
         double least, double most) {
        return LossScaleRule{factor, window, least, most}.next(scale, clean_steps, overflowed);
      },
      "scale"_a, "clean_steps"_a, "overflowed"_a, "factor"_a, "window"_a, "least"_a, "most"_a);
  module.def("update_in_place", &update_in_place, "rule"_a, nb::kw_only(), "steps"_a, "scale"_a,
             "gradient"_a, "weights"_a, "first"_a, "second"_a, "count"_a, WithoutGil());
}

}  // namespace ripstop::python
