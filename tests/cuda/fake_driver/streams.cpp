// Streams, events, copies and launches. Addresses are checked when the work runs.

#include <atomic>
#include <cstring>
#include <thread>

#include "cuda/fake_driver/state.hpp"
#include "shardwire/transport/cuda/kernels.hpp"

using namespace fake_cuda;
namespace kernels = shardwire::cuda;

struct CUevent_st {
  CUctx_st* home = nullptr;
  std::shared_ptr<std::atomic<bool>> has_passed;
};

struct CUfunc_st {
  CUctx_st* home = nullptr;
  std::string name;
};

struct CUmod_st {
  CUctx_st* home = nullptr;
  std::string text;
  std::map<std::string, CUfunc_st> functions;
};

namespace {

void serve(CUstream stream) {
  std::unique_lock lock{world().mutex};
  while (true) {
    bool was_idle = stream->queue.empty();
    stream->changed.wait(lock, [&] { return !stream->queue.empty(); });
    auto work = std::move(stream->queue.front());
    stream->queue.pop_front();
    lock.unlock();
    if (was_idle)
      std::this_thread::sleep_for(std::chrono::microseconds{200});
    if (world().is_dying)
      std::this_thread::sleep_for(std::chrono::milliseconds{200});
    work();
    lock.lock();
    ++stream->finished;
    stream->changed.notify_all();
  }
}

CUstream resolve(const entered& call, CUstream stream) {
  if (stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD)
    return call.context()->default_stream;
  require(stream->home == call.context(), "the stream is of another context");
  return stream;
}

void await(std::unique_lock<std::mutex>& lock, CUstream stream, uint64_t count) {
  stream->changed.wait(lock, [&] { return stream->finished >= count; });
}

void enqueue(CUstream stream, std::function<void()> work) {
  std::map<CUstream, uint64_t> earlier;
  for (auto* other : world().streams)
    if (stream == stream->home->default_stream && other != stream && other->is_blocking &&
        other->home == stream->home)
      earlier[other] = other->queued;
  stream->queue.emplace_back([earlier, work = std::move(work)] {
    for (auto [other, count] : earlier) {
      std::unique_lock lock{world().mutex};
      await(lock, other, count);
    }
    work();
  });
  ++stream->queued;
  stream->changed.notify_all();
}

} // namespace

CUstream_st* fake_cuda::make_stream(CUctx_st* home, bool is_blocking) {
  auto* made = world().streams.emplace_back(new CUstream_st{home, is_blocking});
  std::thread{serve, made}.detach();
  return made;
}

void entered::await_every_stream() {
  require_relaxed_thread();
  for (size_t i = 0; i < world().streams.size(); ++i) // NOLINT(*-loop-convert): it may grow.
    if (world().streams[i]->home->device == context()->device)
      await(*this, world().streams[i], world().streams[i]->queued);
}

extern "C" {

CUresult cuStreamCreate(CUstream* phStream, unsigned Flags) {
  entered call;
  if (call.refuses())
    return CUDA_ERROR_OUT_OF_MEMORY;
  *phStream = make_stream(call.context(), Flags != CU_STREAM_NON_BLOCKING);
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream hStream, CUcontext* pctx) {
  *pctx = hStream->home;
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus* captureStatus) {
  resolve(entered{}, hStream);
  *captureStatus =
      has("capturing") ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream hStream) {
  entered call;
  auto* stream = resolve(call, hStream);
  await(call, stream, stream->queued);
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* phEvent, unsigned) {
  entered call;
  if (call.refuses())
    return CUDA_ERROR_OUT_OF_MEMORY;
  *phEvent = new CUevent_st{call.context()};
  ++world().events;
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent) {
  entered call;
  delete hEvent;
  --world().events;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
  entered call;
  auto* stream = resolve(call, hStream);
  require(hEvent->home == stream->home, "an event and its stream must be of one context");
  if (call.refuses())
    return CUDA_ERROR_UNKNOWN;
  hEvent->has_passed = std::make_shared<std::atomic<bool>>();
  enqueue(stream, [flag = hEvent->has_passed] { *flag = true; });
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent hEvent) {
  entered call;
  require_relaxed_thread();
  return !hEvent->has_passed || *hEvent->has_passed ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

/// Its thread stays, with nothing to do.
CUresult cuStreamDestroy(CUstream) {
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr addr, cuuint32_t value, unsigned) {
  entered call;
  enqueue(resolve(call, stream), [=] {
    while (std::atomic_ref{*reinterpret_cast<uint32_t*>(reach_now(addr, 4, nullptr))} != value)
      std::this_thread::sleep_for(std::chrono::milliseconds{1});
  });
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream) {
  entered call;
  enqueue(resolve(call, hStream),
          [=, home = call.context()] { std::memset(reach_now(dstDevice, N, home), uc, N); });
  return CUDA_SUCCESS;
}

/// Pageable memory would make the real one wait, so this takes none.
CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount, CUstream hStream) {
  entered call;
  if (call.refuses())
    return CUDA_ERROR_UNKNOWN;
  enqueue(resolve(call, hStream), [=, home = call.context()] {
    count_if_on_the_bus(src, dst, static_cast<int64_t>(ByteCount));
    std::memcpy(reach_now(dst, ByteCount, home), reach_now(src, ByteCount, home), ByteCount);
  });
  return CUDA_SUCCESS;
}

/// For tests, which also use it on pageable memory.
CUresult cuMemcpy(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount) {
  entered call;
  auto* stream = resolve(call, nullptr);
  await(call, stream, stream->queued);
  auto real = [&](CUdeviceptr address) {
    return mapping_at(address) != nullptr ? reach(address, ByteCount, nullptr)
                                          : reinterpret_cast<std::byte*>(address);
  };
  std::memcpy(real(dst), real(src), ByteCount);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  static auto* loaded = new std::deque<CUmod_st>;
  entered call;
  call.await_every_stream();
  if (call.refuses())
    return CUDA_ERROR_INVALID_PTX;
  *module = &loaded->emplace_back(CUmod_st{call.context(), static_cast<const char*>(image)});
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* hfunc, CUmodule hmod, const char* name) {
  entered call;
  // The compiler for GPUs and the one for the host must lay the argument out alike.
  auto size = std::strcmp(name, "shardwire_atomic") == 0 ? sizeof(kernels::atomic_arguments)
                                                         : sizeof(kernels::table_arguments);
  require(hmod->text.find(name + ("_param_0[" + std::to_string(size) + "]")) != std::string::npos,
          "the module has no such kernel");
  *hfunc = &hmod->functions.try_emplace(name, CUfunc_st{hmod->home, name}).first->second;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ, unsigned,
                        CUstream hStream, void** kernelParams, void**) {
  entered call;
  require(f->home == call.context(), "the kernel is of another context");
  require(gridDimX > 0 && blockDimX > 0 && blockDimX <= 1024 &&
              gridDimY * gridDimZ * blockDimY * blockDimZ == 1,
          "that is no grid for these kernels");
  if (call.refuses())
    return CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
  auto* stream = resolve(call, hStream);
  enqueue(stream, launch_of(f->name, *kernelParams, gridDimX, blockDimX, f->home));
  return CUDA_SUCCESS;
}

} // extern "C"
