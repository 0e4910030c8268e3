#include "bindings.h"
#include "ripstop/errors.h"

namespace ripstop::python {
namespace {

/// Raises the classes of ripstop.errors, which are written in Python for their docstrings.
void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  const auto raise = [](const char* name, const std::exception& error) {
    const std::string_view text = error.what();
    const nb::object message = nb::steal(PyUnicode_DecodeUTF8(
        text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace"));
    PyErr_SetObject(nb::module_::import_("ripstop.errors").attr(name).ptr(), message.ptr());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const Dismissed& error) {
    raise("Dismissed", error);
  } catch (const StepVoided& error) {
    raise("StepVoided", error);
  } catch (const UsageError& error) {
    raise("UsageError", error);
  } catch (const MismatchError& error) {
    raise("MismatchError", error);
  } catch (const StorageError& error) {
    raise("StorageError", error);
  } catch (const JobFailed& error) {
    raise("JobFailed", error);
  } catch (const Error& error) {
    raise("RipstopError", error);
  }
}

}  // namespace

std::vector<Tensor> from_raw(const std::vector<RawTensor>& tensors) {
  std::vector<Tensor> result;
  result.reserve(tensors.size());
  for (const auto& [name, dtype, shape, address] : tensors) {
    result.push_back({name, dtype_named(dtype), shape, pointer(address)});
  }
  return result;
}

std::vector<Field> from_raw(const RawFields& fields) {
  std::vector<Field> result;
  result.reserve(fields.size());
  for (const auto& [name, value] : fields) result.push_back({name, value});
  return result;
}

Snapshot from_raw(const RawSnapshot& snapshot) {
  return {from_raw(snapshot.first), from_raw(snapshot.second)};
}

std::vector<RawTensor> to_raw(const std::vector<Tensor>& tensors) {
  std::vector<RawTensor> result;
  result.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    result.emplace_back(tensor.name, name_of(tensor.dtype), tensor.shape,
                        reinterpret_cast<std::uintptr_t>(tensor.data));
  }
  return result;
}

RawSnapshot to_raw(const Snapshot& snapshot) {
  RawSnapshot result{to_raw(snapshot.tensors), {}};
  for (const Field& field : snapshot.fields) result.second.emplace_back(field.name, field.value);
  return result;
}

}  // namespace ripstop::python

NB_MODULE(_core, module) {
  namespace python = ripstop::python;
  nanobind::set_leak_warnings(false);  // A worker lives until its process ends.
  nanobind::register_exception_translator(python::translate);
  python::bind_worker(module);
  python::bind_transport(module);
  python::bind_data(module);
  python::bind_optimizers(module);
  python::bind_lamb(module);
  python::bind_pipeline(module);
  python::bind_job(module);
  python::bind_agent(module);
  python::bind_launch(module);
  python::bind_report(module);
  python::bind_group(module);
  python::bind_named(module);
  nanobind::module_ federated = module.def_submodule("federated");
  python::bind_sites(federated);
  python::bind_experiments(federated);
}
