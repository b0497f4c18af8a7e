// The stand-in's operations. A few are its own, and the CPU's kernels run all the others.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "memory.h"

namespace standin {

using c10::IntArrayRef;
using std::optional;

inline const c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);

inline at::ScalarType check_options(optional<at::ScalarType> dtype, optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  if (dtype == at::kDouble || dtype == at::kComplexDouble) note("float64");
  return c10::dtype_or_default(dtype);
}

inline Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<at::ScalarType> dtype,
                            optional<at::Layout>, optional<Device> device, optional<bool> pin) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, kDeviceKeys,
                                           check_options(dtype, pin));
}

inline Tensor empty(IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>,
                    optional<Device> device, optional<bool> pin,
                    optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(size, &device_allocator, kDeviceKeys, check_options(dtype, pin),
                                   format);
}

inline void set_shape(const Tensor& tensor, IntArrayRef size, IntArrayRef stride, int64_t offset) {
  auto* impl = tensor.unsafeGetTensorImpl();
  if (stride.empty()) {
    impl->set_sizes_contiguous(size);
    impl->set_storage_offset(offset);
  } else {
    impl->set_sizes_and_strides(size, stride, offset);
  }
  size_t needed =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), offset);
  if (tensor.numel() && needed > tensor.storage().nbytes()) grow(tensor.storage(), needed);
}

inline const Tensor& resize(const Tensor& tensor, IntArrayRef size,
                            optional<at::MemoryFormat> format) {
  if (tensor.sizes() != size) set_shape(tensor, size, {}, tensor.storage_offset());
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return tensor;
}

inline Tensor& set_storage(Tensor& tensor, c10::Storage storage, int64_t offset, IntArrayRef size,
                           IntArrayRef stride) {
  TORCH_CHECK(storage.device() == tensor.device(),
              "Attempted to set the storage of a tensor to a storage on a different device");
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  set_shape(tensor, size, stride, offset);
  return tensor;
}

inline Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!to.numel()) return to;
  std::lock_guard lock(state.mutex);
  bool is_upload = from.is_cpu(), is_download = to.is_cpu(), crosses = is_upload || is_download;
  note(is_upload ? "upload" : is_download ? "download" : "kernel copy_");
  bool is_memcpy = from.is_contiguous() && to.is_contiguous() && from.sizes() == to.sizes() &&
                   from.dtype() == to.dtype() && !from.is_conj() && !from.is_neg();
  const Tensor& host_side = is_upload ? from : to;
  if (crosses && non_blocking && is_memcpy && block_of(host_side.data_ptr())) {
    record_copy(host_side);
    char* address = static_cast<char*>(host_side.data_ptr());
    if (is_upload) {
      state.uploads.push_back({on_host(to), address});
    } else {
      run_uploads();
      state.downloads.push_back({on_host(from).clone(), address});
      memset(address, kGarbage, to.nbytes());
    }
    return to;
  }
  if (!is_upload || !non_blocking) run_uploads();
  if (crosses && !non_blocking) wait(is_upload ? "blocking upload" : "blocking download");
  on_host(to).copy_(on_host(from));
  return to;
}

inline void record_stream(Tensor& tensor, c10::Stream) {
  if (tensor.numel() && tensor.storage().data_ptr().get_deleter() != &DeviceAllocator::release) {
    note("hazard record_stream ignored");
  }
}

// Replace each tensor in an argument or a result by `fn` of it.
template <typename Fn>
void map_tensors(c10::IValue& value, Fn fn) {
  auto one = [&](const Tensor& tensor) { return tensor.defined() ? fn(tensor) : tensor; };
  if (value.isTensor()) {
    value = one(value.toTensor());
  } else if (value.isTensorList()) {
    c10::List<Tensor> list;
    for (const Tensor& tensor : value.toTensorVector()) list.push_back(one(tensor));
    value = list;
  } else if (value.isOptionalTensorList()) {
    c10::List<optional<Tensor>> list;
    for (auto& tensor : value.toOptionalTensorVector()) {
      list.push_back(tensor ? optional<Tensor>(one(*tensor)) : tensor);
    }
    value = list;
  }
}

// One call of a CPU kernel on the device's memory.
class Call {
 public:
  Call(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op),
        stack_(stack),
        name_(op.schema().name().substr(op.schema().name().find("::") + 2)),
        first_(stack.size() - op.schema().arguments().size()) {}

