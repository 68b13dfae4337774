// cuBLAS and cuBLASLt. Their headers need <nv/target>, which NVIDIA's wheels lack.
#include "machine.h"

using namespace sim;

namespace {

struct Blas {
  cudaStream_t stream = nullptr;
};

struct HeuristicResult {
  uint64_t words[12];
};

int gemm(cudaStream_t stream) {
  constexpr int kExecutionFailed = 13;
  return call("a GEMM", [&] { return launch(stream, {kKernel, "simulated_gemm", m.gemm}); }) != 0
             ? kExecutionFailed
             : 0;
}

}  // namespace

LOOSE(cublasCreate_v2, void** handle) { return give(handle, new Blas); }
LOOSE(cublasSetStream_v2, void* handle, cudaStream_t stream) {
  return give(&static_cast<Blas*>(handle)->stream, stream);
}
LOOSE(cublasGetMathMode, void*, int* mode) { return give(mode, 0); }
LOOSE(cublasGetPointerMode_v2, void*, int* mode) { return give(mode, 0); }
NOTHING(cublasDestroy_v2)
NOTHING(cublasSetMathMode)
NOTHING(cublasSetPointerMode_v2)
NOTHING(cublasSetWorkspace_v2)

#define GEMM(name) \
  LOOSE(name, void* handle) { return gemm(static_cast<Blas*>(handle)->stream); }
GEMM(cublasSgemm_v2)
GEMM(cublasDgemm_v2)
GEMM(cublasSgemmEx)
GEMM(cublasGemmEx)
GEMM(cublasSgemmStridedBatched)
GEMM(cublasGemmStridedBatchedEx)
GEMM(cublasSgemv_v2)
GEMM(cublasSdot_v2)

#define DESCRIPTOR(name)                                      \
  LOOSE(name##Create, void** made) { return give(made, &m); } \
  NOTHING(name##Destroy)                                      \
  NOTHING(name##SetAttribute)
DESCRIPTOR(cublasLtMatmulDesc)
DESCRIPTOR(cublasLtMatrixLayout)
DESCRIPTOR(cublasLtMatmulPreference)

using P = void*;

LOOSE(cublasLtMatmulAlgoGetHeuristic, P, P, P, P, P, P, P, int, P results, int* found) {
  *static_cast<HeuristicResult*>(results) = {};
  return give(found, 1);
}

LOOSE(cublasLtMatmul, P, P, P, P, P, P, P, P, P, P, P, P, P, P, size_t, cudaStream_t stream) {
  return gemm(stream);
}
