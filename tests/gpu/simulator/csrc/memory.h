// Device memory and pinned memory. Both are host memory.
#pragma once
#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>

#include "state.h"

namespace simulator {

// Bytes that are not ready are NaN in every float type, so that reading them too early shows in the numbers.
void fill_with_nan(void* data, size_t bytes) {
  memset(data, 0xFF, bytes);
}

struct Allocation {
  void* data;
  size_t bytes;
  DeviceIndex device;
  StreamId stream;
  std::set<StreamId> recorded_streams;
  std::vector<Access> accesses;
};

// As in CUDA's caching allocator, the allocation's own stream may reuse the memory at once, whoever still uses it.
void free_allocation(void* context) {
  Lock lock;
  std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
  for (auto& access : allocation->accesses) {
    auto stream = access.kernel.stream;
    if (stream != allocation->stream && !allocation->recorded_streams.contains(stream) && !access.before_free) {
      state.freed_accesses[allocation->stream].push_back({access.kernel, access.name, true, 0, SIZE_MAX, true});
    }
  }
  state.allocated[allocation->device] -= allocation->bytes;
  c10::free_cpu(allocation->data);
}

Allocation* allocation_of(const c10::DataPtr& pointer) {
  return pointer.cast_context<Allocation>(free_allocation);
}

void record_stream(const c10::DataPtr& pointer, c10::Stream stream) {
  Lock lock;
  if (auto* allocation = allocation_of(pointer)) {
    allocation->recorded_streams.insert(id_of(stream));
  }
}

struct HostBackedAllocator : c10::Allocator {
  void copy_data(void* to, const void* from, size_t bytes) const override {
    memcpy(to, from, bytes);
  }
};

struct DeviceAllocator : HostBackedAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    Device device(c10::kCUDA, current_device);
    if (!bytes) {
      return {nullptr, device};
    }
    Lock lock;
    auto stream = current_stream(current_device);
    auto& unfinished = state.freed_accesses[stream];
    std::erase_if(unfinished, [&](auto& access) {
      return state.streams[stream].is_after(access.kernel) || state.host.is_after(access.kernel);
    });
    auto* allocation = new Allocation{c10::alloc_cpu(bytes), bytes, current_device, stream, {}, unfinished};
    fill_with_nan(allocation->data, bytes);
    state.allocated[current_device] += bytes;
    state.peak[current_device] = std::max(state.peak[current_device], state.allocated[current_device]);
    return {allocation->data, allocation, free_allocation, device};
  }
} device_allocator;

struct PinnedAllocator : HostBackedAllocator {
  static void release(void* data) {
    Lock lock;
    state.pinned_sizes.erase(static_cast<char*>(data));
    c10::free_cpu(data);
  }

  c10::DataPtr allocate(size_t bytes) override {
    Lock lock;
    void* data = c10::alloc_cpu(bytes);
    state.pinned_sizes[static_cast<char*>(data)] = bytes;
    return {data, data, release, Device(c10::kCPU)};
  }
} pinned_allocator;

bool is_pinned(const void* data) {
  Lock lock;
  auto* address = static_cast<const char*>(data);
  auto next = state.pinned_sizes.upper_bound(address);
  if (next == state.pinned_sizes.begin()) {
    return false;
  }
  auto [start, bytes] = *std::prev(next);
  return address < start + bytes;
}

// Where a tensor's last element ends in its storage, in bytes.
size_t end_of(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
}

// A CPU tensor on the same bytes.
Tensor host_view(const Tensor& tensor) {
  if (!tensor.is_cuda()) {
    return tensor;
  }
  size_t bytes = tensor.storage().nbytes();
  TORCH_CHECK(!tensor.numel() || end_of(tensor) <= bytes,
              "CUDA error: an illegal memory access was encountered (the tensor's storage was freed)");
  c10::DataPtr borrowed(const_cast<void*>(tensor.storage().data()), Device(c10::kCPU));
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, std::move(borrowed), c10::GetCPUAllocator(), true);
  auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                       tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return view;
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<Device> device, std::optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator,
                                           c10::DispatchKeySet(c10::DispatchKey::CUDA), c10::dtype_or_default(dtype));
}

Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<Device> device, std::optional<bool> pin, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(sizes, &device_allocator, c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

}  // namespace simulator
