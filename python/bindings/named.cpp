#include <nanobind/ndarray.h>

#include "bindings.h"
#include "collective/named/process_set.h"
#include "collective/named/timeline.h"
#include "net/wire.h"
#include "ripstop/errors.h"

namespace ripstop::python {
namespace {

using named::Kind;
using named::Operation;
using named::ProcessSet;
using named::Reduction;
using named::Timeline;

/// Type, shape, and the addresses of the input and the output.
using RawOperand =
    std::tuple<std::string_view, std::vector<std::int64_t>, std::uintptr_t, std::uintptr_t>;

template <class Span>
auto pieces_to_raw(std::span<const Span> pieces) {
  std::vector<std::pair<std::uintptr_t, std::size_t>> raw;
  for (const Span piece : pieces) {
    raw.emplace_back(reinterpret_cast<std::uintptr_t>(piece.data()), piece.size());
  }
  return raw;
}

class PythonWire final : public named::Wire {
 public:
  explicit PythonWire(nb::handle object) : object_(object) {}

  void begin(std::span<const named::Input> inputs,
             std::span<const named::Output> outputs) override {
    call("begin", pieces_to_raw(inputs), pieces_to_raw(outputs));
  }

  std::optional<std::size_t> finish(Seconds patience) override {
    return call("finish", patience.count());
  }

 private:
  template <class... Arguments>
  std::optional<std::size_t> call(const char* method, const Arguments&... arguments) {
    const nb::gil_scoped_acquire lock;
    try {
      return nb::cast<std::optional<std::size_t>>(object_.attr(method)(arguments...));
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      throw JobFailed(nb::str(error.value()).c_str());
    }
  }

  nb::handle object_;  ///< The process set keeps it alive.
};

void create_set(ProcessSet* self, const named::Entrance& entrance,
                const std::vector<nb::bytes>& raw_cards, nb::handle wire,
                std::optional<double> stall_report_s, std::optional<double> stall_timeout_s,
                std::shared_ptr<Timeline> timeline) {
  std::vector<named::Card> cards;
  for (const nb::bytes& raw : raw_cards) {
    cards.push_back(wire::decode<named::Card>(from_bytes(raw)));
  }
  ProcessSet::Options options{.interrupt = raise_signals, .timeline = std::move(timeline)};
  if (stall_report_s) options.stall_report = Seconds(*stall_report_s);
  if (stall_timeout_s) options.stall_timeout = Seconds(*stall_timeout_s);
  auto transport = wire.is_none() ? nullptr : std::make_unique<PythonWire>(wire);
  const nb::gil_scoped_release released;
  new (self) ProcessSet(entrance, std::move(cards), std::move(transport), std::move(options));
}

auto submit_operation(ProcessSet& set, Kind kind, std::string name, std::vector<RawOperand> raw,
                      Reduction reduction, double prescale, double postscale, int root,
                      std::vector<std::int64_t> splits, bool awaited) {
  named::Request request{kind,     std::move(name), {},   reduction,
                         prescale, postscale,       root, std::move(splits)};
  std::vector<named::Operand> operands;
  for (auto& [dtype, shape, input, output] : raw) {
    request.tensors.push_back({dtype_named(dtype), std::move(shape)});
    operands.push_back(
        {static_cast<const std::byte*>(pointer(input)), static_cast<std::byte*>(pointer(output))});
  }
  return set.submit(std::move(request), std::move(operands), awaited);
}

/// The bytes of each result, which keep the operation alive, and its shape.
auto results_of(nb::pointer_and_handle<Operation> operation) {
  using Bytes = nb::ndarray<nb::numpy, std::uint8_t, nb::ndim<1>>;
  std::vector<std::pair<Bytes, std::vector<std::int64_t>>> raw;
  for (const auto& [layout, memory] : operation.p->results) {
    raw.emplace_back(Bytes(memory.get(), {layout.bytes()}, operation.h), layout.shape);
  }
  return raw;
}

void bind_words(nb::module_& module) {
  nb::enum_<Kind>(module, "Kind")
      .value("ALLREDUCE", Kind::kAllReduce)
      .value("ALLGATHER", Kind::kAllGather)
      .value("BROADCAST", Kind::kBroadcast)
      .value("ALLTOALL", Kind::kAllToAll)
      .value("REDUCESCATTER", Kind::kReduceScatter)
      .value("BARRIER", Kind::kBarrier)
      .value("JOIN", Kind::kJoin);
  nb::enum_<Reduction> reductions(module, "Reduction", nb::is_arithmetic());
  for (int code = 0; code <= static_cast<int>(Reduction::kProduct); ++code) {
    const auto value = static_cast<Reduction>(code);
    reductions.value(std::string(name_of(value)).c_str(), value);
  }
}

}  // namespace

void bind_named(nb::module_& module) {
  bind_words(module);
  nb::class_<named::Entrance>(module, "Entrance")
      .def(
          "__init__",
          [](named::Entrance* self, int rank, std::string host,
             const std::optional<std::string>& ip, std::optional<std::size_t> fusion_bytes,
             std::optional<std::size_t> cache_slots) {
            const named::Tuning usual;
            new (self) named::Entrance(rank, std::move(host), ip,
                                       {fusion_bytes.value_or(usual.fusion_bytes),
                                        cache_slots.value_or(usual.cache_slots)});
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg().none())
      .def_prop_ro("card", [](const named::Entrance& entrance) {
        return to_bytes(wire::encode(entrance.card));
      });
  nb::class_<Timeline>(module, "Timeline")
      .def(nb::init())
      .def("start", &Timeline::start)
      .def("stop", &Timeline::stop);
  nb::class_<Operation>(module, "Operation")
      .def_prop_ro("done", [](const Operation& operation) { return operation.done.load(); })
      .def_ro("received", &Operation::received)
      .def_ro("last_rank", &Operation::last_rank)
      .def("results", &results_of);
  // It must be closed before it is dropped, since its thread may need the interpreter's lock.
  nb::class_<ProcessSet>(module, "ProcessSet")
      .def("__init__", &create_set, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(),
           nb::arg().none(), nb::arg(), nb::keep_alive<1, 4>())
      .def("submit", &submit_operation)
      .def("poll", &ProcessSet::poll)
      .def("wait", &ProcessSet::wait, WithoutGil())
      .def("abort", &ProcessSet::abort, WithoutGil())
      .def("close", &ProcessSet::close, WithoutGil());
}

}  // namespace ripstop::python
