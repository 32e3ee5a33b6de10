// Random numbers. Each device has a generator of its own, so code that seeds only the CPU's is found out.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "devices.h"

namespace emulated {

// A generator that says it belongs to a device, around the CPU generator from which the kernels draw.
struct DeviceGenerator final : c10::GeneratorImpl {
  at::Generator on_host = at::detail::createCPUGenerator();

  explicit DeviceGenerator(c10::Device device) : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  // The state is seeded with other bits than the CPU's, since on a card one seed gives the two different numbers.
  static constexpr uint64_t kSeedMask = 0x5bd1e995;
  void set_current_seed(uint64_t seed) override { on_host.set_current_seed(seed ^ kSeedMask); }
  uint64_t current_seed() const override { return on_host.current_seed() ^ kSeedMask; }
  uint64_t seed() override { return on_host.seed() ^ kSeedMask; }

  void set_offset(uint64_t offset) override { on_host.set_offset(offset); }
  uint64_t get_offset() const override { return on_host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { on_host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return on_host.unsafeGetGeneratorImpl()->get_state();
  }

  DeviceGenerator* clone_impl() const override {
    auto* copy = new DeviceGenerator(device());
    copy->on_host = on_host.clone();
    return copy;
  }
};

// Those of `torch.cuda.default_generators`. They are never destroyed, because Python may have ended by then.
inline auto& default_generators = *new std::array<at::Generator, kMaxDevices>;

// Returns the CPU generator for an operation on `device` that was given `generator`, or none.
inline at::Generator host_generator(const std::optional<at::Generator>& generator, c10::Device device) {
  const at::Generator& chosen = generator && generator->defined() ? *generator : default_generators[device.index()];
  TORCH_CHECK(chosen.device().is_cuda(), "Expected a 'cuda' device type for generator but found '",
              chosen.device().type(), "'");
  return chosen.get<DeviceGenerator>()->on_host;
}

}  // namespace emulated
