// CUDA's runtime for one GPU that does not exist. Its memory is the host's, work runs at once,
// and a clock says when a real GPU would have got there.
#include "runtime.h"

#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <time.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <utility>

using gpu::Range;
using gpu::Work;
using Lock = std::lock_guard<std::recursive_mutex>;
using Ticks = std::map<struct CUstream_st*, uint64_t>;  // how much of each stream's work is known to be over

struct CUgraph_st {
  std::vector<Work> nodes;
  std::vector<std::pair<char*, std::string>> overwritten;
  std::vector<CUstream_st*> streams;
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  bool is_invalid = false;
};
struct CUgraphExec_st {
  std::vector<Work> nodes;
};
struct Access {
  uint64_t tick;
  Range range;
  std::string name;
};
struct Download {
  uint64_t tick;
  char* to;
  std::string bytes;
};
struct CUstream_st {
  int priority = 0;
  double ready = 0;
  Ticks known;
  std::deque<Access> accesses;
  std::deque<Download> downloads;
  CUgraph_st* capture = nullptr;
};
struct CUevent_st {
  double time = 0;
  Ticks known;
  unsigned long long capture = 0;
  CUstream_st* stream = nullptr;
  bool was_seen = false;  // to have happened, by a query
};

gpu::Spec gpu::spec;

namespace {

constexpr double LAUNCH = 5e-6, MALLOC = 3e-4, PIN_PER_BYTE = 2e-10, PCIE = 12e9, PAGEABLE = 6e9, CONTEXT = 4e8;

struct State {
  std::recursive_mutex mutex;
  std::vector<CUstream_st*> streams{new CUstream_st};
  std::vector<CUgraph_st*> captures;
  std::map<char*, size_t> device, pinned;
  Ticks host_knows, synced;
  double used = CONTEXT, unseen = 0, unseen_since = 0, added = 0;
  int unseen_depth = 0;
  unsigned long long last_id = 0;
  struct {
    double launches, syncs, side_syncs, waited, busy, replays;
  } counts{};
}& s = *new State;  // never destroyed: torch frees tensors after main

thread_local cudaError_t last_error = cudaSuccess;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

// CUDA does not survive a fork. The clock does, even if another thread held the lock.
bool is_forked = pthread_atfork(nullptr, nullptr, [] { is_forked = s.used > CONTEXT, new (&s.mutex) std::recursive_mutex; });

cudaError_t fail(cudaError_t error) { return last_error = error; }

double host_time() {
  timespec t;
  clock_gettime(gpu::spec.counts_cpu_time ? CLOCK_PROCESS_CPUTIME_ID : CLOCK_MONOTONIC, &t);
  return t.tv_sec + 1e-9 * t.tv_nsec;
}

double now() { return ((s.unseen_depth ? s.unseen_since : host_time()) - s.unseen) * gpu::spec.host_factor + s.added; }

void spend(double seconds) { s.added += seconds * gpu::spec.host_factor; }

CUstream_st* of(cudaStream_t stream) { return uintptr_t(stream) <= 2 ? s.streams[0] : stream; }

void merge(Ticks& into, const Ticks& from) {
  for (auto [stream, tick] : from) into[stream] = std::max(into[stream], tick);
}

// The host learns that this work is over, and only now gets what it downloaded.
void learn(const Ticks& ticks) {
  merge(s.host_knows, ticks);
  for (auto [stream, tick] : s.host_knows) {
    while (!stream->accesses.empty() && stream->accesses.front().tick <= tick) stream->accesses.pop_front();
    for (auto& d = stream->downloads; !d.empty() && d.front().tick <= tick; d.pop_front())
      memcpy(d.front().to, d.front().bytes.data(), d.front().bytes.size());
  }
}

void wait_until(double time, const Ticks& ticks) {
  double wait = std::max(0.0, time - now());
  s.added += wait + 4e-6;
  s.counts.waited += wait;
  learn(ticks);
}

// A sync counts if it covers work of `stream` that no earlier sync has, whether or not it has to wait.
void count_sync(CUstream_st* stream, Ticks ticks) {
  if (stream && ticks[stream] > s.synced[stream]) (stream == s.streams[0] ? s.counts.syncs : s.counts.side_syncs)++;
  merge(s.synced, ticks);
}

cudaError_t invalidate(CUgraph_st* capture, cudaError_t error = cudaErrorStreamCaptureUnsupported) {
  capture->is_invalid = true;
  return fail(error);
}

// The calls that CUDA refuses during a capture, according to its mode and this thread's.
cudaError_t refuse_if_unsafe() {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  for (auto capture : s.captures) {
    bool is_own = capture->thread == std::this_thread::get_id() && capture->mode != cudaStreamCaptureModeRelaxed;
    bool is_global = capture->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
    if (is_own || is_global) return invalidate(capture);
  }
  return cudaSuccess;
}

void wait_for_all() {
  for (auto stream : s.streams) wait_until(stream->ready, stream->known), s.added -= 4e-6;
}

bool holds(const std::map<char*, size_t>& blocks, const void* pointer) {
  auto next = blocks.upper_bound((char*)pointer);
  return next != blocks.begin() && (char*)pointer < std::prev(next)->first + std::prev(next)->second;
}

char* take(std::map<char*, size_t>& blocks, size_t size) {
  auto block = (char*)mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  madvise(block, size + 1, MADV_DONTFORK);
  blocks[block] = size;
  return block;
}

size_t give_back(std::map<char*, size_t>& blocks, void* block) {
  size_t size = blocks.at((char*)block);
  blocks.erase((char*)block);
  munmap(block, size + 1);
  return size;
}

void check_order(CUstream_st* stream, const Work& work) {
  for (auto other : s.streams) {
    if (other == stream || other->accesses.empty()) continue;
    uint64_t known = stream->known[other];
    for (auto a = other->accesses.rbegin(); a != other->accesses.rend() && a->tick > known; ++a)
      for (auto& r : work.ranges)
        if ((r.is_written || a->range.is_written) && r.begin < a->range.begin + a->range.size && a->range.begin < r.begin + r.size)
          throw std::runtime_error("virtual GPU: " + work.name + " races with " + a->name + " on another stream");
  }
}

void queue(CUstream_st* stream, const Work& work) {
  uint64_t tick = ++stream->known[stream];
  if (s.streams.size() > 1)
    for (auto& range : work.ranges) stream->accesses.push_back({tick, range, work.name});
  while (stream->accesses.size() > 50000) stream->accesses.pop_front();
  double start = std::max(now(), stream->ready);
  if (work.name != "memcpy") {  // kernels share the GPU, and copies have engines of their own
    for (auto other : s.streams)
      if (other != stream && other->ready > start) other->ready += work.seconds;
    s.counts.busy += work.seconds;
  }
  stream->ready = start + work.seconds;
}

template <class Body>
cudaError_t reporting(Body body) {
  try {
    body();
    return cudaSuccess;
  } catch (const std::exception& error) {
    fprintf(stderr, "%s\n", error.what());
    return fail(cudaErrorIllegalAddress);
  }
}

bool is_left_out(size_t size) { return gpu::spec.is_dry && size > (1 << 20); }

}  // namespace

