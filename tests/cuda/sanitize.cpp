// Runs every CUDA path over ragged shapes, every option and bad indices, for compute-sanitizer to watch:
//
//   compute-sanitizer --tool memcheck --error-exitcode 1 tilewise_cuda_sanitize
//   compute-sanitizer --tool racecheck --error-exitcode 1 tilewise_cuda_sanitize
//
// Each tensor is an allocation of its own with no slack, and the library allocates its own workspace. An argument
// keeps only the paths whose names contain it; `reset` runs a call before and after cudaDeviceReset instead.
#include <cuda_runtime.h>
#include <tilewise/tilewise.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

namespace {

void require(cudaError_t result) {
  if (result == cudaSuccess) return;
  std::printf("CUDA failed: %s\n", cudaGetErrorString(result));
  std::exit(1);
}

// Owns the device memory of one call.
class Tensors {
 public:
  // A byte of 0x3c makes true, and a small positive number in each floating-point dtype.
  tilewise_tensor filled(int32_t dtype, const std::vector<int64_t>& shape, int byte = 0x3c) {
    tilewise_tensor tensor{nullptr, dtype, static_cast<int32_t>(shape.size()), {}, {}};
    int64_t count = 1;
    for (int axis = tensor.rank - 1; axis >= 0; count *= shape[axis--]) {
      tensor.shape[axis] = shape[axis];
      tensor.strides[axis] = count;
    }
    const size_t bytes = count * kBytes[dtype];
    require(cudaMalloc(&tensor.data, bytes));
    owned_.emplace_back(tensor.data, cudaFree);
    require(cudaMemset(tensor.data, byte, bytes));
    return tensor;
  }

  tilewise_tensor like(const tilewise_tensor& other) {
    return filled(other.dtype, {other.shape, other.shape + other.rank});
  }

  tilewise_tensor indices(const std::vector<int64_t>& shape, const std::vector<int64_t>& values) {
    const tilewise_tensor tensor = filled(TILEWISE_INT64, shape);
    require(cudaMemcpy(tensor.data, values.data(), values.size() * sizeof(int64_t), cudaMemcpyHostToDevice));
    return tensor;
  }

