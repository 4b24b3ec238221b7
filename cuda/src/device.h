// The current GPU, and CUDA's errors as failures.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>

namespace tilewise::cuda {

constexpr int kWidestHead = 256;  // that the main kernels take; wider heads have kernels of their own

struct Device {
  int capability;  // such as 80 or 90
  int multiprocessors;
  int shared_per_multiprocessor;  // in bytes
  int l2_bytes;
};

// Throws a Failure that says what was being done, unless the call succeeded.
void check(cudaError_t result, const char* action);

Device current_device();

// Whether the current GPU runs this kernel with the instructions of compute capability 9.0. Even a new GPU may be
// running code that was built for older ones.
bool runs_sm90_code(const void* kernel);

// Lets a kernel have more than 48 KB of shared memory. The driver is told only once, unless `again`.
void allow_shared_memory(const void* kernel, int bytes, bool again = false);

// Null if there is a GPU to run on, and otherwise the reason.
const char* device_obstacle();

// Scratch memory for the work that is enqueued on a stream while this object lives.
class StreamMemory {
 public:
  StreamMemory(size_t bytes, cudaStream_t stream);
  ~StreamMemory();
  StreamMemory(const StreamMemory&) = delete;
  StreamMemory& operator=(const StreamMemory&) = delete;

  void* data() const { return data_; }

 private:
  void* data_ = nullptr;
  cudaStream_t stream_;
};

#ifdef __CUDACC__
// From compute capability 9.0, a kernel can start before the one ahead of it in the stream has ended, which hides the
// time of its launch. It must then call wait_for_earlier_kernels before it touches global memory.
enum class Start { kInOrder, kEarly };

__device__ __forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets such a kernel start as soon as every block of this one has come here.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

struct Grid {
  dim3 blocks;
  bool clustered;  // the blocks along y form a cluster

  template <class Blocks>
  Grid(Blocks blocks, bool clustered = false) : blocks(blocks), clustered(clustered) {}
};

// Enqueues a kernel with any amount of dynamic shared memory. Above 48 KB it must be the same at each launch.
template <Start kStart = Start::kInOrder, class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, int threads, int shared_bytes, cudaStream_t stream,
            const Arguments&... arguments) {
  const void* address = reinterpret_cast<const void*>(kernel);
  const bool is_large = shared_bytes > 48 * 1024;
  if (is_large) allow_shared_memory(address, shared_bytes);
  cudaLaunchAttribute attributes[3];
  cudaLaunchConfig_t config{grid.blocks, dim3(threads), static_cast<size_t>(shared_bytes), stream, attributes, 0};
  const auto set = [&](cudaLaunchAttributeID id) -> auto& { return (attributes[config.numAttrs++] = {id}).val; };
  if (grid.clustered) {
    set(cudaLaunchAttributeClusterDimension).clusterDim = {1, grid.blocks.y, 1};
    set(cudaLaunchAttributeClusterSchedulingPolicyPreference).clusterSchedulingPolicyPreference =
        cudaClusterSchedulingPolicyLoadBalancing;
  }
  if (kStart == Start::kEarly && runs_sm90_code(address)) {
    set(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
  }
  cudaError_t result = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (result == cudaErrorInvalidValue && is_large) {  // a new context, as after cudaDeviceReset, has not been told
    cudaGetLastError();
    allow_shared_memory(address, shared_bytes, /*again=*/true);
    result = cudaLaunchKernelEx(&config, kernel, arguments...);
  }
  check(result, "launching a kernel");
}
#endif

}  // namespace tilewise::cuda
