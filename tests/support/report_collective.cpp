// Reports a collective as ProcessGroupNCCL does, which takes no GPU.
#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>

extern "C" void report_collective() {
  const std::vector<int64_t> splits;
  const auto group = std::make_tuple(std::string("tensor_parallel"), std::string("description"));
  RECORD_PARAM_COMMS(1, group, 0, "allreduce", 1000, 1000, at::kBFloat16, splits, splits, 0, 1, 8);
}
