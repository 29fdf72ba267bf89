// Copies between devices, and to and from the host.
#pragma once
#include "ordering.h"

namespace simulator {

const char upload_engine = 0, download_engine = 0;  // Their addresses name the two resources.

// Only dense, pinned memory of the same type is copied while the host goes on.
bool can_be_asynchronous(const Tensor& host, const Tensor& on_device) {
  return host.dtype() == on_device.dtype() && host.is_non_overlapping_and_dense() && is_pinned(host.const_data_ptr());
}

// torch orders such a copy with the current streams of both devices.
void copy_on_devices(Tensor& to, const Tensor& from) {
  auto source = from.device().index(), target = to.device().index();
  current_clock(source).wait_for(current_clock(target));
  launch(source, "copy_", {{from, false}, {to, true}});
  host_view(to).copy_(host_view(from));
  current_clock(target).wait_for(current_clock(source));
}

void download(Tensor& to, const Tensor& from, bool non_blocking) {
  auto device = from.device().index();
  auto values = host_view(from);
  auto kernel = launch(device, "copy to host", {{from, false}}, true, &download_engine);
  if (non_blocking && can_be_asynchronous(to, from)) {
    state.transfers.push_back({kernel, true, to.variable_data(), values.clone()});
    fill_with_nan(to.data_ptr(), to.nbytes());
  } else {
    to.copy_(values);
    host_waits(current_clock(device), "blocking copy to host");
  }
}

void upload(Tensor& to, const Tensor& from, bool non_blocking) {
  auto device = to.device().index();
  auto kernel = launch(device, "copy to GPU", {{to, true}}, true, &upload_engine);
  // A stream that has waited for a download sees its values, though the host has not.
  for (auto& transfer : state.transfers) {
    if (transfer.to_host && transfer.host.is_alias_of(from) && current_clock(device).is_after(transfer.kernel)) {
      transfer.host.copy_(transfer.values);
    }
  }
  host_view(to).copy_(from);
  if (!non_blocking) {
    host_waits(current_clock(device), "blocking copy to GPU");
  } else if (can_be_asynchronous(from, to)) {
    state.transfers.push_back({kernel, false, from.variable_data(), from.clone()});
  }
}

Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  if (to.is_meta() || !to.numel()) {
    return to;
  }
  Lock lock;
  if (!to.is_cuda()) {
    download(to, from, non_blocking);
  } else if (!from.is_cuda()) {
    upload(to, from, non_blocking);
  } else {
    copy_on_devices(to, from);
  }
  return to;
}

}  // namespace simulator
