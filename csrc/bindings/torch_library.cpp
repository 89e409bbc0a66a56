// Registers the ops as torch.ops.backend_plugin.* and lends them torch's thread pool.
#include <cstring>
#include <string>

#include "bindings/torch_abi.h"
#include "common/parallel.h"
#include "ops.h"

namespace backend_plugin {
namespace {

void check(int32_t status, const char* action) {
  if (status != 0) throw std::runtime_error(std::string("torch failed to ") + action);
}

DType to_dtype(int32_t code) {
  // The codes are in the order of DType, so any other dtype becomes kOther.
  static const int32_t kCodes[] = {aoti_torch_dtype_bfloat16(), aoti_torch_dtype_float16(),
                                   aoti_torch_dtype_float32(),  aoti_torch_dtype_int32(),
                                   aoti_torch_dtype_int64(),    aoti_torch_dtype_int8()};
  return static_cast<DType>(std::find(std::begin(kCodes), std::end(kCodes), code) - kCodes);
}

// Decodes torch's argument stack. The callee owns each tensor handle and each optional's box.
class StackReader {
 public:
  explicit StackReader(const uint64_t* stack) : next_(stack) {}
  StackReader(const StackReader&) = delete;
  ~StackReader() {
    for (int index = 0; index < owned_count_; ++index) {
      aoti_torch_delete_tensor_object(owned_[index]);
    }
  }

  int64_t read(As<int64_t>) { return pop<int64_t>(); }
  double read(As<double>) { return pop<double>(); }
  bool read(As<bool>) { return pop<uint8_t>() != 0; }
  Tensor read(As<Tensor>) { return view(pop<AtenTensorOpaque*>()); }
  OptionalTensor read(As<OptionalTensor>) {
    const uint64_t* box = pop<uint64_t*>();
    if (box == nullptr) return std::nullopt;
    auto* handle = reinterpret_cast<AtenTensorOpaque*>(*box);
    delete box;
    return view(handle);
  }

 private:
  // This is twice what the op with the most tensors takes.
  static constexpr int kMaxTensors = 24;

  template <typename T>
  T pop() {
    T value;
    std::memcpy(&value, next_++, sizeof value);
    return value;
  }

  // The dispatcher routes a call here only when every tensor is dense and on the CPU.
  Tensor view(AtenTensorOpaque* handle) {
    require(owned_count_ < kMaxTensors, "an op takes at most ", kMaxTensors, " tensors");
    owned_[owned_count_++] = handle;
    void* data;
    int32_t dtype;
    int64_t rank, *sizes, *strides;
    check(aoti_torch_get_data_ptr(handle, &data) | aoti_torch_get_dtype(handle, &dtype) |
              aoti_torch_get_dim(handle, &rank) | aoti_torch_get_sizes(handle, &sizes) |
              aoti_torch_get_strides(handle, &strides),
          "describe a tensor");
    return {data, to_dtype(dtype), rank, sizes, strides};
  }

  const uint64_t* next_;
  AtenTensorOpaque* owned_[kMaxTensors];
  int owned_count_ = 0;
};

template <typename AnOp>
void call_from_stack(uint64_t* stack, uint64_t, uint64_t) {
  StackReader reader(stack);
  AnOp::call(reader);
}

void register_ops() {
  // The two libraries are never freed: that would unregister the ops.
  TorchLibraryOpaque *schemas, *kernels;
  check(aoti_torch_library_init_def("backend_plugin", __FILE__, __LINE__, &schemas) |
            aoti_torch_library_init_impl("backend_plugin", "CPU", __FILE__, __LINE__, &kernels),
        "open the op library");
  for_each_op([&](const char* name, const char* schema, auto op) {
    check(aoti_torch_library_def(schemas, (std::string(name) + schema).c_str()), "define an op");
    check(torch_library_impl(kernels, name, call_from_stack<decltype(op)>, kTorchAbiVersion),
          "register an op");
  });
}

}  // namespace

int thread_count() {
  uint32_t count;
  check(torch_get_num_threads(&count), "count its threads");
  return static_cast<int>(count);
}

void run_on_threads(int64_t count, int64_t grain, RangeFunction function, void* context) {
  check(torch_parallel_for(0, count, grain, function, context), "run its thread pool");
}

}  // namespace backend_plugin

// Python calls this once, after it loads the library. A static initialiser would have no way to
// report a failure but to abort the process.
extern "C" [[gnu::visibility("default")]] bool backend_plugin_register_ops() {
  try {
    backend_plugin::register_ops();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}
