// Describes a range's arguments. This never reads a tensor's data or any text, never calls a method
// that a tensor can override, and keeps no reference.
#include <ATen/core/ivalue.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <string>
#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>

#include "probe.h"

namespace probe {
namespace {

constexpr size_t kMaxElements = 64;

const char* device_name(c10::DeviceType type) {
  static const auto& names = *[] {
    auto* all = new std::array<std::string, c10::COMPILE_TIME_MAX_DEVICE_TYPES>;
    for (size_t each = 0; each < all->size(); ++each) {
      const auto known = static_cast<c10::DeviceType>(each);
      // Asking for the private backend's name would stop a plug-in from setting it.
      const bool named = c10::isValidDeviceType(known) && known != c10::DeviceType::PrivateUse1;
      (*all)[each] = named ? c10::DeviceTypeName(known, true) : "privateuseone";
    }
    return all;
  }();
  return names.at(static_cast<size_t>(type)).c_str();
}

const char* layout_name(c10::DispatchKeySet keys) {
  if (keys.has_any(c10::sparse_ks)) {
    return "sparse_coo";
  }
  if (keys.has_any(c10::sparse_csr_ks)) {
    return "sparse_compressed";
  }
  if (keys.has(c10::DispatchKey::NestedTensor)) {
    return "nested";
  }
  return keys.has_any(c10::mkldnn_ks) ? "mkldnn" : nullptr;
}

// A subclass answers this in Python, and a wrapper may pass it on to one.
int32_t device_index(const c10::TensorImpl& tensor) {
  constexpr c10::DispatchKeySet kAsksOthers{c10::DispatchKey::Python, c10::DispatchKey::Functionalize};
  return tensor.key_set().has_any(kAsksOthers) ? -1 : tensor.device().index();
}

const char* scope_name(at::RecordScope scope) {
  switch (scope) {
    case at::RecordScope::FUNCTION: return "function";
    case at::RecordScope::BACKWARD_FUNCTION: return "backward_function";
    case at::RecordScope::TORCHSCRIPT_FUNCTION: return "torchscript_function";
    case at::RecordScope::USER_SCOPE: return "user_scope";
    default: return "other";
  }
}

class Writer {
 public:
  void add(const c10::IValue& value) {
    if (value.isTensor()) {
      add_tensor(*value.unsafeToTensorImpl());
    } else if (value.isTensorList()) {
      add_list(OtelprofInput::kTensorList, value.toListRef());
    } else if (value.isList() && std::ranges::all_of(value.toListRef(), is_number)) {
      add_list(OtelprofInput::kScalarList, value.toListRef());
    } else if (value.isInt()) {
      put(OtelprofInput{OtelprofInput::kInteger, 0, value.toInt()});
    } else if (value.isDouble()) {
      put(OtelprofInput{OtelprofInput::kReal, 0, std::bit_cast<int64_t>(value.toDouble())});
    } else if (value.isBool()) {
      put(OtelprofInput{OtelprofInput::kBoolean, 0, value.toBool() ? 1 : 0});
    } else {
      put(OtelprofInput{});
    }
  }

  [[nodiscard]] const char* data() const { return bytes_.data(); }
  [[nodiscard]] uint32_t size() const { return static_cast<uint32_t>(size_); }
  [[nodiscard]] bool has_room_for_an_argument() const { return has_room(kLargestTensor); }

 private:
  static constexpr size_t kMaxDimensions = 16;
  static constexpr size_t kLargestTensor =
      sizeof(OtelprofInput) + sizeof(OtelprofTensor) + (2 * kMaxDimensions * sizeof(int64_t));
  // A list leaves this much for the arguments after it.
  static constexpr size_t kReserve = 2048;

  // A symbolic number is none of these.
  static bool is_number(const c10::IValue& value) {
    return value.isInt() || value.isDouble() || value.isBool();
  }

  [[nodiscard]] bool has_room(size_t bytes) const { return size_ + bytes <= bytes_.size(); }

