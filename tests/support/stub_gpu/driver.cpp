// A GPU that computes nothing. Preloaded, it stands in for the CUDA driver, the runtime, cuBLAS and cuDNN, so
// that torch's real host code runs: argument checks, SDPA's choice, the allocator, autograd and the compilers.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <library_types.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

static int sm = 90;
static size_t capacity = 80ull << 30, allocated;
static int shared_memory() { return sm >= 90 ? 232448 : sm == 80 ? 166912 : sm > 80 ? 101376 : 65536; }

// Made on first use and never freed: libraries call in before this one's constructors and after its destructors.
template <class T, int = 0> static T& kept() { static auto* value = new T; return *value; }
#define LOCK std::lock_guard<std::recursive_mutex> lock(kept<std::recursive_mutex>())
static auto& names() { return kept<std::map<const void*, const char*>>(); }
static auto& counts() { return kept<std::map<std::string, double>>(); }
static auto& uploads() { return kept<std::map<const char*, size_t>>(); }  // since the last kernel
static auto& blocks() { return kept<std::map<void*, size_t>>(); }

static int tally(const std::string& key, double amount = 1) { LOCK; counts()[key] += amount; return 0; }
static int launch(const char* name) { LOCK; uploads().clear(); return tally(std::string("kernel ") + name); }
static void* reserve(size_t size) {
  return mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}
static int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return sm / 10;
    case cudaDevAttrComputeCapabilityMinor: return sm % 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return shared_memory();
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock: case cudaDevAttrMaxBlockDimX: case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY: case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxRegistersPerBlock: case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    default: return 1000;
  }
}
static thread_local int device;
static long handles = 16;

// STUB defines a symbol whatever the headers declare for it.
#define STUB(name, ...) extern "C" int stub_##name(__VA_ARGS__) asm(#name); int stub_##name(__VA_ARGS__)
#define OK(name) STUB(name) { return 0; }
#define HANDLE(name) STUB(name, void** out) { LOCK; *out = (void*)(handles += 16); return 0; }

// For the tests.
STUB(stub_choose, int version, size_t bytes) { sm = version; capacity = bytes; return 0; }
STUB(stub_launch, const char* name) { return launch(name); }
extern "C" const char* stub_take_counts() {
  LOCK;
  auto& text = kept<std::string>() = "";
  for (auto& [key, value] : counts()) text += key + "\t" + std::to_string(value) + "\n";
  counts().clear();
  return text.c_str();
}