  void run() {
    // Their results, or the shapes of their results, are read by the host.
    static const std::set<std::string> waiting = {"_local_scalar_dense",
                                                  "nonzero",
                                                  "masked_select",
                                                  "equal",
                                                  "_unique2",
                                                  "_unique",
                                                  "unique_dim",
                                                  "unique_consecutive",
                                                  "bincount"};
    must_wait_ = waiting.count(name_) || (name_ == "repeat_interleave" && stack_.back().isNone());
    for (size_t i = 0; first_ + i < stack_.size(); i++) convert_argument(i);
    run_uploads();
    if (name_ == "_index_put_impl_") let_first_repeat_win();
    note("kernel " + name_);
    if (must_wait_) wait(name_);
    op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack_);
    for (auto& operand : operands_) {
      if (operand.is_written) follow_resize(operand);
    }
    for (size_t i = first_; i < stack_.size(); i++) {
      map_tensors(stack_[i], [&](const Tensor& result) { return to_device(result); });
    }
  }

 private:
  struct Operand {
    Tensor given, alias;
    bool is_written;
  };

  void check_device(Device device) {
    if (device.type() == kDevice && !device.has_index()) device = Device(kDevice, current_device);
    TORCH_CHECK(!device_ || *device_ == device,
                "Expected all tensors to be on the same device, but found at least two devices, ",
                *device_, " and ", device, " (in ", name_, ")");
    device_ = device;
  }

  void convert_argument(size_t position) {
    static const std::set<std::string> indexing = {"index", "_index_put_impl_", "index_put_"};
    static const std::set<std::string> no_scalars = {"cat", "stack", "index_select", "gather"};
    auto& value = stack_[first_ + position];
    if (value.isDevice()) {
      check_device(value.toDevice());
      value = Device(at::kCPU);
      return;
    }
    const auto* aliasing = op_.schema().arguments()[position].alias_info();
    bool is_written = aliasing && aliasing->isWrite();
    bool is_indexed = indexing.count(name_) && position == 0;
    bool is_index = indexing.count(name_) && position == 1;
    bool takes_scalar = !no_scalars.count(name_) && !is_written && !is_indexed;
    map_tensors(value, [&](const Tensor& tensor) {
      if (tensor.is_cpu() && is_index) {
        if (tensor.numel()) {
          note("upload");
          wait("upload of a CPU index");
        }
        return tensor;
      }
      if (tensor.is_cpu() && !tensor.dim() && takes_scalar) return tensor;
      check_device(tensor.device());
      must_wait_ |= is_index && tensor.scalar_type() == at::kBool;
      return alias_of(tensor, is_written);
    });
  }

  Tensor alias_of(const Tensor& tensor, bool is_written) {
    for (auto& operand : operands_) {
      if (operand.given.is_same(tensor)) {
        operand.is_written |= is_written;
        return operand.alias;
      }
    }
    operands_.push_back({tensor, on_host(tensor), is_written});
    return operands_.back().alias;
  }

  // On CUDA any of the repeated rows in `t[rows] = values` may win, and on a CPU the last does.
  void let_first_repeat_win() {
    auto indices = stack_[first_ + 1].toOptionalTensorVector();
    Tensor target = stack_[first_].toTensor(), values = stack_[first_ + 2].toTensor();
    bool accumulates = stack_[first_ + 3].toBool();
    if (accumulates || indices.size() != 1 || !indices[0] || values.dim() != target.dim()) return;
    if (indices[0]->dim() != 1 || indices[0]->scalar_type() != at::kLong) return;
    stack_[first_ + 1] = c10::List<optional<Tensor>>({optional<Tensor>(indices[0]->flip(0))});
    stack_[first_ + 2] = values.flip(0);
  }

  // The kernel may have given the alias of an `out=` another shape or other memory.
  static void follow_resize(const Operand& operand) {
    const Tensor &given = operand.given, &alias = operand.alias;
    if (given.sizes() == alias.sizes() && given.strides() == alias.strides() &&
        given.data_ptr() == alias.data_ptr()) {
      return;
    }
    Tensor result = alias.clone();
    set_shape(given, alias.sizes(), alias.strides(), given.storage_offset());
    on_host(given).copy_(result);
  }

  Tensor to_device(const Tensor& result) const {
    for (auto& operand : operands_) {
      if (operand.alias.is_same(result)) return operand.given;
    }
    Tensor out =
        empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, device_, {});
    if (out.numel()) memcpy(out.data_ptr(), result.data_ptr(), out.storage().nbytes());
    return out;
  }

  const c10::OperatorHandle& op_;
  torch::jit::Stack& stack_;
  const std::string name_;
  const size_t first_;  // Where the arguments start on the stack, and later the results.
  optional<Device> device_;
  std::vector<Operand> operands_;
  bool must_wait_ = false;
};

inline void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Call(op, *stack).run();
}

}  // namespace standin
