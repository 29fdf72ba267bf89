// Every other operator and collective: check the devices, run the CPU's kernel on the same bytes, and queue it.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "ordering.h"
#include "random.h"

namespace simulator {

// Applies `function` to a tensor, or to each tensor of a list.
c10::IValue map_tensors(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor() && value.toTensor().defined()) {
    return function(value.toTensor());
  }
  if (!value.isList()) {
    return value;
  }
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) {
    list.set(i, map_tensors(list.get(i), function));
  }
  return list;
}

class OperatorCall {
 public:
  OperatorCall(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op(op),
        name(op.schema().name()),
        is_collective(name.starts_with("c10d::")),
        stack(stack),
        first(stack.size() - op.schema().arguments().size()) {
  }

  void run() {
    find_device();
    if (is_collective && !device) {
      TORCH_CHECK(!state.refuses_cpu_collectives || name == "c10d::barrier",
                  "No backend type associated with device type cpu");
      return run_cpu_kernel();
    }
    TORCH_CHECK(device, "The simulated GPU has no ", name);
    c10::DeviceGuard guard(*device);
    if (launches_nothing()) {
      return run_cpu_kernel();
    }
    arguments_to_host();
    convert_for_softmax();
    if (op.hasTag(at::Tag::nondeterministic_seeded)) {
      DeviceRandomness randomness(device->index());
      run_cpu_kernel();
    } else {
      run_cpu_kernel();
    }
    finish_collective();
    results_to_device();
    Lock lock;
    launch(device->index(), name, operands, is_collective || name.ends_with("mm"), process_group);
    if (host_needs_result()) {
      host_waits(current_clock(device->index()), name);
    }
  }

 private:
  const c10::OperatorHandle& op;
  const std::string& name;
  const bool is_collective;
  torch::jit::Stack& stack;
  const size_t first;  // Where the arguments start on the stack, and later the results.
  std::optional<Device> device;
  std::vector<Operand> operands;
  std::vector<Tensor> host_views;  // One for each operand that is an argument.
  const void* process_group = nullptr;

  void run_cpu_kernel() {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  }

  void find_device() {
    for (size_t i = first; i < stack.size(); i++) {
      map_tensors(stack[i], [&](const Tensor& tensor) {
        if (tensor.is_cuda() && !device) {
          device = tensor.device();
        }
        return tensor;
      });
    }
  }

  bool launches_nothing() const {
    auto& results = op.schema().returns();
    bool is_view = !results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite();
    return is_view || name == "aten::set_" || name == "aten::resize_" || name == "aten::is_set_to";
  }

  bool is_written(const c10::Argument& argument) const {
    if (is_collective) {  // Their schemas do not say.
      return argument.name().find("input") == std::string::npos;
    }
    return argument.alias_info() && argument.alias_info()->isWrite();
  }

  void check_placement(const Tensor& tensor, const c10::Argument& argument) const {
    bool may_be_on_cpu = !is_collective && !is_written(argument) && (tensor.dim() == 0 || argument.name() == "indices");
    TORCH_CHECK(tensor.device() == *device || (tensor.is_cpu() && may_be_on_cpu),
                "Expected all tensors to be on the same device, but found at least two devices, ", *device, " and ",
                tensor.device(), "! (", name, ")");
    TORCH_CHECK(!is_collective || tensor.is_non_overlapping_and_dense() || name == "c10d::allgather_",
                "Tensors must be contiguous (", name, ")");
  }

  void arguments_to_host() {
    size_t position = first;
    for (auto& argument : op.schema().arguments()) {
      auto& value = stack[position++];
      if (is_collective && argument.name() == "process_group") {
        process_group = value.toObject()->getSlot(0).toCapsule().get();
      }
      value = map_tensors(value, [&](const Tensor& tensor) {
        check_placement(tensor, argument);
        if (!tensor.is_cuda()) {
          return tensor;
        }
        operands.push_back({tensor, is_written(argument)});
        host_views.push_back(host_view(tensor));
        // NCCL takes any shape here, and gloo does not.
        bool is_flattened = name.ends_with("_base_") && name != "c10d::alltoall_base_";  // That one cuts by rows.
        return is_flattened ? host_views.back().view(-1) : host_views.back();
      });
    }
  }

  // Only CUDA's softmax goes from float16 to float32 in one step, and back.
  void convert_for_softmax() {
    if ((name == "aten::_softmax" || name == "aten::_log_softmax") && stack[first + 2].toBool()) {
      stack[first] = stack[first].toTensor().to(at::kFloat);
      stack[first + 2] = false;
    } else if (name.ends_with("softmax_backward_data")) {
      for (size_t i : {first, first + 1}) {
        stack[i] = stack[i].toTensor().to(stack[first + 3].toScalarType());
      }
    }
  }

  void finish_collective() {
    for (size_t i = first; is_collective && i < stack.size(); i++) {
      if (stack[i].isObject()) {
        stack[i].toCustomClass<c10d::Work>()->wait();
      }
    }
  }

  void results_to_device() {
    for (size_t i = 0; i < host_views.size(); i++) {
      if (auto& tensor = operands[i].tensor; tensor.sizes() != host_views[i].sizes()) {  // An `out=` was resized.
        tensor.resize_(host_views[i].sizes());
        host_view(tensor).copy_(host_views[i]);
      }
    }
    for (size_t i = first; i < stack.size(); i++) {
      stack[i] = map_tensors(stack[i], [&](const Tensor& result) { return to_device(result); });
    }
  }

  Tensor to_device(const Tensor& result) {
    for (size_t i = 0; i < host_views.size(); i++) {
      if (result.is_same(host_views[i]) || (is_collective && result.is_alias_of(host_views[i]))) {
        return operands[i].tensor;
      }
    }
    auto dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
    auto copy = empty_strided(dense.sizes(), dense.strides(), dense.scalar_type(), {}, device, {});
    host_view(copy).copy_(dense);
    operands.push_back({copy, true});
    return copy;
  }

  // A number, or a shape that depends on the values.
  bool host_needs_result() const {
    bool returns_number = std::any_of(stack.begin() + first, stack.end(), [](auto& value) { return value.isScalar(); });
    return returns_number || name == "aten::nonzero" || name == "aten::masked_select";
  }
};

void run_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  OperatorCall(op, *stack).run();
}

}  // namespace simulator
