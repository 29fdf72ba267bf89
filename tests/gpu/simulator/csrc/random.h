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

// The CPU's kernels draw from the CPU's generator, so the device's state takes its place while one runs.
void swap_random_state(DeviceIndex device) {
  auto cpu = at::detail::getDefaultCPUGenerator();
  auto cpu_state = cpu.get_state();
  cpu.set_state(generator(device).get_state());
  generator(device).set_state(cpu_state);
}

}  // namespace simulator
