// Chooses among the instruction sets at run time. Compiled for the baseline processor.
#include <string_view>

#include "kernels.h"

namespace specjax {

namespace portable {
extern const Kernels kernels;
}
namespace neon {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}
namespace avx512vnni {
extern const Kernels kernels;
}

const Kernels* find_kernels(const char* name) {
  const std::string_view wanted = name;
#if defined(__x86_64__)
  // These also check that the system saves the registers. Every processor with AVX2 has F16C.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 =
      has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  if (wanted == "avx512vnni" && has_vnni) return &avx512vnni::kernels;
  if (wanted == "avx512" && has_avx512) return &avx512::kernels;
  if (wanted == "avx2" && has_avx2) return &avx2::kernels;
#elif defined(__aarch64__)
  if (wanted == "neon") return &neon::kernels;
#endif
  return wanted == "portable" ? &portable::kernels : nullptr;
}

bool prefers_one_stream() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace specjax
