// The arguments of an adapter's term. Plain data only, as in arguments.h.
#pragma once

#include "common/arguments.h"

namespace pinion {

struct LowRankArgs {
  DType dtype;
};

}  // namespace pinion
