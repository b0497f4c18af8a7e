// The stand-in's memory, its queue of late copies, and the log of what happened.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace standin {

using at::Tensor;
using c10::Device;

constexpr auto kDevice = c10::DeviceType::PrivateUse1;
constexpr int kDeviceCount = 2;
constexpr char kGarbage = 0x7b;  // What memory holds until it is written.

inline thread_local c10::DeviceIndex current_device = 0;

// One allocation of pinned memory. It is never given back to the system.
struct Block {
  char* start;
  size_t size;
  bool is_free = false;
  bool is_recorded = false;  // A copy uses it, so it is not handed out until the host waits.
};

// A copy that has not run yet. As on CUDA, it does not keep the host's memory alive.
struct Copy {
  Tensor device_side;
  char* host_side;
};

struct State {
  std::recursive_mutex mutex;
  std::map<char*, Block*> blocks;
  std::vector<Copy> uploads, downloads;
  std::string log;
  bool is_logging = false;
};

// Leaked, since tensors may be freed after the static destructors have run.
inline State& state = *new State;

inline void note(const std::string& event) {
  std::lock_guard lock(state.mutex);
  if (state.is_logging) state.log += event + "\n";
}

inline void run_uploads() {
  std::lock_guard lock(state.mutex);
  for (auto& copy : std::exchange(state.uploads, {})) {
    memcpy(copy.device_side.data_ptr(), copy.host_side, copy.device_side.nbytes());
  }
}

// The host waits for the device, so every queued copy ends.
inline void wait(const std::string& reason) {
  std::lock_guard lock(state.mutex);
  run_uploads();
  note("wait " + reason);
  for (auto& copy : std::exchange(state.downloads, {})) {
    memcpy(copy.host_side, copy.device_side.data_ptr(), copy.device_side.nbytes());
  }
  for (auto& [start, block] : state.blocks) block->is_recorded = false;
}

inline char* allocate_garbage(size_t size) {
  size = (size / 512 + 1) * 512;
  return static_cast<char*>(memset(aligned_alloc(512, size), kGarbage, size));
}

struct DeviceAllocator final : at::Allocator {
  static void release(void* data) { free(data); }

  at::DataPtr allocate(size_t size) override {
    void* data = size ? allocate_garbage(size) : nullptr;
    return {data, data, &release, Device(kDevice, current_device)};
  }

  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

// Like torch's CachingHostAllocator, it rounds up to a power of two and reuses freed blocks.
struct PinnedAllocator final : at::Allocator {
  static void release(void* block) {
    std::lock_guard lock(state.mutex);
    if (block) static_cast<Block*>(block)->is_free = true;
  }

  at::DataPtr allocate(size_t wanted) override {
    if (!wanted) return {nullptr, nullptr, &release, at::kCPU};
    std::lock_guard lock(state.mutex);
    size_t size = 1;
    while (size < wanted) size *= 2;
    Block* found = nullptr;
    for (auto& [start, block] : state.blocks) {
      if (block->is_free && !block->is_recorded && block->size == size) found = block;
    }
    if (!found) {
      found = new Block{allocate_garbage(size), size};
      state.blocks[found->start] = found;
    }
    found->is_free = false;
    return {found->start, found, &release, at::kCPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

inline DeviceAllocator device_allocator;
inline PinnedAllocator pinned_allocator;

// The pinned block that holds an address, if any does.
inline Block* block_of(const void* data) {
  std::lock_guard lock(state.mutex);
  char* address = static_cast<char*>(const_cast<void*>(data));
  auto next = state.blocks.upper_bound(address);
  if (next == state.blocks.begin()) return nullptr;
  Block* block = std::prev(next)->second;
  return address < block->start + block->size ? block : nullptr;
}

// torch finds the block by the storage's context or by its first address, and in no other way.
inline void record_copy(const Tensor& pinned) {
  std::lock_guard lock(state.mutex);
  Block* block = block_of(pinned.data_ptr());
  if (pinned.storage().data_ptr().get_context() == block || pinned.data_ptr() == block->start) {
    block->is_recorded = true;
  } else {
    note("hazard unrecorded copy of pinned memory");
  }
}

inline void grow(const c10::Storage& storage, size_t size) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  run_uploads();
  c10::DeviceGuard guard(storage.device());
  auto fresh = device_allocator.allocate(size);
  if (size && storage.nbytes()) {
    memcpy(fresh.get(), storage.data(), std::min(size, storage.nbytes()));
  }
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(size);
}

// The same memory as a CPU tensor, for the CPU's kernels.
inline Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto* kept = new c10::Storage(tensor.storage());
  auto release = [](void* storage) { delete static_cast<c10::Storage*>(storage); };
  at::DataPtr data(const_cast<void*>(kept->data()), kept, release, at::kCPU);
  c10::Storage storage({}, kept->nbytes(), std::move(data), c10::GetAllocator(at::kCPU), true);
  Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

}  // namespace standin
