// The part of torch's stable C ABI that we call, as of torch 2.10.
//
// Declaring it here lets the wheel build without torch, whose download is several gigabytes.
// A test compiles this file beside torch's own headers, so a mismatch cannot go unseen.
#pragma once

#include <cstdint>

struct AtenTensorOpaque;
struct TorchLibraryOpaque;

// Functions that write through a pointer return 0 on success.
extern "C" {
int32_t aoti_torch_library_init_def(const char*, const char*, uint32_t, TorchLibraryOpaque**);
int32_t aoti_torch_library_init_impl(const char*, const char*, const char*, uint32_t,
                                     TorchLibraryOpaque**);
int32_t aoti_torch_library_def(TorchLibraryOpaque*, const char*);
int32_t torch_library_impl(TorchLibraryOpaque*, const char*,
                           void (*)(uint64_t*, uint64_t, uint64_t), uint64_t);

int32_t aoti_torch_get_data_ptr(AtenTensorOpaque*, void**);
int32_t aoti_torch_get_dim(AtenTensorOpaque*, int64_t*);
int32_t aoti_torch_get_sizes(AtenTensorOpaque*, int64_t**);
int32_t aoti_torch_get_strides(AtenTensorOpaque*, int64_t**);
int32_t aoti_torch_get_dtype(AtenTensorOpaque*, int32_t*);
int32_t aoti_torch_delete_tensor_object(AtenTensorOpaque*);

int32_t aoti_torch_dtype_bfloat16();
int32_t aoti_torch_dtype_float16();
int32_t aoti_torch_dtype_float32();
int32_t aoti_torch_dtype_int32();
int32_t aoti_torch_dtype_int64();
int32_t aoti_torch_dtype_int8();

int32_t torch_parallel_for(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
int32_t torch_get_num_threads(uint32_t*);
}

namespace backend_plugin {
// Tells torch which release's argument encoding we read: major and minor in the top two bytes.
constexpr uint64_t kTorchAbiVersion = (uint64_t{2} << 56) | (uint64_t{10} << 48);
}  // namespace backend_plugin
