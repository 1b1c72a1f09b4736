// The entry points of the kernels for Gated DeltaNet.
#pragma once

#include "common/recurrent.h"
#include "cuda/kernels.h"

namespace pinion::cuda {

// A sequence with more rows in a step goes through the tensor cores, where its type and alignment allow.
constexpr int kMostUnchunkedRows = 8;

void causal_convolution(const Queue&, const ConvolutionArgs&);
void delta_rule(const Queue&, const DeltaRuleArgs&, Scratch&);
void chunked_delta_rule(const Queue&, const DeltaRuleArgs&, Scratch&);

}  // namespace pinion::cuda
