#include "otlp/json.h"

#include <array>
#include <bit>
#include <cmath>

#include "base/json_writer.h"
#include "otlp/proto.h"

namespace otelprof {
namespace {

enum class Type : uint8_t {
  Request,
  ResourceSpans,
  Resource,
  ScopeSpans,
  Scope,
  Span,
  Event,
  Link,
  Status,
  KeyValue,
  AnyValue,
  Array,
  KeyValues,
  // The rest are not messages.
  String,
  Id,
  Number,
  Int64,
  Bool,
  Double,
  Unknown
};

struct FieldRule {
  std::string_view name;
  Type type = Type::Unknown;
  bool repeated = false;
};

constexpr size_t kMaxField = 16;
using Schema = std::array<std::array<FieldRule, kMaxField + 1>, static_cast<size_t>(Type::String)>;

constexpr Schema make_schema() {
  using enum Type;
  Schema schema{};
  const auto fields = [&](Type message, std::initializer_list<std::pair<size_t, FieldRule>> rules) {
    for (const auto& [number, rule] : rules) {
      schema[static_cast<size_t>(message)][number] = rule;
    }
  };
  const FieldRule attributes{"attributes", KeyValue, true};
  const FieldRule name{"name", String};
  const FieldRule schema_url{"schemaUrl", String};
  const FieldRule trace_id{"traceId", Id};
  const FieldRule span_id{"spanId", Id};
  fields(Request, {{1, {"resourceSpans", ResourceSpans, true}}});
  fields(ResourceSpans,
         {{1, {"resource", Resource}}, {2, {"scopeSpans", ScopeSpans, true}}, {3, schema_url}});
  fields(Resource, {{1, attributes}});
  fields(ScopeSpans, {{1, {"scope", Scope}}, {2, {"spans", Span, true}}, {3, schema_url}});
  fields(Scope, {{1, name}, {2, {"version", String}}});
  fields(Span, {{1, trace_id},
                {2, span_id},
                {4, {"parentSpanId", Id}},
                {5, name},
                {6, {"kind", Number}},
                {7, {"startTimeUnixNano", Int64}},
                {8, {"endTimeUnixNano", Int64}},
                {9, attributes},
                {10, {"droppedAttributesCount", Number}},
                {11, {"events", Event, true}},
                {12, {"droppedEventsCount", Number}},
                {13, {"links", Link, true}},
                {15, {"status", Status}},
                {16, {"flags", Number}}});
  fields(Event, {{1, {"timeUnixNano", Int64}}, {2, name}, {3, attributes}});
  fields(Link, {{1, trace_id}, {2, span_id}});
  fields(Status, {{2, {"message", String}}, {3, {"code", Number}}});
  fields(KeyValue, {{1, {"key", String}}, {2, {"value", AnyValue}}});
  fields(AnyValue, {{1, {"stringValue", String}},
                    {2, {"boolValue", Bool}},
                    {3, {"intValue", Int64}},
                    {4, {"doubleValue", Double}},
                    {5, {"arrayValue", Array}},
                    {6, {"kvlistValue", KeyValues}}});
  fields(Array, {{1, {"values", AnyValue, true}}});
  fields(KeyValues, {{1, {"values", KeyValue, true}}});
  return schema;
}

constexpr Schema kSchema = make_schema();

class JsonWriter {
 public:
  explicit JsonWriter(size_t expected) { out_.reserve(expected); }

  // The values of a repeated field stand together, as every protobuf writer leaves them.
  void message(Type type, std::string_view bytes) {
    out_ += '{';
    const FieldRule* last = nullptr;
    for (ProtoReader reader(bytes); !reader.done();) {
      const ProtoReader::Field field = reader.next();
      const FieldRule& rule =
          kSchema[static_cast<size_t>(type)][field.number <= kMaxField ? field.number : 0];
      if (rule.type == Type::Unknown) {
        continue;
      }
      if (last != nullptr) {
        out_ += last != &rule && last->repeated ? "]," : ",";
      }
      if (last != &rule) {
        (out_ += '"').append(rule.name).append(rule.repeated ? "\":[" : "\":");
      }
      value(rule.type, field);
      last = &rule;
    }
    out_ += last != nullptr && last->repeated ? "]}" : "}";
  }

  std::string line() && { return std::move(out_ += '\n'); }

 private:
  void value(Type type, const ProtoReader::Field& field) {
    switch (type) {
      case Type::String: append_json_string(out_, field.bytes); break;
      case Type::Id: id(field.bytes); break;
      case Type::Number: append_number(out_, field.integer); break;
      case Type::Bool: out_ += field.integer != 0 ? "true" : "false"; break;
      case Type::Double: real(std::bit_cast<double>(field.integer)); break;
      case Type::Int64:
        out_ += '"';
        append_number(out_, static_cast<int64_t>(field.integer));
        out_ += '"';
        break;
      default: message(type, field.bytes);
    }
  }

  void real(double value) {
    if (std::isfinite(value)) {
      append_number(out_, value);
    } else if (std::isnan(value)) {
      append_json_string(out_, "NaN");
    } else {
      append_json_string(out_, value > 0 ? "Infinity" : "-Infinity");
    }
  }

  void id(std::string_view bytes) {
    append_hex(out_ += '"', bytes);
    out_ += '"';
  }

  std::string out_;
};

}  // namespace

std::string otlp_json_line(std::string_view request) {
  JsonWriter writer(3 * request.size());
  writer.message(Type::Request, request);
  return std::move(writer).line();
}

}  // namespace otelprof
