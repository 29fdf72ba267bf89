// Each device has random numbers of its own.
#pragma once
#include <ATen/CPUGeneratorImpl.h>

#include "state.h"

namespace simulator {

at::Generator& generator(DeviceIndex device) {
  static auto& generators = *new std::map<DeviceIndex, at::Generator>;
  if (!generators.contains(device)) {
    generators[device] = at::detail::createCPUGenerator(c10::default_rng_seed_val);
  }
  return generators[device];
}

void swap_with_cpu(at::Generator& own) {
  auto cpu = at::detail::getDefaultCPUGenerator();
  auto cpu_state = cpu.get_state();
  cpu.set_state(own.get_state());
  own.set_state(cpu_state);
}

// The CPU's kernels draw from the CPU's generator, so the device's state takes its place while one runs.
// Holding the GIL keeps other devices' threads, and Python's get_rng_state and set_rng_state, away from it meanwhile.
class DeviceRandomness {
 public:
  explicit DeviceRandomness(DeviceIndex device) : own(generator(device)), gil(PyGILState_Ensure()) {
    swap_with_cpu(own);
  }

  ~DeviceRandomness() {
    swap_with_cpu(own);
    PyGILState_Release(gil);
  }

 private:
  at::Generator& own;
  const int gil;
};

}  // namespace simulator
