// Kernels run at once. The clocks say which of them CUDA would have left unordered, and when each would have ended.
#pragma once
#include "memory.h"

namespace simulator {

// A matmul, a collective or a transfer takes one unit of modelled time if it touches a tensor of this many elements.
// All else takes none.
constexpr int64_t TIMED_ELEMENTS = 1000;

struct Operand {
  Tensor tensor;
  bool written;
};

std::string describe_race(const Access& now, const Access& earlier) {
  auto start = c10::str(now.name, now.writes ? " writes" : " reads", " on stream ", now.kernel.stream);
  auto end = c10::str(" on stream ", earlier.kernel.stream);
  if (earlier.before_free) {
    return c10::str(start, " memory that was freed while ", earlier.name, " used it", end);
  }
  return c10::str(start, " unordered with ", earlier.name, earlier.writes ? " writing" : " reading", end);
}

void check_and_record(Allocation& allocation, const Access& now) {
  Lock lock;
  auto& clock = state.streams[now.kernel.stream];
  for (auto& earlier : allocation.accesses) {
    bool overlaps = earlier.begin < now.end && now.begin < earlier.end;
    if (overlaps && (now.writes || earlier.writes) && !clock.is_after(earlier.kernel)) {
      lock.report(RACE, describe_race(now, earlier));
    }
  }
  // Forget an access if whatever races with it also races with this one.
  std::erase_if(allocation.accesses, [&](auto& earlier) {
    bool covered = now.begin <= earlier.begin && earlier.end <= now.end;
    bool superseded = now.writes || (!earlier.writes && earlier.kernel.stream == now.kernel.stream);
    return earlier.before_free || (covered && superseded) || state.host.is_after(earlier.kernel);
  });
  allocation.accesses.push_back(now);
}

// Queues a kernel on the current stream. Kernels that need the same `resource` take turns.
Kernel launch(DeviceIndex device, const std::string& name, const std::vector<Operand>& operands, bool timed = false,
              const void* resource = nullptr) {
  Lock lock;
  auto& clock = current_clock(device);
  clock.wait_for(state.host);
  Kernel kernel{current_stream(device), ++clock.positions[current_stream(device)]};
  bool large = false;
  for (auto& [tensor, written] : operands) {
    large |= tensor.numel() >= TIMED_ELEMENTS;
    if (auto* allocation = tensor.numel() ? allocation_of(tensor.storage().data_ptr()) : nullptr) {
      size_t begin = tensor.storage_offset() * tensor.itemsize();
      check_and_record(*allocation, {kernel, name, written, begin, end_of(tensor)});
    }
  }
  double duration = timed && large ? 1 : 0;
  if (resource) {
    clock.time = state.busy_until[resource] = std::max(clock.time, state.busy_until[resource]) + duration;
  } else {
    clock.time += duration;
  }
  return kernel;
}

bool was_changed(const Transfer& transfer) {
  auto& host = transfer.host;
  return host.is_contiguous() && memcmp(host.const_data_ptr(), transfer.values.const_data_ptr(), host.nbytes());
}

// The host catches up with a clock. Copies to the host arrive, and those from it are checked.
void host_waits(Clock clock, const std::string& reason) {
  Lock lock;
  state.host.wait_for(clock);
  lock.report(HOST_WAIT, reason);
  for (auto& transfer : std::exchange(state.transfers, {})) {
    if (!state.host.is_after(transfer.kernel)) {
      state.transfers.push_back(transfer);
    } else if (transfer.to_host) {
      transfer.host.copy_(transfer.values);
    } else if (was_changed(transfer)) {
      lock.report(RACE, "the host changed pinned memory that a copy to the GPU was still reading");
    }
  }
}

}  // namespace simulator
