// Streams, events, copies and kernels. Addresses are checked when the work runs.

#include <atomic>
#include <cstring>
#include <span>
#include <thread>

#include "cuda/fake_driver/state.hpp"
#include "shardwire/transport/cuda/digest_kernel.hpp"
#include "shardwire/transport/cuda/quantise_kernel.hpp"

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

std::byte* reach_now(CUdeviceptr address, size_t size, const CUctx_st* from) {
  std::lock_guard lock{world().mutex};
  return reach(address, size, from);
}

/// Where the first element of one side of a copy really is.
uint64_t reach_side(const kernels::copy_arguments& job, bool is_source, const CUctx_st* from) {
  auto first = is_source ? job.source : job.target;
  int64_t unit = is_source ? job.source_size : job.target_size;
  int64_t low = 0;
  int64_t high = job.run * unit;
  require(first % unit == 0, "a kernel met a misaligned address");
  for (int64_t level = 0; level < job.depth; ++level) {
    const auto& loop = job.loops[level];
    auto stride = is_source ? loop.source_stride : loop.target_stride;
    require(stride % unit == 0, "a kernel met a misaligned address");
    (stride < 0 ? low : high) += stride * (loop.count - 1);
  }
  return reinterpret_cast<uint64_t>(reach_now(first + low, high - low, from) - low);
}

void run_copy(kernels::copy_arguments job, int64_t threads, const CUctx_st* from) {
  std::tie(job.source, job.target) =
      std::pair{reach_side(job, true, from), reach_side(job, false, from)};
  if (job.from != job.to)
    job.overflow = reinterpret_cast<uint64_t>(reach_now(job.overflow, 8, from));
  for (auto thread = threads; thread-- > 0;)
    kernels::copy_units(job, thread, threads);
}

void run_quantise(kernels::quantise_arguments job, int64_t threads, const CUctx_st* from) {
  std::vector<shardwire::copy_loop> loops{job.matrix_loops, job.matrix_loops + job.depth};
  loops.push_back({job.rows, job.row_stride});
  loops.push_back({job.columns, job.column_stride});
  int64_t low = 0;
  int64_t high = job.from == kernels::number_format::f64   ? 8
                 : job.from == kernels::number_format::f32 ? 4
                                                           : 2;
  for (const auto& loop : loops)
    (loop.source_stride < 0 ? low : high) += loop.source_stride * (loop.count - 1);
  job.source = reinterpret_cast<uint64_t>(reach_now(job.source + low, high - low, from) - low);
  for (auto [address, bytes] :
       {std::pair{&job.scratch, 4 * job.scratch_words()},
        {&job.codes, job.matrices * job.rows * job.code_columns()},
        {&job.block_scales, job.matrices * job.grid_rows * job.grid_columns * job.scale_size},
        {&job.matrix_scales, 4 * job.matrices}})
    if (*address != 0)
      *address = reinterpret_cast<uint64_t>(reach_now(*address, bytes, from));
  for (auto thread = threads; thread-- > 0;)
    kernels::quantise_units(job, thread, threads);
}

void run_atomic(kernels::atomic_arguments job, const CUctx_st* from) {
  std::atomic_ref word{*reinterpret_cast<uint64_t*>(reach_now(job.word, 8, from))};
  if (job.swap)
    word.compare_exchange_strong(job.compare, job.operand);
  else
    job.compare = word.fetch_add(job.operand);
  std::memcpy(reach_now(job.old_value, 8, from), &job.compare, 8);
}

/// Where the first element of a task's part really is.
uint64_t reach_part(const kernels::digest_task& task, const shardwire::copy_loop* loops,
                    const CUctx_st* from) {
  bool is_cast = task.from != task.to;
  int64_t alignment = is_cast ? task.source_size : task.width > 1 ? 16 : 1;
  int64_t low = 0;
  int64_t high = task.width * task.source_size;
  require(task.address % alignment == 0, "a kernel met a misaligned address");
  for (const auto& loop : std::span{loops, static_cast<size_t>(task.depth)}) {
    require(loop.source_stride % alignment == 0, "a kernel met a misaligned address");
    (loop.source_stride < 0 ? low : high) += loop.source_stride * (loop.count - 1);
  }
  return reinterpret_cast<uint64_t>(reach_now(task.address + low, high - low, from) - low);
}

void run_digest(kernels::digest_arguments job, int64_t blocks, int64_t threads,
                const CUctx_st* from) {
  using kernels::digest_table;
  auto& table = *reinterpret_cast<digest_table*>(reach_now(job.table, sizeof(digest_table), from));
  require(blocks <= digest_table::most_tasks && threads % 32 == 0, "that is no grid for a digest");
  for (auto block = blocks; block-- > 0;) {
    auto task = table.tasks[block];
    require(task.first_loop + task.depth <= digest_table::most_loops, "a kernel left its table");
    const auto* loops = table.loops + task.first_loop;
    task.address = reach_part(task, loops, from);
    table.sums[block] = 0;
    for (auto thread = threads; thread-- > 0;)
      table.sums[block] += kernels::digest_units(task, loops, job.seed, thread, threads);
  }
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
  std::map<std::string, size_t> sizes{{"shardwire_copy", sizeof(kernels::copy_arguments)},
                                      {"shardwire_quantise", sizeof(kernels::quantise_arguments)},
                                      {"shardwire_atomic", sizeof(kernels::atomic_arguments)},
                                      {"shardwire_digest", sizeof(kernels::digest_arguments)}};
  auto size = sizes[name];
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
  if (f->name == "shardwire_copy")
    enqueue(stream, [=, job = *static_cast<kernels::copy_arguments*>(*kernelParams)] {
      run_copy(job, int64_t{gridDimX} * blockDimX, f->home);
    });
  else if (f->name == "shardwire_quantise")
    enqueue(stream, [=, job = *static_cast<kernels::quantise_arguments*>(*kernelParams)] {
      run_quantise(job, int64_t{gridDimX} * blockDimX, f->home);
    });
  else if (f->name == "shardwire_digest")
    enqueue(stream, [=, job = *static_cast<kernels::digest_arguments*>(*kernelParams)] {
      run_digest(job, gridDimX, blockDimX, f->home);
    });
  else
    enqueue(stream, [=, job = *static_cast<kernels::atomic_arguments*>(*kernelParams)] {
      run_atomic(job, f->home);
    });
  return CUDA_SUCCESS;
}

} // extern "C"
