#include "common/scratch.h"

#include <new>

namespace backend_plugin {
namespace {

#ifdef __SANITIZE_ADDRESS__
// AddressSanitizer would miss an overrun into the spare room left by an earlier, larger call.
constexpr bool kExactSize = true;
#else
constexpr bool kExactSize = false;
#endif

class Buffer {
 public:
  ~Buffer() { release(); }

  void* reserve(size_t bytes) {
    if (bytes > bytes_ || (kExactSize && bytes != bytes_)) {
      release();
      data_ = ::operator new(bytes, kAlignment);
      bytes_ = bytes;
    }
    return data_;
  }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLineBytes};

  void release() {
    ::operator delete(data_, kAlignment);
    data_ = nullptr;
    bytes_ = 0;
  }

  void* data_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace

void* thread_scratch(Scratch kind, size_t bytes) {
  thread_local Buffer buffers[4];
  return buffers[static_cast<int>(kind)].reserve(bytes);
}

uint64_t& staged_number() {
  thread_local uint64_t number = 0;
  return number;
}

}  // namespace backend_plugin