 private:
  static constexpr int kBytes[] = {0, 4, 2, 2, 1, 4, 8, 1, 1};
  std::vector<std::unique_ptr<void, cudaError_t (*)(void*)>> owned_;
};

struct Sizes {
  int64_t nq, nk, d;
  int64_t heads = 2, group = 2;
};

enum Kind { kPlain, kEveryOption, kMask, kBias, kPaged, kPacked, kBadPacked, kHugeQueries };
constexpr int64_t kBatch = 2, kWild = int64_t{1} << 40;

void add_every_option(tilewise_attention_args& a, Tensors& t, Sizes n) {
  a.softcap = {1, 20};
  a.window_left = {1, 200};
  a.q_offsets = t.indices({kBatch}, {n.nk - n.nq, -kWild});
  a.kv_lens = t.indices({kBatch}, {kWild, n.nk / 2});
  a.mask = t.filled(TILEWISE_BOOL, {kBatch, 1, n.nq, n.nk});
  a.bias = t.filled(a.q.dtype, {1, n.heads, n.nq, n.nk});
  a.alibi_slopes = t.filled(TILEWISE_FLOAT32, {n.heads});
  a.sinks = t.filled(TILEWISE_FLOAT32, {n.heads});
  a.block_mask = t.filled(TILEWISE_BOOL, {1, 1, (n.nq + 127) / 128, (n.nk + 127) / 128});
}

tilewise_attention_args forward_call(Tensors& t, int32_t dtype, Sizes n, Kind kind) {
  tilewise_attention_args a{};
  a.size = sizeof a;
  a.causal = 1;
  if (kind == kPacked || kind == kBadPacked) {
    a.q = t.filled(dtype, {n.nq + 1, n.heads, n.d});
    a.k = t.filled(dtype, {n.nk, n.heads / n.group, n.d});
    a.lse = t.filled(TILEWISE_FLOAT32, {n.heads, n.nq + 1});
    a.cu_seqlens_q = kind == kPacked ? t.indices({3}, {0, 1, n.nq + 1}) : t.indices({4}, {-7, kWild, 1, kWild});
    a.cu_seqlens_k = kind == kPacked ? t.indices({3}, {0, 9, n.nk}) : t.indices({4}, {3, kWild, -kWild, n.nk + 1});
  } else {
    a.q = t.filled(dtype, {kBatch, n.heads, n.nq, n.d});
    a.k = kind == kPaged ? t.filled(dtype, {3, n.heads / n.group, 64, n.d})
                         : t.filled(dtype, {kBatch, n.heads / n.group, n.nk, n.d});
    a.lse = t.filled(TILEWISE_FLOAT32, {kBatch, n.heads, n.nq});
  }
  a.v = t.like(a.k);
  a.out = t.like(a.q);
  if (kind == kEveryOption) add_every_option(a, t, n);
  if (kind == kMask) a.mask = t.filled(TILEWISE_BOOL, {kBatch, 1, 1, n.nk}, 0);
  if (kind == kBias) a.bias = t.filled(dtype, {n.nq, n.nk}, 0xf8);  // so negative that every row's lse is coarse
  if (kind == kHugeQueries) a.q = t.filled(dtype, {kBatch, n.heads, n.nq, n.d}, 0x78);
  if (kind == kPaged) {
    a.page_table = t.indices({kBatch, 3}, {2, -1, kWild, 1, 3, 0});
    a.kv_lens = t.indices({kBatch}, {kWild, 70});
  }
  return a;
}

void add_gradients(tilewise_attention_args& a, Tensors& t) {
  a.dout = t.like(a.out);
  a.dlse = t.like(a.lse);
  a.dq = t.like(a.q);
  a.dk = t.like(a.k);
  a.dv = t.like(a.v);
  if (a.bias.data) a.dbias = t.like(a.bias);
  if (a.sinks.data) a.dsinks = t.like(a.sinks);
}

int ran = 0, refused = 0;

void record(tilewise_status status, const tilewise_error& error) {
  if (status != TILEWISE_OK && status != TILEWISE_UNSUPPORTED) {
    std::printf("a call failed: %s\n", error.message);
    std::exit(1);
  }
  ++(status == TILEWISE_OK ? ran : refused);
  require(cudaDeviceSynchronize());
}

void run_attention(const char* path, int32_t dtype, Sizes sizes, Kind kind) {
  Tensors tensors;
  tilewise_error error;
  tilewise_attention_args args = forward_call(tensors, dtype, sizes, kind);
  args.path = path;
  record(tilewise_cuda_attention(&args, &error), error);
  if (kind == kPaged) return;
  add_gradients(args, tensors);
  args.deterministic = kind == kPacked;
  record(tilewise_cuda_attention_backward(&args, &error), error);
}

// A block that stays on its multiprocessor reuses its records and buffers only after several tiles, so each gets six or
// more.
void run_many_tiles(const char* path, int32_t dtype) {
  int multiprocessors;
  require(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0));
  const int64_t heads = 4 * multiprocessors;
  run_attention(path, dtype, {70, 133, 64, heads}, kPacked);
  run_attention(path, dtype, {70, 133, 128, heads}, kPlain);
  run_attention(path, dtype, {70, 80, 64, heads}, kMask);
  run_attention("cuda", dtype, {9, 11, 24, heads, 1}, kBias);
}

// Hides every other stretch of 150 keys, so that there are squares of every class.
void run_masks(const char* path, int32_t dtype, Sizes n) {
  Tensors t;
  tilewise_error error;
  tilewise_attention_args a = forward_call(t, dtype, n, kPlain);
  a.path = path;
  a.causal = 0;
  a.mask = t.filled(TILEWISE_BOOL, {kBatch, 1, n.nq, n.nk});
  for (int64_t key = 100; key + 150 <= n.nk; key += 300)
    require(cudaMemset2D(static_cast<char*>(a.mask.data) + key, n.nk, 0, 150, kBatch * n.nq));
  record(tilewise_cuda_attention(&a, &error), error);
  a.bias = t.filled(dtype, {1, n.heads, n.nq, n.nk});
  record(tilewise_cuda_attention(&a, &error), error);
}

