#include "python/bindings.h"

#include <pybind11/stl.h>

#include "otlp/json.h"

PYBIND11_MODULE(_native, module) {
  using namespace otelprof;
  namespace py = pybind11;

  module.attr("DURATION_BUCKETS_NS") = duration_buckets();
  module.def("format_duration", format_duration);
  module.def("format_bytes", format_bytes);
  module.def("otlp_json_line", [](std::string_view request) {
    std::string line;
    {
      const py::gil_scoped_release unlocked;
      line = otlp_json_line(request);
    }
    return py::bytes(line);
  });
  python::bind_profiles(module);
  python::bind_channel(module);
  python::bind_engine(module);
  python::bind_tracer(module);
  python::bind_hooks(module);
  python::bind_shortcut(module);
  python::bind_steps(module);
}
