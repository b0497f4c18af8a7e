// Registers the stand-in as torch's PrivateUse1 back end. See __init__.py for the rules it keeps.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include "kernels.h"

namespace standin {

using c10::DeviceIndex;
using c10::Stream;

// Each device has one stream, and an event is always done.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kDevice; }
  DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  Device getDevice() const override { return Device(kDevice, current_device); }

  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < kDeviceCount, "invalid device ordinal");
    uncheckedSetDevice(device);
  }

  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }

  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }

  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }

  void synchronizeEvent(void*) const override { wait("event"); }
  void synchronizeStream(const Stream&) const override { wait("stream"); }
  void synchronizeDevice(const DeviceIndex) const override { wait("whole device"); }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  // No `override`, since older versions of torch lack these two.
  bool isBuilt() const { return true; }
  bool isAvailable() const { return true; }

  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return block_of(data); }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    grow(storage, size);
  }

  const at::Generator& getDefaultGenerator(DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize);
  m.impl("_copy_from", copy_from);
  m.impl("record_stream", record_stream);
  m.impl("set_.source_Storage_storage_offset", set_storage);

  // These touch no data, so they are the same on every device.
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, c10::Storage)>(at::native::set_));
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("is_set_to", at::native::is_set_to);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);

  // torch would otherwise go through their `out=` forms, and prepare the operands on the way.
  for (auto name : {"index.Tensor", "cat", "index_copy", "index_copy_", "index_add", "gather"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}

TORCH_LIBRARY_IMPL(aten, Conjugate, m) {
  m.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, Negative, m) {
  m.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

// What Python calls, through ctypes.
extern "C" {

void standin_install() {
  c10::SetAllocator(kDevice, &device_allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

int standin_current_device() { return current_device; }

void standin_set_device(int index) { current_device = index; }

// Returns whether it was logging before.
int standin_set_logging(int is_on) {
  std::lock_guard lock(state.mutex);
  return std::exchange(state.is_logging, is_on);
}

// Empties the log. The text is valid until the next call.
const char* standin_take_log() {
  static std::string taken;
  std::lock_guard lock(state.mutex);
  taken = std::exchange(state.log, {});
  return taken.c_str();
}
}

}  // namespace standin