// Sequences that are short and long, whole and split, and then the same tensors with indices that overlap.
void run_serving(const char* path, int32_t dtype, int64_t d) {
  Tensors t;
  tilewise_error error;
  tilewise_attention_args a = forward_call(t, dtype, {140, 6000, d, 6}, kPacked);
  a.path = path;
  a.sinks = t.filled(TILEWISE_FLOAT32, {6});
  a.cu_seqlens_q = t.indices({5}, {0, 1, 5, 5, 141});
  a.cu_seqlens_k = t.indices({5}, {0, 1300, 1370, 1400, 6000});
  record(tilewise_cuda_attention(&a, &error), error);
  a.cu_seqlens_q = t.indices({5}, {0, kWild, 139, kWild, -3});
  a.cu_seqlens_k = t.indices({5}, {4800, kWild, 4000, kWild, 0});
  record(tilewise_cuda_attention(&a, &error), error);
}

// Each tensor ends where its last row does, whatever the width of the copies. The indices and ranges are wild.
void run_narrow_cache(const char* path, int32_t dtype, int32_t codes, Sizes n, Kind kind, int64_t groups, bool listed) {
  Tensors t;
  tilewise_error error;
  tilewise_attention_args a = forward_call(t, dtype, n, kind);
  a.path = path;
  std::vector<int64_t> shape(a.k.shape, a.k.shape + a.k.rank);
  a.k = t.filled(codes, shape);
  a.v = t.like(a.k);
  shape.back() = groups;
  a.k_scales = t.filled(TILEWISE_FLOAT32, shape);
  a.v_scales = t.like(a.k_scales);
  if (listed) {
    const auto wild = [&](const std::vector<int64_t>& sizes) {
      const int64_t choices[] = {-kWild, kWild, -1, 69, 0, n.nk - 1, n.nk};
      int64_t count = 1;
      for (const int64_t size : sizes) count *= size;
      std::vector<int64_t> values(count);
      for (int64_t i = 0; i < count; ++i) values[i] = choices[i % 7];
      return t.indices(sizes, values);
    };
    const bool packed = a.q.rank == 3;
    a.key_indices = packed ? wild({n.nq + 1, 1, 270}) : wild({kBatch, 1, n.nq, 270});
    a.key_ranges = packed ? wild({n.nq + 1, 3, 2}) : wild({1, n.nq, 3, 2});
    a.qv = t.like(a.out);
  }
  record(tilewise_cuda_attention(&a, &error), error);
}

void run_narrow_caches(const char* path, int32_t dtype) {
  for (const Kind kind : {kEveryOption, kPaged, kBadPacked, kHugeQueries}) {
    for (const Sizes sizes : {Sizes{1, 300, 64}, {2, 1300, 128}, {1, 70, 256}, {40, 131, 96}})
      run_narrow_cache(path, dtype, TILEWISE_INT8, sizes, kind, sizes.d / 32, false);
    run_narrow_cache(path, dtype, TILEWISE_FLOAT8_E4M3FN, {3, 70, 37}, kind, 1, false);
    run_narrow_cache(path, dtype, TILEWISE_FLOAT8_E4M3FN, {3, 300, 264}, kind, 66, false);
    run_narrow_cache(path, dtype, TILEWISE_INT8, {3, 131, 40}, kind, 1, true);
  }
}

// Ranges that are empty, backwards or wild, with dropout and without.
void run_thinned(const char* path, int32_t dtype, Sizes n, Kind kind) {
  Tensors t;
  tilewise_error error;
  tilewise_attention_args a = forward_call(t, dtype, n, kind);
  a.path = path;
  const int64_t queries = a.q.rank == 3 ? n.nq + 1 : n.nq, choices[] = {-kWild, 5, n.nk - 9, kWild, 70, 3, 40};
  std::vector<int64_t> ends(queries * 4);
  for (size_t i = 0; i < ends.size(); ++i) ends[i] = choices[i % 7];
  a.key_ranges = a.q.rank == 3 ? t.indices({queries, 2, 2}, ends) : t.indices({1, queries, 2, 2}, ends);
  for (const double rate : {0.0, 0.2}) {
    tilewise_attention_args call = a;
    call.dropout = {1, rate};
    call.dropout_seeds = t.indices({}, {-1});
    record(tilewise_cuda_attention(&call, &error), error);
    add_gradients(call, t);
    record(tilewise_cuda_attention_backward(&call, &error), error);
  }
}

