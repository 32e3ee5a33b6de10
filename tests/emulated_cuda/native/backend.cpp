// Registers the emulated device with torch as its CUDA back end, and exports the functions that library.py declares.

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "generators.h"
#include "host_views.h"
#include "rules.h"

namespace emulated {

const c10::DispatchKeySet kCpuKernel(c10::DispatchKey::CPU);
const c10::DispatchKeySet kCudaTensor(c10::DispatchKey::CUDA);

// Returns whether a call is a matrix product whose tensors are all float16, or all bfloat16.
bool is_half_product(const Call& call) {
  if (!call.is_any({"aten::mm", "aten::bmm", "aten::addmm", "aten::addmm_", "aten::baddbmm"})) return false;
  const at::ScalarType dtype = call.arguments[0].toTensor().scalar_type();
  bool is_half = dtype == at::kHalf || dtype == at::kBFloat16;
  for (const c10::IValue& value : call.arguments) {
    for_each_tensor(value, [&](const at::Tensor& tensor) { is_half &= tensor.scalar_type() == dtype; });
  }
  return is_half;
}

// Runs such a product in float32 and rounds once, as cuBLAS does. Many CPUs are far slower in half precision.
void run_in_float32(const c10::OperatorHandle& op, torch::jit::Stack* stack, size_t first) {
  const at::ScalarType dtype = (*stack)[first].toTensor().scalar_type();
  at::Tensor destination;
  for (size_t position = first; position < stack->size(); position++) {
    c10::IValue& value = (*stack)[position];
    if (op.schema().arguments()[position - first].alias_info()) destination = value.toTensor();
    value = map_tensors(value, [](const at::Tensor& tensor) { return tensor.to(at::kFloat); });
  }
  op.redispatchBoxed(kCpuKernel, stack);
  const at::Tensor product = stack->back().toTensor();
  stack->back() = destination.defined() ? destination.resize_(product.sizes()).copy_(product) : product.to(dtype);
}

// The CUDA kernel of most operators: apply CUDA's rules, and then run the CPU kernel on the same memory.
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const size_t count = schema.arguments().size();
  const size_t first = stack->size() - count;
  const Call call{schema, torch::jit::last(*stack, count)};
  const c10::Device device = find_device(call);
  const c10::DeviceGuard on_device(device);
  check_devices(call, device);
  if (makes_host_wait(call)) report_host_wait();

  HostViews views(device);
  for (size_t position = 0; position < count; position++) {
    c10::IValue& value = (*stack)[first + position];
    if (value.isDevice()) {
      value = c10::Device(c10::kCPU);
    } else if (schema.arguments()[position].name() == "generator") {
      value = host_generator(value.toOptional<at::Generator>(), device);
    } else {
      value = map_tensors(value, [&](const at::Tensor& tensor) { return views.to_host(tensor); });
    }
  }
  {
    // Autograd and autocast have seen this call, and must not see those that the CPU kernel makes.
    c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                      c10::autocast_dispatch_keyset);
    if (is_half_product(call)) {
      run_in_float32(op, stack, first);
    } else {
      op.redispatchBoxed(kCpuKernel, stack);
    }
  }
  views.apply_resizes();
  for (size_t position = first; position < stack->size(); position++) {
    c10::IValue& value = (*stack)[position];
    value = map_tensors(value, [&](const at::Tensor& tensor) { return views.to_device(tensor); });
  }
}

// The CUDA kernel of operators whose CPU kernel suits any device.
void run_unchanged(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Call call{op.schema(), torch::jit::last(*stack, op.schema().arguments().size())};
  const c10::DeviceGuard on_device(find_device(call));
  op.redispatchBoxed(kCpuKernel, stack);
}

bool suits_any_device(const c10::FunctionSchema& schema) {
  const Call call{schema, {}};
  // These only change how a storage is seen. Dropout is made of other operators, and so uses the device's generator.
  return call.is_any({"aten::view", "aten::as_strided", "aten::_reshape_alias", "aten::unfold", "aten::resize_",
                      "aten::is_set_to", "aten::native_dropout"}) ||
         (call.is("aten::set_") && !schema.overload_name().empty());
}

bool needs_cuda_kernel(const c10::OperatorHandle& op) {
  if (op.hasKernelForDispatchKey(c10::DispatchKey::CUDA)) return false;
  // These have one kernel for all devices, which would look for code that only a CUDA build has.
  const Call call{op.schema(), {}};
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU) ||
         call.is_any({"aten::copy_", "aten::convolution", "aten::convolution_backward"});
}

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                 std::optional<at::Device> device, std::optional<bool> pin_memory,
                 std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::DeviceGuard on_device(with_index(device.value()));
  return at::detail::empty_generic(size, &device_allocator, kCudaTensor, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::DeviceGuard on_device(with_index(device.value()));
  return at::detail::empty_strided_generic(size, stride, &device_allocator, kCudaTensor, c10::dtype_or_default(dtype));
}

at::Tensor host_view(const at::Tensor& tensor) { return tensor_on(host_storage_over(tensor.storage()), tensor); }

struct Hooks final : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex getCurrentDevice() const override { return emulated::current_device; }
  c10::Device getDeviceFromPtr(void*) const override { return {c10::kCUDA, emulated::current_device}; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* address) const override { return PinnedAllocator::owns(address); }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generators[with_index({c10::kCUDA, index}).index()];
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<DeviceGenerator>(with_index({c10::kCUDA, index}));
  }
};

C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuard);

TORCH_LIBRARY(emulated_cuda, library) {
  library.def("host_view(Tensor tensor) -> Tensor", torch::dispatch(c10::DispatchKey::CUDA, &host_view));
  library.def("report_host_wait() -> ()", &report_host_wait);
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", &empty);
  library.impl("empty_strided", &empty_strided);
}

}  // namespace emulated

namespace at {
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, emulated::Hooks)
}

using namespace emulated;

extern "C" {

void install_devices(int count, int64_t bytes_per_device) {
  installed_devices = count;
  usable_bytes = bytes_per_device;
  c10::SetAllocator(c10::kCUDA, &device_allocator);
}

// Gives a CUDA kernel to every operator of torch that needs one and has none yet.
void register_kernels() {
  static auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten" || !needs_cuda_kernel(*op)) continue;
    library.impl(c10::toString(name).c_str(), suits_any_device(op->schema())
                                                  ? torch::CppFunction::makeFromBoxedFunction<&run_unchanged>()
                                                  : torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

void set_visible_devices(int count) { visible_devices = count; }

void set_default_generator(int device, c10::GeneratorImpl* generator) {
  default_generators[device] = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

int get_device() { return current_device; }
void set_device(int device) { current_device = device; }
int64_t get_stream(int device) { return current_streams[device]; }
void set_stream(int device, int64_t stream) { current_streams[device] = stream; }

int get_sync_debug_mode() { return sync_debug_mode; }
void set_sync_debug_mode(int mode) { sync_debug_mode = mode; }
int64_t count_host_waits() { return host_waits; }

MemoryCounts get_memory_counts(int device) {
  std::lock_guard lock(memory_mutex);
  return memory_counts[device];
}

void reset_peaks(int device) {
  std::lock_guard lock(memory_mutex);
  MemoryCounts& counts = memory_counts[device];
  counts.peak_allocated = counts.allocated;
  counts.peak_reserved = counts.reserved;
}

void empty_cache() {
  std::lock_guard lock(memory_mutex);
  for (MemoryCounts& counts : memory_counts) counts.reserved = round_up(counts.allocated, kSegmentBytes);
}

}  // extern "C"
