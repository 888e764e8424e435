#include "kernels/routing.h"

namespace seamline {

void run(const Dispatch& call, Pool&) {
  const int64_t rows = call.ids.live();
  int32_t listed = 0;
  call.edges[0] = 0;
  for (size_t peer = 0; peer < call.owners.size(); ++peer) {
    const auto is_owned = [&](int32_t id) { return call.owners[peer].contains(id); };
    for (int64_t row = 0; row < rows && listed < call.index.size; ++row) {
      const int32_t* ids = call.ids.at<int32_t>(row);
      if (std::any_of(ids, ids + call.ids.width, is_owned)) call.index[listed++] = row;
    }
    call.edges[peer + 1] = listed;
  }
}

}  // namespace seamline
