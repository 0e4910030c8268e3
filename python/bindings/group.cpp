#include "collective/group.h"

#include "bindings.h"

namespace ripstop::python {
namespace {

/// Address and bytes.
using RawPiece = std::pair<std::uintptr_t, std::size_t>;
using RawPieces = std::vector<RawPiece>;

Group::Output piece(const RawPiece& raw) {
  return {static_cast<std::byte*>(pointer(raw.first)), raw.second};
}

template <class Span>
std::vector<Span> pieces(const RawPieces& raw) {
  std::vector<Span> result;
  result.reserve(raw.size());
  for (const RawPiece& each : raw) result.emplace_back(piece(each));
  return result;
}

void bind_reductions(nb::module_& module) {
  nb::enum_<ReduceOp> ops(module, "ReduceOp");
  for (int op = 0; op <= static_cast<int>(ReduceOp::kXor); ++op) {
    const auto value = static_cast<ReduceOp>(op);
    ops.value(std::string(name_of(value)).c_str(), value);
  }
  module.def("check_reduction",
             [](std::string_view dtype, ReduceOp op) { reducer_for(dtype_named(dtype), op); });
  module.def(
      "reduce",
      [](const RawPieces& inputs, const RawPiece& output, std::string_view name, ReduceOp op) {
        std::vector<const std::byte*> terms;
        for (const RawPiece& input : inputs) terms.push_back(piece(input).data());
        const DType dtype = dtype_named(name);
        reducer_for(dtype, op)(terms, output.second / size_of(dtype), piece(output).data());
      },
      WithoutGil());
}

}  // namespace

void bind_group(nb::module_& module) {
  bind_reductions(module);
  nb::class_<Doorway>(module, "Doorway").def(nb::init()).def_prop_ro("address", &Doorway::address);
  const nb::class_<Delivery> delivery(module, "Delivery");
  nb::class_<Group>(module, "Group")
      .def("__init__",
           [](Group* self, const Doorway& doorway,
              const std::vector<std::pair<std::string, int>>& raw, std::size_t rank,
              double timeout_s) {
             std::vector<GroupMember> members;
             for (const auto& [address, name] : raw) members.push_back({address, name});
             const nb::gil_scoped_release released;
             new (self) Group(doorway, std::move(members), rank, Seconds(timeout_s), raise_signals);
           })
      .def(
          "all_reduce",
          [](Group& group, std::string_view name, double timeout_s, const RawPiece& data,
             std::string_view dtype, ReduceOp op) {
            group.all_reduce({name, Seconds(timeout_s)}, piece(data), dtype_named(dtype), op);
          },
          WithoutGil())
      .def(
          "reduce_scatter",
          [](Group& group, std::string_view name, double timeout_s, const RawPieces& inputs,
             const RawPiece& output, std::string_view dtype, ReduceOp op) {
            group.reduce_scatter({name, Seconds(timeout_s)}, pieces<Group::Input>(inputs),
                                 piece(output), dtype_named(dtype), op);
          },
          WithoutGil())
      .def(
          "all_to_all",
          [](Group& group, std::string_view name, double timeout_s, const RawPieces& inputs,
             const RawPieces& outputs) {
            group.all_to_all({name, Seconds(timeout_s)}, pieces<Group::Input>(inputs),
                             pieces<Group::Output>(outputs));
          },
          WithoutGil())
      .def(
          "send",
          [](Group& group, std::size_t peer, std::int64_t tag, const RawPiece& data,
             double timeout_s) { group.mesh().send(peer, tag, piece(data), Seconds(timeout_s)); },
          WithoutGil())
      .def(
          "post_receive",
          [](Group& group, std::optional<std::size_t> source, std::int64_t tag) {
            return group.mesh().post_receive(source, tag);
          },
          nb::arg().none(), nb::arg())
      .def("settled",
           [](Group& group, const Delivery& posted) { return group.mesh().settled(posted); })
      .def(
          "receive",
          [](Group& group, const Delivery& posted, const RawPiece& data, double timeout_s) {
            return group.mesh().receive(posted, piece(data), Seconds(timeout_s));
          },
          WithoutGil())
      .def("abort", &Group::abort)
      .def("close", [](Group& group) { group.mesh().close(); });
}

}  // namespace ripstop::python
