// What the simulator knows, and the lock around it.
#pragma once
#include <ATen/core/Tensor.h>

#include <map>
#include <mutex>
#include <set>

// Python's own, declared here so that the build needs no Python headers.
extern "C" {
int PyGILState_Check();
int PyGILState_Ensure();
void PyGILState_Release(int);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

namespace simulator {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;

constexpr int DEVICES = 4;

using StreamId = int64_t;  // Those below DEVICES are the devices' default streams.

// A kernel is known by its stream and its position there.
struct Kernel {
  StreamId stream;
  int64_t position;
};

// A vector clock: the last kernel of each stream that a stream, an event or the host has waited for.
struct Clock {
  std::map<StreamId, int64_t> positions;
  double time = 0;  // Modelled.

  void wait_for(const Clock& other) {
    for (auto [stream, position] : other.positions) {
      positions[stream] = std::max(positions[stream], position);
    }
    time = std::max(time, other.time);
  }

  bool is_after(Kernel kernel) const {
    auto found = positions.find(kernel.stream);
    return found != positions.end() && found->second >= kernel.position;
  }
};

// One kernel's use of a range of bytes.
struct Access {
  Kernel kernel;
  std::string name;
  bool writes;
  size_t begin, end;
  bool before_free = false;  // It was made to an earlier allocation, whose memory this one may have got.
};

// An asynchronous copy to or from pinned memory that the host has not waited for.
struct Transfer {
  Kernel kernel;
  bool to_host;
  Tensor host, values;
};

enum Report { RACE, HOST_WAIT };
using Listener = void (*)(Report, const char*);

struct State {
  std::recursive_mutex mutex;
  std::map<StreamId, Clock> streams;
  StreamId next_stream = DEVICES;
  Clock host;
  std::vector<Transfer> transfers;
  std::map<const void*, double> busy_until;                 // By process group or copy engine.
  std::map<StreamId, std::vector<Access>> freed_accesses;  // By the stream that may get the memory next.
  std::map<const char*, size_t> pinned_sizes;
  int64_t allocated[DEVICES] = {};
  int64_t peak[DEVICES] = {};
  bool refuses_cpu_collectives = false;
  Listener listener = nullptr;
};

State& state = *new State;  // Never destroyed, because tensors outlive static destructors.

thread_local DeviceIndex current_device = 0;
thread_local StreamId chosen_streams[DEVICES] = {};  // 0 is the default stream, as in c10::Stream.

// Whoever holds the lock may need the GIL, as copying a Tensor does. So nobody waits for the lock with the GIL.
// Reports wait until the lock is released, since the listener runs Python code.
class Lock {
 public:
  Lock() {
    if (!state.mutex.try_lock()) {
      void* thread = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
      state.mutex.lock();
      if (thread) {
        PyEval_RestoreThread(thread);
      }
    }
    depth++;
  }

  ~Lock() {
    state.mutex.unlock();
    if (--depth == 0 && reports) {
      std::unique_ptr<Reports> due(std::exchange(reports, nullptr));
      for (auto& [kind, text] : *due) {
        state.listener(kind, text.c_str());
      }
    }
  }

  void report(Report kind, const std::string& text) {
    if (!reports) {
      reports = new Reports;
    }
    reports->emplace_back(kind, text);
  }

 private:
  using Reports = std::vector<std::pair<Report, std::string>>;
  static inline thread_local int depth = 0;
  static inline thread_local Reports* reports = nullptr;
};

DeviceIndex index_of(Device device) {
  return device.has_index() ? device.index() : current_device;
}

StreamId id_of(c10::Stream stream) {
  return stream.id() ? stream.id() : index_of(stream.device());
}

StreamId current_stream(DeviceIndex device) {
  return chosen_streams[device] ? chosen_streams[device] : device;
}

Clock& current_clock(DeviceIndex device) {
  return state.streams[current_stream(device)];
}

}  // namespace simulator