  template <class T>
  void put(const T& value) {
    std::memcpy(&bytes_[size_], &value, sizeof value);
    size_ += sizeof value;
  }

  void add_list(OtelprofInput::Tag tag, c10::ArrayRef<c10::IValue> elements) {
    const size_t start = size_;
    OtelprofInput list{tag, 0, static_cast<int64_t>(elements.size())};
    put(list);
    while (list.count < std::min(elements.size(), kMaxElements) && has_room(kLargestTensor + kReserve)) {
      add(elements[list.count++]);
    }
    std::memcpy(&bytes_[start], &list, sizeof list);
  }

  void add_tensor(const c10::TensorImpl& tensor) {
    if (&tensor == c10::UndefinedTensorImpl::singleton()) {
      put(OtelprofInput{});
      return;
    }
    const char* layout = layout_name(tensor.key_set());
    const bool plain =
        layout == nullptr && !tensor.has_symbolic_sizes_strides() && !tensor.is_python_dispatch();
    const bool has_sizes = plain && tensor.sizes_default().size() <= kMaxDimensions;
    const c10::IntArrayRef sizes = has_sizes ? tensor.sizes_default() : c10::IntArrayRef();
    c10::StorageImpl* storage = plain ? tensor.unsafe_storage().unsafeGetStorageImpl() : nullptr;
    put(OtelprofInput{OtelprofInput::kTensor, static_cast<uint32_t>(sizes.size()), 0});
    put(OtelprofTensor{.storage = storage != nullptr ? reinterpret_cast<uintptr_t>(
                                                           storage->_mutable_data_ptr_no_checks().get())
                                                     : 0,
                       .dtype = dtype_name(tensor.dtype().toScalarType()),
                       .layout = layout != nullptr ? layout : "strided",
                       .device = {device_name(tensor.device_type()), device_index(tensor)},
                       .element_size = static_cast<uint32_t>(tensor.dtype().itemsize()),
                       .has_sizes = has_sizes,
                       .requires_grad = tensor.requires_grad()});
    for (const c10::IntArrayRef numbers : {sizes, has_sizes ? tensor.strides_default() : sizes}) {
      for (const int64_t number : numbers) {
        put(number);
      }
    }
  }

  std::array<char, 12'000> bytes_;
  size_t size_ = 0;
};

void describe_collective() {
  const auto* info = dynamic_cast<torch::ParamCommsDebugInfo*>(
      c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PARAM_COMMS_INFO));
  if (info != nullptr) {
    const OtelprofCollective collective{info->getInMessageNelems(),
                                        static_cast<int64_t>(c10::elementSize(info->getDType())),
                                        info->getWorldSize(), dtype_name(info->getDType())};
    core.describe_collective(&collective, info->getProcessGroupName().c_str());
  }
}

}  // namespace

// Spelt as torch.profiler spells them.
const char* dtype_name(c10::ScalarType type) {
  static const auto& names = *[] {
    auto* all = new std::array<std::string, static_cast<size_t>(c10::ScalarType::NumOptions)>;
    for (size_t each = 0; each < all->size(); ++each) {
      (*all)[each] = c10::scalarTypeToTypeMeta(static_cast<c10::ScalarType>(each)).name();
    }
    return all;
  }();
  return names.at(static_cast<size_t>(type)).c_str();
}

std::unique_ptr<at::ObserverContext> describe(const at::RecordFunction& range) {
  const OtelprofOp op{token_of(range), range.seqNr(), range.threadId(),
                      range.seqNr() >= 0 ? range.forwardThreadId() : 0, scope_name(range.scope())};
  try {
    Writer inputs;
    for (const c10::IValue& value : range.inputs()) {
      if (inputs.has_room_for_an_argument()) {
        inputs.add(value);
      }
    }
    core.describe(&op, inputs.data(), inputs.size());
    if (range.isNcclMeta()) {
      describe_collective();
    }
  } catch (const std::exception&) {
    // A kind of tensor that is newer than this code.
    core.describe(&op, nullptr, 0);
  }
  return nullptr;
}

}  // namespace probe
