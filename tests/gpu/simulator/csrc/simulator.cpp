// A "cuda" device for torch's CPU build: host memory, the CPU's kernels, and CUDA's rules.
// The parts are headers of one translation unit, because parsing torch's headers is most of the build.
#include "copies.h"
#include "devices.h"
#include "operators.h"

namespace simulator {

C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuardImpl);
const bool allocator_is_set = (c10::SetAllocator(c10::kCUDA, &device_allocator), true);

TORCH_LIBRARY(simulator, m) {
  m.def("generator", [](int64_t device) { return generator(device); });
}

TORCH_LIBRARY_IMPL(_, CUDA, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_operator>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("copy_", copy_);
  m.impl("record_stream", [](Tensor& tensor, c10::Stream stream) {
    record_stream(tensor.storage().data_ptr(), stream);
  });
  // These have composite kernels, which torch prefers to a fallback.
  for (auto* name : {"mm", "addmm", "bmm", "native_layer_norm", "native_group_norm"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_operator>());
  }
}

// BackendSelect also sees collectives on CPU tensors, which NCCL must refuse.
TORCH_LIBRARY_IMPL(c10d, BackendSelect, m) {
  for (auto* name :
       {"send", "recv_", "reduce_", "broadcast_", "allreduce_", "allreduce_coalesced_", "allgather_",
        "_allgather_base_", "allgather_into_tensor_coalesced_", "reduce_scatter_", "_reduce_scatter_base_",
        "reduce_scatter_tensor_coalesced_", "gather_", "scatter_", "alltoall_", "alltoall_base_", "barrier"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_operator>());
  }
}

// What Python calls through ctypes.
extern "C" {

void resize_storage(c10::StorageImpl* storage, size_t bytes) {
  c10::DeviceGuard guard(storage->device());
  auto fresh = device_allocator.allocate(bytes);
  if (bytes && storage->nbytes()) {
    memcpy(fresh.get(), storage->data(), std::min(bytes, storage->nbytes()));
  }
  storage->set_data_ptr_noswap(std::move(fresh));
  storage->set_nbytes(bytes);
}

int64_t allocated_bytes(int device) {
  return state.allocated[device];
}

int64_t peak_bytes(int device) {
  return state.peak[device];
}

void reset_peak(int device) {
  state.peak[device] = state.allocated[device];
}

double host_time() {
  return state.host.time;
}

void refuse_cpu_collectives(bool refuse) {
  state.refuses_cpu_collectives = refuse;
}

void set_listener(Listener listener) {
  state.listener = listener;
}

}  // extern "C"
}  // namespace simulator

namespace at {
using simulator::CUDAHooks;
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

namespace c10d {
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, simulator::Timer);
}  // namespace c10d
