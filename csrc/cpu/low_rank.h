#pragma once

#include "cpu/vec.h"

namespace pinion::cpu::PINION_ISA {

template <class T>
void low_rank(const LowRankArgs&) {}

}  // namespace pinion::cpu::PINION_ISA
