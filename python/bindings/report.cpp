#include "report/report.h"

#include "base/file_system.h"
#include "bindings.h"
#include "report/tensorboard_log.h"

namespace ripstop::python {
namespace {

// Texts cross as bytes, since they quote paths, which need not be UTF-8.
nb::bytes as_bytes(const std::string& text) {
  return nb::bytes(text.data(), text.size());
}

std::string_view as_text(const nb::bytes& bytes) {
  return {bytes.c_str(), bytes.size()};
}

}  // namespace

void bind_report(nb::module_& module) {
  module.def("read_report", [](const std::filesystem::path& directory) {
    return as_bytes(to_text(read_report(directory)));
  });
  module.def("write_atomically", [](const std::filesystem::path& path, const nb::bytes& content) {
    FileSystem().write_atomically(path, bytes_of(as_text(content)));
  });
  nb::class_<TensorBoardLog>(module, "TensorBoardLog")
      .def(nb::init<const std::filesystem::path&>())
      .def("take", [](TensorBoardLog& log, const nb::bytes& line) {
        return as_bytes(log.take(as_text(line)).value_or(""));
      });
}

}  // namespace ripstop::python
