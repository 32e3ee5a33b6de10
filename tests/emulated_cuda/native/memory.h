// Device memory, which is host memory that is labelled with a device and counted, and pinned host memory.
#pragma once

#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <mutex>
#include <unordered_set>

#include "devices.h"

namespace emulated {

constexpr int64_t kBlockBytes = 512;        // CUDA's caching allocator rounds every request up to this
constexpr int64_t kSegmentBytes = 2 << 20;  // and asks the driver for multiples of this

inline int64_t round_up(int64_t bytes, int64_t unit) { return (bytes + unit - 1) / unit * unit; }

// One device's bytes. `reserved` is that of a cache that never fragments: the most since it was last emptied.
// `MemoryCounts` in library.py has the same fields.
struct MemoryCounts {
  int64_t allocated, peak_allocated, reserved, peak_reserved;
};

inline int64_t usable_bytes = 0;
inline std::array<MemoryCounts, kMaxDevices> memory_counts{};
inline std::mutex memory_mutex;

inline void check_room(c10::Device device, int64_t bytes) {
  std::lock_guard lock(memory_mutex);
  TORCH_CHECK_WITH(OutOfMemoryError, memory_counts[device.index()].allocated + bytes <= usable_bytes,
                   "CUDA out of memory. Tried to allocate ", bytes, " bytes on emulated GPU ", +device.index(), ".");
}

inline void count_bytes(c10::Device device, int64_t change) {
  std::lock_guard lock(memory_mutex);
  MemoryCounts& counts = memory_counts[device.index()];
  counts.allocated += change;
  counts.peak_allocated = std::max(counts.peak_allocated, counts.allocated);
  counts.reserved = std::max(counts.reserved, round_up(counts.allocated, kSegmentBytes));
  counts.peak_reserved = std::max(counts.peak_reserved, counts.reserved);
}

// Turns host memory into memory of `device`, without a copy. It is counted until it is freed.
inline c10::DataPtr give_to_device(c10::DataPtr host_memory, int64_t bytes, c10::Device device) {
  struct Block {
    c10::DataPtr memory;
    c10::Device device;
    int64_t bytes;
  };
  auto free_block = [](void* context) {
    auto* block = static_cast<Block*>(context);
    count_bytes(block->device, -block->bytes);
    delete block;
  };
  auto* block = new Block{std::move(host_memory), device, round_up(bytes, kBlockBytes)};
  count_bytes(device, block->bytes);
  return {block->memory.get(), block, free_block, device};
}

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    c10::Device device(c10::kCUDA, current_device);
    check_room(device, bytes);
    return give_to_device(c10::GetCPUAllocator()->allocate(bytes), bytes, device);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

inline DeviceAllocator device_allocator;

// Ordinary host memory whose addresses are remembered, so that `is_pinned` tells the truth.
struct PinnedAllocator final : c10::Allocator {
  static inline auto& addresses = *new std::unordered_set<const void*>;  // never destroyed: tensors may outlive it

  c10::DataPtr allocate(size_t bytes) override {
    auto free_memory = [](void* context) {
      auto* memory = static_cast<c10::DataPtr*>(context);
      std::lock_guard lock(memory_mutex);
      addresses.erase(memory->get());
      delete memory;
    };
    auto* memory = new c10::DataPtr(c10::GetCPUAllocator()->allocate(bytes));
    std::lock_guard lock(memory_mutex);
    addresses.insert(memory->get());
    return {memory->get(), memory, free_memory, c10::Device(c10::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  static bool owns(const void* address) {
    std::lock_guard lock(memory_mutex);
    return addresses.contains(address);
  }
};

inline PinnedAllocator pinned_allocator;

}  // namespace emulated
