// The C ABI of the CUDA port: checks a call, chooses its family of kernels, and finds it a workspace.
#include <cstring>
#include <initializer_list>
#include <iterator>
#include <string>

#include "common/failure.h"
#include "common/validate.h"
#include "common/versions.h"
#include "device.h"
#include "families.h"
#include "feature_set.h"
#include "sm90_fp8/family.h"

namespace tilewise::cuda {
namespace {

enum Path { kSm80, kSm90, kF32, kFastest };
constexpr const char* kPathNames[] = {"cuda:sm80", "cuda:sm90", "cuda:f32", "cuda"};

struct Family {
  unsigned features;
  const char* (*obstacle)(const Problem&);
  size_t (*workspace_size)(const Problem&);
  void (*run)(const Problem&, void* workspace, cudaStream_t);
  bool (*outruns_sm90)(const Problem&);  // null if it never does
};

// In each list, the first family that takes a problem is the fastest. The last is the most general.
constexpr Family kSm80Forward[] = {
    {0, decode::obstacle, decode::workspace_size, decode::forward, decode::outruns_sm90},
    {kEveryFeature, sm80::obstacle, sm80::workspace_size, sm80::forward, sm80::outruns_sm90},
};

constexpr Family kSm90Forward[] = {
    {kWideHeads | kQv | kKeyIndices | kNarrowCache | kScales, sm90_wide::obstacle, sm90_wide::workspace_size,
     sm90_wide::forward},
    {kFp8Arithmetic | kOutDtype | kScales, sm90_fp8::obstacle, sm90::workspace_size, sm90::forward},
    {kKeyRanges | kDropout, sm90::obstacle, sm90::workspace_size, sm90::forward},
};

constexpr Family kSm80Backward[] = {
    {kEveryFeature, backward_sm80::obstacle, backward_sm80::workspace_size, backward_sm80::backward,
     backward_sm80::outruns_sm90},
};

constexpr Family kSm90Backward[] = {
    {kOutDtype | kWideHeads | kKeyRanges | kDropout, backward_sm90_wide::obstacle, backward_sm90_wide::workspace_size,
     backward_sm90_wide::backward},
    {kOutDtype | kKeyRanges | kDropout, backward_sm90::obstacle, backward_sm90::workspace_size,
     backward_sm90::backward},
};

constexpr Family kNoRows{kEveryFeature, [](const Problem&) -> const char* { return nullptr; },
                         [](const Problem&) { return size_t{0}; }, [](const Problem&, void*, cudaStream_t) {}};

struct Choice {
  const Family* family;  // null if none takes the problem
  const char* obstacle;  // null if none even has all its features
};

// A refusal is that of the last family that has the features, because it comes nearest.
template <size_t kCount>
Choice first_that_takes(const Family (&families)[kCount], const Problem& p) {
  const char* obstacle = nullptr;
  for (const Family& family : families) {
    if (!asks_only_for(p, family.features)) continue;
    obstacle = family.obstacle(p);
    if (!obstacle) return {&family, nullptr};
  }
  return {nullptr, obstacle};
}

Path path_named(const char* name) {
  if (!name) return kFastest;
  for (const Path path : {kSm80, kSm90, kF32, kFastest}) {
    if (std::strcmp(name, kPathNames[path]) == 0) return path;
  }
  throw Failure(TILEWISE_INVALID_ARGUMENT, "path is \"" + std::string(name).substr(0, 64) +
                                               "\"; it must be cuda, cuda:sm80, cuda:sm90 or cuda:f32");
}

// Why the path cannot run on this machine, or null.
const char* machine_obstacle(Path path) {
  if (const char* obstacle = device_obstacle()) return obstacle;
  return path == kSm90 && current_device().capability != 90 ? "the GPU's compute capability is not 9.0" : nullptr;
}

const char* dtype_obstacle(Path path, tilewise_dtype dtype) {
  if (path == kFastest || (path == kF32) == (dtype == TILEWISE_FLOAT32)) return nullptr;
  return path == kF32 ? "it takes only float32" : "it takes no float32 q";
}

void require(Path path, const char* obstacle) {
  if (!obstacle) return;
  throw Failure(TILEWISE_UNSUPPORTED, std::string(kPathNames[path]) + " cannot run this call: " + obstacle);
}

// The fastest family of the path that takes the problem.
const Family& choose(const char* name, const Problem& p, Pass pass) {
  const Path path = path_named(name);
  require(path, dtype_obstacle(path, p.arithmetic));
  require(path, machine_obstacle(path));

  const bool forward = pass == Pass::kForward;
  if (forward && (p.batch == 0 || p.q_heads == 0 || p.nq == 0)) return kNoRows;

  Choice choice = forward ? first_that_takes(kSm80Forward, p) : first_that_takes(kSm80Backward, p);
  if (path == kSm90 || (path == kFastest && !dtype_obstacle(kSm90, p.arithmetic) && !machine_obstacle(kSm90))) {
    const Choice hopper = forward ? first_that_takes(kSm90Forward, p) : first_that_takes(kSm90Backward, p);
    const auto outruns = choice.family ? choice.family->outruns_sm90 : nullptr;
    if (path == kSm90 || (hopper.family && !(outruns && outruns(p)))) choice = hopper;
  }
  require(path, choice.obstacle);
  if (!choice.family) require(path, ("none of its kernels takes " + describe(features_of(p))).c_str());
  return *choice.family;
}

void run(const tilewise_attention_args& args, Pass pass) {
  const Problem problem = validate(args, pass);
  const Family& family = choose(args.path, problem, pass);
  const size_t bytes = family.workspace_size(problem);
  validate_workspace(args, bytes);
  const auto stream = static_cast<cudaStream_t>(args.stream);
  const StreamMemory own(args.workspace ? 0 : bytes, stream);
  family.run(problem, args.workspace ? args.workspace : own.data(), stream);
}

}  // namespace
}  // namespace tilewise::cuda

using namespace tilewise;
using namespace tilewise::cuda;

const char* tilewise_cuda_path(int32_t index, const char** obstacle) {
  if (index < 0 || index >= kFastest) return nullptr;
  if (obstacle) {
    *obstacle = "the GPU's properties cannot be read";
    guarded(nullptr, [&] { *obstacle = machine_obstacle(static_cast<Path>(index)); });
  }
  return kPathNames[index];
}

tilewise_status tilewise_cuda_workspace_size(const tilewise_attention_args* args, size_t* bytes,
                                             tilewise_error* error) {
  return guarded(error, [&] {
    if (!bytes) throw Failure(TILEWISE_INVALID_ARGUMENT, "bytes is NULL; it must point to a size_t");
    const tilewise_attention_args whole = with_defaults(args);
    const Problem problem = validate(whole, pass_of(whole));
    *bytes = choose(whole.path, problem, pass_of(whole)).workspace_size(problem);
  });
}

tilewise_status tilewise_cuda_attention(const tilewise_attention_args* args, tilewise_error* error) {
  return guarded(error, [&] { run(with_defaults(args), Pass::kForward); });
}

tilewise_status tilewise_cuda_attention_backward(const tilewise_attention_args* args, tilewise_error* error) {
  return guarded(error, [&] { run(with_defaults(args), Pass::kBackward); });
}

tilewise_status tilewise_cuda_merge(const tilewise_merge_args* args, tilewise_error* error) {
  return guarded(error, [&] {
    const tilewise_merge_args whole = with_defaults(args);
    const MergeProblem problem = validate(whole);
    require(kFastest, machine_obstacle(kFastest));
    if (problem.rows > 0) merge(problem, static_cast<cudaStream_t>(whole.stream));
  });
}