gpu::Unseen::Unseen() {
  Lock lock(s.mutex);
  if (!s.unseen_depth++) s.unseen_since = host_time();
}

gpu::Unseen::~Unseen() {
  Lock lock(s.mutex);
  if (!--s.unseen_depth) s.unseen += host_time() - s.unseen_since;
}

bool gpu::is_capturing(cudaStream_t stream) { return of(stream)->capture; }

void gpu::begin(cudaStream_t stream, const Work& work) {
  Lock lock(s.mutex);
  auto capture = of(stream)->capture;
  if (!capture) return check_order(of(stream), work);
  if (capture->is_invalid) throw std::runtime_error("CUDA error: operation failed due to a previous error during capture");
  // Work runs even so, since shapes can depend on it. The end of the capture takes that back.
  for (auto& range : work.ranges)
    if (range.is_written && !is_left_out(range.size)) capture->overwritten.emplace_back(range.begin, std::string(range.begin, range.size));
}

void gpu::finish(cudaStream_t stream, Work work, double host_seconds) {
  Lock lock(s.mutex);
  spend(host_seconds);
  if (auto capture = of(stream)->capture) return capture->nodes.push_back(std::move(work));
  s.counts.launches++;
  queue(of(stream), work);
}

#define LOCKED     \
  gpu::Unseen unseen; \
  Lock lock(s.mutex)
#define UNSAFE \
  if (auto error = refuse_if_unsafe()) return error

extern "C" {

double virtual_gpu_now() { Lock lock(s.mutex); return now(); }
void* virtual_gpu_spec() { return &gpu::spec; }
void* virtual_gpu_counts() { return &s.counts; }

// The device

cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = 0, is_forked ? fail(cudaErrorInitializationError) : cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return device ? fail(cudaErrorInvalidDevice) : cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, *greatest = -5, cudaSuccess; }
cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int) { return snprintf(id, size, "0000:01:00.0"), cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = which == cudaDevAttrComputeCapabilityMajor ? gpu::spec.major : which == cudaDevAttrComputeCapabilityMinor ? gpu::spec.minor : 1;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  if (device) return fail(cudaErrorInvalidDevice);
  *p = {};
  strcpy(p->name, gpu::spec.name);
  p->major = gpu::spec.major, p->minor = gpu::spec.minor, p->multiProcessorCount = gpu::spec.processors;
  p->totalGlobalMem = gpu::spec.bytes, p->pciBusID = 1, p->uuid.bytes[0] = 1;
  p->warpSize = 32, p->maxThreadsPerBlock = p->maxThreadsPerMultiProcessor = 1024, p->sharedMemPerBlock = 48 << 10;
  std::fill_n(p->maxThreadsDim, 3, 1024), std::fill_n(p->maxGridSize, 3, 65535);
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  fprintf(stderr, "virtual GPU: a real kernel was started; add its operation to ALSO in __init__.py\n");
  return fail(cudaErrorNoKernelImageForDevice);
}
cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3 grid, dim3 block, void**, size_t, cudaStream_t) { return cudaLaunchKernel((void*)0, grid, block, 0, 0, 0); }
cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void* function) { return *kernel = (cudaKernel_t)function, cudaSuccess; }
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, CUstream_st*) { return 0; }
cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void*) { return cudaSuccess; }