// The backward pass with a float32 out, and then with scales too.
void run_converted_gradients(const char* path, int32_t dtype, Sizes n, Kind kind) {
  Tensors t;
  tilewise_error error;
  tilewise_attention_args a = forward_call(t, dtype, n, kind);
  a.path = path;
  a.out = t.filled(TILEWISE_FLOAT32, {a.out.shape, a.out.shape + a.out.rank});
  add_gradients(a, t);
  record(tilewise_cuda_attention_backward(&a, &error), error);
  a.k_scales = t.filled(TILEWISE_FLOAT32, {a.k.shape, a.k.shape + a.k.rank});
  a.q_scale = {1, 0.5};
  record(tilewise_cuda_attention_backward(&a, &error), error);
}

void run_fp8(const char* path, Sizes n, Kind kind, bool scales_tokens) {
  Tensors t;
  tilewise_error error;
  tilewise_attention_args a = forward_call(t, TILEWISE_FLOAT8_E4M3FN, n, kind);
  a.path = path;
  a.out = t.filled(TILEWISE_BFLOAT16, {a.q.shape, a.q.shape + a.q.rank});
  const auto of_each_token = [&](const tilewise_tensor& x) {
    std::vector<int64_t> shape(x.shape, x.shape + x.rank);
    shape.back() = 1;
    return t.filled(TILEWISE_FLOAT32, shape);
  };
  if (scales_tokens) a.q_scales = of_each_token(a.q), a.k_scales = of_each_token(a.k);
  record(tilewise_cuda_attention(&a, &error), error);
}

void run_fp8(const char* path) {
  for (const bool scales_tokens : {false, true}) {
    for (const Kind kind : {kPlain, kPaged, kBadPacked}) {
      for (const int64_t d : {48, 128, 256}) run_fp8(path, {261, 700, d}, kind, scales_tokens);
    }
    run_fp8(path, {70, 133, 128, 400}, kPlain, scales_tokens);
  }
}

// Latent attention on a cache of this dtype, over all the keys and over listed ones, some of which do not exist.
void run_latent(const char* path, int32_t cache, Sizes n, Kind kind) {
  Tensors t;
  tilewise_error error;
  tilewise_attention_args a = forward_call(t, TILEWISE_BFLOAT16, n, kind);
  const auto with_last = [](const tilewise_tensor& x, int64_t size) {
    std::vector<int64_t> shape(x.shape, x.shape + x.rank);
    shape.back() = size;
    return shape;
  };
  a.path = path;
  a.qv = t.like(a.q);
  a.q = t.filled(TILEWISE_BFLOAT16, with_last(a.q, 64));
  a.k = t.filled(cache, with_last(a.k, 64));
  a.v = t.filled(cache, with_last(a.v, n.d));
  if (cache != TILEWISE_BFLOAT16) a.v_scales = t.filled(TILEWISE_FLOAT32, with_last(a.v, 1));
  record(tilewise_cuda_attention(&a, &error), error);

  std::vector<int64_t> shape = with_last(a.q, 330), keys(a.q.shape[0] * (a.q.rank == 4 ? n.nq : 1) * 330);
  shape[1] = 1;
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = i % 7 == 0 ? kWild : i * 37 % (n.nk + 9) - 4;
  a.key_indices = t.indices(shape, keys);
  record(tilewise_cuda_attention(&a, &error), error);
}

// Tiles that are split, tiles that share their keys in pairs, and enough of them for each block to take several.
void run_latent_and_wide(const char* path) {
  for (const Kind kind : {kPlain, kPaged, kBadPacked}) {
    for (const Sizes sizes : {Sizes{1, 1500, 512, 16, 16}, {2, 400, 272, 50, 50}}) {
      run_latent(path, TILEWISE_BFLOAT16, sizes, kind);
      run_latent(path, TILEWISE_FLOAT8_E4M3FN, sizes, kind);
      run_attention(path, TILEWISE_BFLOAT16, sizes, kind);
    }
  }
  Tensors t;
  tilewise_error error;
  tilewise_attention_args a = forward_call(t, TILEWISE_BFLOAT16, {66, 70, 264, 200, 1}, kPlain);
  a.path = path;
  record(tilewise_cuda_attention(&a, &error), error);
}

