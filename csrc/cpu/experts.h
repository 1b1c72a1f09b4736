// A mixture of experts on the CPU.
#pragma once

#include "common/experts.h"
#include "cpu/runtime.h"

namespace pinion::cpu {

struct GroupedArgs {
  Grouping grouping;
  Matrix matrix;
  bool rounds_inputs;
};

void execute(const RouteArgs&);
void execute(const GroupedArgs&);
void execute(const ExpertSumArgs&);

}  // namespace pinion::cpu
