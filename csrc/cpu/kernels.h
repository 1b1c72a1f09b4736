// Every vectorised kernel, for the instruction set of the isa_*.cpp file that includes this.
#pragma once

#include "cpu/activation.h"
#include "cpu/attention.h"
#include "cpu/integer_linear.h"
#include "cpu/linear.h"
#include "cpu/low_rank.h"
#include "cpu/norm.h"
#include "cpu/recurrent.h"
#include "cpu/rope_cache.h"
#include "cpu/sampling.h"
#include "cpu/sum.h"

namespace pinion::cpu::PINION_ISA {

const Kernels kernels = {
    [](const AttentionArgs& a) { with_type(a.dtype, [&](auto type) { attention<decltype(type)>(a); }); },
    [](const RopeCacheArgs& a) { with_type(a.dtype, [&](auto type) { rope_cache<decltype(type)>(a); }); },
    [](const NormArgs& a) { with_type(a.dtype, [&](auto type) { norm<decltype(type)>(a); }); },
    [](const ActivationArgs& a) { with_type(a.dtype, [&](auto type) { gated_activation<decltype(type)>(a); }); },
    [](const LinearArgs& a) { FloatProduct(a).run(); },
    lookup,
    [](const SumArgs& a) { with_type(a.dtype, [&](auto type) { sum_rows<decltype(type)>(a); }); },
    [](const SampleArgs& a) { with_type(a.dtype, [&](auto type) { sample<decltype(type)>(a); }); },
    penalise,
    [](const ScoreArgs& a) { with_type(a.dtype, [&](auto type) { score<decltype(type)>(a); }); },
    [](const LowRankArgs& a) { with_type(a.dtype, [&](auto type) { low_rank<decltype(type)>(a); }); },
    [](const ConvolutionArgs& a) { with_type(a.dtype, [&](auto type) { causal_convolution<decltype(type)>(a); }); },
    [](const DeltaRuleArgs& a) { with_type(a.dtype, [&](auto type) { delta_rule<decltype(type)>(a); }); },
};

}  // namespace pinion::cpu::PINION_ISA