// The runtime.
STUB(__cudaRegisterFunction, void**, const void* host, char*, const char* name) { names()[host] = name; return 0; }
extern "C" void** __cudaRegisterFatBinary(void*) { static void* handle; return &handle; }
OK(__cudaRegisterFatBinaryEnd) OK(__cudaRegisterVar) OK(__cudaUnregisterFatBinary)
OK(__cudaPushCallConfiguration) OK(__cudaPopCallConfiguration)
STUB(cudaGetDeviceCount, int* count) { *count = 8; return 0; }
STUB(cudaGetDevice, int* out) { *out = device; return 0; }
STUB(cudaSetDevice, int index) { device = index; return 0; }
STUB(cudaDriverGetVersion, int* version) { *version = 12080; return 0; }
STUB(cudaGetDeviceProperties_v2, cudaDeviceProp* p) {
  memset(p, 0, std::min<size_t>(1032, sizeof *p));  // its size in CUDA 12.8
  snprintf(p->name, 256, sm == 90 ? "Stub H100" : sm == 80 ? "Stub A100" : "Stub sm_%d", sm);
  p->major = sm / 10, p->minor = sm % 10, p->totalGlobalMem = capacity, p->l2CacheSize = 50 << 20;
  p->multiProcessorCount = 132, p->warpSize = 32, p->maxBlocksPerMultiProcessor = 32;
  p->maxThreadsPerBlock = 1024, p->maxThreadsPerMultiProcessor = 2048;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536;
  p->sharedMemPerBlock = 49152, p->sharedMemPerBlockOptin = p->sharedMemPerMultiprocessor = shared_memory();
  for (int i = 0; i < 3; i++) {
    p->maxThreadsDim[i] = attribute(cudaDevAttrMaxBlockDimX + i);
    p->maxGridSize[i] = attribute(cudaDevAttrMaxGridDimX + i);
  }
  return 0;
}
STUB(cudaDeviceGetAttribute, int* value, int which) { *value = attribute(which); return 0; }
STUB(cudaDeviceGetStreamPriorityRange, int* least, int* most) { *least = 0; *most = -5; return 0; }
STUB(cudaMalloc, void** out, size_t size) {
  LOCK;
  if (allocated + size > capacity) return cudaErrorMemoryAllocation;
  allocated += blocks()[*out = reserve(size)] = size;
  return 0;
}
STUB(cudaFree, void* block) {
  LOCK;
  if (auto found = blocks().extract(block)) allocated -= found.mapped(), munmap(block, found.mapped());
  return 0;
}
STUB(cudaMemGetInfo, size_t* free, size_t* total) { *free = capacity - allocated; *total = capacity; return 0; }
STUB(cudaHostAlloc, void** out, size_t size) { *out = reserve(size); return tally("pinned bytes", size); }
STUB(cudaHostRegister, void*, size_t size) { return tally("pinned bytes", size); }
STUB(cudaHostUnregister) { return tally("unpinned"); }
STUB(cudaMemcpyAsync, char* to, const char* from, size_t size, cudaMemcpyKind kind) {
  LOCK;
  tally(kind == cudaMemcpyDeviceToHost ? "downloads" : kind == cudaMemcpyHostToDevice ? "uploads" : "copies");
  if (size > (1 << 20)) return 0;  // Weights are dropped, so a large model costs no memory.
  if (kind == cudaMemcpyHostToDevice) memcpy(to, from, size), uploads()[to] = size;
  if (kind == cudaMemcpyDeviceToHost) {  // An upload reads back as itself, and anything computed as zero.
    auto upload = uploads().upper_bound(from);
    bool known = upload != uploads().begin() && (--upload, from + size <= upload->first + upload->second);
    known ? memcpy(to, from, size) : memset(to, 0, size);
  }
  return 0;
}
STUB(cudaMemcpy, char* to, const char* from, size_t size, cudaMemcpyKind kind) {
  return stub_cudaMemcpyAsync(to, from, size, kind);
}
STUB(cudaStreamSynchronize) { return tally("syncs"); }
STUB(cudaDeviceSynchronize) { return tally("syncs"); }
STUB(cudaStreamIsCapturing, void*, cudaStreamCaptureStatus* status) { *status = cudaStreamCaptureStatusNone; return 0; }
STUB(cudaEventElapsedTime, float* milliseconds) { *milliseconds = 20; return 0; }
STUB(cudaLaunchKernel, const void* kernel) { LOCK; return launch(names().count(kernel) ? names()[kernel] : "?"); }
STUB(cudaLaunchKernelExC, const void*, const void* kernel) { return stub_cudaLaunchKernel(kernel); }
STUB(cudaFuncGetAttributes, cudaFuncAttributes* out) {
  memset(out, 0, 64);
  out->ptxVersion = out->binaryVersion = sm, out->maxThreadsPerBlock = 1024;
  return 0;
}
STUB(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int* count) { *count = 2; return 0; }
STUB(cudaPointerGetAttributes, cudaPointerAttributes* out) { memset(out, 0, sizeof *out); return 0; }
HANDLE(cudaStreamCreateWithPriority) HANDLE(cudaStreamCreate) HANDLE(cudaEventCreate) HANDLE(cudaEventCreateWithFlags)
OK(cudaGetLastError) OK(cudaPeekAtLastError) OK(cudaFreeHost) OK(cudaEventDestroy) OK(cudaEventQuery)
OK(cudaEventRecordWithFlags)
OK(cudaEventRecord) OK(cudaEventSynchronize) OK(cudaFuncSetAttribute) OK(cudaMemset) OK(cudaMemsetAsync)
OK(cudaStreamQuery) OK(cudaStreamWaitEvent) OK(cudaStreamDestroy) OK(cudaStreamGetPriority)
OK(cudaThreadExchangeStreamCaptureMode)

