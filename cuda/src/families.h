// The families of kernels that api.cu chooses between. Each has three functions of a validated Problem:
//
//   obstacle        null if the family takes the problem, and otherwise a static string that states its limit
//   workspace_size  the bytes of scratch memory that the pass needs; it arrives uninitialised and aligned to 256
//   the pass        enqueues the work on the stream, and throws a Failure if CUDA refuses
//
// api.cu has checked that the GPU and the dtype suit the family. A forward pass has at least one query row, but may
// have no keys. A backward pass gets every legal problem, empty ones too.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>

#include "common/problem.h"

namespace tilewise::cuda {

// Latent models expand their keys for prefill, to heads and values of these widths. Hopper has kernels for just that.
constexpr int kExpandedHead = 192, kExpandedValues = 128;

// wgmma and TMA; 16-bit dtypes on compute capability 9.0.
namespace sm90 {
const char* obstacle(const Problem& problem);
size_t workspace_size(const Problem& problem);
void forward(const Problem& problem, void* workspace, cudaStream_t stream);
bool balances_better(const Problem& problem);  // true for a large serving batch, however few its queries are
}  // namespace sm90

// The same for latent attention, also over listed keys, and for heads of up to 512.
namespace sm90_wide {
const char* obstacle(const Problem& problem);
size_t workspace_size(const Problem& problem);
void forward(const Problem& problem, void* workspace, cudaStream_t stream);
}  // namespace sm90_wide

// mma.sync and cp.async; every dtype.
namespace sm80 {
const char* obstacle(const Problem& problem);
size_t workspace_size(const Problem& problem);
void forward(const Problem& problem, void* workspace, cudaStream_t stream);
bool outruns_sm90(const Problem& problem);  // true for some calls with few queries and many keys
}  // namespace sm80

// The same instructions, for few queries: the keys are split between blocks.
namespace decode {
const char* obstacle(const Problem& problem);
size_t workspace_size(const Problem& problem);
void forward(const Problem& problem, void* workspace, cudaStream_t stream);
bool outruns_sm90(const Problem& problem);
}  // namespace decode

namespace backward_sm90 {
const char* obstacle(const Problem& problem);
size_t workspace_size(const Problem& problem);
void backward(const Problem& problem, void* workspace, cudaStream_t stream);
}  // namespace backward_sm90

// The same instructions, for heads over 256 wide.
namespace backward_sm90_wide {
const char* obstacle(const Problem& problem);
size_t workspace_size(const Problem& problem);
void backward(const Problem& problem, void* workspace, cudaStream_t stream);
}  // namespace backward_sm90_wide

namespace backward_sm80 {
const char* obstacle(const Problem& problem);
size_t workspace_size(const Problem& problem);
void backward(const Problem& problem, void* workspace, cudaStream_t stream);
bool outruns_sm90(const Problem& problem);
}  // namespace backward_sm80

void merge(const MergeProblem& problem, cudaStream_t stream);

}  // namespace tilewise::cuda
