// Devices, contexts, and what tests use to steer the double.

#include <dlfcn.h>
#include <semaphore.h>
#include <sys/socket.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <thread>

#include "cuda/fake_driver/state.hpp"

using namespace fake_cuda;

namespace {

thread_local std::vector<CUcontext> current;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUcontext make_context(int device) {
  auto* made = new CUctx_st{device, ++world().last_id};
  made->default_stream = make_stream(made, true);
  return made;
}

bool is_under_the_gil() {
  static auto* check = reinterpret_cast<int (*)()>(::dlsym(RTLD_DEFAULT, "PyGILState_Check"));
  return check != nullptr && check() != 0;
}

/// The kernel closes a dying process's descriptors in no particular order, and its GPU work stops
/// only with the driver's.
void linger_when_terminated() {
  static sem_t terminated;
  ::sem_init(&terminated, 0, 0);
  std::signal(SIGTERM, [](int) { ::sem_post(&terminated); });
  std::thread{[] {
    while (::sem_wait(&terminated) != 0) {
    }
    world().is_dying = true;
    entered call{"dying"};
    world().held_calls = "cu";
    for (int file = 0; file < 1024; ++file)
      ::shutdown(file, SHUT_RDWR);
    for (auto* stream : std::vector{world().streams})
      stream->changed.wait(call, [stream] { return stream->finished == stream->queued; });
    std::_Exit(0);
  }}.detach();
}

} // namespace

machine& fake_cuda::world() {
  static auto* only = new machine;
  return *only;
}

bool fake_cuda::has(const std::string& trait) {
  const char* traits = std::getenv("FAKE_CUDA");
  return traits != nullptr && std::strstr(traits, trait.c_str()) != nullptr;
}

void fake_cuda::require(bool condition, const char* rule) {
  if (condition)
    return;
  std::fprintf(stderr, "the CUDA double objects: %s\n", rule);
  std::abort();
}

void fake_cuda::require_relaxed_thread() {
  require(capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED,
          "this call would break a graph capture on another thread");
}

entered::entered(const char* name) : unique_lock(world().mutex) {
  ++world().calls[name];
  if (!std::string_view{name}.starts_with("cu"))
    return;
  require(world().calls.contains("cuInit"), "cuInit comes first");
  world().calls["on_a_loop"] += world().is_on_a_loop != nullptr && world().is_on_a_loop() ? 1 : 0;
  world().calls["under_the_gil"] += is_under_the_gil() ? 1 : 0;
  world().released.wait(*this, [name] {
    return world().held_calls.empty() || !std::string_view{name}.starts_with(world().held_calls);
  });
}

bool entered::refuses() const {
  return world().calls_until_failure > 0 && --world().calls_until_failure == 0;
}

CUctx_st* entered::context() const {
  require(!current.empty(), "this call needs a current context");
  return current.back();
}

extern "C" {

/// Gives whether the failure that was ordered before has come.
bool fake_cuda_fail_call(int64_t nth) {
  entered call;
  return std::exchange(world().calls_until_failure, nth) == 0;
}

/// Tells it how to know that the calling thread is an event loop.
void fake_cuda_know_loops(bool (*is_on_a_loop)()) {
  entered call;
  world().is_on_a_loop = is_on_a_loop;
}

/// Makes the calls whose names start with `prefix` wait, until it is called with "".
void fake_cuda_hold_calls(const char* prefix) {
  entered call;
  world().held_calls = prefix;
  world().released.notify_all();
}

/// Of the calls to a function, or of live "mappings", "handles" or "events".
int64_t fake_cuda_count(const char* what) {
  entered call;
  auto is_allocation = [](const auto& one) { return one.second.what == mapping::kind::allocated; };
  std::map<std::string, int64_t> live{
      {"mappings", world().mappings.size()},
      {"allocations", std::ranges::count_if(world().mappings, is_allocation)},
      {"handles", world().handles.size()},
      {"events", world().events}};
  return live.contains(what) ? live[what] : world().calls[what];
}

CUresult cuInit(unsigned) {
  entered call;
  if (has("lingers"))
    linger_when_terminated();
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** pStr) {
  *pStr = error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "an error of the double";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  entered call;
  *count = device_count;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  entered call;
  *device = ordinal;
  return ordinal >= 0 && ordinal < device_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int len, CUdevice) {
  std::snprintf(name, len, "test double");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* pciBusId, int len, CUdevice dev) {
  std::snprintf(pciBusId, len, "0000FFFF:F%d:00.0", dev);
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) {
  *bytes = size_t{1} << 30;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* pi, CUdevice_attribute attrib, CUdevice) {
  switch (attrib) {
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: *pi = has("no_dma_buf") ? 0 : 1; break;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
      *pi = CU_GPU_DIRECT_RDMA_WRITES_ORDERING_NONE;
      break;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS:
      *pi = CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST;
      break;
    default: require(false, "it does not know that attribute");
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* pctx, CUdevice dev) {
  static CUcontext primary[device_count];
  entered call;
  *pctx = primary[dev] = primary[dev] != nullptr ? primary[dev] : make_context(dev);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext ctx) {
  entered call;
  require(ctx != nullptr, "a null context was pushed");
  current.push_back(ctx);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* pctx) {
  require(!current.empty(), "there is no context to pop");
  *pctx = current.back();
  current.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext ctx) {
  entered call;
  require(ctx != nullptr, "a null context was made current");
  (current.empty() ? current.emplace_back() : current.back()) = ctx;
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* pctx) {
  *pctx = current.empty() ? nullptr : current.back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = entered{}.context()->device;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext ctx, unsigned long long* ctxId) {
  entered call;
  *ctxId = ctx->id;
  return CUDA_SUCCESS;
}

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget,
                                    CUflushGPUDirectRDMAWritesScope) {
  entered call;
  call.context();
  return call.refuses() ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS;
}

} // extern "C"

// Under the name that every driver since CUDA 3.2 has, whatever this toolkit calls its newest.
#undef cuCtxCreate
extern "C" CUresult cuCtxCreate_v2(CUcontext* pctx, unsigned, CUdevice dev) {
  entered call;
  current.push_back(*pctx = make_context(dev));
  return CUDA_SUCCESS;
}
