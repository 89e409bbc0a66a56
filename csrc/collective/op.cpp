#include <cstring>
#include <vector>

#include "collective/group.h"
#include "collective/ops.h"
#include "common/parallel.h"
#include "dispatch/kernels.h"

namespace backend_plugin {
namespace {

// Up to this size, a second barrier costs more than it saves to have each rank add only its part.
constexpr int64_t kOneRoundBytes = 64 * 1024;

// Returns the number of elements.
int64_t require_contiguous(const char* name, const Tensor& tensor) {
  int64_t elements = 1;
  bool contiguous = true;
  for (int64_t dim = tensor.rank - 1; dim >= 0; --dim) {
    contiguous &= tensor.sizes[dim] == 1 || tensor.strides[dim] == elements;
    elements *= tensor.sizes[dim];
  }
  require(contiguous || elements == 0, name, " must be contiguous");
  return elements;
}

// Calls body(offset, size) in parallel, for each block of `bytes` bytes.
template <typename Body>
void for_each_block(int64_t bytes, const Body& body) {
  parallel_for(ceil_div(bytes, kBlockBytes), kBlockBytes / 2, [&](int64_t block) {
    body(block * kBlockBytes, std::min(kBlockBytes, bytes - block * kBlockBytes));
  });
}

// Runs one round, in which every rank offers `bytes` bytes. In the buffer that it returns, the
// ranks' copies of the block at `offset` follow one another from `offset * ranks` on.
const char* exchange(const Group& group, const Purpose& purpose, const char* own, int64_t bytes) {
  char* buffer = group.next_buffer();
  for_each_block(bytes, [&](int64_t offset, int64_t size) {
    std::memcpy(buffer + offset * group.ranks() + group.rank() * size, own + offset, size);
  });
  group.meet(purpose);
  return buffer;
}

// Calls body(offset, size) for each piece that fits in a round. An empty tensor has one piece too,
// so that a rank whose tensor is not empty gets an error.
template <typename Body>
void for_each_piece(const Group& group, int64_t bytes, const Body& body) {
  int64_t offset = 0;
  do {
    body(offset, std::min(group.share_bytes(), bytes - offset));
    offset += group.share_bytes();
  } while (offset < bytes);
}

}  // namespace

void all_reduce(const Tensor& out, const Tensor& x, const Tensor& segment, const Tensor& member) {
  require_floating("x", x);
  require_like("out", out, x, x.row_size());
  require_contiguous("out", out);
  const Purpose purpose{Purpose::kReduce, x.dtype, require_contiguous("x", x)};
  const Group group(segment, member);
  const int64_t ranks = group.ranks(), element_bytes = x.element_bytes();

  // With weights of 1, this kernel adds the ranks in order in float32, and rounds once.
  const auto mix_rows = kernels_for(x.dtype).mix_rows;
  const std::vector<float> ones(ranks, 1.0f);
  for_each_piece(group, purpose.elements * element_bytes, [&](int64_t start, int64_t bytes) {
    const char* parts = exchange(group, purpose, x.as<char>() + start, bytes);
    char* total = out.as<char>() + start;
    const auto add_block = [&](char* sums, int64_t offset, int64_t size) {
      mix_rows(sums + offset, parts + offset * ranks, ones.data(), ranks, size / element_bytes);
    };
    if (ranks <= 2 || bytes <= kOneRoundBytes) {
      return for_each_block(bytes,
                            [&](int64_t offset, int64_t size) { add_block(total, offset, size); });
    }
    // Each rank adds some of the blocks, and a second round hands the sums to all. A rank then
    // reads twice the tensor's size, however many ranks there are.
    char* sums = group.next_buffer();
    for_each_block(bytes, [&](int64_t offset, int64_t size) {
      if (offset / kBlockBytes % ranks == group.rank()) add_block(sums, offset, size);
    });
    group.meet(purpose);
    for_each_block(bytes, [&](int64_t offset, int64_t size) {
      std::memcpy(total + offset, sums + offset, size);
    });
  });
}

void all_gather(const Tensor& out, const Tensor& x, int64_t dim, const Tensor& segment,
                const Tensor& member) {
  require(x.dtype != DType::kOther, "x has ", x.dtype, ": view it as int8");
  require(0 <= dim && dim < x.rank, "dim must be a dimension of ", x, ", not ", dim);
  const Purpose purpose{Purpose::kGather, x.dtype, require_contiguous("x", x)};
  const Group group(segment, member);
  const int64_t ranks = group.ranks();
  bool fits = out.dtype == x.dtype && out.rank == x.rank;
  // The result alternates between the ranks in runs of this many bytes.
  int64_t run = x.element_bytes();
  for (int64_t each = 0; fits && each < x.rank; ++each) {
    fits = out.sizes[each] == x.sizes[each] * (each == dim ? ranks : 1);
    if (each >= dim) run *= x.sizes[each];
  }
  require(fits, "out must be ", ranks, " times ", x, " along dimension ", dim, ", not ", out);
  require_contiguous("out", out);

  for_each_piece(group, purpose.elements * x.element_bytes(), [&](int64_t start, int64_t bytes) {
    const char* parts = exchange(group, purpose, x.as<char>() + start, bytes);
    for_each_block(bytes, [&](int64_t offset, int64_t size) {
      for (int64_t done = 0; done < size;) {
        const int64_t at = start + offset + done, count = std::min(size - done, run - at % run);
        for (int64_t rank = 0; rank < ranks; ++rank) {
          std::memcpy(out.as<char>() + (at / run * ranks + rank) * run + at % run,
                      parts + offset * ranks + rank * size + done, count);
        }
        done += count;
      }
    });
  });
}

}  // namespace backend_plugin
