#include "sources/pickle/limits.h"

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace otelprof::pickle {
namespace {

// torch's files nest 7 deep, have a container for every 20 bytes or more, and expand to 3 values a byte.
constexpr size_t kMaxDepth = 100;
constexpr size_t kBytesPerContainer = 8;
constexpr uint64_t kValuesPerByte = 16;
// Every file is allowed this many containers and values besides.
constexpr uint64_t kAllowance = 1U << 18U;
constexpr size_t kTextBytesPerValue = 64;

// The opcodes that protocols 2 to 5 use for plain values, named as in Python's `pickletools`.
enum class Opcode : uint8_t {
  Mark = '(',
  EmptyTuple = ')',
  Stop = '.',
  BinBytes = 'B',
  ShortBinBytes = 'C',
  BinFloat = 'G',
  BinInt = 'J',
  BinInt1 = 'K',
  BinInt2 = 'M',
  None = 'N',
  BinUnicode = 'X',
  EmptyList = ']',
  Append = 'a',
  Global = 'c',
  Appends = 'e',
  BinGet = 'h',
  LongBinGet = 'j',
  BinPut = 'q',
  LongBinPut = 'r',
  SetItem = 's',
  Tuple = 't',
  SetItems = 'u',
  EmptyDict = '}',
  Proto = 0x80,
  Tuple1 = 0x85,
  Tuple2 = 0x86,
  Tuple3 = 0x87,
  NewTrue = 0x88,
  NewFalse = 0x89,
  Long1 = 0x8a,
  ShortBinUnicode = 0x8c,
  StackGlobal = 0x93,
  Memoize = 0x94,
  Frame = 0x95,
};

[[noreturn]] void refuse(const std::string& cause) { throw std::invalid_argument(cause); }

// Follows the unpickler's stack and memo, but keeps only the shape of each value.
class Checker {
 public:
  explicit Checker(std::string_view bytes) : bytes_(bytes) {}

  void run() {
    while (true) {
      opcode_start_ = position_;
      const auto opcode = static_cast<Opcode>(take_number(1));
      if (opcode == Opcode::Stop) {
        // Only the values that are inside the result have been counted together.
        require(stack_.size() == 1 && marks_.empty());
        return;
      }
      if (opcode == Opcode::Global || opcode == Opcode::StackGlobal) {
        return;
      }
      follow(opcode);
    }
  }

 private:
  enum class Kind : uint8_t { Scalar, List, Dict, Tuple };

  struct Shape {
    // The values that a walk would visit, this one included.
    uint64_t values = 1;
    Kind kind = Kind::Scalar;
    uint8_t depth = 0;
    // Set once the memo has handed it out. Changing it later would make a cycle, or falsify counts.
    bool is_shared = false;
    // Set once it has been counted as a stack.
    bool is_counted = false;
  };

  // An index into `shapes_`. All short scalars have one of the first two.
  using ShapeId = uint32_t;
  static constexpr ShapeId kShortScalar = 0;
  static constexpr ShapeId kFramesKey = 1;

  void follow(Opcode opcode) {
    switch (opcode) {
      case Opcode::Proto: take(1); break;
      case Opcode::Frame: begin_frame(); break;
      case Opcode::Mark: push_mark(); break;
      case Opcode::None:
      case Opcode::NewTrue:
      case Opcode::NewFalse: push_scalar(0); break;
      case Opcode::BinInt1: push_scalar(1); break;
      case Opcode::BinInt2: push_scalar(2); break;
      case Opcode::BinInt: push_scalar(4); break;
      case Opcode::BinFloat: push_scalar(8); break;
      case Opcode::Long1: push_long(); break;
      case Opcode::ShortBinBytes:
      case Opcode::ShortBinUnicode: push_text(take(take_number(1))); break;
      case Opcode::BinBytes:
      case Opcode::BinUnicode: push_text(take(take_number(4))); break;
      case Opcode::EmptyList: stack_.push_back(new_container(Kind::List)); break;
      case Opcode::EmptyDict: stack_.push_back(new_container(Kind::Dict)); break;
      case Opcode::EmptyTuple: make_tuple(start_of_last(0)); break;
      case Opcode::Tuple1: make_tuple(start_of_last(1)); break;
      case Opcode::Tuple2: make_tuple(start_of_last(2)); break;
      case Opcode::Tuple3: make_tuple(start_of_last(3)); break;
      case Opcode::Tuple: make_tuple(pop_mark()); break;
      case Opcode::Append: extend(Kind::List, start_of_last(1)); break;
      case Opcode::Appends: extend(Kind::List, pop_mark()); break;
      case Opcode::SetItem: extend(Kind::Dict, start_of_last(2)); break;
      case Opcode::SetItems: extend(Kind::Dict, pop_mark()); break;
      case Opcode::Memoize: put(memo_.size()); break;
      case Opcode::BinPut: put(take_number(1)); break;
      case Opcode::LongBinPut: put(take_number(4)); break;
      case Opcode::BinGet: get(take_number(1)); break;
      case Opcode::LongBinGet: get(take_number(4)); break;
      default:
        refuse("it is damaged at byte " + std::to_string(opcode_start_) +
               ", or holds a kind of value that torch does not write");
    }
  }

  void require(bool is_sound) const {
    if (!is_sound) {
      refuse("it is damaged at byte " + std::to_string(opcode_start_));
    }
  }

  std::string_view take(uint64_t count) {
    if (count > bytes_.size() - position_) {
      refuse("it is cut short");
    }
    position_ += count;
    // The unpickler skips bytes when an opcode crosses a frame's end, and would then read other opcodes.
    require(opcode_start_ >= frame_end_ || position_ <= frame_end_);
    return bytes_.substr(position_ - count, count);
  }

  uint64_t take_number(size_t size) {
    uint64_t number = 0;
    for (unsigned shift = 0; const char byte : take(size)) {
      number |= uint64_t{static_cast<uint8_t>(byte)} << shift;
      shift += 8;
    }
    return number;
  }

  void begin_frame() {
    require(opcode_start_ >= frame_end_);
    const uint64_t size = take_number(8);
    if (size > bytes_.size() - position_) {
      refuse("it is cut short");
    }
    frame_end_ = position_ + size;
  }

  void push_scalar(size_t size) {
    take(size);
    stack_.push_back(kShortScalar);
  }

  // Longer numbers could all have one hash, and arithmetic on them is slow.
  void push_long() {
    const std::string_view digits = take(take_number(1));
    if (digits.size() > 9 || (digits.size() == 9 && digits.back() != 0)) {
      refuse("it holds a number of over 64 bits");
    }
    stack_.push_back(kShortScalar);
  }

  void push_text(std::string_view text) {
    if (text.size() < kTextBytesPerValue) {
      stack_.push_back(text == "frames" ? kFramesKey : kShortScalar);
      return;
    }
    stack_.push_back(static_cast<ShapeId>(shapes_.size()));
    shapes_.push_back({.values = 1 + (text.size() / kTextBytesPerValue)});
  }

  ShapeId new_container(Kind kind) {
    if (shapes_.size() > kAllowance + (bytes_.size() / kBytesPerContainer)) {
      refuse("it holds too many lists and dicts for its size");
    }
    shapes_.push_back({.kind = kind, .depth = 1});
    return static_cast<ShapeId>(shapes_.size() - 1);
  }

  static void check_depth(size_t depth) {
    if (depth > kMaxDepth) {
      refuse("it nests over " + std::to_string(kMaxDepth) + " levels deep");
    }
  }

  void check_values(uint64_t values) const {
    if (values > kAllowance + (kValuesPerByte * bytes_.size())) {
      refuse("its shared values expand to over " + std::to_string(kValuesPerByte) + " for each of its bytes");
    }
  }

  void push_mark() {
    marks_.push_back(stack_.size());
    check_depth(marks_.size());
  }

  size_t pop_mark() {
    require(!marks_.empty());
    const size_t start = marks_.back();
    marks_.pop_back();
    return start;
  }

  // The unpickler lets no opcode reach below the last mark.
  [[nodiscard]] size_t floor() const { return marks_.empty() ? 0 : marks_.back(); }

  [[nodiscard]] size_t start_of_last(size_t count) const {
    require(stack_.size() >= floor() + count);
    return stack_.size() - count;
  }

  void make_tuple(size_t start) {
    const ShapeId tuple = new_container(Kind::Tuple);
    move_items(start, shapes_[tuple]);
    stack_.push_back(tuple);
  }

  void extend(Kind kind, size_t start) {
    require(start > floor());
    Shape& container = shapes_[stack_[start - 1]];
    require(container.kind == kind);
    if (container.is_shared) {
      refuse("it holds a list or dict that contains itself, or that changes after it is used");
    }
    move_items(start, container);
  }

  // Takes the stack from `start` on. A dict's keys and values alternate.
  void move_items(size_t start, Shape& container) {
    for (size_t index = start; index < stack_.size(); ++index) {
      Shape& item = shapes_[stack_[index]];
      const bool is_key = container.kind == Kind::Dict && (index - start) % 2 == 0;
      if (is_key && item.kind != Kind::Scalar) {
        refuse("it has a key that is neither text nor a number");
      }
      const bool is_stack = container.kind == Kind::Dict && !is_key && stack_[index - 1] == kFramesKey;
      container.values += is_stack && item.is_counted ? 1 : item.values;
      item.is_counted = item.is_counted || is_stack;
      container.depth = std::max(container.depth, static_cast<uint8_t>(item.depth + 1));
      check_values(container.values);
    }
    check_depth(container.depth);
    stack_.resize(start);
  }

  // Picklers number their memo in order. The unpickler would allocate room for any index.
  void put(uint64_t index) {
    require(index == memo_.size());
    memo_.push_back(stack_[start_of_last(1)]);
  }

  void get(uint64_t index) {
    require(index < memo_.size());
    shapes_[memo_[index]].is_shared = true;
    stack_.push_back(memo_[index]);
  }

  std::string_view bytes_;
  size_t position_ = 0;
  size_t opcode_start_ = 0;
  size_t frame_end_ = 0;
  std::vector<Shape> shapes_{Shape(), Shape()};
  std::vector<ShapeId> stack_;
  std::vector<ShapeId> memo_;
  // Heights of the stack.
  std::vector<size_t> marks_;
};

}  // namespace

void check_limits(std::string_view bytes) { Checker(bytes).run(); }

}  // namespace otelprof::pickle
