#include "report/report.h"

#include "base/file_system.h"
#include "bindings.h"
#include "report/follower.h"
#include "report/tensorboard_log.h"

namespace ripstop::python {
namespace {

class PythonMonitors final : public Monitors {
 public:
  explicit PythonMonitors(nb::handle monitors) : monitors_(monitors) {}

  void on_train_begin() override { monitors_.attr("on_train_begin")(); }
  void on_step(std::string_view line) override { monitors_.attr("on_step")(to_bytes(line)); }
  void on_eval(std::string_view line) override { monitors_.attr("on_eval")(to_bytes(line)); }
  void on_train_end() override { monitors_.attr("on_train_end")(); }
  std::string state() override { return nb::cast<std::string>(monitors_.attr("state")()); }
  void on_save(const std::filesystem::path& record) override { monitors_.attr("on_save")(record); }

 private:
  nb::handle monitors_;
};

void bind_follower(nb::module_& module) {
  nb::class_<Follower>(module, "Follower")
      .def(nb::init<const std::filesystem::path&, std::uint64_t>())
      .def("load", &Follower::load)
      .def("save",
           [](const Follower& self, nb::handle object) {
             PythonMonitors monitors(object);
             self.save(monitors);
           })
      .def("poll",
           [](Follower& self, nb::handle object) {
             PythonMonitors monitors(object);
             self.poll(monitors);
           })
      .def("finish",
           [](Follower& self, nb::handle object, std::uint64_t steps_done) {
             PythonMonitors monitors(object);
             self.finish(monitors, steps_done);
           })
      .def("recorded_end", &Follower::recorded_end)
      .def_prop_ro("job_ended", &Follower::job_ended);
}

}  // namespace

void bind_report(nb::module_& module) {
  bind_follower(module);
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
