// CUDA's rules for one call of an operator: which devices its tensors may be on, and whether the host waits for it.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>

#include <cmath>
#include <string_view>

#include "devices.h"

namespace emulated {

// An operator's name, such as "aten::add_", with the arguments of one call.
struct Call {
  const c10::FunctionSchema& schema;
  c10::ArrayRef<c10::IValue> arguments;

  bool is(std::string_view name) const { return schema.name() == name; }
  bool is_any(std::initializer_list<std::string_view> names) const {
    return std::find(names.begin(), names.end(), schema.name()) != names.end();
  }
  const c10::IValue& operator[](std::string_view name) const {
    return arguments[schema.argumentIndexWithName(name).value()];
  }
};

// Calls `visit` with each tensor of a value, which may be a list.
template <typename Visitor>
void for_each_tensor(const c10::IValue& value, const Visitor& visit) {
  if (value.isTensor() && value.toTensor().defined()) {
    visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) for_each_tensor(element, visit);
  }
}

// Devices

// Returns the device that runs a call: that of its first CUDA tensor, unless it names one, as `torch.arange` does.
inline c10::Device find_device(const Call& call) {
  std::optional<c10::Device> device;
  for (const c10::IValue& value : call.arguments) {
    if (value.isDevice() && value.toDevice().is_cuda()) return with_index(value.toDevice());
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (!device && tensor.is_cuda()) device = tensor.device();
    });
  }
  TORCH_CHECK(device, "Expected a 'cpu' device type for generator but found 'cuda'");  // nothing else leads here
  return *device;
}

inline bool may_be_on_host(const Call& call, const c10::Argument& argument, const at::Tensor& tensor) {
  if (call.is_any({"aten::index", "aten::_index_put_impl_"}) && argument.name() == "indices") return true;
  if (tensor.dim() > 0) return false;
  // A kernel takes a scalar from the host by value. So it can't write to one, and fused optimizers take only `lr` so.
  if (argument.alias_info() && argument.alias_info()->isWrite()) return false;
  return !call.schema.name().starts_with("aten::_fused_") || argument.name() == "lr";
}

inline void check_devices(const Call& call, c10::Device device) {
  if (call.is("aten::copy_")) return;
  for (size_t position = 0; position < call.arguments.size(); position++) {
    const c10::Argument& argument = call.schema.arguments()[position];
    for_each_tensor(call.arguments[position], [&](const at::Tensor& tensor) {
      TORCH_CHECK(tensor.device() == device || (tensor.is_cpu() && may_be_on_host(call, argument, tensor)),
                  "Expected all tensors to be on the same device, but found at least two devices, ", device, " and ",
                  tensor.device(), "! (argument ", argument.name(), " of ", call.schema.name(), ")");
    });
  }
}

// Waits

// An index on the device that is a mask has to be counted. A host's index that is not a mask is copied, and blocks.
inline bool indexing_waits(const Call& call) {
  int masks_on_device = 0, integers_on_host = 0, indices = 0;
  for_each_tensor(call["indices"], [&](const at::Tensor& index) {
    bool is_mask = index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
    masks_on_device += is_mask && index.is_cuda();
    integers_on_host += !is_mask && index.is_cpu();
    indices++;
  });
  if (call.is("aten::_index_put_impl_") && call["values"].toTensor().is_cpu()) {
    // `x[mask] = 1.0` becomes `masked_fill_`. Under any other index, the number is first copied to the device.
    bool becomes_fill = indices == 1 && masks_on_device == 1 && !call["accumulate"].toBool();
    return !becomes_fill;
  }
  return masks_on_device > 0 || integers_on_host > 0;
}

// With few candidates `isin` compares with each. With more it calls `unique`.
inline bool isin_waits(const Call& call) {
  if (!call.schema.overload_name().starts_with("Tensor_Tensor") || call["assume_unique"].toBool()) return false;
  auto threshold = static_cast<int64_t>(10 * std::pow(call["elements"].toTensor().numel(), 0.145));
  return call["test_elements"].toTensor().numel() >= threshold;
}

// Operators that torch composes of others, such as `item`, `tolist` and `one_hot`, wait through their parts.
inline bool makes_host_wait(const Call& call) {
  if (call.is("aten::copy_")) {
    const at::Tensor& destination = call["self"].toTensor();
    bool crosses = destination.is_cuda() != call["src"].toTensor().is_cuda();
    return crosses && destination.numel() > 0 && !call["non_blocking"].toBool();
  }
  if (call.is_any({"aten::index", "aten::_index_put_impl_"})) return indexing_waits(call);
  if (call.is("aten::isin")) return isin_waits(call);
  if (call.is("aten::repeat_interleave")) return call["output_size"].isNone();
  if (call.is("aten::histc")) return call["min"].toScalar().toDouble() == call["max"].toScalar().toDouble();
  if (call.is_any({"aten::masked_fill_", "aten::index_fill_"})) {  // their kernels take the value as a number
    return call["value"].isTensor() && call["value"].toTensor().is_cuda();
  }
  // These return a value to the host, or a tensor whose shape depends on values.
  return call.is_any({"aten::_local_scalar_dense", "aten::equal", "aten::nonzero", "aten::masked_select",
                      "aten::bincount", "aten::_unique", "aten::_unique2", "aten::unique_dim",
                      "aten::unique_consecutive", "aten::unique_dim_consecutive"});
}

}  // namespace emulated
