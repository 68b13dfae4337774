#pragma once

#include <string>
#include <string_view>

namespace otelprof {

// An encoded `ExportTraceServiceRequest` as one line of the OTLP file format. This is not protobuf's
// own JSON mapping: ids are hexadecimal and enums are integers.
std::string otlp_json_line(std::string_view request);

}  // namespace otelprof
