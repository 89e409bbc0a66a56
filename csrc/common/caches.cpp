#include "common/caches.h"

#include <algorithm>
#include <fstream>

namespace backend_plugin {

// sysconf would answer 0 on Arm, so this asks the kernel. The two L1 caches come first.
int l2_cache_bytes() {
  static const int bytes = [] {
    // A virtual machine may say nothing, and few servers have less than 512 KiB. More than 2 MiB is
    // shared by a cluster of cores.
    int kibibytes = 0;
    std::ifstream("/sys/devices/system/cpu/cpu0/cache/index2/size") >> kibibytes;
    return 1024 * (kibibytes > 0 ? std::clamp(kibibytes, 256, 2048) : 512);
  }();
  return bytes;
}

}  // namespace backend_plugin
