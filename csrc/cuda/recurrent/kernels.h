// The entry points of the kernels for Gated DeltaNet.
#pragma once

#include "common/recurrent.h"
#include "cuda/kernels.h"

namespace pinion::cuda {

void causal_convolution(const Queue&, const ConvolutionArgs&);
void delta_rule(const Queue&, const DeltaRuleArgs&);

}  // namespace pinion::cuda