// The driver, for Triton.
STUB(cuDeviceGetAttribute, int* value, int which) { *value = attribute(which); return 0; }
STUB(cuDevicePrimaryCtxGetState, int index, unsigned*, int* active) { *active = index == device; return 0; }
STUB(cuFuncGetAttribute, int* value, int which) {
  *value = which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return 0;
}
STUB(cuModuleGetFunction, char** function, void*, const char* name) { *function = strdup(name); return 0; }
STUB(cuPointerGetAttribute, void** out, int, void* pointer) { *out = pointer; return 0; }
STUB(cuLaunchKernel, const char* function) { return launch(function); }
HANDLE(cuModuleLoad) HANDLE(cuCtxGetCurrent) HANDLE(cuModuleLoadData) HANDLE(cuDevicePrimaryCtxRetain)
OK(cuInit) OK(cuDeviceGet) OK(cuCtxSetCurrent) OK(cuCtxGetLimit) OK(cuCtxSetLimit) OK(cuFuncSetAttribute)
OK(cuFuncSetCacheConfig) OK(cuGetErrorString)
STUB(cuLaunchKernelEx, const void*, const char* function) { return launch(function); }

// cuBLAS, whose FLOPs are counted by type.
static thread_local bool allows_tf32;
static int gemm(int type, double m, double n, double k, double batch, bool tf32 = allows_tf32) {
  bool is_8_bit = type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2;
  const char* name = type == CUDA_R_32F ? (tf32 ? "tf32" : "fp32") : type == CUDA_R_16F ? "fp16" : is_8_bit ? "fp8" : "bf16";
  tally(std::string("flops ") + name, 2 * m * n * k * batch);
  return launch("gemm");
}
#define SIZES void*, int, int, int m, int n, int k, void*, void*
STUB(cublasGemmEx, SIZES, int type) { return gemm(type, m, n, k, 1); }
STUB(cublasSgemm_v2, SIZES) { return gemm(CUDA_R_32F, m, n, k, 1); }
STUB(cublasSgemmStridedBatched, SIZES, int, long, void*, int, long, void*, void*, int, long, int batch) {
  return gemm(CUDA_R_32F, m, n, k, batch);
}
STUB(cublasGemmStridedBatchedEx, SIZES, int type, int, long, void*, int, int, long, void*, void*, int, int, long, int batch) {
  return gemm(type, m, n, k, batch);
}
STUB(cublasSetMathMode, void*, int mode) { allows_tf32 = (mode & 15) == 3; return 0; }
HANDLE(cublasCreate_v2) OK(cublasSetStream_v2) OK(cublasSetWorkspace_v2) OK(cublasDestroy_v2) OK(cublasSgemv_v2)
OK(cublasGetMathMode) OK(cublasGetPointerMode_v2) OK(cublasSetPointerMode_v2) OK(cublasSdot_v2) OK(cublasDotEx)
OK(cublasSgemmEx)
struct Matrix { int type; double rows, columns; };
STUB(cublasLtMatrixLayoutCreate, Matrix** out, int type, uint64_t rows, uint64_t columns) {
  *out = new Matrix{type, double(rows), double(columns)};
  return 0;
}
STUB(cublasLtMatrixLayoutDestroy, Matrix* matrix) { delete matrix; return 0; }
STUB(cublasLtMatmul, void*, void*, void*, void*, Matrix* a, void*, void*, void*, void*, void*, void*, Matrix* d) {
  return gemm(a->type, d->rows, d->columns, a->rows * a->columns / d->rows, 1);
}
STUB(cublasLtMatmulAlgoGetHeuristic, void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  *found = 1;
  return 0;
}
OK(cublasLtMatmulDescCreate) OK(cublasLtMatmulDescDestroy) OK(cublasLtMatmulDescSetAttribute)
OK(cublasLtMatmulPreferenceCreate) OK(cublasLtMatmulPreferenceDestroy) OK(cublasLtMatmulPreferenceSetAttribute)
OK(cublasLtMatrixLayoutSetAttribute)

// cuDNN, which offers one engine for any graph.
HANDLE(cudnnCreate) OK(cudnnDestroy) OK(cudnnSetStream) OK(cudnnGetStream)
OK(cudnnBackendSetAttribute) OK(cudnnBackendFinalize) OK(cudnnBackendDestroyDescriptor)
STUB(cudnnBackendCreateDescriptor, int, void** out) { LOCK; *out = (void*)(handles += 16); return 0; }
STUB(cudnnBackendGetAttribute, void*, int which, int type, long wanted, long* count, void* values) {
  const int int64 = 3, descriptor = 15, shared_memory_used = 304;
  if (which == shared_memory_used) *(int*)values = 0;
  if (count) *count = type == descriptor || type == int64;
  if (values && wanted && type == int64) *(long*)values = 0;
  return 0;
}
STUB(cudnnBackendExecute) { return launch("cudnn_attention"); }
