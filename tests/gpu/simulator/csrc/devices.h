// The interfaces through which torch asks about devices, streams and events.
#pragma once
#include <ATen/detail/CUDAHooksInterface.h>

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "ordering.h"
#include "random.h"

namespace simulator {

// An event is a copy of its stream's clock.
struct DeviceGuardImpl : c10::impl::DeviceGuardImplInterface {
  using Stream = c10::Stream;

  static Stream stream_on(Device device, StreamId id) {
    return Stream(Stream::UNSAFE, Device(c10::kCUDA, index_of(device)), id);
  }

  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return {c10::kCUDA, current_device}; }
  void setDevice(Device device) const override { current_device = index_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Stream getStream(Device device) const override { return stream_on(device, chosen_streams[index_of(device)]); }
  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }

  Device exchangeDevice(Device device) const override {
    auto previous = getDevice();
    setDevice(device);
    return previous;
  }

  Stream getNewStream(Device device, int) const override {
    Lock lock;
    return stream_on(device, state.next_stream++);
  }

  Stream exchangeStream(Stream stream) const override {
    auto previous = getStream(stream.device());
    chosen_streams[stream.device_index()] = stream.id();
    return previous;
  }

  void record(void** event, const Stream& stream, const DeviceIndex, const c10::EventFlag) const override {
    Lock lock;
    delete static_cast<Clock*>(*event);
    *event = new Clock(state.streams[id_of(stream)]);
  }

  void block(void* event, const Stream& stream) const override {
    Lock lock;
    if (event) {
      state.streams[id_of(stream)].wait_for(*static_cast<Clock*>(event));
    }
  }

  // A query says "done", which is only true once the host has waited.
  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }

  bool queryStream(const Stream& stream) const override {
    synchronizeStream(stream);
    return true;
  }

  void synchronizeEvent(void* event) const override {
    if (event) {
      host_waits(*static_cast<Clock*>(event), "event");
    }
  }

  void synchronizeStream(const Stream& stream) const override {
    Lock lock;
    host_waits(state.streams[id_of(stream)], "stream");
  }

  void synchronizeDevice(const DeviceIndex) const override {
    Lock lock;
    Clock all;
    for (auto& [id, clock] : state.streams) {
      all.wait_for(clock);
    }
    host_waits(all, "device");
  }

  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& stream) const override {
    record_stream(pointer, stream);
  }
};

// DistributedDataParallel insists on a timer for its statistics.
struct Timer : c10d::Timer {
  explicit Timer(Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

// torch looks these up once, which is why the library must be loaded before torch is imported.
struct CUDAHooks : at::CUDAHooksInterface {
  CUDAHooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  DeviceIndex deviceCount() const override { return DEVICES; }
  DeviceIndex getCurrentDevice() const override { return simulator::current_device; }
  DeviceIndex current_device() const override { return simulator::current_device; }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  at::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }

  const at::Generator& getDefaultGenerator(DeviceIndex device) const override {
    return generator(device < 0 ? getCurrentDevice() : device);
  }
};

}  // namespace simulator
