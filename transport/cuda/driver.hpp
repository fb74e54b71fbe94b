#pragma once

/// Every call that takes a tensor also takes one on an NVIDIA GPU. Running needs driver 525 or
/// later, and a Volta GPU or later. Building needs the CUDA Toolkit 12 or later, which `CUDA_HOME`
/// can name; without one, the build leaves GPU support out.
///
/// The driver is loaded when GPU memory is first used, or when a Python actor is made on a rank
/// whose GPU is not the first. So the same binary runs on a host with no driver. Shardwire works in
/// the CUDA context that owns the memory, and leaves the caller's current context as it was.
///
/// Strided copies, casts, digests, quantising, and finding and applying deltas all run on the GPU.
/// As on the host, a cast fails if a finite value would become infinite. An atomic on a word in GPU
/// memory runs as a kernel at its owner.

// This header loads libcuda at run time. Only transport/cuda/ includes cuda.h, and absent.cpp takes
// its place in a build with no toolkit. The kernels are embedded as PTX. Their bodies are plain C++
// that shares the CPU's indexing and rounding code, so that the tests' stand-in for the driver can
// run them.

#include <cuda.h>

#include "shardwire/net/sockets/event_loop.hpp"
#include "shardwire/transport/cuda/memory.hpp"

// cuda.h turns some of these names into versioned ones, such as cuMemAlloc_v2.
// clang-format off
#define SHARDWIRE_CUDA_CALLS(each) \
  each(cuCtxGetDevice) each(cuCtxGetId) \
  each(cuCtxPopCurrent) each(cuCtxPushCurrent) \
  each(cuDeviceGet) each(cuDeviceGetAttribute) \
  each(cuDeviceGetCount) each(cuDeviceGetName) \
  each(cuDeviceGetPCIBusId) each(cuDevicePrimaryCtxRetain) \
  each(cuDeviceTotalMem) each(cuEventCreate) \
  each(cuEventDestroy) each(cuEventQuery) \
  each(cuEventRecord) each(cuFlushGPUDirectRDMAWrites) \
  each(cuGetErrorName) each(cuInit) \
  each(cuIpcCloseMemHandle) each(cuIpcGetMemHandle) \
  each(cuIpcOpenMemHandle) each(cuLaunchKernel) \
  each(cuMemAddressFree) each(cuMemAddressReserve) \
  each(cuMemAlloc) each(cuMemExportToShareableHandle) \
  each(cuMemFree) each(cuMemGetAddressRange) \
  each(cuMemGetHandleForAddressRange) each(cuMemHostGetDevicePointer) \
  each(cuMemHostRegister) each(cuMemHostUnregister) \
  each(cuMemImportFromShareableHandle) each(cuMemMap) \
  each(cuMemRelease) each(cuMemRetainAllocationHandle) \
  each(cuMemSetAccess) each(cuMemUnmap) \
  each(cuMemcpyAsync) each(cuModuleGetFunction) \
  each(cuModuleLoadData) each(cuPointerGetAttributes) \
  each(cuPointerSetAttribute) each(cuStreamCreate) \
  each(cuStreamGetCtx) each(cuStreamIsCapturing) \
  each(cuStreamSynchronize) each(cuThreadExchangeStreamCaptureMode) \
  each(cuPointerGetAttribute) each(cuCtxSetCurrent)
// clang-format on

namespace shardwire::cuda {

struct driver {
#define SHARDWIRE_MEMBER(name) decltype(&::name) name; // NOLINT(bugprone-macro-parentheses)
  SHARDWIRE_CUDA_CALLS(SHARDWIRE_MEMBER)
#undef SHARDWIRE_MEMBER
};

/// Loads and initialises it, once.
expected<void> load_driver();

/// Only after `load_driver` has succeeded, as it has wherever there is a context.
const driver& api();

/// `doing` is such as "copy".
expected<void> check(CUresult result, std::string_view doing);

/// Makes a context current until the end of a scope. It also exempts the thread from the rules of a
/// graph capture on another, which a mere query would otherwise break.
class entered {
public:
  explicit entered(context home)
      : status(check(api().cuCtxPushCurrent(home), "enter the memory's context")) {
    api().cuThreadExchangeStreamCaptureMode(&mode_);
  }

  entered(const entered&) = delete;

  ~entered() {
    api().cuThreadExchangeStreamCaptureMode(&mode_);
    if (CUcontext left = nullptr; status)
      api().cuCtxPopCurrent(&left);
  }

  const expected<void> status;

private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// Threads for slow calls. Closing and loading may wait for all work on a GPU, so each GPU has a
/// thread for either.
worker_pool& opening_thread();
worker_pool& closing_thread(int device);
worker_pool& loading_thread(int device);

/// The GPU of the current context.
expected<int> current_device();

inline CUdeviceptr to_pointer(const void* address) {
  return reinterpret_cast<CUdeviceptr>(address);
}

inline std::byte* to_address(CUdeviceptr pointer) {
  return reinterpret_cast<std::byte*>(pointer);
}

/// `allocate_pinned`, on the caller's thread.
expected<pinned_memory> pin_now(context home, int64_t bytes);

} // namespace shardwire::cuda
