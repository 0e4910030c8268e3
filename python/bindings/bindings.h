// The parts of ripstop._core. Tensors cross as addresses, so the module links no PyTorch.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "ripstop/state.h"

namespace ripstop::python {

namespace nb = nanobind;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

/// Name, safetensors type, shape and address.
using RawTensor = std::tuple<std::string, std::string, std::vector<std::int64_t>, std::uintptr_t>;
using RawFields = std::vector<std::pair<std::string, std::string>>;
using RawSnapshot = std::pair<std::vector<RawTensor>, RawFields>;

/// Keeps memory of the core alive for as long as Python refers to it.
struct Lease {
  std::shared_ptr<const void> memory;
};

inline void* pointer(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

inline float* floats(std::uintptr_t address) {
  return static_cast<float*>(pointer(address));
}

/// For what need not be UTF-8, such as a text that quotes a path.
inline nb::bytes to_bytes(std::string_view text) {
  return nb::bytes(text.data(), text.size());
}

inline std::string_view from_bytes(const nb::bytes& bytes) {
  return {bytes.c_str(), bytes.size()};
}

/// Lets Ctrl-C end a wait that does not hold the interpreter's lock.
inline void raise_signals() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

std::vector<Tensor> from_raw(const std::vector<RawTensor>& tensors);
std::vector<Field> from_raw(const RawFields& fields);
Snapshot from_raw(const RawSnapshot& snapshot);
std::vector<RawTensor> to_raw(const std::vector<Tensor>& tensors);
RawSnapshot to_raw(const Snapshot& snapshot);

void bind_worker(nb::module_& module);
void bind_transport(nb::module_& module);
void bind_data(nb::module_& module);
void bind_optimizers(nb::module_& module);
void bind_lamb(nb::module_& module);
void bind_pipeline(nb::module_& module);
void bind_job(nb::module_& module);
void bind_agent(nb::module_& module);
void bind_launch(nb::module_& module);
void bind_report(nb::module_& module);
void bind_group(nb::module_& module);
void bind_named(nb::module_& module);
void bind_sites(nb::module_& module);
void bind_experiments(nb::module_& module);

}  // namespace ripstop::python
