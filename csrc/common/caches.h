// The size of this CPU's caches, which decides how kernels block their loops. It never changes the
// order of a sum, so results are the same on machines with other caches.
#pragma once

namespace backend_plugin {

// The L2 cache of one core, from 256 KiB to 2 MiB.
int l2_cache_bytes();

}  // namespace backend_plugin
