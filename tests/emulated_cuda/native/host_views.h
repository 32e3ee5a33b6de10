// Showing a call's CUDA tensors to a CPU kernel as host tensors, and turning what it made into CUDA tensors.
//
// The CUDA tensors keep their device throughout, so other threads may use them meanwhile.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <vector>

#include "memory.h"

namespace emulated {

inline void copy_layout(const at::Tensor& to, const at::Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

// Returns a tensor like `model` on `storage`, whose device it takes.
inline at::Tensor tensor_on(c10::Storage storage, const at::Tensor& model) {
  c10::DispatchKeySet keys(storage.device().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
  copy_layout(tensor, model);
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

// Returns a host storage over the memory of a device's storage, which it keeps alive.
inline c10::Storage host_storage_over(const c10::Storage& storage) {
  auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  c10::DataPtr memory(const_cast<void*>(storage.data()), new c10::Storage(storage), release, c10::Device(c10::kCPU));
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(memory), c10::GetCPUAllocator(), true};
}

// Returns `value` with `convert` applied to each of its tensors.
template <typename Converter>
c10::IValue map_tensors(const c10::IValue& value, const Converter& convert) {
  if (value.isTensor() && value.toTensor().defined()) return convert(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) list.push_back(map_tensors(element, convert));
  return list;
}

// The host tensors of one call. Tensors that are the same, or share a storage, are and do so on both sides.
class HostViews {
 public:
  explicit HostViews(c10::Device device) : device_(device) {}

  at::Tensor to_host(const at::Tensor& tensor) {
    for (const auto& pair : tensors_) {
      if (pair.given.is_same(tensor)) return pair.host;
    }
    at::Tensor host = tensor.is_cuda() ? tensor_on(storage_to_host(tensor.storage()), tensor) : tensor;
    tensors_.push_back({tensor, host});
    return host;
  }

  // A kernel resizes its `out=` tensors. This does the same to the CUDA tensors for which they stand.
  void apply_resizes() {
    for (const auto& [given, host] : storages_) {
      if (host.nbytes() == given.nbytes()) continue;
      given.set_data_ptr_noswap(take_memory(host));
      given.set_nbytes(host.nbytes());
    }
    for (const auto& [given, host] : tensors_) {
      if (given.sizes() != host.sizes() || given.strides() != host.strides()) copy_layout(given, host);
    }
  }

  // Returns a kernel's result as the caller must see it: one of its arguments, or a new CUDA tensor.
  at::Tensor to_device(const at::Tensor& result) {
    for (const auto& pair : tensors_) {
      if (pair.host.is_same(result)) return pair.given;
    }
    return tensor_on(storage_to_device(result.storage()), result);
  }

 private:
  template <typename T>
  struct Pair {
    T given, host;
  };

  c10::Storage storage_to_host(const c10::Storage& storage) {
    for (const auto& pair : storages_) {
      if (pair.given.is_alias_of(storage)) return pair.host;
    }
    storages_.push_back({storage, host_storage_over(storage)});
    return storages_.back().host;
  }

  c10::Storage storage_to_device(const c10::Storage& host) {
    for (const auto& pair : storages_) {
      if (pair.host.is_alias_of(host)) return pair.given;
    }
    c10::Storage storage(c10::Storage::use_byte_size_t(), host.nbytes(), take_memory(host), &device_allocator, true);
    storages_.push_back({storage, host});
    return storage;
  }

  c10::DataPtr take_memory(const c10::Storage& host) {
    check_room(device_, host.nbytes());
    return give_to_device(host.set_data_ptr(c10::DataPtr()), host.nbytes(), device_);
  }

  c10::Device device_;
  std::vector<Pair<at::Tensor>> tensors_;
  std::vector<Pair<c10::Storage>> storages_;
};

}  // namespace emulated
