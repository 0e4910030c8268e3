#include "report/report.h"

#include "base/file_system.h"
#include "bindings.h"
#include "report/tensorboard_log.h"

namespace ripstop::python {

void bind_report(nb::module_& module) {
  module.def("read_report", [](const std::filesystem::path& directory) {
    return to_bytes(to_text(read_report(directory)));
  });
  module.def("write_atomically", [](const std::filesystem::path& path, const nb::bytes& content) {
    FileSystem().write_atomically(path, bytes_of(from_bytes(content)));
  });
  nb::class_<TensorBoardLog>(module, "TensorBoardLog")
      .def(nb::init<const std::filesystem::path&>())
      .def("take", [](TensorBoardLog& log, const nb::bytes& line) {
        return to_bytes(log.take(from_bytes(line)).value_or(""));
      });
}

}  // namespace ripstop::python
