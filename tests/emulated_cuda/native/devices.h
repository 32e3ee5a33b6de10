// The devices and their streams: which exist, which are current in each thread, and the host's waits for them.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>

namespace emulated {

constexpr int kMaxDevices = 16;

// The GPUs of the machine, and those that CUDA_VISIBLE_DEVICES showed when CUDA was initialized.
inline int installed_devices = 0;
inline int visible_devices = 0;

inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local std::array<c10::StreamId, kMaxDevices> current_streams{};  // 0 is the default stream

// Returns `device` with an index: "cuda" alone means the current one.
inline c10::Device with_index(c10::Device device) {
  return {c10::kCUDA, device.has_index() ? device.index() : current_device};
}

// The values of `torch.cuda.set_sync_debug_mode`.
enum SyncDebugMode { kSilent, kWarn, kError };

inline std::atomic<int> sync_debug_mode{kSilent};
inline std::atomic<int64_t> host_waits{0};

// torch turns the warning into one of Python, at the line that called into it.
inline void report_host_wait() {
  host_waits++;
  TORCH_CHECK(sync_debug_mode != kError, "called a synchronizing CUDA operation");
  if (sync_debug_mode == kWarn) TORCH_WARN("called a synchronizing CUDA operation");
}

// What torch's C++ asks about devices and streams, as when autograd runs a backward pass on its forward pass's stream.
// Every operation has finished when its call returns, so an event has nothing to wait for.
struct DeviceGuard final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::DeviceIndex deviceCount() const noexcept override { return installed_devices; }

  c10::Device getDevice() const override { return {c10::kCUDA, current_device}; }

  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < visible_devices, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }

  void uncheckedSetDevice(c10::Device device) const noexcept override { current_device = with_index(device).index(); }

  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const noexcept override {
    device = with_index(device);
    return c10::Stream(c10::Stream::UNSAFE, device, current_streams[device.index()]);
  }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, with_index(device));
  }

  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    static std::atomic<c10::StreamId> last_id{0};
    return c10::Stream(c10::Stream::UNSAFE, with_index(device), ++last_id);
  }

  c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    c10::Stream previous = getStream(stream.device());
    current_streams[previous.device_index()] = stream.id();
    return previous;
  }

  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }

  // torch reports this wait, though not one for an event or for a whole device.
  void synchronizeStream(const c10::Stream&) const override { report_host_wait(); }
};

}  // namespace emulated
