#include "base/site.h"

#include <string_view>

#include "base/json_writer.h"

namespace otelprof {
namespace {

std::string after_last(const std::string& text, std::string_view mark) {
  const size_t at = text.rfind(mark);
  return at != std::string::npos ? text.substr(at + mark.size()) : text;
}

std::string short_file(const Site& site) { return after_last(site.file, "/"); }
std::string short_function(const Site& site) { return after_last(site.function, "<locals>."); }

}  // namespace

std::string Site::shown() const {
  return empty() ? "" : short_file(*this) + ":" + std::to_string(line) + " in " + short_function(*this);
}

std::string Site::shown_function() const {
  return empty() ? "" : short_file(*this) + " in " + short_function(*this);
}

std::string Site::key() const { return empty() ? "" : file + ":" + std::to_string(line) + " " + function; }

void write(Json& out, const Site& site) {
  if (site.empty()) {
    out.value(RawJson{"null"});
  } else {
    out.array(site.file, site.line, site.function);
  }
}

}  // namespace otelprof
