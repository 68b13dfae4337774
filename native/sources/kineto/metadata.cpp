#include "sources/kineto/metadata.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "model/inputs.h"
#include "otlp/span_writer.h"
#include "sources/kineto/members.h"

namespace otelprof::kineto {
namespace {

using Pair = std::pair<std::string_view, std::string_view>;

// One string for each of an op's arguments.
constexpr std::array kInputKeys{
    Pair{"Input Dims", "pytorch.input.shapes"}, Pair{"Input dims", "pytorch.input.shapes"},
    Pair{"Input Strides", "pytorch.input.strides"}, Pair{"Input type", "pytorch.input.dtypes"},
    Pair{"Concrete Inputs", "pytorch.input.values"}};
constexpr std::array kNamedKeys{Pair{"Sequence number", "pytorch.sequence_number"},
                                Pair{"Fwd thread id", "pytorch.forward_thread_id"},
                                Pair{"Backend", "pytorch.backend"}};

std::string_view look_up(const auto& pairs, std::string_view key) {
  const auto found = std::ranges::find(pairs, key, &Pair::first);
  return found != pairs.end() ? found->second : std::string_view();
}

bool take(const Value& value, int64_t& number) {
  number = value.integer().value_or(number);
  return value.integer().has_value();
}

bool take(const Value& value, Extent& extent) {
  const auto elements = elements_of(value).value_or(std::vector<Value>());
  Extent read{};
  if (elements.size() != read.size() || !take(elements[0], read[0]) || !take(elements[1], read[1]) ||
      !take(elements[2], read[2])) {
    return false;
  }
  extent = read;
  return true;
}

// False if the converter has no field for this member.
bool take(std::string_view key, const Value& value, DeviceWork& work) {
  return (key == "device" && take(value, work.device)) || (key == "stream" && take(value, work.stream)) ||
         (key == "grid" && take(value, work.grid)) || (key == "block" && take(value, work.block)) ||
         (key == "registers per thread" && take(value, work.registers)) ||
         (key == "shared memory" && take(value, work.shared_bytes)) ||
         (key == "bytes" && take(value, work.bytes));
}

// Lists are spelt one way, however the file was laid out.
std::string text_of(const Value& value, bool quoted) {
  if (const auto elements = elements_of(value)) {
    std::string text = "[";
    for (const Value& element : *elements) {
      text.append(text.size() > 1 ? ", " : "").append(text_of(element, true));
    }
    return text + "]";
  }
  if (value.type == Value::Type::Object) {
    std::string text = "{";
    for_each_member(value.text, [&](std::string_view key, const Value& member) {
      text.append(text.size() > 1 ? ", \"" : "\"").append(key).append("\": ").append(text_of(member, true));
    });
    return text + "}";
  }
  return quoted && value.type == Value::Type::String ? '"' + std::string(value.text) + '"'
                                                     : value.characters();
}

enum class Type : uint8_t { Integer, Real, Boolean, Text, Composite };

Type type_of(const Value& value) {
  if (value.type != Value::Type::Word || value.is_null()) {
    return value.type == Value::Type::String ? Type::Text : Type::Composite;
  }
  if (value.text == "true" || value.text == "false") {
    return Type::Boolean;
  }
  // A double would spoil an integer that is too long for 64 bits.
  if (value.text.find_first_not_of("-0123456789") == std::string_view::npos) {
    return value.integer() ? Type::Integer : Type::Text;
  }
  return value.real() ? Type::Real : Type::Text;
}

// OpenTelemetry's arrays hold scalars of one type.
Type common_type(const std::vector<Value>& elements) {
  Type common = elements.empty() ? Type::Text : type_of(elements.front());
  for (const Value& element : elements) {
    if (const Type type = type_of(element); type != common) {
      common = std::max(type, common) == Type::Real ? Type::Real : Type::Composite;
    }
  }
  return common;
}

template <class Write>
void with_converter(Type type, Write write) {
  switch (type) {
    case Type::Integer: write([](const Value& value) { return value.integer().value_or(0); }); break;
    case Type::Real: write([](const Value& value) { return value.real().value_or(0); }); break;
    case Type::Boolean: write([](const Value& value) { return value.text == "true"; }); break;
    default: write([](const Value& value) { return text_of(value, false); }); break;
  }
}

void write_typed(std::string_view name, const Value& value, SpanWriter& out) {
  const auto elements = elements_of(value);
  if (const Type type = elements ? common_type(*elements) : Type::Composite;
      elements && type != Type::Composite) {
    with_converter(type, [&](auto convert) {
      std::deque<decltype(convert(value))> converted;
      std::ranges::transform(*elements, std::back_inserter(converted), convert);
      out.attribute(name, converted);
    });
  } else {
    with_converter(type_of(value), [&](auto convert) { out.attribute(name, convert(value)); });
  }
}

bool write_inputs(std::string_view name, const Value& value, SpanWriter& out) {
  const auto arguments = name.empty() ? std::nullopt : elements_of(value);
  if (arguments && !out.has(name)) {
    std::vector<std::string> cells;
    for (const Value& argument : *arguments) {
      cells.push_back(shortened(text_of(argument, false), out.limits().value_characters));
    }
    out.attribute(name, cells);
  }
  return arguments.has_value();
}

// By the numbers of `c10::DeviceType`.
OtelprofDevice device_of(int64_t type, int64_t number) {
  constexpr std::array kTypes{"cpu",  "cuda", "mkldnn", "opengl", "opencl", "ideep", "hip",
                              "fpga", "maia", "xla",    "vulkan", "metal",  "xpu",   "mps",
                              "meta", "hpu",  "ve",     "lazy",   "ipu",    "mtia"};
  const bool known = type >= 0 && type < std::ssize(kTypes);
  return {known ? kTypes[static_cast<size_t>(type)] : "device",
          type == 0 ? -1 : static_cast<int32_t>(number)};
}

}  // namespace

void Attributes::write(const Metadata& metadata, const Node& node, SpanWriter& out) {
  numbered_.clear();
  if (!metadata.category.empty()) {
    out.attribute("kineto.category", metadata.category);
  }
  std::vector<std::pair<std::string_view, Value>> members;
  for_each_member(metadata.text, [&](std::string_view key, const Value& value) {
    // A kernel can be given its op's metadata on top of its own.
    if (!value.is_null() &&
        std::ranges::find(members, key, [](auto& each) { return each.first; }) == members.end()) {
      members.emplace_back(key, value);
    }
  });
  for (const auto& [key, value] : members) {
    DeviceWork written;
    if ((node.is_device_work() && take(key, value, written)) ||
        write_inputs(look_up(kInputKeys, key), value, out)) {
      continue;
    }
    if (const std::string_view named = look_up(kNamedKeys, key); named.empty()) {
      write_typed(name_for(key, out), value, out);
    } else if (!out.has(named)) {
      write_typed(named, value, out);
    }
  }
}

std::string_view Attributes::name_for(std::string_view key, const SpanWriter& out) {
  auto found = names_.find(key);
  if (found == names_.end()) {
    found = names_.emplace(key, "kineto." + snake_case(Value{Value::Type::String, key}.characters())).first;
  }
  std::string_view name = found->second;
  // Different keys can have one spelling in snake case.
  for (int number = 2; out.has(name); ++number) {
    name = numbered_.emplace_back(found->second + "_" + std::to_string(number));
  }
  return name;
}

std::string snake_case(std::string_view key) {
  std::string name;
  bool gap = false;
  unsigned char last = 0;
  for (const unsigned char c : key) {
    if (c < 0x80 && std::isalnum(c) == 0) {
      gap = true;
    } else {
      const bool hump = c >= 'A' && c <= 'Z' && last >= 'a' && last <= 'z';
      name.append((std::exchange(gap, false) || hump) && !name.empty() ? "_" : "");
      name += static_cast<char>(c < 0x80 ? std::tolower(c) : c);
    }
    last = c;
  }
  return name;
}

DeviceWork device_work_of(const Activity& activity) {
  DeviceWork work{.kind = activity.kind,
                  .start = activity.start,
                  .end = activity.end,
                  .name = *activity.name,
                  .device = activity.process,
                  .stream = activity.thread};
  if (activity.is_device_work()) {
    for_each_member(activity.metadata,
                    [&](std::string_view key, const Value& value) { take(key, value, work); });
  }
  return work;
}

MemoryReport memory_report_of(const Activity& activity) {
  MemoryReport report;
  int64_t type = 0;
  int64_t number = -1;
  for_each_member(activity.metadata, [&](std::string_view key, const Value& value) {
    const int64_t figure = value.integer().value_or(0);
    const auto size = static_cast<uint64_t>(std::max<int64_t>(figure, 0));
    type = key == "Device Type" ? figure : type;
    number = key == "Device Id" ? figure : number;
    report.address = key == "Addr" ? static_cast<uint64_t>(figure) : report.address;
    report.bytes = key == "Bytes" ? std::max(figure, -INT64_MAX) : report.bytes;
    report.totals.allocated = key == "Total Allocated" ? size : report.totals.allocated;
    report.totals.reserved = key == "Total Reserved" ? size : report.totals.reserved;
  });
  report.totals.device = device_of(type, number);
  report.totals.peak = report.totals.allocated;
  return report;
}

}  // namespace otelprof::kineto