// Heads of 192 with values of 128, on a grid of tiles and from a work list.
void run_narrow_values(const char* path) {
  for (const Kind kind : {kPlain, kPaged, kPacked, kBadPacked}) {
    Tensors t;
    tilewise_error error;
    tilewise_attention_args a = forward_call(t, TILEWISE_BFLOAT16, {203, 555, 192}, kind);
    a.path = path;
    for (tilewise_tensor* x : {&a.v, &a.out}) {
      x->shape[x->rank - 1] = 128;
      *x = t.like(*x);
    }
    record(tilewise_cuda_attention(&a, &error), error);
    if (kind == kPaged) continue;
    add_gradients(a, t);
    record(tilewise_cuda_attention_backward(&a, &error), error);
  }
}

// A reset makes the driver forget that a kernel may have much shared memory. These calls need no workspace.
void run_around_reset() {
  for (int round = 0; round < 2; ++round, require(cudaDeviceReset())) {
    Tensors tensors;
    tilewise_error error;
    const tilewise_attention_args args = forward_call(tensors, TILEWISE_BFLOAT16, {200, 40, 128}, kPlain);
    record(tilewise_cuda_attention(&args, &error), error);
  }
}

void run_merge(int32_t dtype) {
  Tensors t;
  tilewise_error error;
  const tilewise_tensor out = t.filled(dtype, {13, 37}), lse = t.filled(TILEWISE_FLOAT32, {13});
  const tilewise_merge_args args{sizeof args, out, lse, t.like(out), t.like(lse), t.like(out), t.like(lse), nullptr};
  record(tilewise_cuda_merge(&args, &error), error);
}

}  // namespace

int main(int argc, char** argv) {
  const char* obstacle;
  for (int index = 0; const char* path = tilewise_cuda_path(index, &obstacle); ++index) {
    if (index == 0 && !obstacle && argc > 1 && std::strcmp(argv[1], "reset") == 0) run_around_reset();
    if (argc > 1 && !std::strstr(path, argv[1])) continue;
    if (obstacle) {
      std::printf("%s is skipped: %s\n", path, obstacle);
      continue;
    }
    const int32_t dtype = std::strcmp(path, "cuda:f32") == 0 ? TILEWISE_FLOAT32 : TILEWISE_BFLOAT16;
    for (const Sizes sizes : {Sizes{1, 131, 128},
                              {1, 700, 128},
                              {3, 70, 37},
                              {131, 133, 64},
                              {21, 523, 128},
                              {67, 70, 256},
                              {67, 35, 37},
                              {1030, 48, 32},
                              {131, 144, 64},
                              {49, 49, 32, 2, 1},
                              {5, 64, 56, 2, 1}}) {
      for (const Kind kind : {kPlain, kEveryOption, kMask, kBias, kPaged, kPacked, kBadPacked})
        run_attention(path, dtype, sizes, kind);
    }
    for (const Sizes sizes : {Sizes{1, 70, 128}, {67, 70, 37}}) run_attention(path, dtype, sizes, kHugeQueries);
    if (std::strcmp(path, "cuda:sm90") == 0) run_many_tiles(path, dtype);
    for (const Sizes sizes : {Sizes{1, 701, 128}, {260, 448, 64}, {131, 451, 128}, {70, 451, 256}})
      run_masks(path, dtype, sizes);
    for (const int64_t d : {64, 128}) run_serving(path, dtype, d);
    if (std::strcmp(path, "cuda:sm90") != 0) run_narrow_caches(path, dtype);
    for (const Sizes sizes : {Sizes{131, 70, 64}, {67, 331, 128}, {70, 133, 256}, {67, 131, 264}}) {
      for (const Kind kind : {kPlain, kMask, kBadPacked}) run_thinned(path, dtype, sizes, kind);
    }
    for (const Sizes sizes : {Sizes{131, 70, 40}, {67, 131, 264}}) {
      for (const Kind kind : {kEveryOption, kBadPacked}) run_converted_gradients(path, dtype, sizes, kind);
    }
    if (std::strcmp(path, "cuda:sm90") == 0) run_fp8(path);
    if (std::strcmp(path, "cuda:sm90") == 0) run_latent_and_wide(path);
    if (std::strcmp(path, "cuda:sm90") == 0) run_narrow_values(path);
    run_merge(dtype);
  }
  std::printf("%d calls ran, and %d were outside their path's limits\n", ran, refused);
  return ran > 0 ? 0 : 77;  // the status of a skipped test
}
