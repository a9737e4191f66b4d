// Compiled once for each instruction set, with SPECJAX_ISA naming it.
//
// Nothing here may use an inline function of the standard library: the linker keeps one copy of
// each, and could hand the AVX-512 copy to a processor without it.
#include "kernels.h"

#include "attention.h"
#include "delta_rule.h"
#include "experts.h"
#include "linear.h"
#include "move.h"
#include "pack.h"

namespace specjax::SPECJAX_ISA {

extern const Kernels kernels = {kWidth, linear,     rms_norm, experts,  attention,
                                move,   delta_rule, pack,     take_rows};

}  // namespace specjax::SPECJAX_ISA