// Memory

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return *total = gpu::spec.bytes, *free = *total - s.used, cudaSuccess; }

cudaError_t cudaMalloc(void** block, size_t size) {
  LOCKED;
  UNSAFE;
  if (s.used + size > gpu::spec.bytes) return fail(cudaErrorMemoryAllocation);
  s.used += size, s.added += MALLOC;
  return *block = take(s.device, size), cudaSuccess;
}

cudaError_t cudaFree(void* block) {
  LOCKED;
  if (!block) return cudaSuccess;
  UNSAFE;
  wait_for_all();
  s.used -= give_back(s.device, block), s.added += MALLOC;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** block, size_t size, unsigned) {
  LOCKED;
  UNSAFE;
  s.added += MALLOC + size * PIN_PER_BYTE;
  return *block = take(s.pinned, size), cudaSuccess;
}

cudaError_t cudaFreeHost(void* block) {
  LOCKED;
  UNSAFE;
  wait_for_all();
  return give_back(s.pinned, block), cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
  Lock lock(s.mutex);
  *found = {};
  found->type = holds(s.device, pointer) ? cudaMemoryTypeDevice : holds(s.pinned, pointer) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t given) {
  LOCKED;
  auto stream = of(given);
  bool to_gpu = holds(s.device, to), from_gpu = holds(s.device, from);
  bool is_pageable = !(to_gpu || holds(s.pinned, to)) || !(from_gpu || holds(s.pinned, from));
  if (stream->capture && is_pageable) return invalidate(stream->capture);
  Work work{"memcpy", 2e-6 + size / (to_gpu && from_gpu ? gpu::spec.bandwidth / 2 : is_pageable ? PAGEABLE : PCIE)};
  if (to_gpu) work.ranges.push_back({(char*)to, size, true});
  if (from_gpu) work.ranges.push_back({(char*)from, size, false});
  work.again = [=] { is_left_out(size) || memmove(to, from, size); };
  return reporting([&] {
    gpu::begin(stream, work);
    bool arrives_later = !to_gpu && !is_pageable && !stream->capture;
    if (!arrives_later) work.again();
    gpu::finish(stream, work, LAUNCH);
    if (arrives_later) {
      stream->downloads.push_back({stream->known[stream], (char*)to, std::string((char*)from, size)});
      memset(to, 0xff, size);  // NaN, for whoever reads it without waiting
    } else if (is_pageable && (!to_gpu || size > (64 << 10))) {
      count_sync(stream, stream->known);
      wait_until(stream->ready, stream->known);
    }
  });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  LOCKED;
  Work work{"memset", 2e-6 + size / gpu::spec.bandwidth, {{(char*)to, size, true}}, [=] { is_left_out(size) || memset(to, value, size); }};
  return reporting([&] { gpu::begin(stream, work), work.again(), gpu::finish(stream, work, LAUNCH); });
}

// Streams and events

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  LOCKED;
  s.streams.push_back(*stream = new CUstream_st{priority});
  return cudaSuccess;
}
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) { return *priority = of(stream)->priority, cudaSuccess; }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  LOCKED;
  if (of(stream)->capture) return invalidate(of(stream)->capture);
  UNSAFE;
  count_sync(of(stream), of(stream)->known);
  return wait_until(of(stream)->ready, of(stream)->known), cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  LOCKED;
  if (!s.captures.empty()) return invalidate(s.captures[0]);
  count_sync(s.streams[0], s.streams[0]->known);
  return wait_for_all(), cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  auto error = cudaMemcpyAsync(to, from, size, kind, 0);
  return error ? error : cudaStreamSynchronize(0);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  LOCKED;
  if (of(stream)->capture) return invalidate(of(stream)->capture);
  return of(stream)->ready > now() ? cudaErrorNotReady : (learn(of(stream)->known), cudaSuccess);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return *event = new CUevent_st, cudaSuccess; }
cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t given, unsigned) {
  LOCKED;
  auto stream = of(given);
  spend(2e-6);
  *event = {std::max(now(), stream->ready), stream->known, stream->capture ? stream->capture->id : 0, stream};
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return cudaEventRecordWithFlags(event, stream, 0); }

static CUgraph_st* capture_of(cudaEvent_t event) {
  for (auto capture : s.captures)
    if (capture->id == event->capture) return capture;
  return nullptr;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  LOCKED;
  if (auto capture = capture_of(event)) return invalidate(capture, cudaErrorCapturedEvent);
  UNSAFE;
  spend(1e-6);
  return event->time > now() ? cudaErrorNotReady : (event->was_seen = true, learn(event->known), cudaSuccess);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  LOCKED;
  if (auto capture = capture_of(event)) return invalidate(capture, cudaErrorCapturedEvent);
  UNSAFE;
  if (!event->was_seen) count_sync(event->stream, event->known);
  return wait_until(event->time, event->known), cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  LOCKED;
  if (std::max(start->time, end->time) > now()) return cudaErrorNotReady;
  return *ms = 1000 * (end->time - start->time), cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t given, cudaEvent_t event, unsigned) {
  LOCKED;
  auto stream = of(given);
  spend(2e-6);
  if (auto capture = capture_of(event)) {
    if (stream == s.streams[0]) return invalidate(capture, cudaErrorStreamCaptureImplicit);
    if (!stream->capture) stream->capture = capture, capture->streams.push_back(stream);
  } else if (stream->capture) {
    if (event->time > now()) return invalidate(stream->capture, cudaErrorStreamCaptureIsolation);
  } else {
    stream->ready = std::max(stream->ready, event->time);
    merge(stream->known, event->known);
  }
  return cudaSuccess;
}

// Graphs

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) { return std::swap(*mode, thread_mode), cudaSuccess; }

cudaError_t cudaStreamBeginCapture(cudaStream_t given, cudaStreamCaptureMode mode) {
  LOCKED;
  auto stream = of(given);
  if (stream == s.streams[0]) return fail(cudaErrorStreamCaptureUnsupported);
  if (stream->capture) return fail(cudaErrorIllegalState);
  s.captures.push_back(stream->capture = new CUgraph_st{{}, {}, {stream}, ++s.last_id, mode, std::this_thread::get_id()});
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  LOCKED;
  auto capture = of(stream)->capture;
  if (!capture) return fail(cudaErrorIllegalState);
  for (auto joined : capture->streams) joined->capture = nullptr;
  std::erase(s.captures, capture);
  for (auto& old = capture->overwritten; !old.empty(); old.pop_back())
    if (holds(s.device, old.back().first)) memcpy(old.back().first, old.back().second.data(), old.back().second.size());
  *graph = capture->is_invalid ? nullptr : capture;
  return *graph ? cudaSuccess : (delete capture, fail(cudaErrorStreamCaptureInvalidated));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t* dependencies) {
  auto capture = of(stream)->capture;
  *status = !capture ? cudaStreamCaptureStatusNone : capture->is_invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  if (id) *id = capture ? capture->id : 0;
  if (graph) *graph = capture;
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) { return cudaStreamGetCaptureInfo(stream, status, 0, 0, 0, 0, 0); }

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) { return *count = graph->nodes.size(), cudaSuccess; }
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { gpu::Unseen unseen; return delete graph, cudaSuccess; }

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  gpu::Unseen unseen;
  {
    Lock lock(s.mutex);
    UNSAFE;
  }
  return delete graph, cudaSuccess;  // without the lock, since freeing a tensor may need Python's
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* made, cudaGraph_t graph, unsigned long long) {
  LOCKED;
  spend(1e-5 * graph->nodes.size());
  return *made = new CUgraphExec_st{graph->nodes}, cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  gpu::Unseen unseen;
  if (of(stream)->capture) return invalidate(of(stream)->capture);
  s.counts.replays++, s.counts.launches++;
  spend(1e-5 + 3e-7 * graph->nodes.size());
  return reporting([&] {
    for (auto& work : graph->nodes) {
      {
        Lock lock(s.mutex);
        for (auto& range : work.ranges)
          if (!holds(s.device, range.begin)) throw std::runtime_error("virtual GPU: a replay of " + work.name + " uses memory that was freed");
        check_order(of(stream), work);
        queue(of(stream), work);
      }
      work.again();  // without the lock, since it may need Python's
    }
  });
}

// As much of the driver and of NVML as torch asks for

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) { return *flags = 0, *active = 1, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = (CUcontext)&s, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext) { return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) { return *value = 0, CUDA_SUCCESS; }
static CUresult not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long, cudaDriverEntryPointQueryResult* status) {
  if (!(*function = dlsym(RTLD_DEFAULT, name))) *function = (void*)not_supported;
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

}  // extern "C"
